"""Saved progress for a role that must know that a record is in Redis before it goes on."""

import asyncio
from collections.abc import Awaitable, Callable

from pipeline.protocol.errors import PipelineError

_POLL_SECONDS = 0.05


class Journal:
    """A job's log of records. `records` is the whole log, with what earlier workers saved."""

    def __init__(self, saved: bytes = b"") -> None:
        self.records = bytearray(saved)
        self.is_held: Callable[[], bool] = lambda: True  # set by the worker loop
        self.reject: Callable[[PipelineError, bool], Awaitable[None]] | None = None  # likewise
        self._saved_bytes = len(saved)
        self._changed = asyncio.Condition()

    async def append(self, record: bytes) -> None:
        """Add a record, and return once it is saved. If the job is lost, this waits until it is cancelled."""
        self.records += record
        end = len(self.records)
        async with self._changed:
            self._changed.notify_all()
            await self._changed.wait_for(lambda: self._saved_bytes >= end)

    async def try_elsewhere(self, error: PipelineError, *, progressed: bool) -> None:
        """Leave what a user's code failed on to another worker, or to a later try if it is `Unavailable`.

        This returns only if no try is left. `progressed` says that this attempt saved a part of the job.
        """
        if self.reject:
            await self.reject(error, progressed)

    async def wait_until_held(self) -> None:
        """Return when no other worker can have the job, and so no other can have added to its log."""
        while not self.is_held():
            await asyncio.sleep(_POLL_SECONDS)

    async def wait_for_unsaved(self) -> None:
        """Return when there is something to save. For the worker loop."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._saved_bytes < len(self.records))

    async def confirm(self, saved_bytes: int) -> None:
        """Let the appends within the first `saved_bytes` return. For the worker loop."""
        async with self._changed:
            self._saved_bytes = saved_bytes
            self._changed.notify_all()
