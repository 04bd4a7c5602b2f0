"""One trainer's consumer of the result stream, which all ranks share.

It runs on a thread of its own. A training step blocks the trainer's event loop for longer than any lease,
and the batch must not move to another rank meanwhile. For the same reason, it decodes on yet another thread.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from pipeline.client.no_workers import NoWorkersTimer
from pipeline.client.trainer import staleness
from pipeline.client.trainer.clock import StepClock
from pipeline.client.trainer.staleness import BatchBuffer, BatchOptions, Outcome
from pipeline.client.trainer.state import CommitLog, TrainerState
from pipeline.protocol.codec import decode_outcome, run_by_size
from pipeline.protocol.errors import ImageLost, JobTimeout, RedisUnavailable, Stale, VersionUnavailable
from pipeline.protocol.messages import Failure, Group
from pipeline.protocol.stages import is_group_stage
from pipeline.protocol.status import TrainerInfo
from pipeline.runtime.tasks import cancel
from pipeline.streams.images import ImageFetcher
from pipeline.streams.queue_consumer import Delivery, QueueConsumer, keep_pacing, take_results
from pipeline.streams.status import RunSnapshot, read_snapshot
from pipeline.streams.transport.connection import RESULTS, Connection
from pipeline.streams.versions import PolicySnapshot, PublisherSnapshot, VersionRegistry

log = logging.getLogger(__name__)

_IDLE_WARNING_SECONDS = 10.0
_RESUBMIT_SECONDS = 5.0  # after an outage, how long producers may need to send lost jobs again
_REPUBLISH_SECONDS = 30.0  # after a step back, how long another rank may need to publish the restored weights
_MAX_REGENERATIONS = 8  # of one group; pacing needs one, unless versions come faster than full batches
_MAX_TAKE = 256  # results in one call
_IMAGE_CACHE_BYTES = 32 << 20


class Consumer:
    """Takes results for one trainer, holds them under a lease, and commits them."""

    def __init__(self, connection: Connection, lease: float, worker_timeout: float | None) -> None:
        self.version = 0  # the run's policy version, as last read
        self._connection = connection
        self._lease = lease
        self._worker_timeout = worker_timeout
        self._queue = QueueConsumer(connection, f"reply:{RESULTS}", lease)
        self._images = ImageFetcher(connection, _IMAGE_CACHE_BYTES)
        self._versions = VersionRegistry(connection)
        self._commits = CommitLog(connection)
        self._buffer = BatchBuffer()
        self._held: dict[str, Delivery] = {}  # by id: those in the buffer, and those given and not committed
        self._demand: int | None = None  # how many more groups pacing may start; None without pacing
        self._abandoned_version: int | None = None  # the run's, when a restarted trainer stepped back
        self._last_staleness: int | None = None
        self._regenerations: Counter[str] = Counter()  # by id, how often this consumer sent a group back
        self._regenerated = 0  # groups sent back since the last batch
        self._raised_failures: set[tuple[str, int]] = set()  # a publisher's name, and the version
        self._started = time.monotonic()
        self._clock = StepClock()
        self._fill_lock = asyncio.Lock()
        self._buffer_lock = asyncio.Lock()  # for the steps that go on when a caller stops waiting
        self._heartbeat: asyncio.Task[None] | None = None

    async def wait_for_batch(self, options: BatchOptions) -> bool:
        """Wait until `pop_batch` has a batch. Returns False if the run is empty and iteration should end."""
        self._heartbeat = self._heartbeat or asyncio.create_task(self._heartbeat_loop())
        with self._clock.waiting():
            return await self._wait_for_batch(options)

    async def _wait_for_batch(self, options: BatchOptions) -> bool:
        started = time.monotonic()
        async with self._fill_lock:
            await self._commits.commit_restored()
            await self._wait_for_restored_weights(options)
            while True:
                await self._fill_buffer(options, started)
                size = len(self._buffer)
                policy = await asyncio.shield(self._discard_stale_and_lost(options))
                self._check_publishers(policy.version, policy.publishers)
                if len(self._buffer) == size:
                    if not self._buffer:  # the other ranks may train on without this one
                        self._commits.lineage.settle()
                    return bool(self._buffer)

    async def pop_batch(self, options: BatchOptions) -> tuple[list[Outcome], int]:
        """Return the trainer's batch, and how many groups were regenerated since the last one.

        It is a separate step, so a caller who stops waiting loses nothing.
        """
        batch = self._buffer.pop_batch(options.groups)
        if not batch:
            return [], 0
        self._clock.record_batch()
        for id in batch:
            self._regenerations.pop(id, None)
        regenerated, self._regenerated = self._regenerated, 0
        self._commits.consumed.add(batch)
        self._commits.lineage.settle()
        self.version = max(self.version, staleness.newest_version(batch.values()))  # if Redis lost its data
        self._last_staleness = staleness.batch_staleness(batch.values(), self.version)
        return list(batch.values()), regenerated

    async def checkpoint(self) -> TrainerState:
        """Return the trainer's state. It does not wait for a Redis that is away."""
        version = self.version
        with suppress(RedisUnavailable):
            version = (await self._versions.policy(outage_timeout=0)).version
        return await self._commits.state(version)

    async def restore(self, state: TrainerState) -> None:
        """Go back to a checkpoint, unless it is the one that this consumer last resumed from."""
        commits = CommitLog(self._connection, state)
        if commits.checkpoint == self._commits.checkpoint:
            return
        async with self._buffer_lock:
            await commits.undo_later_commits()
            if self._held:  # before they are released, or another rank could be given the checkpoint's ids
                await commits.commit_restored()
            self._commits = commits
            for id in list(self._held):
                self._drop(id)
            if self._heartbeat:
                await self._renew()  # releases them, so that those after the checkpoint are delivered again
            elif commits.lineage.is_behind(policy := await self._read_policy()):
                self._abandoned_version = policy.version

    async def commit(self, ids: Sequence[str] | None = None) -> None:
        """Delete these results from Redis, or with None, all that the trainer was given."""
        consumed = self._commits.consumed
        # A batch from before a step back is no longer the trainer's to commit.
        await self._commit(consumed.uncommitted() if ids is None else [id for id in ids if id in consumed])

    async def close(self) -> None:
        """Release every uncommitted result to the other trainers."""
        if self._heartbeat:
            await cancel(self._heartbeat)
            with suppress(RedisUnavailable):
                await self._queue.leave()
        await self._connection.close()

    async def _wait_for_restored_weights(self, options: BatchOptions) -> None:
        """After a step back, wait until the abandoned weights are replaced. Raises if nobody does that."""
        must_wait = self._abandoned_version is not None and options.max_staleness is not None
        started = time.monotonic()
        while must_wait and (await self._read_policy()).version == self._abandoned_version:
            waited = time.monotonic() - started
            problem = (
                f"the checkpoint is of version {self._commits.lineage.resumed_at}, and the run still serves "
                f"version {self.version}; publish the restored weights before the first batch"
            )
            if waited >= _REPUBLISH_SECONDS:
                raise VersionUnavailable(problem)
            if options.timeout is not None and waited >= options.timeout:
                raise JobTimeout(problem)
            await self._versions.wait_beyond(self.version)
        self._abandoned_version = None

    async def _fill_buffer(self, options: BatchOptions, started: float) -> None:
        """Take results until the batch is full, the run is empty, or the timeout is over."""
        warned = False
        no_workers = NoWorkersTimer(self._connection, self._worker_timeout)
        while self._buffer.missing(options.groups) > 0:
            # Shielded, because a result that is held but not in the buffer would be stuck here.
            if await asyncio.shield(self._take(options)):
                continue
            snapshot = await read_snapshot(self._connection, brief=True)
            self._check_publishers(snapshot.version, snapshot.publishers)
            waited = time.monotonic() - started
            if self._run_is_empty(snapshot) and await self._no_recent_outage():
                if options.until_empty or len(self._buffer) >= options.groups:
                    return
                if waited > _IDLE_WARNING_SECONDS and not warned:
                    warned = True
                    missing = self._buffer.missing(options.groups)
                    log.warning("waiting: the batch needs %d more groups, and none is submitted", missing)
            if options.timeout is not None and waited >= options.timeout:
                if self._buffer:
                    return
                raise JobTimeout(f"no result came in {options.timeout:g} s")
            await _check_workers(snapshot, no_workers)
            if options.max_staleness is not None:
                staleness.check_version_loadable(snapshot)
            await self._queue.wait()

    def _run_is_empty(self, snapshot: RunSnapshot) -> bool:
        """True if no job is in flight, and no consumer that may be dead holds results.

        Another consumer counts as alive only if it has renewed its lease since this one started.
        """
        if snapshot.unconsumed:
            return False
        age = time.monotonic() - self._started
        for other in snapshot.results.consumers:
            since_heartbeat = other.info.lease - other.lease_left
            may_be_dead = other.lease_left <= 0 or since_heartbeat > age
            if other.name != self._queue.name and other.held and may_be_dead:
                return False
        return True

    async def _no_recent_outage(self) -> bool:
        """True if the last outage is so long ago that producers have resent any jobs that Redis lost."""
        await asyncio.shield(self._renew())
        return time.monotonic() - self._connection.last_outage > _RESUBMIT_SECONDS

    async def _take(self, options: BatchOptions) -> bool:
        """Move results from Redis to the buffer, without duplicates. Returns False if Redis had none."""
        async with self._buffer_lock:
            missing = self._buffer.missing(options.groups)
            if missing <= 0:  # the take of a caller who stopped waiting has filled it
                return True
            max_in_flight = staleness.max_in_flight(options, missing)
            taken = await take_results(self._queue, min(missing, _MAX_TAKE), max_in_flight=max_in_flight)
            self._demand = None if max_in_flight is None else max_in_flight - len(taken)
            for delivery in taken:
                self._hold(delivery)

            consumed = self._commits.consumed
            new = [delivery for delivery in taken if delivery.id not in consumed]
            for delivery, outcome in zip(new, await self._read(new), strict=True):
                if delivery.id in self._held:  # the lease may have been lost meanwhile
                    self._buffer.add(delivery.id, outcome)
            await self._commit([delivery.id for delivery in taken if consumed.is_committed(delivery.id)])
            if new and options.max_staleness is not None:
                await self._read_policy()
                await self._requeue_stale([delivery.id for delivery in new], options)
            return bool(taken)

    async def _read(self, deliveries: list[Delivery]) -> list[Outcome]:
        """Decode results, and fetch their images. If Redis stays away, the results are given back."""
        try:
            return [await self._with_images(outcome) for outcome in await _decode(deliveries)]
        except RedisUnavailable:
            for delivery in deliveries:
                self._drop(delivery.id)
            raise

    async def _with_images(self, outcome: Outcome) -> Outcome:
        if isinstance(outcome, Group) and (hashes := outcome.all_image_hashes):
            try:
                outcome.image_files = await self._images.fetch(hashes)
            except ImageLost as error:  # if the job is lost too, the renewal before the batch drops this
                return Failure(outcome.id, error.code, str(error), outcome.meta, outcome.prompt_columns())
        elif isinstance(outcome, Failure) and (hashes := outcome.prompt_columns.get("image_hashes", [])):
            with suppress(ImageLost):  # they are only saved with its prompt
                outcome.image_files.update(await self._images.fetch(hashes, wait=False))
        return outcome

    async def _discard_stale_and_lost(self, options: BatchOptions) -> PolicySnapshot:
        """Leave in the buffer only what is fresh, and held under a lease that was just renewed."""
        async with self._buffer_lock:
            policy = await self._read_policy()
            await self._requeue_stale(self._buffer.ids(), options)
            await self._renew()
            return policy

    async def _read_policy(self) -> PolicySnapshot:
        policy = await self._versions.policy()
        self.version = policy.version
        self._commits.lineage.update(policy)
        return policy

    def _check_publishers(self, version: int, publishers: list[PublisherSnapshot]) -> None:
        """Raise once for each version that was not published, unless the run's `version` has replaced it."""
        for name, _, info in publishers:
            if info.failed and info.failed > version and (name, info.failed) not in self._raised_failures:
                self._raised_failures.add((name, info.failed))
                raise VersionUnavailable(f"{info.problem}; the workers still serve version {version}")

    async def _requeue_stale(self, ids: list[str], options: BatchOptions) -> None:
        """Send back the stale ones among these groups, to be generated again or to return as dropped."""
        if options.max_staleness is None:
            return
        stale = []
        for id in ids:
            group = self._buffer.get(id)
            if not isinstance(group, Group):
                continue
            if reason := self._commits.lineage.why_stale(group, self.version, options.max_staleness):
                self._buffer.discard(id)
                regenerate = options.on_stale == "regenerate" and staleness.can_regenerate(group)
                if regenerate and self._regenerations[id] == _MAX_REGENERATIONS:
                    regenerate = False
                    reason += f", though it was generated again {_MAX_REGENERATIONS} times"
                job = staleness.restarted(self._held.pop(id), group, version=self.version)
                if regenerate:
                    self._regenerations[id] += 1
                    self._regenerated += 1
                stale.append(job if regenerate else replace(job, code=Stale.code, message=reason))
        if stale:
            await self._queue.finish(stale)

    async def _commit(self, ids: Sequence[str]) -> None:
        await self._commits.commit(ids)
        for id in ids:
            self._drop(id)

    def _hold(self, delivery: Delivery) -> None:
        """Keep track of a result, but not of its body: a trainer may hold any number between two commits."""
        if earlier := self._held.get(delivery.id):
            self._queue.drop(earlier)
        self._held[delivery.id] = self._queue.held[delivery.entry] = replace(delivery, body=b"")

    def _drop(self, id: str) -> None:
        self._buffer.discard(id)
        if delivery := self._held.pop(id, None):
            self._queue.drop(delivery)

    async def _heartbeat_loop(self) -> None:
        while True:
            with suppress(RedisUnavailable):
                if self._demand is not None:
                    await keep_pacing(
                        self._connection, self._queue.name, lease=self._lease, demand=self._demand
                    )
                await self._renew()
            await asyncio.sleep(self._queue.heartbeat_interval)

    async def _renew(self) -> None:
        """Renew the lease, and let go of the results that went to another consumer."""
        report = self._clock.report() | TrainerInfo(staleness=self._last_staleness)
        for lost in await self._queue.renew(report):
            held = self._held.get(lost.id)
            if held and held.entry == lost.entry:
                self._drop(lost.id)
        await self._commits.recommit_after_outage()


async def _decode(deliveries: list[Delivery]) -> list[Outcome]:
    def decode_all() -> list[Outcome]:
        return [decode_outcome(one.id, one.body, one.code, one.message) for one in deliveries]

    return await run_by_size(decode_all, num_bytes=sum(len(one.body) for one in deliveries))


async def _check_workers(snapshot: RunSnapshot, timer: NoWorkersTimer) -> None:
    """Raise `NoWorkers` once jobs have waited too long at a stage that no worker serves."""
    unserved = {
        stage: stage
        for stage, queue in snapshot.stages.items()
        if snapshot.unconsumed and queue.unserved and is_group_stage(stage)
    }
    for error in (await timer.overdue(unserved)).values():
        raise error
