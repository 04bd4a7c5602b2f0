"""What an operator does with a run: sums it up for `status` and the metrics, and retries its dead letters."""

from pipeline.client.jobs import wrap
from pipeline.protocol.codec import decode
from pipeline.protocol.errors import InvalidRequest, PipelineError, QueueFull
from pipeline.protocol.limits import ID_LENGTH
from pipeline.protocol.messages import Group
from pipeline.protocol.stages import Stage, has_kind, is_group_stage
from pipeline.protocol.status import ResultsStatus, RunStatus, StageStatus, WorkerInfo, WorkerStatus
from pipeline.streams import admin
from pipeline.streams.admin import DeadLetter
from pipeline.streams.images import ImageFetcher
from pipeline.streams.job_queue import JobQueue, Submitted
from pipeline.streams.status import QueueSnapshot, RunSnapshot, read_snapshot
from pipeline.streams.transport.connection import Connection

_MAX_SUFFIX_LENGTH = 32  # of `~retry-ENTRY`


async def run_status(connection: Connection) -> RunStatus:
    """Read the run's queues, workers and counts from Redis."""
    snapshot = await read_snapshot(connection, with_ages=True)
    stages = {name: _stage_status(name, queue, snapshot.counts) for name, queue in snapshot.stages.items()}
    workers = [
        WorkerStatus(
            name=worker.name, role=stage, jobs=worker.held, **worker.info.model_dump(exclude_unset=True)
        )
        for stage, queue in snapshot.stages.items()
        for worker in queue.live
    ]
    results = snapshot.results
    return RunStatus(
        run=connection.run,
        version=snapshot.version,
        stages=stages,
        bottleneck=_bottleneck(snapshot, stages),
        workers=workers,
        results=ResultsStatus(
            waiting=results.waiting,
            uncommitted=results.length - results.waiting,
            consumers=len(results.live),
            staleness=max((trainer.info.staleness or 0 for trainer in results.live), default=None),
        ),
        dead_letters=snapshot.dead,
        counts={name: count for name, count in snapshot.counts.items() if ":" not in name},
        problems=_problems(snapshot),
    )


def _stage_status(name: str, queue: QueueSnapshot[WorkerInfo], counts: dict[str, int]) -> StageStatus:
    return StageStatus(
        workers=len(queue.live),
        backlog=queue.waiting,
        running=queue.length - queue.waiting,
        oldest_seconds=queue.oldest_seconds,
        jobs_per_second=sum(worker.info.jobs_per_second for worker in queue.live),
        finished=counts.get(f"finished:stage:{name}", 0),
        failed=counts.get(f"failed:stage:{name}", 0),
    )


def _bottleneck(snapshot: RunSnapshot, stages: dict[str, StageStatus]) -> str | None:
    """Return the stage that needs longest to clear the jobs that it may start.

    If the only jobs that wait are held back by pacing, it is the trainer. Episodes are not the bottleneck
    while their turns wait too.
    """
    delays = {
        name: (queue.waiting - queue.held_back) / (stages[name].jobs_per_second or 1e-9)
        for name, queue in snapshot.stages.items()
        if queue.waiting > queue.held_back
    }
    for name in list(delays):
        if Stage.parse(name).calls in delays and stages[name].workers:
            del delays[name]
    return max(delays, key=lambda name: delays[name], default="trainer" if _held_back(snapshot) else None)


def _problems(snapshot: RunSnapshot) -> list[str]:
    """Say what holds up the run, apart from the problems that workers report."""
    problems = [
        f"publisher {one.name}: {one.info.problem}" for one in snapshot.publishers if one.info.problem
    ]
    if (jobs := _held_back(snapshot)) and not snapshot.results.live:
        problems.append(f"{jobs:,} jobs wait for a trainer: the run is paced, and none is connected")
    if has_kind(snapshot.stages, "episode") and snapshot.stages["generate"].unserved:
        problems.append("episodes wait for their turns: no generate worker serves")
    return problems


def _held_back(snapshot: RunSnapshot) -> int:
    return sum(queue.held_back for queue in snapshot.stages.values())


def job_id(dead_letter: DeadLetter) -> str:
    """Return the id that the job's owner gave it or, if the job cannot be read, its id in the queue."""
    job = _decode_job(dead_letter)
    return job.id if job else dead_letter.id


async def find_dead_letters(connection: Connection, ids: list[str] | None) -> list[DeadLetter]:
    """Return the dead letters with these ids, or all of them. An unknown id is an error."""
    dead_letters = await admin.dead_letters(connection)
    if not ids:
        return dead_letters
    if unknown := set(ids) - set(map(job_id, dead_letters)):
        raise InvalidRequest(f"no dead letter has the id {min(unknown)!r}")
    return [one for one in dead_letters if job_id(one) in ids]


async def resubmit(connection: Connection, dead_letter: DeadLetter) -> str | None:
    """Queue a dead letter's job under a new id, and return that id. Returns None if it holds no job."""
    job = _decode_job(dead_letter)
    if not job:
        return None
    job.image_files = await ImageFetcher(connection).fetch(job.all_image_hashes, wait=False)
    queue = JobQueue(connection)
    stem = job.id[: ID_LENGTH - _MAX_SUFFIX_LENGTH]
    for new_id in (f"{stem}~retry", f"{stem}~retry-{dead_letter.entry}"):
        job.id = new_id
        accepted = await queue.submit([wrap(job, dead_letter.route)], max_jobs=2**31, max_bytes=2**52)
        if accepted != [Submitted.KNOWN]:  # or else an earlier retry has this id
            break
    await queue.close()
    if not accepted:
        raise QueueFull("Redis is full; try again later")
    return job.id


async def delete_run(connection: Connection, *, force: bool) -> int:
    """Delete a run's keys, and return how many it had. A run that is in use needs `force`."""
    snapshot = await read_snapshot(connection)
    stages = snapshot.stages.values()
    jobs = snapshot.results.length + sum(queue.length for queue in stages)
    consumers = len(snapshot.results.live) + sum(len(queue.live) for queue in stages)
    if (jobs or consumers) and not force:
        raise InvalidRequest(
            f"run {connection.run!r} has {jobs} jobs and {consumers} workers or trainers; use --force"
        )
    return await admin.delete_run(connection)


def _decode_job(dead_letter: DeadLetter) -> Group | None:
    if not is_group_stage(dead_letter.route[0]):
        return None
    try:
        return decode(dead_letter.body, Group)
    except PipelineError:
        return None
