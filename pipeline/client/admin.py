"""What an operator does with a run: sums it up for `status` and the metrics, and retries its dead letters."""

from pipeline.client.diagnosis import Diagnosis
from pipeline.client.jobs import wrap
from pipeline.protocol.codec import decode
from pipeline.protocol.errors import InvalidRequest, PipelineError, QueueFull
from pipeline.protocol.limits import ID_LENGTH
from pipeline.protocol.messages import Group
from pipeline.protocol.stages import is_group_stage
from pipeline.protocol.status import ResultsStatus, RunStatus, StageStatus, WorkerInfo, WorkerStatus
from pipeline.streams import admin
from pipeline.streams.admin import DeadLetter
from pipeline.streams.images import ImageFetcher
from pipeline.streams.job_queue import JobQueue, Submitted
from pipeline.streams.status import ConsumerSnapshot, RunSnapshot, read_snapshot
from pipeline.streams.transport.connection import Connection

_MAX_SUFFIX_LENGTH = 32  # of `~retry-ENTRY`


async def run_status(connection: Connection) -> RunStatus:
    """Read the run's queues, workers and counts from Redis, and diagnose it."""
    snapshot = await read_snapshot(connection, in_full=True)
    diagnosis = Diagnosis(connection, snapshot, await connection.memory_share())
    problems = diagnosis.problems()
    stages = snapshot.stages.items()
    results = snapshot.results
    return RunStatus(
        run=connection.run,
        version=snapshot.version,
        stages={name: _stage_status(name, snapshot, diagnosis) for name in snapshot.stages},
        bottleneck=diagnosis.bottleneck(),
        workers=[_worker_status(name, worker) for name, queue in stages for worker in queue.live],
        silent_workers=[_worker_status(name, worker) for name, queue in stages for worker in queue.silent],
        results=ResultsStatus(
            waiting=results.waiting,
            uncommitted=results.length - results.waiting,
            consumers=len(results.live),
            staleness=max((trainer.info.staleness or 0 for trainer in results.live), default=None),
            wait_share=diagnosis.wait_share(),
        ),
        dead_letters=snapshot.dead,
        counts={name: count for name, count in snapshot.counts.items() if ":" not in name},
        time=snapshot.time,
        summary=diagnosis.summary(),
        diagnosis=problems,
        problems=list(map(str, problems)),
    )


def _stage_status(name: str, snapshot: RunSnapshot, diagnosis: Diagnosis) -> StageStatus:
    queue = snapshot.stages[name]
    return StageStatus(
        workers=len(queue.live),
        backlog=queue.waiting,
        running=queue.length - queue.waiting,
        oldest_seconds=queue.oldest_seconds,
        jobs_per_second=sum(worker.info.jobs_per_second for worker in queue.live),
        finished=snapshot.counts.get(f"finished:stage:{name}", 0),
        failed=snapshot.counts.get(f"failed:stage:{name}", 0),
        still_seconds=diagnosis.still_seconds(name),
    )


def _worker_status(stage: str, worker: ConsumerSnapshot[WorkerInfo]) -> WorkerStatus:
    report = worker.info.model_dump(exclude_unset=True)
    return WorkerStatus(
        name=worker.name, role=stage, jobs=worker.held, heard_seconds=worker.heard_seconds, **report
    )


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
