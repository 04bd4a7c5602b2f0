"""`rollstream run`: a file of prompts in, a file of rollouts out, and its progress meanwhile."""

import asyncio
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer
from rich import progress
from rich.console import Console

from pipeline.cli import flags, terminal
from pipeline.cli.flags import PromptFlags
from pipeline.cli.report import short_form
from pipeline.client.jobs import check_score_top_logprobs, make_job
from pipeline.config import WorkerConfig, parse_teachers, reward_identity
from pipeline.inputs.images import image_sources
from pipeline.inputs.prompts import Row, Rows
from pipeline.launch.launcher import plan_here
from pipeline.launch.plan import PROMPT_TOKENS, Job, stage_workers
from pipeline.launch.rollout import (
    InputRow,
    check_constraint,
    choose_route,
    open_output,
    output_images,
    output_row,
    roll_out,
    stages_needed,
)
from pipeline.outputs.jsonl import Output, Settings
from pipeline.outputs.reading import Rollouts
from pipeline.protocol.errors import InvalidRequest, PipelineError
from pipeline.protocol.messages import Failure, Group
from pipeline.protocol.samples import Sampling
from pipeline.protocol.stages import Stage, after_sampling, has_kind
from pipeline.protocol.status import WorkerInfo
from pipeline.rows import given_image_hashes, outcome_of
from pipeline.stats.summary import Summary

_SHOWN_FAILURES = 5
_LINE_SECONDS = 30

_PROMPT_FLAGS = (
    "chat",
    "system",
    "system_column",
    "chat_template",
    "chat_template_kwargs",
    "processor_kwargs",
)


class RunProgress:
    """Counts the outcomes in `output`, earlier ones included, and prints the first few new failures."""

    def __init__(self, output: Output, total_rows: int) -> None:
        self._output = output
        self._rows = 0
        self._tokens = 0
        self._failures = 0
        self._summary = Summary()
        for row in output.earlier_rows():
            self._summary.add(outcome_of(row))
        self._started_at = time.monotonic()
        self._last_outcome_at = self._started_at
        console = Console(stderr=True)
        self._bar = progress.Progress(
            *progress.Progress.get_default_columns(),
            progress.MofNCompleteColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("starting workers", total=total_rows, completed=len(output.done))

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Show the bar. Where standard error is no terminal, print a line now and then."""
        ended = threading.Event()

        def print_lines() -> None:
            [task] = self._bar.tasks
            while not ended.wait(_LINE_SECONDS):
                rows = f"{task.completed:,} of {task.total:,} rows ({self._output.failed:,} failed)"
                terminal.say(f"{self._output.path}: {rows}; {task.description}")

        if self._bar.disable:
            threading.Thread(target=print_lines, daemon=True).start()
        try:
            with self._bar:
                yield
        finally:
            ended.set()

    def start(self) -> None:
        """Start the clock, once the workers are ready."""
        self._started_at = time.monotonic()
        self._bar.update(self._task, description="rolling out")

    def add(self, outcome: Group | Failure) -> None:
        self._rows += 1
        self._last_outcome_at = time.monotonic()
        self._summary.add(outcome)
        if isinstance(outcome, Group):
            self._tokens += sum(sample.num_loss_tokens for sample in outcome.samples)
        else:
            self._failures += 1
            if self._failures <= _SHOWN_FAILURES:
                terminal.say(f"id {outcome.id!r} failed: {outcome.message}")
        self._bar.update(self._task, advance=1, description=f"{self._tokens_per_second():,.0f} tokens/s")

    def summary(self) -> str:
        output = self._output
        earlier = f", {len(output.done):,} from before" if output.done else ""
        parts = [
            f"{output.path}: {self._rows + len(output.done):,} rows ({output.failed:,} failed{earlier})",
            f"{self._tokens:,} tokens in {self._seconds():.1f} s, {self._tokens_per_second():,.0f} tokens/s",
        ]
        return "; ".join([*parts, *short_form(self._summary.report())])

    def every_reward_failed(self) -> bool:
        """True if the output has reward errors, and no reward."""
        metrics = self._summary.report()
        return metrics.reward_errors > 0 and metrics.mean_reward is None

    def _seconds(self) -> float:
        return self._last_outcome_at - self._started_at

    def _tokens_per_second(self) -> float:
        return self._tokens / max(self._seconds(), 1e-3)


@flags.from_models
def run(
    sampling: Annotated[Sampling, flags.sampling_fields()],
    prompts: PromptFlags,
    config: Annotated[WorkerConfig, flags.stage_fields(without=["grace"])],  # its workers get no SIGTERM
    command_line: flags.CommandLine,
    file: Annotated[
        str,
        typer.Argument(help="The prompts: JSONL, JSON, CSV, TSV, Parquet, text, a dataset, an output, or -."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write: JSONL, Parquet, or -.")],
    model: Annotated[str | None, typer.Option(help="Start a generate worker on this model.")] = None,
    reference: Annotated[str | None, typer.Option(help="Start a reference worker on this model.")] = None,
    teacher: flags.Teacher = None,
    score_top_logprobs: flags.ScoreTopLogprobs = 0,
    prompts_only: Annotated[
        bool,
        typer.Option(
            "--prompts-only", help="Sample anew from an output's prompts.", rich_help_panel="Prompts"
        ),
    ] = False,
    stages: Annotated[
        str | None,
        typer.Option(help="A job's stages, such as generate,reward. Default: those whose workers it starts."),
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run the output's error rows again.")
    ] = False,
    worker_timeout: Annotated[float, typer.Option(help="Seconds to wait on a stage with no worker.")] = 300,
    dry_run: flags.DryRun = False,
    redis: flags.RedisOrPrivate = None,
    run: flags.Run = "default",
) -> None:
    """Roll out a file of prompts, or grade an output again. Run it again to resume."""
    _refuse_own_input(file, output)
    teachers = parse_teachers(teacher)
    available = stage_workers(config, model=model, reference=reference, teachers=teachers)
    route = choose_route(stages, available, shared_redis=bool(redis))
    check_score_top_logprobs(score_top_logprobs, route)
    workers = [worker for worker in available if worker.stage in stages_needed(route)]
    command_line.refuse_unused(config.model_fields_set, workers)
    _refuse_left_out(command_line, available, workers, model=model)
    prompts.chat |= has_kind(route, "episode")
    rows = prompts.rows(file, sampling)
    rollouts = None
    if rows.is_output and not prompts_only and not prompts.prompt_column:
        rollouts = _rollouts(rows, route, sampling, command_line)
    if rollouts:
        route = after_sampling(route)
        workers = [worker for worker in workers if not Stage(worker.role).paced]
    for worker in workers:
        check_constraint(sampling, worker)
    placed = plan_here(Job(workers, sample_tokens=PROMPT_TOKENS + sampling.max_tokens))
    if dry_run:
        print(placed.table())
        return
    # What decides the results. An output continues only with the settings that it was begun with.
    settings = {
        "input": rows.source.fingerprint,
        "model": model,
        "reference": reference,
        "reward": reward_identity(config.reward),
        "teacher": teachers,
        "score_top_logprobs": score_top_logprobs,
        "agent": config.agent,
        "stages": route,
        **prompts.model_dump(),
        "system_column": prompts.system_column if rollouts else rows.system_column,
        "chat_template": prompts.chat_options.chat_template,
        "chat_template_kwargs": prompts.chat_options.chat_template_kwargs,
        "processor_kwargs": prompts.chat_options.processor_kwargs,
        "engine": config.engine,
        "dtype": config.dtype,
        "engine_args": config.engine_args,
        "engine_model": config.engine_model,
        **(rollouts.fallback if rollouts else sampling.model_dump(mode="json")),
    }

    with open_output(output, settings, retry_failed=retry_failed) as out:
        if not rows.is_output:
            _refuse_changed_images(rows, out)
        progress = RunProgress(out, total_rows=rows.count)

        def record(row: InputRow, outcome: Group | Failure) -> None:
            out.write(output_row(row, outcome), output_images(row, outcome))
            progress.add(outcome)

        if len(out.done) < rows.count:
            with progress.shown():
                asyncio.run(
                    roll_out(
                        (row for row in rollouts or rows if row.id not in out.done),
                        route=route,
                        score_top_logprobs=score_top_logprobs,
                        workers=placed.workers,
                        url=redis,
                        run=run,
                        worker_timeout=worker_timeout,
                        on_ready=progress.start,
                        on_served=lambda stage, worker: out.check(_served_by(stage, worker)),
                        on_outcome=record,
                    )
                )
        out.finish()
    terminal.say(progress.summary())
    if out.failed and out.resumable and not retry_failed:
        terminal.say("to run the failed rows again, add --retry-failed")
    is_graded = has_kind(route, "reward")
    if is_graded and progress.every_reward_failed():
        raise PipelineError("the reward failed on every sample; each one's reward_error says why")
    raise typer.Exit(1 if out.failed else 0)


def _refuse_own_input(file: str, output: Path) -> None:
    if output.is_file() and Path(file).is_file() and output.samefile(file):
        raise InvalidRequest(f"{output} is also the input; choose another output")


def _refuse_changed_images(rows: Rows, out: Output) -> None:
    """Refuse to go on if a finished row's image was replaced. The input's fingerprint has only its path."""
    earlier = {str(row["id"]): hashes for row in out.earlier_rows() if (hashes := given_image_hashes(row))}
    for row in rows if earlier else ():
        if isinstance(row, Row) and row.id in earlier and _has_other_images(row, earlier[row.id]):
            raise InvalidRequest(
                f"{out.path} was begun with another image in {row.where}; delete it or choose another output"
            )


def _has_other_images(row: Row, hashes: list[str]) -> bool:
    has_paths = any(isinstance(source, Path) for source in image_sources(row.job))
    with suppress(InvalidRequest):  # an image that cannot be read is in no later result
        return has_paths and make_job(**row.job).image_hashes != hashes
    return False


def _refuse_left_out(
    command_line: flags.CommandLine,
    asked: Sequence[WorkerConfig],
    started: Sequence[WorkerConfig],
    *,
    model: str | None,
) -> None:
    """Refuse the models of workers that `--stages` leaves out. `--model` may give others a tokenizer."""
    for worker in asked:
        if worker not in started and worker.role == "reference":
            command_line.refuse(["teacher" if worker.name else "reference"], f"--stages lacks {worker.stage}")
    if not any(worker.model == model for worker in started if worker.role != "reference"):
        command_line.refuse(["model"], "--stages lacks generate")


def _served_by(stage: str, worker: WorkerInfo) -> Settings:
    """Return the setting that tells apart the models or rewards with which a stage can be served."""
    return {f"model or reward in the {stage} stage": worker.fingerprint or worker.model}


def _rollouts(
    rows: Rows, route: list[str], sampling: Sampling, command_line: flags.CommandLine
) -> Rollouts | None:
    """Return an output's rollouts, or None if no stage of the route would grade or score them."""
    name = rows.source.name
    if not after_sampling(route):
        terminal.say(f"{name} is an output, and nothing grades or scores it; its prompts get new samples")
        return None
    command_line.refuse(_PROMPT_FLAGS, f"{name} is an output, whose prompts stay without --prompts-only")
    rollouts = Rollouts(
        rows,
        {field: value for field, value in sampling if field in command_line.names},
        needs_temperature=has_kind(route, "reference"),
    )
    if after_sampling(route) != route:
        terminal.say(
            f"{name} is an output, so its prompts and samples stay as they are; --prompts-only samples anew"
        )
    return rollouts
