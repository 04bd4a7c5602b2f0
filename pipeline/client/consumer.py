"""A trainer's hold on the shared result stream.

It lives on a thread of its own: a training step blocks the trainer's event loop for longer than any lease,
and its batch must not move to another rank meanwhile.
"""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from pipeline.client.absence import Absence
from pipeline.protocol.codec import decode_outcome
from pipeline.protocol.errors import JobTimeout, RedisUnavailable
from pipeline.protocol.limits import REMEMBERED_IDS
from pipeline.protocol.messages import Failure, Group
from pipeline.protocol.tasks import cancel
from pipeline.streams.connection import RESULTS, Connection
from pipeline.streams.lease import Delivery, Lease
from pipeline.streams.ledger import Ledger
from pipeline.streams.survey import Survey, survey

log = logging.getLogger(__name__)

_IDLE_NOTICE = 10.0


@dataclass(frozen=True)
class Demand:
    """The arguments of `Pipeline.results`."""

    groups: int
    timeout: float | None
    until_empty: bool


class Consumer:
    def __init__(self, connection: Connection, lease: float, worker_timeout: float | None) -> None:
        self._connection, self._worker_timeout = connection, worker_timeout
        self._lease = Lease(connection, f"reply:{RESULTS}", lease)
        self._ledger = Ledger(connection)
        self._gathered: dict[str, Group | Failure] = {}  # taken, and not yet given to the trainer
        self._uncommitted: set[str] = set()
        self._committed: OrderedDict[str, None] = OrderedDict()
        self._started = time.monotonic()
        self._gathering = asyncio.Lock()
        self._renewals: asyncio.Task[None] | None = None

    async def gather(self, demand: Demand) -> bool:
        """True when a batch is ready for `hand_over`; False when the run is empty and that is the end."""
        self._renewals = self._renewals or asyncio.create_task(self._renew())
        async with self._gathering:
            await self._gather(demand)
            return bool(self._gathered)

    async def hand_over(self, demand: Demand) -> list[Group | Failure]:
        """Apart from `gather`, so that a caller who stops waiting loses nothing."""
        batch, groups = [], 0
        for id, outcome in list(self._gathered.items()):
            groups += isinstance(outcome, Group)
            if groups <= demand.groups or isinstance(outcome, Failure):
                batch.append(self._gathered.pop(id))
                self._uncommitted.add(id)
        return batch

    async def commit(self, ids: Sequence[str]) -> None:
        await self._ledger.commit(ids)
        ended = set(ids)
        self._uncommitted -= ended
        self._committed.update(dict.fromkeys(ids))
        while len(self._committed) > REMEMBERED_IDS:
            self._committed.popitem(last=False)
        for delivery in [held for held in self._lease.held.values() if held.id in ended]:
            self._lease.drop(delivery)

    async def close(self) -> None:
        if self._renewals:
            await cancel(self._renewals)
            with suppress(RedisUnavailable):
                await self._lease.leave()
        await self._connection.close()

    async def _gather(self, demand: Demand) -> None:
        began, said = time.monotonic(), False
        absence = Absence(self._connection.run, self._worker_timeout)
        while (missing := self._missing(demand)) > 0:
            if await self._take(missing):
                continue
            state = await survey(self._connection)
            waited = time.monotonic() - began
            if self._nothing_comes(state):
                if demand.until_empty or len(self._gathered) >= demand.groups:
                    return
                if waited > _IDLE_NOTICE and not said:
                    said = True
                    log.warning("waiting: the batch needs %d more groups, and none is submitted", missing)
            if demand.timeout is not None and waited >= demand.timeout:
                if self._gathered:
                    return
                raise JobTimeout(f"no result came in {demand.timeout:g} s")
            unserved = {name: name for name, queue in state.stages.items() if queue.length and not queue.live}
            for error in absence.overdue(unserved if state.unconsumed else {}).values():
                raise error
            await self._lease.wait()

    def _missing(self, demand: Demand) -> int:
        groups = sum(isinstance(outcome, Group) for outcome in self._gathered.values())
        failures = len(self._gathered) - groups
        # A run in which everything fails must still come to the trainer's notice.
        return 0 if failures >= max(demand.groups, 16) else demand.groups - groups

    def _nothing_comes(self, state: Survey) -> bool:
        """Another holder's results may yet come here, unless it has shown life since this one started."""
        age = time.monotonic() - self._started
        return not state.unconsumed and not any(
            holder.held and (holder.lease_left <= 0 or holder.info.get("lease", 0) - holder.lease_left > age)
            for holder in state.results.holders
            if holder.name != self._lease.name
        )

    async def _take(self, most: int) -> bool:
        # Shielded, because results that are held but were never gathered would be stuck with this consumer.
        return await asyncio.shield(self._take_now(min(most, 256)))

    async def _take_now(self, most: int) -> bool:
        taken = await self._lease.take(most)
        for delivery in taken:
            self._admit(delivery)
        await self.commit([delivery.id for delivery in taken if delivery.id in self._committed])
        return bool(taken)

    def _admit(self, delivery: Delivery) -> None:
        """After a failover, Redis can deliver again what this trainer already has."""
        if delivery.id not in self._uncommitted and delivery.id not in self._committed:
            outcome = decode_outcome(delivery.id, delivery.body, delivery.code, delivery.message)
            self._gathered[delivery.id] = outcome

    async def _renew(self) -> None:
        while True:
            with suppress(RedisUnavailable):
                for lost in await self._lease.renew({}):
                    self._gathered.pop(lost.id, None)
            await asyncio.sleep(self._lease.interval)
