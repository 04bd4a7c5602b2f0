"""Keeps a generate worker's weights current: it fetches each announced version, and has it swapped in."""

import asyncio
import hashlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, NamedTuple

from pipeline.protocol.errors import BadWeights, Requeue, VersionUnavailable
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.tasks import first_of
from pipeline.streams.status import read_snapshot
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import PROMISE_SECONDS, Announcement, VersionRegistry
from workers.weights.failures import LoadFailures, MissingFile
from workers.weights.layout import Layout
from workers.weights.watchdog import Watchdog

if TYPE_CHECKING:
    from torch import Tensor, nn

    from workers.model.lora import Adapter


VERSION_TIMEOUT = 3600.0  # seconds that a job waits for its version while no new one is published
STALL_SECONDS = 5.0  # of silence, after which a read counts as a problem although it goes on

Swap = Callable[[dict[str, "Tensor"], set[str], int, "Adapter"], Awaitable[asyncio.Event | None]]
"""Loads a version into the engine. It gets all weights, the changed ones' names, the number and the adapter.

It may return an event, which is set once the engine can afford another swap.
"""


class Fetcher:
    """Gets versions through the host's copy, and knows which of their weights the engine has."""

    def __init__(self, layout: Layout, run_key: str) -> None:
        from workers.weights.host_copy import HostCopy  # imports torch

        self._layout = layout
        self._host_copy = HostCopy(run_key, sum(math.prod(shape) for _, shape in layout.weights))
        self._loaded_checksums: dict[str, str] = {}  # of the version that the engine holds
        self._watchdog = Watchdog()

    @property
    def silence(self) -> float:
        """The seconds for which the host's read that is under way has had nothing from the store."""
        return max(self._watchdog.silence, self._host_copy.others_silence)

    @asynccontextmanager
    async def fetch(
        self, latest: Callable[[], Announcement]
    ) -> AsyncIterator[tuple[dict[str, "Tensor"], set[str], "Adapter"]]:
        """Lend the latest version's weights, the names of those that the engine lacks, and its adapter.

        The engine must hold them if the block ends without an error.
        Raises `OSError` if the store is away or silent, and `BadWeights` if the version is at fault.
        """
        from workers.model.checkpoint.loading import TowerUpdate, Weights

        self._watchdog = Watchdog()
        progress = asyncio.create_task(self._show_progress())
        try:
            version, loan = await asyncio.to_thread(self._host_copy.read, latest, self._watchdog)
        finally:
            self._watchdog.abort()  # if cancelled, so that the thread does not hold up an exit
            progress.cancel()
        with loan:
            weights = Weights(await asyncio.to_thread(self._layout.fit, version.tensors))
            weights.digest = _digest(version.checksums)
            own_name, loaded = self._layout.own_name, self._loaded_checksums
            towers = await asyncio.to_thread(self._layout.fit_towers, version.tensors)
            key = _digest({name: one for name, one in version.checksums.items() if not own_name(name)})
            weights.towers = TowerUpdate(
                towers, key if towers else "", version.towers, self._layout.fit_tower_adapter(version.adapter)
            )
            changed = {own_name(name) for name, one in version.checksums.items() if loaded.get(name) != one}
            adapter = {own: lora for name, lora in version.adapter.items() if (own := own_name(name))}
            yield weights, weights.keys() & changed, adapter
            self._loaded_checksums = version.checksums

    def close(self) -> None:
        """Leave the host's copy."""
        self._host_copy.close()

    async def _show_progress(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            self._host_copy.show_progress(self._watchdog.silence)


def _digest(checksums: dict[str, str]) -> str:
    return hashlib.sha256(repr(sorted(checksums.items())).encode()).hexdigest()


class _Wait(NamedTuple):
    """The version that a job waits for, and since when."""

    version: int
    since: float


class WeightWatcher:
    """Follows the run's policy versions in the background, and lets jobs wait for the one that they need.

    It always loads the latest version, and so passes over those that come while the engine can afford no
    swap. A store that is away is tried again every second. A version that is damaged, or does not fit the
    model, is refused. In both cases the engine keeps its weights.
    """

    def __init__(
        self,
        connection: Connection,
        skeleton: "nn.Module | None",
        swap: Swap,
        server_dtype: Callable[[], str | None] = lambda: None,
    ) -> None:
        """`skeleton` is a module with the names and shapes of the engine's weights.

        Without one, as for the stub engine, the watcher follows the version numbers and reads no files.
        `server_dtype` gives the dtype of weights that a server holds, once that is known.
        """
        self._connection = connection
        self._versions = VersionRegistry(connection)
        self._swap = swap
        self._layout = None if skeleton is None else Layout.of(skeleton)
        self._server_dtype = server_dtype
        self._fetcher = Fetcher(self._layout, f"{connection.url} {connection.run}") if self._layout else None
        self._latest: Announcement | None = None
        self._polled = asyncio.Event()  # set at each new announcement, and at least once a second
        self._version = 0  # the one that the engine holds
        self._swapped_at = time.monotonic()
        self._joined = False  # whether the engine has ever held the run's latest version
        self._outpaced = False  # whether it cannot load a version while another worker holds a later one
        self._reading: Announcement | None = None
        self._waiters: dict[asyncio.Future[None], _Wait] = {}
        self._failures = LoadFailures()

    @property
    def caught_up(self) -> bool:
        """Whether the worker's weights are current enough for it to take jobs."""
        return self._joined and not self._outpaced

    def report(self) -> WorkerInfo:
        """Return the watcher's part of the worker's status."""
        info = WorkerInfo(reading=self._reading.base) if self._reading else WorkerInfo()
        if self._failures.refused:
            info.refused = self._failures.refused
        if problem := self._problem():
            info.problem = problem
            info.problem_kind = "weights_unavailable" if self._failures.is_damaged else "weight_store"
            if self._outpaced or (self._failures.refused and not self._joined):
                info.refusing = True
        elif self._waiters and not self._reading:
            lowest = min(wait.version for wait in self._waiters.values())
            info.problem = f"{len(self._waiters)} jobs wait for version {lowest}"
            info.problem_kind = "waiting"
        return info

    async def reach(self, version: int) -> bool:
        """Wait until the engine holds `version` or a later one. Returns whether it had to wait.

        Raises `Requeue` if only other workers can load the version, and `VersionUnavailable` if none can or
        it is never published.
        """
        if self._version >= version:
            return False
        waiter: asyncio.Future[None] = asyncio.Future()
        self._waiters[waiter] = _Wait(version, since=time.monotonic())
        try:
            await waiter
        finally:
            del self._waiters[waiter]
        return True

    async def run(self) -> None:
        """Follow the announcements until cancelled."""
        await self._share_layout()
        try:
            await first_of(self._watch(), self._follow(), self._keep_sharing_layout())
        finally:
            if self._fetcher:
                self._fetcher.close()

    async def _watch(self) -> None:
        """Poll for announcements. This never waits for the store, so it goes on while a read hangs."""
        while True:
            self._latest = await self._versions.announce(self._latest)  # restores it if Redis lost its data
            self._joined |= self._latest is None
            self._polled.set()
            await self._review()
            await self._versions.wait_beyond(self._latest.version if self._latest else 0)

    async def _follow(self) -> None:
        """Load the latest version whenever the engine lacks it and can afford a swap."""
        while True:
            await self._polled.wait()
            self._polled.clear()
            latest = self._latest
            if not latest or latest.version <= self._version or not self._failures.may_try(latest.version):
                continue
            next_swap_due = await self._load(latest)
            await self._review()
            if next_swap_due:
                await next_swap_due.wait()

    async def _share_layout(self) -> None:
        """Store the model's layout in Redis, so that a publisher refuses an update that would not fit."""
        if self._layout:
            self._layout.dtype = self._server_dtype() or self._layout.dtype
            await self._versions.share_layout(self._layout.model_dump_json())

    async def _keep_sharing_layout(self) -> None:
        """Renew the layout before its key expires, and as soon as an attached server has told its dtype."""
        while True:
            due, dtype = time.monotonic() + PROMISE_SECONDS / 3, self._server_dtype()
            while time.monotonic() < due and self._server_dtype() == dtype:
                await asyncio.sleep(0.1)
            await self._share_layout()

    async def _load(self, announcement: Announcement) -> asyncio.Event | None:
        """Fetch a version and swap it in, or record why that failed. Returns what the swap did."""

        def latest() -> Announcement:
            """Go on to a version that came meanwhile, which the host's copy may hold by now."""
            nonlocal announcement
            if self._latest and self._latest.version > announcement.version:
                announcement = self._latest
            return announcement

        self._reading = announcement
        try:
            async with AsyncExitStack() as loan:
                try:
                    weights, changed, adapter = (
                        await loan.enter_async_context(self._fetcher.fetch(latest))
                        if self._fetcher
                        else ({}, set(), {})
                    )
                except OSError as error:
                    self._failures.store_failed(announcement.version, error, others_can_read=self._outpaced)
                    return None
                next_swap_due = await self._swap(weights, changed, announcement.version, adapter)
        except BadWeights as error:  # any other error may have left the engine half changed, and is fatal
            if isinstance(error.__cause__, OSError) and not isinstance(error, MissingFile):  # a full disk
                self._failures.store_failed(
                    announcement.version, error.__cause__, others_can_read=self._outpaced
                )
            else:
                self._failures.version_failed(announcement.version, error)
            return None
        finally:
            self._reading = None
        self._version = announcement.version
        self._swapped_at = time.monotonic()
        self._joined = True
        self._outpaced = False
        self._failures = LoadFailures()
        await self._versions.wake_generators()
        return next_swap_due

    def _problem(self) -> str:
        """Say what keeps the engine from the latest version, if anything does."""
        silence = self._fetcher.silence if self._fetcher else 0.0
        if not self._failures.problem and self._reading and silence > STALL_SECONDS:
            return f"the weight store has been silent for {silence:.0f} s, on version {self._reading.version}"
        return self._failures.problem

    async def _review(self) -> None:
        """Decide whether to leave jobs to other workers, and what becomes of those that wait here."""
        peers = []
        if self._problem():
            snapshot = await read_snapshot(self._connection, ["generate"], brief=True)
            peers = [peer.info for peer in snapshot.stages["generate"].live]
        self._outpaced = bool(self._problem()) and any(
            (peer.version or 0) > self._version and not peer.refusing for peer in peers
        )
        refusal = await self._refusal(peers) if self._failures.refused and self._waiters and peers else None
        for waiter, (version, since) in self._waiters.items():
            if waiter.done():
                continue
            if version <= self._version:
                waiter.set_result(None)
            elif self._outpaced:
                waiter.set_exception(Requeue())
            elif refusal and version <= self._failures.refused:
                waiter.set_exception(refusal)
            elif time.monotonic() > max(since, self._swapped_at) + VERSION_TIMEOUT:
                waiter.set_exception(
                    VersionUnavailable(f"version {version} was not published in {VERSION_TIMEOUT:g} s")
                )

    async def _refusal(self, peers: list[WorkerInfo]) -> Exception | None:
        """Return the error for the jobs that need the refused version, or None if a later one is coming."""
        if await self._versions.current() != self._failures.refused:
            return None
        if all(peer.cannot_serve(self._failures.refused) for peer in peers):
            return VersionUnavailable(f"every generate worker {self._failures.problem}")
        return Requeue()
