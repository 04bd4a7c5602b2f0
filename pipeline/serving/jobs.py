"""The jobs that a worker is running: it starts each as a task, saves its progress, and ends it."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic

from pipeline.protocol import limits
from pipeline.protocol.arrays import Message
from pipeline.protocol.codec import M, decode_async, encode_async
from pipeline.protocol.errors import (
    EngineDied,
    ImageLost,
    ImagesRefused,
    InvalidRequest,
    PipelineError,
    RedisUnavailable,
    Requeue,
    TooLarge,
    Unavailable,
    UniformRewards,
    WorkerError,
)
from pipeline.protocol.messages import Group, failure_of
from pipeline.protocol.stages import is_group_stage
from pipeline.runtime.tasks import cancel
from pipeline.serving.activity import Activity
from pipeline.serving.health import Health
from pipeline.serving.history import HistoryWriter
from pipeline.serving.role import JobContext, Role
from pipeline.streams.images import ImageFetcher
from pipeline.streams.queue_consumer import Checkpoint, Delivery, QueueConsumer

log = logging.getLogger(__name__)

_USER_CODE_TRIES = 3  # proven workers that may fail a sample; one try can last an hour
_MAX_FETCH_SECONDS = 1.0  # for which a job's images may keep the worker from taking other jobs
_REFUSED = -2  # from save.lua, if Redis takes no value of that size


@dataclass(eq=False)
class RunningJob:
    """One attempt at a job: its task, and its role's context."""

    delivery: Delivery
    context: JobContext
    last_outage: float  # of Redis, when the job was last known to hold its images
    task: asyncio.Task[None] = field(init=False)
    decoded: asyncio.Event = field(default_factory=asyncio.Event)  # also set if the task ends first
    job: Message | None = None  # once it is decoded
    is_too_large: bool = False  # to save any more
    started_at: float = field(default_factory=time.monotonic)
    saved_at: float = field(default_factory=time.monotonic)


class _Unreadable(InvalidRequest):
    """A message does not validate here. Its producer checked it, so that may be of a newer release."""

    fault = "worker"


class _Rejected(Exception):
    """The job has gone back to the queue, so this attempt ends with no outcome."""


class RunningJobs(Generic[M]):
    """Runs deliveries through a role, and sends their outcomes to Redis while `send_outcomes` runs."""

    def __init__(
        self,
        queue: QueueConsumer,
        role: Role[M],
        health: Health,
        history: HistoryWriter,
        images: ImageFetcher,
    ) -> None:
        self.activity = Activity()
        self.job_ended = asyncio.Event()
        self._queue = queue
        self._role = role
        self._health = health
        self._history = history
        self._images = images
        self._running: dict[str, RunningJob] = {}  # by entry, the oldest first
        self._outcomes: asyncio.Queue[Delivery] = asyncio.Queue()

    def __len__(self) -> int:
        return len(self._running)

    def __iter__(self) -> Iterator[RunningJob]:
        return iter(list(self._running.values()))

    def start(self, delivery: Delivery) -> RunningJob:
        self.abort(delivery)  # an earlier attempt, if this worker lost the job and now has it again
        context = JobContext(bytearray(delivery.progress), saved_bytes=len(delivery.progress))
        running = RunningJob(delivery, context, self._queue.last_outage)
        context.save = partial(self._save_now, running)
        context.reject = partial(self._try_elsewhere, running)
        context.hold_images = partial(self._queue.add_images, delivery)
        context.is_held = partial(self._queue.surely_holds, delivery)
        running.task = asyncio.create_task(self._run(running))
        running.task.add_done_callback(lambda _: running.decoded.set())
        self._running[delivery.entry] = running
        return running

    def abort(self, delivery: Delivery) -> None:
        """Cancel a job, with no outcome."""
        if running := self._running.pop(delivery.entry, None):
            running.task.cancel()

    async def save(self, jobs: Iterable[RunningJob]) -> None:
        """Append what is new of these jobs to their saved progress."""
        checkpoints: dict[RunningJob, Checkpoint] = {}
        for running in jobs:
            running.saved_at = time.monotonic()
            context = running.context
            if context.image_files and running.last_outage != self._queue.last_outage:
                running.last_outage = self._queue.last_outage
                await self._queue.add_images(running.delivery, dict(context.image_files))
            if context.collect:
                context.journal += context.collect()
            running.is_too_large |= len(context.journal) > limits.PROGRESS_BYTES
            if not running.is_too_large and (records := bytes(context.journal[context.saved_bytes :])):
                checkpoints[running] = Checkpoint(
                    running.delivery, context.saved_bytes, records, context.stream
                )
                await asyncio.sleep(0)  # many jobs together take long enough to delay a heartbeat
        lengths = await self._queue.save(list(checkpoints.values()))
        for running, length in zip(checkpoints, lengths, strict=True):
            running.is_too_large |= length == _REFUSED
            if length >= 0:
                self.activity.saves += 1
                running.context.saved_bytes = length

    async def hand_over(self, jobs: Sequence[RunningJob]) -> None:
        """Stop these jobs, and leave them to the other workers with all their tokens."""
        for running in jobs:
            self.abort(running.delivery)
        await cancel(*(running.task for running in jobs))
        await self.save(jobs)
        await self._queue.hand_over([running.delivery for running in jobs])

    async def send_outcomes(self) -> None:
        """Send outcomes to Redis for ever, in batches of whatever is ready."""
        while True:
            outcomes = [await self._outcomes.get()]
            while not self._outcomes.empty():
                outcomes.append(self._outcomes.get_nowait())
            await self._history.keep_images()
            await self._queue.finish(outcomes)

    async def _run(self, running: RunningJob) -> None:
        """Run one job. Queue its outcome, or give it up if the role asks for that or is at fault."""
        delivery = running.delivery
        try:
            job = await self._decode(running)
            given_images = await self._fetch_images(running)
            running.decoded.set()
            result = await self._role.handle(job, running.context)
            added = await self._add_images(running, result, given_images)
            body = await encode_async(result)
            outcome = replace(delivery, body=body, message=running.context.undone, added_images=added)
            if not running.context.undone:
                self._health.record_success()
            self.activity.record(started_at=running.started_at, error=_error_of_all_samples(result))
            self._history.add(outcome, result)
            self._outcomes.put_nowait(outcome)
        except _Rejected:
            pass
        except Requeue as reason:
            with suppress(RedisUnavailable):
                await self.save([running])
                await self._queue.release(delivery, count_attempt=isinstance(reason, EngineDied))
            self._queue.drop(delivery)
        except (Exception, asyncio.CancelledError) as error:
            if running.task.cancelling():
                raise
            await self._fail(running, _as_pipeline_error(error, delivery))
        finally:
            running.context.save = running.context.reject = None  # a cycle would keep the job in memory
        if self._running.get(delivery.entry) is running:
            del self._running[delivery.entry]
        self.job_ended.set()

    async def _decode(self, running: RunningJob) -> M:
        try:
            job = running.job = await decode_async(running.delivery.body, self._role.job_type)
        except InvalidRequest as error:
            raise (_Unreadable(error) if type(error) is InvalidRequest else error) from None
        return job

    async def _fetch_images(self, running: RunningJob) -> set[str]:
        """Give a job and its context their images. Returns the hashes that the job's message names."""
        job = running.job
        if not isinstance(job, Group):
            return set()
        named, added = job.all_image_hashes, running.delivery.added_images
        if named or added:
            asyncio.get_running_loop().call_later(_MAX_FETCH_SECONDS, running.decoded.set)
            try:
                files = running.context.image_files = await self._images.fetch([*named, *added])
            except ImageLost:  # if the job is gone too, a heartbeat ends it, and no failure is recorded
                await asyncio.sleep(2 * self._queue.heartbeat_interval)
                raise
            job.image_files = {hash: files[hash] for hash in named}
        return set(named)

    async def _add_images(self, running: RunningJob, result: Message, given: set[str]) -> list[str]:
        """Make a job hold the new images of its result, and return their hashes."""
        if not isinstance(result, Group):
            return []
        if new := [hash for hash in result.all_image_hashes if hash not in given]:
            files = running.context.image_files | result.image_files
            await self._queue.add_images(running.delivery, {hash: files[hash] for hash in new})
        return new

    async def _save_now(self, running: RunningJob) -> None:
        """Save a job whose role waits for that. If it is too large, fail it, whatever the role would do."""
        context = running.context
        before = context.saved_bytes
        await self.save([running])
        if running.is_too_large:
            size = f"{len(context.journal):,} bytes; Redis takes at most {limits.PROGRESS_BYTES:,}"
            await self._fail(
                running, TooLarge(f"the job's saved progress has {size}, or its proto-max-bulk-len")
            )
            self.abort(running.delivery)
            await asyncio.Future()  # until the cancellation arrives
        if context.saved_bytes == before:  # the next heartbeat finds the job lost
            await asyncio.sleep(self._queue.heartbeat_interval)

    async def _fail(self, running: RunningJob, error: PipelineError) -> None:
        """Queue a job's failure, unless this worker is at fault and another may yet do the job."""
        # A split session cannot go on elsewhere. Its client opens a new one.
        may_move = error.fault == "worker" and is_group_stage(self._role.stage) and not running.context.undone
        if may_move and await self._reject(running, error):
            return
        outcome = replace(running.delivery, code=error.code, message=_message(error))
        failure = None if isinstance(error, UniformRewards) else f"{outcome.code}: {outcome.message}"
        self.activity.record(started_at=running.started_at, error=failure)
        self._history.add(outcome, running.job)
        self._outcomes.put_nowait(outcome)

    async def _try_elsewhere(self, running: RunningJob, error: PipelineError, progressed: bool) -> None:
        if await self._reject(running, error, in_user_code=True, progressed=progressed):
            raise _Rejected
        running.context.undone = _message(error)

    async def _reject(
        self,
        running: RunningJob,
        error: PipelineError,
        *,
        in_user_code: bool = False,
        progressed: bool = False,
    ) -> bool:
        """Give a job that failed here back to the queue. Returns False if it has no try left."""
        health = self._health
        proven = health.proven
        # Where bad samples are common, no worker would stay proven, and each sample would visit them all.
        is_bad_sample = in_user_code and (progressed or running.delivery.pinned)
        if isinstance(error, ImagesRefused):  # the worker is not sick, and others of its kind prove nothing
            proven = False
        else:
            health.record_failure(_message(error, 300), stays_proven=is_bad_sample)
        patience = None
        if isinstance(error, Unavailable):
            health.outage.record_error(_message(error, 300), held=len(self), progressed=progressed)
            patience = health.outage.patience
        try:
            return await self._queue.reject(
                running.delivery,
                max_proven=_USER_CODE_TRIES if in_user_code else self._queue.max_attempts,
                proven=proven,
                set_aside=health.set_aside,
                progressed=progressed,
                patience=patience,
            )
        except RedisUnavailable:
            self._queue.drop(running.delivery)  # the next heartbeat releases it
            return True


def _error_of_all_samples(result: Message) -> str | None:
    """Return a sample's error, if the result has no sample without one."""
    failure = failure_of(result) if isinstance(result, Group) else None
    return f"{failure.code}: {failure.message}" if failure else None


def _message(error: PipelineError, max_length: int = 2000) -> str:
    return str(error)[:max_length].encode(errors="replace").decode() or error.code


def _as_pipeline_error(error: BaseException, delivery: Delivery) -> PipelineError:
    """Return the error that a job fails with.

    Any error but a `PipelineError` is a bug. It is logged, and is the worker's fault.
    """
    if isinstance(error, PipelineError):
        return error
    log.error("job %r failed", delivery.id, exc_info=error)
    return WorkerError(f"{type(error).__name__}: {error}")
