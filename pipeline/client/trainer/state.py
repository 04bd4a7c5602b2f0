"""What a trainer has had and committed, so that it gets each result once, also after a restart.

Redis can deliver a result again after a failover, and a restarted producer can submit a job again.

A checkpoint outranks what Redis remembers. Resuming commits the checkpoint's ids, and undoes the commits that
the trainer made after it.
"""

import hashlib
import uuid
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from pipeline.client.trainer.staleness import Lineage
from pipeline.protocol.errors import InvalidRequest, RedisUnavailable, explain
from pipeline.protocol.limits import REMEMBERED_IDS
from pipeline.streams import job_queue
from pipeline.streams.job_queue import JobQueue
from pipeline.streams.transport.connection import Connection

State = dict[str, Any]


class TrainerState(BaseModel):
    """The state of one rank, or of all ranks merged. Format 1 has only `consumed`."""

    format: Literal[1, 2]
    consumed: list[str]
    trainers: list[str] = []  # the names under which Redis records its commits; restarts keep them
    version: int | None = None  # the run's policy version at the checkpoint
    abandoned: list[tuple[int, int]] = []  # the first and last of each range of abandoned versions

    @classmethod
    def merge(cls, states: Sequence[State]) -> Self | None:
        """Check and merge what `state_dict()` gave the ranks. Returns None if there is no state."""
        try:
            ranks = [cls.model_validate(state) for state in states]
        except ValidationError as error:
            raise InvalidRequest(f"state: expected what `state_dict()` gave: {explain(error)}") from None
        if not ranks:
            return None
        return cls(
            format=2,
            consumed=list(dict.fromkeys(id for rank in ranks for id in rank.consumed)),
            trainers=sorted({name for rank in ranks for name in rank.trainers}),
            version=min((rank.version for rank in ranks if rank.version is not None), default=None),
            abandoned=sorted({span for rank in ranks for span in rank.abandoned}),
        )

    def digest(self) -> str:
        """Return a name for the checkpoint, which is the same on every rank that resumes from it."""
        ordered = self.model_copy(update={"consumed": sorted(self.consumed)})
        return hashlib.sha256(ordered.model_dump_json().encode()).hexdigest()


class ConsumedIds:
    """The ids of the results that were given to the trainer, committed or not."""

    def __init__(self, restored: Sequence[str] | None = None) -> None:
        """`restored` has the ids of a checkpoint, which count as committed."""
        # Once the trainer checkpoints, no id is evicted: the producer may start over after a restart.
        self.checkpointed = restored is not None
        self._restored = frozenset(restored or ())
        self._uncommitted: set[str] = set()
        self._committed = OrderedDict.fromkeys(restored or ())  # oldest first

    def __contains__(self, id: str) -> bool:
        return id in self._uncommitted or id in self._committed

    def is_committed(self, id: str) -> bool:
        return id in self._committed

    def uncommitted(self) -> list[str]:
        return list(self._uncommitted)

    def recently_committed(self) -> list[str]:
        """Return as many committed ids as Redis remembers, newest first."""
        return list(islice(reversed(self._committed), REMEMBERED_IDS))

    def add(self, ids: Iterable[str]) -> None:
        """Record that the trainer was given these."""
        self._uncommitted.update(ids)

    def mark_committed(self, ids: Sequence[str]) -> None:
        self._uncommitted.difference_update(ids)
        self._committed.update(dict.fromkeys(ids))
        while len(self._committed) > REMEMBERED_IDS and not self.checkpointed:
            self._committed.popitem(last=False)

    def checkpoint(self, *, with_restored: bool) -> list[str]:
        """Return the ids for the trainer's checkpoint: its own, and `with_restored` those it resumed with."""
        self.checkpointed = True
        committed = (id for id in self._committed if with_restored or id not in self._restored)
        return [*committed, *self._uncommitted]


class CommitLog:
    """The commits of one rank, from its start or from the checkpoint that it `resumed` from."""

    def __init__(self, connection: Connection, resumed: TrainerState | None = None) -> None:
        self.consumed = ConsumedIds(resumed.consumed if resumed else None)
        self.lineage = Lineage(resumed)
        self.checkpoint = resumed.digest() if resumed else None
        self._connection = connection
        self._jobs = JobQueue(connection)
        self._name = uuid.uuid4().hex
        self._trainers = resumed.trainers if resumed and resumed.trainers else [self._name]
        self._restored = resumed.consumed if resumed else []  # until they are committed in Redis
        self._lists_restored: bool | None = None  # until the ranks have agreed on it
        self._recommitted_at = connection.last_outage

    async def undo_later_commits(self) -> None:
        """Let the jobs that the trainer committed after its checkpoint run again."""
        assert self.checkpoint
        await job_queue.reset_keeper(self._connection, self.checkpoint)
        keep = set(self._restored)
        for trainer in self._trainers:
            await job_queue.undo_commits(self._connection, trainer, keep=keep)

    async def commit_restored(self) -> None:
        """Commit the checkpoint's ids, because the trainer may have died before it could."""
        await self._commit_in_redis(self._restored)
        self._restored = []

    async def commit(self, ids: Sequence[str]) -> None:
        await self._commit_in_redis(ids)
        self.consumed.mark_committed(ids)

    async def recommit_after_outage(self) -> None:
        """Repeat the commits that Redis may have lost, because another rank would not skip them."""
        outage = self._connection.last_outage
        if self._recommitted_at < outage:
            await self._commit_in_redis(self.consumed.recently_committed())
            self._recommitted_at = outage

    async def state(self, version: int) -> TrainerState:
        """Return the state for a checkpoint that is made while the run is at `version`.

        Every rank may have resumed with the ids of all. Only one lists those again, so that the states hold
        each id once. While Redis is away, every rank does.
        """
        if self.checkpoint and self._lists_restored is None:
            with suppress(RedisUnavailable):
                self._lists_restored = await job_queue.claim_keeper(
                    self._connection, self.checkpoint, self._name
                )
        resumed_at = self.lineage.resumed_at
        return TrainerState(
            format=2,
            consumed=self.consumed.checkpoint(with_restored=self._lists_restored is not False),
            trainers=self._trainers,
            version=version if resumed_at is None else resumed_at,
            abandoned=self.lineage.abandoned,
        )

    async def _commit_in_redis(self, ids: Sequence[str]) -> None:
        if self.consumed.checkpointed:  # or there is no checkpoint to go back to
            await job_queue.record_commits(self._connection, self._trainers[0], ids)
        await self._jobs.commit(ids)
