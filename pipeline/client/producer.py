"""Sends a client's jobs to Redis, and keeps each until it has an outcome, to resend what Redis loses.

One task sends all submissions and cancellations, in batches and in order. So any number of callers share one
connection, and a cancellation never overtakes its job.

The producer checks now and then that Redis still has its jobs. While nothing is wrong, that costs the same
for any number of jobs. It locates those that were just committed, and a few others in turn. It locates them
all only after a sign that Redis may have lost some.
"""

import asyncio
import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pipeline.client.no_workers import NoWorkersTimer
from pipeline.protocol.errors import InvalidRequest, NoWorkers, PipelineError, QueueFull, RedisUnavailable
from pipeline.protocol.stages import Stage
from pipeline.runtime.tasks import first_of
from pipeline.streams.images import lost_images, store_images
from pipeline.streams.job_queue import EncodedJob, JobQueue, Reply, Submitted, image_files_of
from pipeline.streams.status import read_snapshot
from pipeline.streams.transport.connection import RESULTS, Connection, bounded

JOBS_PER_CHECK = 256

log = logging.getLogger(__name__)

_BATCH_JOBS = 256
_FULL_RETRY_SECONDS = 0.05
_FULL_WARN_AFTER_SECONDS = 30.0


@dataclass
class PendingJob:
    """A job that has no outcome yet.

    The caller waits on `future`. It resolves to None when Redis accepts a job for `results`, and to the
    `Reply` for any other job.
    """

    job: EncodedJob
    losses: int = 0  # the queue's count of data losses when the job was last known to be in Redis
    future: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    created: float = field(default_factory=time.monotonic)


class SentJobs:
    """Keeps each sent job until it is done, and passes those that Redis has lost to `resend`."""

    def __init__(self, connection: Connection, queue: JobQueue, resend: Callable[[PendingJob], None]) -> None:
        self.by_id: OrderedDict[str, PendingJob] = OrderedDict()  # the next to be checked come first
        self._connection = connection
        self._queue = queue
        self._resend = resend
        self._checked_signs = self._signs_of_loss()  # as they were when all jobs were last located

    async def check(self) -> dict[str, str]:
        """Locate a few jobs, or all if some may be lost. Returns the stage of those that are in one."""
        ids = list(itertools.islice(self.by_id, JOBS_PER_CHECK))
        if self._queue.reply == RESULTS and self.by_id:
            committed = await self._queue.newly_committed()
            if committed is None:
                return await self.check_all()
            ids += [id for id in committed if id in self.by_id]
        stages, lost = await self._locate(dict.fromkeys(ids))
        return await self.check_all() if lost or self._checked_signs != self._signs_of_loss() else stages

    async def check_all(self) -> dict[str, str]:
        """Locate every job, and resend the lost ones in order. Returns the stage of those that are in one."""
        signs = self._signs_of_loss()
        stages, lost = await self._locate(self.by_id)
        for pending in sorted(lost, key=lambda pending: pending.created):
            del self.by_id[pending.job.id]
            self._resend(pending)
        self._checked_signs = signs
        return stages

    def _signs_of_loss(self) -> tuple[float, int]:
        return self._connection.last_outage, self._queue.losses

    async def _locate(self, ids: Iterable[str]) -> tuple[dict[str, str], list[PendingJob]]:
        """Stop keeping the jobs that are done. Returns the stages of the others, and the lost jobs."""
        losses = self._queue.losses
        asked = {id: self.by_id[id] for id in ids if id in self.by_id}
        stages = {}
        lost = []
        for id, location in (await self._queue.locate(list(asked))).items():
            pending = asked[id]
            if self.by_id.get(id) is not pending:
                continue  # it was answered, cancelled or submitted anew meanwhile
            if location == "unknown" and self._is_lost(pending):
                lost.append(pending)
            elif location in ("done", "unknown"):
                del self.by_id[id]
            else:
                pending.losses = losses
                self.by_id.move_to_end(id)
                if location.startswith("stage:"):
                    stages[id] = location.removeprefix("stage:")
        return stages, lost

    def _is_lost(self, unknown: PendingJob) -> bool:
        """True if a job that Redis does not know was lost, and not committed long ago.

        Redis remembers only the latest committed ids. So a job for `results` was lost only if Redis has lost
        data since the job was last seen.
        """
        return self._queue.reply != RESULTS or unknown.losses != self._queue.losses


@dataclass(frozen=True)
class QueueLimits:
    """How much a producer may queue, and how long it waits. `Pipeline` describes each field."""

    max_jobs: int
    max_bytes: int
    worker_timeout: float | None
    reply_ttl: float
    wait_when_full: bool = True
    lease: float = 10.0


class Producer:
    """Produces the jobs whose outcomes go to one reply stream.

    Use `submit` if that stream is `RESULTS`, and `ask` if it is private to this producer.
    """

    def __init__(self, connection: Connection, reply: str, limits: QueueLimits) -> None:
        self._connection = connection
        self._limits = limits
        self._queue = JobQueue(connection, reply, limits.reply_ttl)
        self._reads_replies = reply != RESULTS
        self._no_workers = NoWorkersTimer(connection, limits.worker_timeout)
        self._unserved: set[str] = set()  # the stages without a worker, of those that the jobs need
        self._unsent: dict[str, PendingJob] = {}
        self._sent_jobs = SentJobs(connection, self._queue, self._resend)
        self._sent = self._sent_jobs.by_id
        self._cancelled: set[str] = set()  # ids that are still to be removed from Redis
        self._wake = asyncio.Event()  # set when there is something to send
        self._full_since: float | None = None
        self._warned_of_duplicate = False
        self._has_had_images = False
        self._task: asyncio.Task[None] | None = None

    async def submit(self, job: EncodedJob) -> None:
        """Send a job, and wait until Redis has it."""
        while (same_id := self._unsent.get(job.id)) and not same_id.future.done():
            await asyncio.wait([same_id.future])
        pending = self._enqueue(job)
        try:
            await pending.future
        finally:
            if self._unsent.get(job.id) is pending and pending.future.cancelled():
                del self._unsent[job.id]

    async def ask(self, job: EncodedJob) -> Reply:
        """Send a job, and wait for its outcome. Cancelling the wait cancels the job."""
        try:
            reply: Reply = await self._enqueue(job).future
            return reply
        except BaseException:
            self._cancel(job.id)
            raise

    async def close(self) -> None:
        """Fail every waiting call. Jobs from `ask` are removed from Redis, and those from `submit` stay."""
        if not self._task:
            return
        self._task.cancel()
        await asyncio.wait([self._task])
        outstanding = [*self._cancelled, *self._sent, *self._unsent]
        self._fail_all(PipelineError("the pipeline was closed"))
        with suppress(RedisUnavailable):
            if self._reads_replies:
                await self._queue.forget(outstanding)
            else:
                await self._queue.close()

    def _enqueue(self, job: EncodedJob) -> PendingJob:
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._run())
        pending = PendingJob(job)
        self._has_had_images |= bool(job.image_files)
        self._unsent[job.id] = pending
        self._wake.set()
        return pending

    def _resend(self, pending: PendingJob) -> None:
        self._unsent.setdefault(pending.job.id, pending)
        self._wake.set()

    def _cancel(self, id: str) -> None:
        self._unsent.pop(id, None)
        self._sent.pop(id, None)
        self._cancelled.add(id)
        self._wake.set()

    def _fail(self, id: str, error: Exception) -> None:
        """Raise `error` in the job's caller. A job whose caller has already returned stays tracked."""
        pending = self._unsent.get(id) or self._sent.get(id)
        if pending and not pending.future.done():
            pending.future.set_exception(error)
            self._unsent.pop(id, None)

    def _fail_all(self, error: Exception) -> None:
        for id in [*self._unsent, *self._sent]:
            self._fail(id, error)

    async def _run(self) -> None:
        """Run the background loops. If one crashes, every waiting call gets its error."""
        steps = [self._send, self._monitor]
        if self._reads_replies:
            steps.append(self._receive)
        try:
            await first_of(*map(self._repeat, steps))
        except Exception as error:
            self._fail_all(error)

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await step()
            except RedisUnavailable as error:
                self._fail_all(error)
                await asyncio.sleep(1)

    async def _send(self) -> None:
        """Send the cancellations and then one batch of jobs, or wait until there is something to send."""
        self._wake.clear()
        if cancelled := list(self._cancelled):
            await self._queue.forget(cancelled)
            self._cancelled.difference_update(cancelled)
        batch = self._next_batch()
        if not batch:
            self._full_since = None
            await self._wake.wait()
            return
        losses = self._queue.losses
        jobs = [pending.job for pending in batch]
        submitted = await self._queue.submit(jobs, self._limits.max_jobs, self._limits.max_bytes)
        for pending, outcome in zip(batch, submitted, strict=False):
            pending.losses = losses
            self._mark_sent(pending, outcome)
        if rejected := batch[len(submitted) :]:
            await self._back_off(rejected)

    def _next_batch(self) -> list[PendingJob]:
        jobs = ((id, one.job.body) for id, one in itertools.islice(self._unsent.items(), _BATCH_JOBS))
        return [self._unsent[id] for id, _ in next(bounded(jobs), [])]

    def _mark_sent(self, pending: PendingJob, outcome: Submitted) -> None:
        id = pending.job.id
        if self._unsent.get(id) is not pending:
            return  # it was cancelled or answered while the batch was in flight
        if outcome is Submitted.CONFLICT:
            self._fail(id, InvalidRequest(f"id: this run already has a job {id!r}, with another prompt"))
            self._unsent.pop(id, None)
            return
        self._sent[id] = self._unsent.pop(id)
        if not self._reads_replies and not pending.future.done():
            pending.future.set_result(None)
            if outcome is Submitted.KNOWN and not self._warned_of_duplicate:
                self._warned_of_duplicate = True
                log.warning("job %r is already known to this run; a known id is not run again", id)

    async def _back_off(self, rejected: list[PendingJob]) -> None:
        """Pause because the queue is full. The rejected jobs are retried, or fail if they may not wait."""
        if not self._limits.wait_when_full:
            for pending in rejected:
                self._fail(pending.job.id, QueueFull("the queue is full; try again later"))
        self._full_since = self._full_since or time.monotonic()
        if time.monotonic() - self._full_since > _FULL_WARN_AFTER_SECONDS:
            log.warning("waiting: the queue is full (max_jobs, max_bytes or Redis's maxmemory)")
            self._full_since = float("inf")  # warn only once until everything is sent
        await asyncio.sleep(_FULL_RETRY_SECONDS)

    async def _receive(self) -> None:
        """Read one batch of replies, hand them to their callers, and delete them from Redis."""
        replies = await self._queue.read()
        for reply in replies:
            pending = self._sent.pop(reply.id, None) or self._unsent.pop(reply.id, None)
            if pending and not pending.future.done():
                if pending.job.image_files:
                    reply = reply._replace(image_files={**pending.job.image_files, **reply.image_files})
                pending.future.set_result(reply)
        await self._queue.forget([reply.id for reply in replies])

    async def _monitor(self) -> None:
        """Check on the pending jobs, about once a second. The check is also this client's heartbeat."""
        interval = min(1.0, self._limits.reply_ttl / 4)
        if not self._reads_replies:
            with suppress(RedisUnavailable):  # which must fail no job that came during the outage
                await self._queue.renew(max(self._limits.lease, 2 * interval))
        await asyncio.sleep(interval)
        if self._has_had_images and self._sent and (lost := await lost_images(self._connection)):
            await store_images(self._connection, image_files_of(one.job for one in self._sent.values()), lost)
        needed = set(_with_called((await self._sent_jobs.check()).values()))
        for pending in itertools.islice(self._unsent.values(), JOBS_PER_CHECK):
            needed.update(_stages(pending))
        if self._sent or self._unsent:
            needed |= self._unserved  # the jobs that wait for these may not be among those just checked
        queues = (await read_snapshot(self._connection, list(needed), brief=True)).stages if needed else {}
        self._unserved = {stage for stage in needed if queues[stage].unserved}
        if errors := await self._no_workers.overdue({stage: stage for stage in self._unserved}):
            await self._fail_unserved(errors)

    async def _fail_unserved(self, errors: dict[str, NoWorkers]) -> None:
        """Fail the calls that have waited too long, and whose job needs one of the stages in `errors`."""
        needed = {id: _stages(pending) for id, pending in self._unsent.items()}
        if self._reads_replies:  # the other callers return once their job is sent
            needed |= {id: _with_called([stage]) for id, stage in (await self._sent_jobs.check_all()).items()}
        created_by = time.monotonic() - (self._limits.worker_timeout or 0)
        for id, stages in needed.items():
            pending = self._unsent.get(id) or self._sent.get(id)
            error = next((errors[stage] for stage in stages if stage in errors), None)
            if error and pending and pending.created <= created_by:
                self._fail(id, NoWorkers(*error.args))


def _stages(pending: PendingJob) -> list[str]:
    return _with_called(stage for stage in pending.job.route.split(",") if stage)


def _with_called(stages: Iterable[str]) -> list[str]:
    """Return these stages, each with the one that it calls: an episode waits for generate workers too."""
    return [name for stage in stages for name in (stage, Stage.parse(stage).calls) if name]
