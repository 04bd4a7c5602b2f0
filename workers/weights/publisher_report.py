"""What a publisher tells its run: the version that it is writing, and what holds that up or made it fail.

The report is also a lease. A run has one publisher, and another takes its place only once it has gone silent.
"""

import asyncio
import time
from contextlib import suppress

from pipeline.protocol.errors import InvalidRequest, RedisUnavailable
from pipeline.protocol.status import PublisherInfo
from pipeline.runtime.child import unique_name
from pipeline.streams.versions import PublisherSnapshot, VersionRegistry

_SLOW_WRITE_SECONDS = 5.0  # from then on a write is shown in `status`
_CLAIM_POLL_SECONDS = 0.1


class PublisherReport:
    """One publisher's report. It starts with the first version, so a rank that never publishes has none."""

    def __init__(self, versions: VersionRegistry) -> None:
        self.promised = 0  # the version that paced workers wait for; 0 if none is being written
        self.store_error: str | None = None  # why the write is being tried again
        self.writing_since: float | None = None  # in `time.monotonic()`
        self.failure: PublisherInfo | None = None
        self._versions = versions
        self._name = unique_name()
        self._first_version = 0
        self._holds_run = False
        self._lock = asyncio.Lock()  # or a promise could overtake its withdrawal

    async def claim(self) -> None:
        """Become or remain the run's publisher. If there is another, wait to see whether it is alive."""
        first_seen = None
        while other := await self._send(claim=True):
            first_seen = first_seen or other
            if other != first_seen:
                raise InvalidRequest(
                    f"another publisher ({other.name}) is at work on this run; close it or use another run. "
                    "The ranks of one trainer publish from one process, or with `publish_collective`"
                )
            await asyncio.sleep(_CLAIM_POLL_SECONDS)

    async def send(self) -> None:
        """Send the report and renew the promise. Both lapse unless this is repeated."""
        await self._send(claim=False)

    async def fail(self, version: int, problem: str) -> None:
        """Tell the trainers that a version will not come, and then let the workers go on without it."""
        self.promised = 0
        self.failure = PublisherInfo(failed=version, problem=problem)
        with suppress(RedisUnavailable):
            await self.send()
            if self._holds_run:
                await self._versions.promise(0)

    async def withdraw(self) -> None:
        """Remove the report, and the promise of a version that is still unwritten."""
        with suppress(RedisUnavailable):
            if self._holds_run:
                if self.promised:
                    await self._versions.promise(0)
                await self._versions.leave(self._name)

    async def _send(self, *, claim: bool) -> PublisherSnapshot | None:
        """Report, or return the publisher that holds the run. Only a `claim` can begin to hold it."""
        async with self._lock:
            if not (claim or self._holds_run):
                return None
            self._first_version = self._first_version or self.promised
            info = self.failure or PublisherInfo(problem=self._problem())
            other = await self._versions.report(self._name, info, first_version=self._first_version)
            self._holds_run = not other
            if other:
                self._first_version = 0
            elif self.promised:
                await self._versions.promise(self.promised)
            return other

    def _problem(self) -> str | None:
        seconds = 0 if self.writing_since is None else time.monotonic() - self.writing_since
        if not self.store_error and seconds < _SLOW_WRITE_SECONDS:
            return None
        problem = f"has waited {seconds:.0f} s for the weight store"
        return f"{problem}: {self.store_error}" if self.store_error else problem
