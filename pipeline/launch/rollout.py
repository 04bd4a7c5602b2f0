"""Rolls out the rows of a file, on workers that it starts or that already serve the run."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.client.jobs import check_stages, make_job
from pipeline.client.pipeline import Pipeline
from pipeline.config import LOCAL_ENGINES, WorkerConfig
from pipeline.inputs.prompts import Row
from pipeline.launch.plan import Process
from pipeline.launch.private_redis import redis_or_private
from pipeline.launch.supervisor import Supervisor
from pipeline.outputs.jsonl import STDOUT, Output
from pipeline.outputs.reading import Rollout
from pipeline.protocol.errors import InvalidRequest, NoWorkers, PipelineError, RedisUnavailable
from pipeline.protocol.images import ImageFiles
from pipeline.protocol.messages import Failure, Group
from pipeline.protocol.samples import CONSTRAINTS, Sampling
from pipeline.protocol.stages import has_kind, teacher_names
from pipeline.protocol.status import WorkerInfo
from pipeline.rows import Fields
from pipeline.runtime.extras import require
from pipeline.runtime.tasks import cancel
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import VersionRegistry

InputRow = Row | Rollout | Failure

_MAX_IN_FLIGHT = 4096  # jobs
_MAX_TOKENS_IN_FLIGHT = 1 << 23  # of rollouts that are graded or scored again
_MAX_IMAGE_BYTES_IN_FLIGHT = 1 << 29
_OPTION_OF_STAGE = {
    "generate": "--model",
    "episode": "--agent",
    "reward": "--reward",
    "reference": "--reference",
}


def output_row(row: InputRow, outcome: Group | Failure) -> Fields:
    """Return `outcome.row()`. An error row also gets its prompt and `meta`, if the input had valid ones."""
    if isinstance(outcome, Failure):
        job = _job(row)
        return {**outcome.row(), **job.prompt_columns(), "meta": job.meta} if job else outcome.row()
    if isinstance(row, Rollout):  # a default must not pass for how the samples were made
        return {**outcome.row(), "sampling": row.known_sampling or None}
    return outcome.row()


def output_images(row: InputRow, outcome: Group | Failure) -> ImageFiles:
    """Return the files that `output_row` names."""
    job = outcome if isinstance(outcome, Group) else _job(row)
    return job.image_files if job else {}


def _job(row: InputRow) -> Group | None:
    if isinstance(row, Row):
        with suppress(InvalidRequest):
            return make_job(**row.job)
    return row.job if isinstance(row, Rollout) else None


def choose_route(stages: str | None, workers: Sequence[WorkerConfig], *, shared_redis: bool) -> list[str]:
    """Return the stages that each job passes: those listed in `stages`, or else those of `workers`.

    On a private Redis, every stage needs one of `workers`.
    """
    local: list[str] = [worker.stage for worker in workers]
    default = [stage for stage in local if stage != "generate" or "episode" not in local]
    route = [stage.strip() for stage in stages.split(",")] if stages else default
    if not route:
        raise InvalidRequest(
            "give --model, --reward or --reference, or --redis with --stages to use running workers"
        )
    check_stages(route)
    unserved = [stage for stage in stages_needed(route) if stage not in local]
    if unserved and not shared_redis:
        names = teacher_names(unserved[:1])
        option = f"--teacher {names[0]}=MODEL" if names else _OPTION_OF_STAGE.get(unserved[0])
        either = f"{option}, or " if option else ""
        raise InvalidRequest(f"the {unserved[0]} stage needs {either}--redis to use running workers")
    return route


def stages_needed(route: Sequence[str]) -> list[str]:
    """Return the stages that need a worker. Those are the route's, and `generate` for an episode's turns."""
    return [*route, "generate"] if has_kind(route, "episode") else list(route)


def check_constraint(sampling: Sampling, worker: WorkerConfig) -> None:
    """Refuse a constraint for which a worker that is to be started here would fail every job."""
    is_constrained = any(getattr(sampling, name) is not None for name in CONSTRAINTS)
    if is_constrained and worker.role == "generate" and worker.engine in LOCAL_ENGINES:
        require("llguidance", "grammar")


def open_output(path: Path, settings: Mapping[str, Any], *, retry_failed: bool) -> Output:
    """Open the output in the format that its name asks for. `-` is standard output."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".gz", ".xlsx"):
        raise InvalidRequest(f"{path}: the output is JSONL, or Parquet if its name ends in .parquet")
    if suffix == ".parquet":
        from pipeline.outputs.parquet import ParquetOutput  # pyarrow is slow to import

        return ParquetOutput(path, settings, retry_failed=retry_failed)
    return Output(STDOUT if str(path) == "-" else path, settings, retry_failed=retry_failed)


async def roll_out(
    rows: Iterable[InputRow],
    *,
    route: list[str],
    score_top_logprobs: int = 0,
    workers: Sequence[Process],
    url: str | None,
    run: str,
    worker_timeout: float,
    on_ready: Callable[[], None],
    on_served: Callable[[str, WorkerInfo], None],
    on_outcome: Callable[[InputRow, Group | Failure], None],
) -> None:
    """Start `workers`, and a private Redis if there is no `url`, and report one outcome for each row.

    `on_served` gets a worker's report for each stage that the rows need, and may refuse it by raising.
    """
    model = next((one.worker.model for one in workers if one.worker and one.name == "generate"), None)

    def refuse_version(version: int) -> None:
        """Generate workers load a run's published weights over those of `--model`."""
        if model and version:
            raise InvalidRequest(
                f"run {run!r} has published policy version {version}, which would replace the weights of "
                f"--model {model}; choose another --run, or omit --model and use its workers with --stages"
            )

    def record(row: InputRow, outcome: Group | Failure) -> None:
        if isinstance(outcome, Group):
            refuse_version(
                max((span.version for one in outcome.sequences for span in one.versions), default=0)
            )
        on_outcome(row, outcome)

    async with (
        redis_or_private(url) as url,
        Pipeline(url, run, worker_timeout=worker_timeout, reply_ttl=20) as pipe,
    ):
        async with Connection(url, run) as connection:
            refuse_version(await VersionRegistry(connection).current())
        supervisor = Supervisor(url, run, workers)

        async def work() -> None:
            await supervisor.ready()
            on_ready()
            run_row = partial(_run_row, pipe, route=route, score_top_logprobs=score_top_logprobs)
            await supervisor.run_checked(
                partial(_run_all, run_row, rows, record), stages_needed(route), on_served
            )

        await supervisor.run(work())


async def _run_all(
    run_row: Callable[[InputRow], Coroutine[Any, Any, Group | Failure]],
    rows: Iterable[InputRow],
    on_outcome: Callable[[InputRow, Group | Failure], None],
) -> None:
    """Keep a bounded number of rows in flight, and report the outcomes in the order that they finish."""
    in_flight: dict[asyncio.Task[Group | Failure], InputRow] = {}
    finished: asyncio.Queue[asyncio.Task[Group | Failure]] = asyncio.Queue()
    tokens = 0
    image_bytes = 0

    async def collect_one() -> None:
        nonlocal tokens, image_bytes
        task = await finished.get()
        row = in_flight.pop(task)
        tokens -= _tokens_brought(row)
        image_bytes -= _image_bytes(row)
        on_outcome(row, task.result())

    try:
        for row in rows:
            task = asyncio.create_task(run_row(row))
            task.add_done_callback(finished.put_nowait)
            in_flight[task] = row
            tokens += _tokens_brought(row)
            image_bytes += _image_bytes(row)
            if isinstance(row, Rollout):
                await asyncio.sleep(0)  # these are slow to read, and the client's heartbeat must go on
            while (
                len(in_flight) >= _MAX_IN_FLIGHT
                or tokens > _MAX_TOKENS_IN_FLIGHT
                or image_bytes > _MAX_IMAGE_BYTES_IN_FLIGHT
            ):
                await collect_one()
        while in_flight:
            await collect_one()
    finally:
        await cancel(*in_flight)


def _tokens_brought(row: InputRow) -> int:
    if isinstance(row, Rollout) and isinstance(row.outcome, Group):
        return sum(sequence.num_tokens for sequence in row.outcome.sequences)
    return 0


def _image_bytes(row: InputRow) -> int:
    if isinstance(row, Rollout):
        return sum(map(len, row.job.image_files.values())) if row.job else 0
    return row.image_bytes if isinstance(row, Row) else 0


async def _run_row(
    pipe: Pipeline, row: InputRow, *, route: list[str], score_top_logprobs: int
) -> Group | Failure:
    if isinstance(row, Failure):
        return row
    try:
        if isinstance(row, Row):
            return await pipe.generate(stages=route, score_top_logprobs=score_top_logprobs, **row.job)
        if isinstance(row.outcome, Failure):
            return row.outcome
        return await pipe.rescore(row.outcome, route, score_top_logprobs=score_top_logprobs)
    except (NoWorkers, RedisUnavailable):
        raise  # not the row's fault, so it gets no outcome and the next start tries it again
    except PipelineError as error:
        return Failure(id=row.id, code=error.code, message=f"{row.where}: {error}", meta={})
