"""Warns about a wait on a stage that has no live worker, and ends the wait after a timeout."""

import logging
import time

from pipeline.client.commands import advise_worker
from pipeline.protocol.errors import NoWorkers
from pipeline.streams.status import read_roster
from pipeline.streams.transport.connection import Connection

log = logging.getLogger(__name__)

_WARN_AFTER_SECONDS = 2.0


class NoWorkersTimer:
    """Times how long each waiter, such as a session, has been blocked on a stage without a live worker."""

    def __init__(self, connection: Connection, timeout: float | None) -> None:
        self._connection = connection
        self._timeout = timeout
        self._blocked_since: dict[str, float] = {}
        self._warned_stages: set[str] = set()

    async def overdue(self, blocked: dict[str, str]) -> dict[str, NoWorkers]:
        """Return an error for each waiter that has timed out. Call it periodically.

        `blocked` maps each waiter that is blocked now to its stage. The timer of any other waiter is reset.
        """
        now = time.monotonic()
        self._blocked_since = {waiter: self._blocked_since.get(waiter, now) for waiter in blocked}
        self._warned_stages &= set(blocked.values())
        errors = {}
        for waiter, stage in blocked.items():
            waited = now - self._blocked_since[waiter]
            if self._timeout is not None and waited >= self._timeout:
                errors[waiter] = NoWorkers(f"waited {waited:.0f} s: {await self._advice(stage)}")
            elif waited >= _WARN_AFTER_SECONDS and stage not in self._warned_stages:
                self._warned_stages.add(stage)
                log.warning("waiting: %s", await self._advice(stage))
        return errors

    async def _advice(self, stage: str) -> str:
        purpose, command = advise_worker(self._connection, stage, await read_roster(self._connection))
        return f"run {self._connection.run!r} has no live {stage} worker that serves. {purpose} `{command}`"
