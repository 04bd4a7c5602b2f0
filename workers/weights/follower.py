"""The generate worker's side: fetch each announced version in the background, and hand it to the engine."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from pipeline.protocol.errors import VersionUnavailable
from pipeline.protocol.tasks import first_of
from pipeline.serving.role import NotHere
from pipeline.streams.connection import Connection
from pipeline.streams.policy import PROMISE_SECONDS, Announcement, Policy
from pipeline.streams.survey import survey
from workers.weights.layout import Layout

log = logging.getLogger(__name__)

PATIENCE = 600.0  # seconds that a job waits for a version that nobody is publishing
_RETRY_SECONDS = 5.0
_MOST_WAITING = 64

Swap = Callable[[dict[str, Any], set[str], int], Awaitable[None]]


class Follower:
    def __init__(self, connection: Connection, skeleton: Any, swap: Swap) -> None:
        """Without a `skeleton` (the stub engine), it follows the numbers and reads no files."""
        self._connection, self._policy, self._swap = connection, Policy(connection), swap
        self._layout = None if skeleton is None else Layout.of(skeleton)
        self._held: Any = None
        self._version, self._caught_up, self._waiting = 0, False, 0
        self._reading: Announcement | None = None
        self._refused, self._problem = 0, ""
        self._swapped = asyncio.Event()

    def has_room(self) -> bool:
        return self._caught_up and self._waiting < (1 if self._reading else _MOST_WAITING)

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = {"reading": self._reading.base} if self._reading else {}
        if self._refused:
            report |= {"refused": self._refused, "problem": self._problem, "refusing": not self._caught_up}
        return report

    async def reach(self, version: int) -> None:
        """Wait until the engine holds `version` or a later one."""
        deadline = time.monotonic() + PATIENCE
        self._waiting += 1
        try:
            while self._version < version:
                if self._refused >= version and await self._policy.current() == self._refused:
                    await self._give_up()
                if time.monotonic() > deadline and not self._reading:
                    raise VersionUnavailable(f"version {version} was not published within {PATIENCE:g} s")
                await first_of(self._swapped.wait(), asyncio.sleep(0.5))
        finally:
            self._waiting -= 1

    async def run(self) -> None:
        if self._layout:
            await self._policy.share_layout(self._layout.model_dump_json())
        await first_of(self._follow(), self._advertise())

    async def _follow(self) -> None:
        latest, retry_at, pause = None, 0.0, _RETRY_SECONDS
        while True:
            latest = await self._policy.announce(latest)
            number = latest.version if latest else 0
            if latest and number > self._version and (number != self._refused or time.monotonic() > retry_at):
                pause = min(2 * pause, 300) if number == self._refused else _RETRY_SECONDS
                await self._adopt(latest)
                retry_at = time.monotonic() + pause
            self._caught_up |= self._version >= number
            await self._policy.wait_beyond(number)

    async def _advertise(self) -> None:
        """With the layout, a publisher refuses an update that cannot fit before it becomes a version."""
        while True:
            await asyncio.sleep(PROMISE_SECONDS / 3)
            if self._layout:
                await self._policy.share_layout(self._layout.model_dump_json())

    async def _adopt(self, announcement: Announcement) -> None:
        number, self._reading = announcement.version, announcement
        try:
            weights, changed = (
                await asyncio.to_thread(self._read, announcement) if self._layout else ({}, set())
            )
        except Exception as error:
            self._refused, self._problem = (
                number,
                f"refused version {number}: {type(error).__name__}: {error}"[:500],
            )
            log.error("%s", self._problem)
            return
        finally:
            self._reading = None
        await self._swap(weights, changed, number)
        self._version, self._refused = number, 0
        self._swapped.set()
        self._swapped = asyncio.Event()
        await self._policy.wake_generators()

    def _read(self, announcement: Announcement) -> tuple[dict[str, Any], set[str]]:
        from workers.weights import store

        assert self._layout
        held = self._held or store.Version()
        version = store.read(announcement, held)
        self._layout.check(version.tensors)
        self._held = version
        return version.tensors, version.changed_since(held)

    async def _give_up(self) -> None:
        peers = (await survey(self._connection)).stages["generate"].live
        if all(peer.info.get("refused") == self._refused for peer in peers):
            raise VersionUnavailable(f"every generate worker {self._problem}")
        raise NotHere
