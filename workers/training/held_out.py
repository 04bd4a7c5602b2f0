"""Evaluates a training run on held-out prompts, and keeps the results in its folder."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline import Evaluation, Failure, Group, InvalidRequest, Pipeline
from pipeline.client.evaluation import evaluation_metrics
from pipeline.inputs.prompts import Row
from pipeline.launch.rollout import output_images, output_row
from pipeline.outputs import steps
from pipeline.outputs.jsonl import replacing
from pipeline.outputs.steps import StepMetrics
from pipeline.protocol.arrays import as_list
from pipeline.rows import encode_row
from pipeline.runtime.tasks import all_of
from pipeline.stats.summary import PassMark
from pipeline.stats.tally import Mean
from workers.training.settings import Settings
from workers.training.tasks import Task, by_task


class HeldOut:
    """Evaluates before the first step, every `every` steps and after the last. Only the first rank does.

    A step's line in `eval_metrics.jsonl` is written last, and so marks that step as evaluated.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        settings: Settings,
        *,
        folder: Path,
        resumed_at: int | None,
        show: Callable[[StepMetrics], None],
    ) -> None:
        """Read what was evaluated up to the checkpoint's step, `resumed_at`. It writes nothing."""
        self._tasks = [task for task in tasks if task.eval]
        self._fingerprint = " ".join(str(task.held_out.fingerprint) for task in self._tasks)
        self._settings = settings
        self._folder = folder
        self._show = show
        self._metrics = folder / steps.EVALUATION_METRICS
        lines = steps.metrics_up_to(self._metrics, resumed_at)
        if any(line.input != self._fingerprint for line in lines):
            raise InvalidRequest(
                f"{self._metrics} was begun with another --eval file; move it away to start anew"
            )
        self._evaluated = {line.step for line in lines}

    def is_due(self, step: int) -> bool:
        """True if the weights after `step` steps are still to be evaluated."""
        every = self._settings.eval_every
        is_periodic = every is not None and step % every == 0
        return (step == 0 or step >= self._settings.steps or is_periodic) and step not in self._evaluated

    async def evaluate(self, pipe: Pipeline, *, step: int, version: int) -> None:
        """Evaluate the weights that were published as `version`, and record and show the result."""
        began = time.monotonic()
        parts = await all_of(*(self._evaluate_task(pipe, task, version) for task in self._tasks))
        groups = [group for part in parts for group in part.groups]
        failures = [failure for part in parts for failure in part.failures]
        evaluation = Evaluation(
            groups, failures, version, evaluation_metrics([*groups, *failures], PassMark())
        )
        for task, part in zip(self._tasks, parts, strict=True):
            evaluation.metrics.update(by_task(part.metrics, task.name))
        jobs = [job for task in self._tasks for job in task.held_out.jobs]
        _write_rows(self._folder / steps.EVALUATIONS / f"step-{step}.jsonl", jobs, evaluation)
        metrics = StepMetrics(
            step=step,
            version=version,
            input=self._fingerprint,
            seconds=time.monotonic() - began,
            metrics=evaluation.metrics,
            teacher_kl=_teacher_kl(evaluation.groups),
            problem=_first_problem(evaluation),
        )
        metrics.append_to(self._metrics)
        self._evaluated.add(step)
        self._show(metrics)

    async def _evaluate_task(self, pipe: Pipeline, task: Task, version: int) -> Evaluation:
        jobs = [_seeded(job, number, self._settings) for number, job in enumerate(task.held_out.jobs)]
        stages = [stage for stage in task.stages if stage != "reference"]  # only the loss needs it
        return await pipe.evaluate(jobs, stages=stages, version=version)


def _seeded(job: dict[str, Any], number: int, settings: Settings) -> dict[str, Any]:
    """Give a prompt the same seed in every evaluation, so that two differ by the weights alone."""
    sampling = job["sampling"]
    if sampling.seed is None:
        sampling = sampling.model_copy(update={"seed": settings.seed_for(number)})
    given = {name: value for name, value in job.items() if value is not None}
    return {**given, "sampling": sampling}


def _write_rows(path: Path, jobs: Sequence[dict[str, Any]], evaluation: Evaluation) -> None:
    """Write an output file, as `rollstream run` would."""
    rows = {job["id"]: Row(job["id"], "", job) for job in jobs}
    path.parent.mkdir(exist_ok=True)
    outcomes: list[Group | Failure] = [*evaluation.groups, *evaluation.failures]
    for outcome in outcomes:
        steps.save_images(path, output_images(rows[outcome.id], outcome))
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(encode_row(output_row(rows[outcome.id], outcome)) for outcome in outcomes)


def _teacher_kl(groups: list[Group]) -> dict[str, float]:
    """Estimate the KL to each teacher: the mean of `logprob - teacher's logprob` over the sampled tokens."""
    means: dict[str, Mean] = defaultdict(Mean)
    for sequence in (sequence for group in groups for sequence in group.sequences):
        for name, scores in (sequence.scores or {}).items():
            log_ratios = np.subtract(as_list(sequence.peek("logprobs")), as_list(scores.peek("logprobs")))
            if mask := sequence.peek("loss_mask"):
                log_ratios = log_ratios[np.flatnonzero(as_list(mask))]
            means[name].add(float(log_ratios.sum()), len(log_ratios))
    return {name: mean.total / mean.count for name, mean in means.items() if mean.count}


def _first_problem(evaluation: Evaluation) -> str | None:
    problems = [f"{failure.id}: {failure.message}" for failure in evaluation.failures]
    for group in evaluation.groups:
        errors = (sample.error.message if sample.error else sample.reward_error for sample in group.samples)
        problems += [f"{group.id}: {error}" for error in errors if error]
    return problems[0] if problems else None
