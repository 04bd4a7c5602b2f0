"""The consumer's side of the queue, for workers and trainers: take jobs, renew the lease, and finish.

Pacing starts a group only if a trainer will use it before it is too stale. New jobs for the trainers wait in
a paced stage's backlog. Each time that a trainer takes results, it says how many groups may be in flight for
it. Each time that a worker takes jobs, it admits as many from the backlog as those limits allow. Both happen
inside the take's own script, so they are atomic and cost no round trip.

Pacing belongs to the trainers that asked for it. It outlasts them, so that a restart starts no stale work,
and ends only when they are gone and a consumer without a staleness bound has to wait.
"""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.protocol.images import ImageFiles
from pipeline.protocol.status import ConsumerInfo, WorkerInfo
from pipeline.runtime.child import unique_name
from pipeline.streams.images import split_hashes, store_images
from pipeline.streams.transport.connection import RESULTS, Connection, Script, bounded, load_script, text

_REGISTER = load_script("register")
_TAKE_UNPACED = load_script("affinity", "take", "take_unpaced")
_TAKE_OWN = load_script("affinity", "take", "take_own")
_RENEW = load_script("renew")
_FINISH = load_script("finish")
_VERIFY = load_script("verify")
_HELD = load_script("held")
_SAVE = load_script("save")
_ADD_IMAGES = load_script("add_images")
_RELEASE = load_script("release")
_REJECT = load_script("reject")
_LEAVE = load_script("leave")

_SLOW_CALL_SECONDS = 3.0  # a script that takes longer, and longer than a lease, is reported as an outage
_ALONE_FROM = 3  # from this attempt on a job runs alone, so that a poison job fails no other job with it

_TAKE_PACED = load_script("affinity", "take", "pacing", "take_paced")
_TAKE_RESULTS = load_script("affinity", "take", "pacing", "take_results")
_KEEP_PACING = load_script("pacing", "keep_pacing")
_PACED_VERSION = load_script("paced_version")

_SPEEDS = load_script("pacing", "speeds")


@dataclass(frozen=True, eq=False)
class Delivery:
    """One attempt at one job."""

    entry: str  # its id on the stream
    attempt: int
    id: str
    reply: str  # the stream that its outcome goes to
    route: str  # the stages after this one, with commas between them
    body: bytes
    code: str  # empty unless the job has failed
    message: str
    progress: bytes  # the records that earlier attempts saved
    alone: bool  # it may have killed earlier workers, so nothing may run beside it
    pinned: bool  # it has moved often, or other workers have failed it, so it is not handed over
    added_images: Sequence[str] = ()  # hashes: those that `progress` may name, or in an outcome, its new ones


class Checkpoint(NamedTuple):
    """Progress records to append to those that are saved for a job."""

    delivery: Delivery
    offset: int  # how many bytes are saved already
    records: bytes
    channel: str | None  # of the client that streams the job


class Conflict(NamedTuple):
    """A live worker of the same stage, and a field of `WorkerInfo` in which it differs."""

    peer: str
    info: WorkerInfo
    field: str


class QueueConsumer:
    """One consumer of one stream. A single lease covers all the jobs that it holds.

    `held` decides what the consumer is working on: the next renewal releases every other job.
    """

    def __init__(self, connection: Connection, stream: str, lease: float, max_attempts: int = 0) -> None:
        """`lease` is in seconds. A job is dead-lettered after `max_attempts`, unless that is 0."""
        self.name = unique_name()
        self.held: dict[str, Delivery] = {}  # by entry
        self.heartbeat_interval = min(lease / 4, 1.0)  # also how soon a worker learns of a cancellation
        self.refuted = 0  # how many jobs that it rejected were then completed by another worker
        self.max_attempts = max_attempts
        self.registered = False  # whether Redis has had a heartbeat from it
        self._connection = connection
        self._stream = stream
        self._lease = lease
        self._lease_ms = round(lease * 1000)
        self._held_until = time.monotonic() + lease  # before this, no other consumer can reclaim from `held`
        # A reconciliation that overtook a take would release the jobs that the take is bringing.
        self._held_lock = asyncio.Lock()
        self._renew_lock = asyncio.Lock()
        self._reconciled_outage = connection.last_outage

    @property
    def last_outage(self) -> float:
        """When Redis was last away, and so may have lost writes."""
        return self._connection.last_outage

    async def register(self, info: WorkerInfo, must_match: Iterable[str]) -> Conflict | None:
        """Register this worker, unless a live peer differs in a field of `must_match`. Returns that peer."""
        conflict = await self.call(_REGISTER, self._lease_ms, self._encode_info(info), *must_match)
        if conflict:
            peer, peer_info, field = conflict
            return Conflict(text(peer), WorkerInfo.model_validate_json(peer_info), text(field))
        self.registered = True
        return None

    async def take(self, max_jobs: int) -> list[Delivery]:
        """Take up to `max_jobs` without waiting: first those whose lease has expired, then new ones."""
        return await self.take_with(_TAKE_UNPACED, max_jobs)

    async def take_own(self, max_jobs: int) -> list[Delivery]:
        """Take only jobs that wait for this consumer, because it took their session's last one."""
        return await self.take_with(_TAKE_OWN, max_jobs)

    async def take_with(self, script: Script, max_jobs: int, *extra: str | int) -> list[Delivery]:
        """Take jobs with a script that builds on `take.lua`, and that has `extra` arguments of its own."""
        async with self._held_lock:
            # Leases age while Redis is down, so after an outage the others get one lease to renew theirs.
            reclaim_expired = time.monotonic() - self._connection.last_outage > self._lease
            arguments = self._lease_ms, max_jobs, self.max_attempts, _ALONE_FROM, int(reclaim_expired)
            taken = [_parse_delivery(row) for row in await self.call(script, *arguments, *extra)]
            self.held.update((delivery.entry, delivery) for delivery in taken)
            return taken

    async def wait(self) -> None:
        """Return when there may be something to take, and after one heartbeat interval at the latest."""
        key = f"{self._connection.prefix}bell:{self._stream}"
        keys = [f"{key}:for:{self.name}", key]
        await self._connection.retry(lambda: self._connection.redis.blpop(keys, self.heartbeat_interval))

    async def renew(self, info: ConsumerInfo) -> list[Delivery]:
        """Renew the lease. Returns the jobs that were cancelled or reclaimed, and drops them from `held`."""
        async with self._renew_lock:
            expected = len(self.held)
            lease_end = time.monotonic() + self._lease
            arguments = self._lease_ms, self._encode_info(info), int(self.registered)
            was_known, count, self.refuted = await self.call(_RENEW, *arguments)
            if self.registered and not was_known:  # a restart can be too quick for any command to fail
                self._connection.last_outage = time.monotonic()
            self.registered = True

            outage = self._connection.last_outage
            in_step = count == expected == len(self.held) and outage == self._reconciled_outage
            # The count does not show a job whose awaiting client has vanished. Trainers hold no such jobs.
            if in_step and (not self.held or self._stream == f"reply:{RESULTS}"):
                self._held_until = lease_end
                return []
            if not await self._lock_held_briefly():
                return []
            try:
                lost = await self._find_lost()
                if not in_step or lost:
                    await self._release_unlisted(lost)
            finally:
                self._held_lock.release()
            self._reconciled_outage = outage
            self._held_until = lease_end
            return [delivery for delivery in lost if self.drop(delivery)]

    async def finish(self, outcomes: Sequence[Delivery]) -> None:
        """Forward each job with its new `body`, or fail it with its `code` and `message`."""
        rows = [
            (
                job.entry,
                job.attempt,
                job.reply,
                job.id,
                job.route,
                job.body,
                job.code,
                job.message,
                ",".join(job.added_images),
            )
            for job in outcomes
        ]
        await self._call_in_batches(_FINISH, rows)
        for outcome in outcomes:
            self.drop(outcome)

    async def save(self, checkpoints: Sequence[Checkpoint]) -> list[int]:
        """Append to jobs' progress. Returns how many bytes are saved for each, or a negative code."""
        rows = [
            (one.delivery.entry, one.delivery.attempt, one.offset, one.records, one.channel or "")
            for one in checkpoints
        ]
        return await self._call_in_batches(_SAVE, rows)

    async def add_images(self, delivery: Delivery, files: ImageFiles) -> None:
        """Make a held job hold these images too. Only those that Redis lacks are sent."""
        job = delivery.entry, delivery.attempt, delivery.reply, delivery.id
        while missing := await self.call(_ADD_IMAGES, *job, ",".join(files)):
            await store_images(self._connection, files, missing)

    async def release(self, delivery: Delivery, *, count_attempt: bool) -> None:
        """Let any consumer take a job."""
        await self._release([(delivery.entry, delivery.attempt)], count_attempt=count_attempt)
        self.drop(delivery)

    async def hand_over(self, deliveries: Sequence[Delivery]) -> None:
        """Leave jobs to the other workers. This one takes them back only if they do not."""
        await self._release([(job.entry, job.attempt) for job in deliveries], hand_over=True)
        for delivery in deliveries:
            self.drop(delivery)

    async def reject(
        self,
        delivery: Delivery,
        *,
        max_proven: int,
        proven: bool,
        set_aside: bool,
        progressed: bool,
        patience: float | None,
    ) -> bool:
        """Send a job that this worker failed to the others. Returns False, and keeps it, if it should fail.

        It should once every worker has failed it, or `max_proven` that are `proven` by their last job. A
        job whose service is away first waits for `patience` seconds, which start anew if it has `progressed`.
        """
        flags = int(proven), int(set_aside), int(progressed)
        patience_ms = "" if patience is None else round(1000 * patience)
        if await self.call(_REJECT, delivery.entry, delivery.attempt, max_proven, *flags, patience_ms):
            return False
        self.drop(delivery)
        return True

    def surely_holds(self, delivery: Delivery) -> bool:
        """True if this attempt is held, under a lease that cannot have expired. It does not ask Redis."""
        return self.held.get(delivery.entry) is delivery and time.monotonic() < self._held_until

    def drop(self, delivery: Delivery) -> bool:
        """Remove this attempt from `held`. Returns whether it was there."""
        held = self.held.get(delivery.entry)
        if held is None or held.attempt != delivery.attempt:
            return False
        del self.held[delivery.entry]
        return True

    async def leave(self) -> None:
        """Release every job at once, with no attempt counted, and end the lease."""
        self.held.clear()
        while await self._connection.call(_LEAVE, self._stream, self.name, outage_timeout=1):
            pass

    async def call(self, script: Script, *args: Any) -> Any:
        """Run a script whose first arguments are the stream and the consumer."""
        started = time.monotonic()
        reply = await self._connection.call(script, self._stream, self.name, *args)
        if time.monotonic() - started > max(self._lease, _SLOW_CALL_SECONDS):
            self._connection.last_error = time.monotonic()
        return reply

    async def _call_in_batches(
        self, script: Script, rows: Iterable[Sequence[str | bytes | int]], *head: int
    ) -> list[Any]:
        """Run a script on bounded batches of rows, each behind `head`, and join the lists that it returns."""
        replies: list[Any] = []
        for batch in bounded(rows):
            replies += await self.call(script, *head, *(field for row in batch for field in row)) or []
        return replies

    async def _lock_held_briefly(self) -> bool:
        """Acquire `_held_lock`, unless a take over a slow link has it: the next heartbeat must not wait."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self.heartbeat_interval / 2):
                return await self._held_lock.acquire()
        return False

    async def _find_lost(self) -> list[Delivery]:
        held = dict(self.held)
        rows = ((job.entry, job.attempt, job.reply, job.id) for job in held.values())
        return [held[text(entry)] for entry in await self._call_in_batches(_VERIFY, rows)]

    async def _release_unlisted(self, lost: Iterable[Delivery]) -> None:
        """Release what only Redis says this consumer holds: it let those jobs go, or never got the reply."""
        listed = self.held.keys() - {delivery.entry for delivery in lost}
        start = b"-"
        while page := await self.call(_HELD, start):
            await self._release((row[0], row[3]) for row in page if text(row[0]) not in listed)
            start = b"(" + page[-1][0]

    async def _release(
        self, attempts: Iterable[tuple[str, int]], *, count_attempt: bool = False, hand_over: bool = False
    ) -> None:
        await self._call_in_batches(_RELEASE, attempts, int(count_attempt), int(hand_over))

    def _encode_info(self, info: ConsumerInfo) -> str:
        own = ConsumerInfo(lease=self._lease)
        if self._connection.last_error is not None:
            own.outage_seconds = round(time.monotonic() - self._connection.last_error, 1)
        return (info | own).model_dump_json(exclude_unset=True)


def _parse_delivery(row: list[Any]) -> Delivery:
    entry, attempt, id, reply, route, body, code, message, progress, alone, pinned, *added_images = row
    return Delivery(
        entry=text(entry),
        attempt=attempt,
        id=text(id),
        reply=text(reply),
        route=text(route),
        body=body,
        code=text(code),
        message=text(message),
        progress=progress,
        alone=bool(alone),
        pinned=bool(pinned),
        added_images=split_hashes(*added_images) if added_images else (),
    )


async def take_paced(worker: QueueConsumer, max_jobs: int, *, version: int) -> list[Delivery]:
    """Take jobs of a paced stage, for a worker that holds the policy `version`."""
    return await worker.take_with(_TAKE_PACED, max_jobs, version, int(worker.registered))


async def take_results(trainer: QueueConsumer, max_jobs: int, *, max_in_flight: int | None) -> list[Delivery]:
    """Take results, and allow `max_in_flight` groups, these included. None asks for no pacing."""
    return await trainer.take_with(_TAKE_RESULTS, max_jobs, "" if max_in_flight is None else max_in_flight)


async def keep_pacing(connection: Connection, trainer: str, *, lease: float, demand: int) -> None:
    """Keep pacing on for `lease` seconds more. `demand` is how many groups the trainer still allows."""
    await connection.call(_KEEP_PACING, trainer, round(lease * 1000), demand)


async def paced_version(connection: Connection) -> int:
    """Return the version on which pacing starts groups now, or 0 if the run is not paced."""
    version: int = await connection.call(_PACED_VERSION)
    return version


class Speed(NamedTuple):
    """How fast a worker is while it is busy. Both figures rise with the size of its batch."""

    tokens_per_second: float
    step_seconds: float  # the time between two tokens of one sequence


UNMEASURED = Speed(0.0, 0.0)  # of an idle worker that has not worked long enough to know


class Peers(NamedTuple):
    """The other workers of a stage, and its queue."""

    fastest: list[Speed]
    any_unmeasured: bool
    waiting: int  # jobs that could start now
    held: int  # jobs that the others hold
    need_help: bool  # a job waits that all the faster ones have failed


async def exchange_speeds(worker: QueueConsumer, speed: Speed | None) -> Peers:
    """Store this worker's speed, or None if nobody should hand jobs to it, and read its peers'."""
    figures = map(repr, speed) if speed else ("", "")
    fastest, unmeasured, waiting, held, need_help = await worker.call(_SPEEDS, *figures)
    speeds = [Speed(float(rate), float(step)) for rate, step in fastest]
    return Peers(speeds, bool(unmeasured), waiting, held, bool(need_help))
