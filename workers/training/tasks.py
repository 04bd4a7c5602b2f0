"""The tasks of `rollstream train`: each has its prompts, its rewards or agent, and its held-out prompts.

A run on one input, or on the built-in sums, has one task without a name.
"""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, Field, ValidationError

from pipeline import Failure, Group, InvalidRequest, Sampling
from pipeline.cli import terminal
from pipeline.cli.flags import PromptFlags
from pipeline.client.jobs import check_final_turn, make_job
from pipeline.config import OPTIONS, WorkerConfig, reward_identity
from pipeline.inputs.images import ImageSpool, image_sources
from pipeline.inputs.prompts import Row
from pipeline.launch.plan import stage_workers
from pipeline.launch.rollout import check_constraint
from pipeline.protocol.errors import explain
from pipeline.protocol.samples import CONSTRAINTS
from pipeline.protocol.stages import Stage, teacher_names
from pipeline.protocol.status import WorkerInfo
from pipeline.rows import json_cell, override
from workers.rewards.builtin import last_number

ARITHMETIC_REWARD = f"{__name__}:arithmetic_reward"
TASK_COLUMN = "task"  # of `meta`: the name of a group's task

_SAMPLING_KEYS = Sampling.model_fields.keys() - {"seed"}
_WORKER_KEYS = {name for name, option in OPTIONS.items() if {*option.roles} <= {"reward", "episode"}}


class _Table(BaseModel, allow_inf_nan=False):
    """The keys of a `[[tasks]]` table that have no default among the flags."""

    name: str
    input: str = Field(min_length=1)
    weight: float = Field(default=1, gt=0)
    eval: str | None = Field(default=None, min_length=1)


class PromptSet(NamedTuple):
    """The usable rows of a file, as keywords for `Pipeline.submit`."""

    jobs: list[dict[str, Any]]
    fingerprint: str | None


@dataclass(frozen=True, kw_only=True)
class Task:
    """One source of prompts, and how they are sampled and graded. Its files are read on first use."""

    name: str | None = None
    weight: float = 1
    input: str | None  # None for the sums
    eval: str | None = None
    sampling: Sampling
    format: PromptFlags
    config: WorkerConfig  # of its reward and episode workers
    references: Sequence[str] = ()  # the stages that score its samples
    score_top_logprobs: int = 0

    @cached_property
    def stages(self) -> list[str]:
        """The route of its jobs. With an agent's own reward or a teacher, they need no reward stage."""
        stages = [str(Stage("episode", self.name)) if self.config.agent else "generate"]
        if self.config.reward or not (self.config.agent or teacher_names(self.references)):
            stages.append(str(Stage("reward", self.name)))
        return [*stages, *self.references]

    @cached_property
    def training(self) -> PromptSet:
        if self.input:
            return self._read(self.input)
        options = {"sampling": self.sampling, **vars(self.chat_format.chat_options)}
        return PromptSet([job | options for job in arithmetic()], None)

    @cached_property
    def held_out(self) -> PromptSet:
        return self._read(self.eval) if self.eval else PromptSet([], None)

    @cached_property
    def chat_format(self) -> PromptFlags:
        """The format with `chat` set for an agent, which is always given messages."""
        return self.format.model_copy(update={"chat": True}) if self.config.agent else self.format

    @property
    def has_images(self) -> bool:
        """Whether any of its prompts has an image."""
        return any(job.get("images") or image_sources(job) for job in self.training.jobs + self.held_out.jobs)

    @property
    def workers(self) -> list[WorkerConfig]:
        """The workers that serve this task alone."""
        workers = stage_workers(self.config, model=self.config.model, reference=None)
        return [worker.replace(name=self.name) for worker in workers if worker.role != "generate"]

    @property
    def choices(self) -> dict[str, Any]:
        """Its settings that a resume may change, by their flags' names."""
        choices = self.chat_format.model_dump(mode="json")
        choices |= self.sampling.model_dump(mode="json", exclude={"seed"})
        choices |= {"reward": reward_identity(self.config.reward), "agent": self.config.agent}
        return self._of_task(choices)

    @property
    def settings(self) -> dict[str, Any]:
        """Its `choices`, its files, and the workers' options that were given, but for their secrets."""
        secrets = {name for name, option in OPTIONS.items() if option.secret}
        secrets |= {"engine_args", "engine_url"}  # they may hold a key or a password
        workers = self.config.model_dump(mode="json", exclude_unset=True, exclude=secrets)
        own = {"input": self.input, "eval": self.eval, "weight": self.weight}
        return self._of_task(workers | own) | self.choices

    def _of_task(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {f"{key} of {self.name}" if self.name else key: value for key, value in settings.items()}

    def check(self, *, starts_workers: bool, overlong_buffer: int) -> None:
        """Read its files, and refuse what cannot be trained on."""
        config, sampling = self.config, self.sampling
        has_teachers = bool(teacher_names(self.references))
        try:
            reward_identity(config.reward)  # refuses a malformed one
            if starts_workers and not (config.reward or config.agent or has_teachers):
                raise InvalidRequest(
                    "a prompt file needs --reward, --teacher, or an --agent that returns a reward"
                )
            if sampling.n == 1 and (config.reward or not has_teachers):
                raise InvalidRequest(
                    "-n: rewards are compared within a group, which needs at least 2 samples"
                )
            if not sampling.temperature or sampling.top_k == 1:
                flag = "--top-k 1" if sampling.temperature else "--temperature 0"
                raise InvalidRequest(f"{flag}: greedy samples are all alike, so they give nothing to learn")
            if overlong_buffer > sampling.max_tokens:
                raise InvalidRequest(f"--overlong-buffer is more than --max-tokens, {sampling.max_tokens}")
            if starts_workers:
                check_constraint(sampling, config.for_role("generate"))
            _ = self.training, self.held_out
        except InvalidRequest as error:
            raise InvalidRequest(f"task {self.name!r}: {error}") if self.name else error from None

    def check_served(self, stage: str, worker: WorkerInfo) -> None:
        """Refuse a worker of this task's stages that serves another reward or agent."""
        reward, agent = reward_identity(self.config.reward), self.config.agent
        if reward and Stage.parse(stage) == Stage("reward", self.name) and worker.reward != reward:
            flag, served = f"--reward {reward}", worker.reward
        elif Stage.parse(stage) == Stage("episode", self.name) and worker.model != agent:
            flag, served = f"--agent {agent}", worker.model
        else:
            return
        raise InvalidRequest(
            f"{flag}: the run's {stage} workers serve {served}; name that, or choose another --run"
        )

    def with_table(self, table: dict[str, Any], typed: Collection[str], *, starts_workers: bool) -> Self:
        """Return a copy with the keys of a `[[tasks]]` table, but for those whose flags were `typed`."""
        keys = {key.replace("-", "_"): value for key, value in table.items()}
        if len(keys) < len(table):
            raise InvalidRequest("a key is given twice, with - and with _")
        known = {*_Table.model_fields, *_SAMPLING_KEYS, *PromptFlags.model_fields, *_WORKER_KEYS}
        if unknown := [key for key in keys if key not in known]:
            raise InvalidRequest(
                f"{unknown[0]!r} is not a key of a task; the run's own keys go above the first [[tasks]]"
            )

        if not set(CONSTRAINTS).isdisjoint(typed):  # it replaces the task's own, of whatever kind
            typed = {*typed, *CONSTRAINTS}

        def own(names: Collection[str]) -> dict[str, Any]:
            return {key: value for key, value in keys.items() if key in names and key not in typed}

        formats = own(PromptFlags.model_fields)
        formats |= {key: json.dumps(value) for key, value in formats.items() if isinstance(value, dict)}
        task = replace(
            self,
            **dict(_Table.model_validate(keys)),
            sampling=override(self.sampling, own(_SAMPLING_KEYS)),
            format=PromptFlags(**self.format.model_dump() | formats),
            config=self.config.replace(**own(_WORKER_KEYS)),
        )
        Stage("reward", task.name)  # refuses a bad name
        for key in own(_WORKER_KEYS - {"reward", "agent"}):
            if not (starts_workers and any(worker.uses(key) for worker in task.workers)):
                raise InvalidRequest(f"no worker that this command starts for it uses {key}")
        return task

    def _read(self, file: str) -> PromptSet:
        """Read a file, and print why any row is skipped."""
        rows = self.chat_format.rows(file, self.sampling)
        spool = ImageSpool()
        jobs = []
        for row in rows:
            if isinstance(row, Failure):
                terminal.say(f"{file}: skipped {row.message}")
            elif built := self._built(row, file):
                job = spool.keep(row.job, built)
                jobs.append(self._named(job, file) if self.name else job)
        if not jobs:
            raise InvalidRequest(f"{rows.source.name} has no usable prompt")
        return PromptSet(jobs, spool.fingerprint(rows.source.fingerprint))

    def _built(self, row: Row, file: str) -> Group | None:
        """Return a row's job, or print why it cannot be trained on."""
        try:
            job = make_job(**row.job)
            check_final_turn(job, self.stages)
            if job.samples:
                raise InvalidRequest("it has completions, and training draws its own")
        except InvalidRequest as error:
            terminal.say(f"{file}: skipped {row.where}: {error}")
            return None
        return job

    def _named(self, job: dict[str, Any], file: str) -> dict[str, Any]:
        """Put the task's name into a job's `meta`, and into its id, which other tasks may have too."""
        meta = job["meta"]
        if meta.get(TASK_COLUMN, self.name) != self.name:
            raise InvalidRequest(f"{file}: rename the column {TASK_COLUMN!r}, which is for the task's name")
        return job | {"id": f"{self.name}/{job['id']}", "meta": meta | {TASK_COLUMN: self.name}}


def parse_tasks(
    tables: Iterable[str], defaults: Task, typed: Collection[str], *, starts_workers: bool
) -> list[Task]:
    """Return a task for each `[[tasks]]` table, which is JSON text, in the order of their names."""
    tasks: dict[str | None, Task] = {}
    for number, text in enumerate(tables, 1):
        if not text.startswith("{"):
            raise InvalidRequest("tasks: write each task as a table, under [[tasks]]")
        table = json_cell(text, "tasks", dict)
        try:
            task = defaults.with_table(table, typed, starts_workers=starts_workers)
        except (InvalidRequest, ValidationError) as error:
            problem = explain(error) if isinstance(error, ValidationError) else error
            raise InvalidRequest(f"task {table.get('name', number)!r}: {problem}") from None
        if task.name in tasks:
            raise InvalidRequest(f"two tasks are named {task.name!r}")
        tasks[task.name] = task
    if not tasks:
        raise InvalidRequest("tasks: the list is empty")
    return [tasks[name] for name in sorted(tasks, key=str)]


def input_fingerprint(tasks: Sequence[Task]) -> str | None:
    """Return a text that changes with whatever, but for the seed, decides the prompt of each number."""
    if not tasks[0].name:
        return tasks[0].training.fingerprint
    return " ".join(f"{task.name}={task.training.fingerprint}*{float(task.weight)}" for task in tasks)


def by_task(metrics: dict[str, Any], name: str | None) -> dict[str, Any]:
    """Return a task's metrics as `task/NAME/...`. Those of a task without a name are the run's own."""
    return {f"task/{name}/{key}": value for key, value in metrics.items() if name}


def arithmetic() -> list[dict[str, Any]]:
    """Return the 100 sums of two digits, each as keywords for `Pipeline.submit`."""
    # The empty system message keeps a template's default one out, which more than halves the prompt.
    return [
        {
            "prompt": [{"role": "system", "content": ""}, {"role": "user", "content": f"What is {a} + {b}?"}],
            "meta": {"answer": a + b},
        }
        for a in range(10)
        for b in range(10)
    ]


def arithmetic_reward(completions: list[Any], answer: list[int], finish_reasons: list[str]) -> list[float]:
    """Give 0.75 if the last number is the answer, and 0.25 for stopping before the token limit."""
    scores = last_number(completions, answer=answer)
    return [
        0.75 * score + 0.25 * (reason == "stop") for score, reason in zip(scores, finish_reasons, strict=True)
    ]
