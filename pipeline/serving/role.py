"""The interface between the worker loop and the work of one stage: a `Role`, and each job's context."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Generic

from pipeline.protocol.arrays import Message
from pipeline.protocol.codec import M
from pipeline.protocol.errors import PipelineError
from pipeline.protocol.images import ImageFiles
from pipeline.protocol.status import WorkerInfo

_POLL_SECONDS = 0.05


@dataclass(eq=False)
class JobContext:
    """One attempt at a job, as its role sees it. With the defaults it needs no queue, and saves nothing."""

    journal: bytearray = field(default_factory=bytearray)
    """The job's records, first those that earlier attempts saved."""
    image_files: ImageFiles = field(default_factory=dict)
    """The job's images, with those that this attempt and earlier ones gave to `keep_images`."""
    collect: Callable[[], bytes] | None = None
    """A role may set this to a source of new records. The worker then saves them now and then."""
    stream: str | None = None
    """A role may set this to a client's channel, which then gets each record once it is saved."""
    undone: str = ""
    """Why the role's result is no success. It then says nothing of any worker's health."""

    # These belong to the worker loop.
    saved_bytes: int = 0
    save: Callable[[], Awaitable[None]] | None = None
    reject: Callable[[PipelineError, bool], Awaitable[None]] | None = None
    hold_images: Callable[[ImageFiles], Awaitable[None]] | None = None
    is_held: Callable[[], bool] = lambda: True
    _saving: asyncio.Lock = field(default_factory=asyncio.Lock)
    _holding: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def keep_images(self, files: ImageFiles) -> None:
        """Add images to the job, and return once Redis has them. Only then may a record name them."""
        if files.keys() <= self.image_files.keys():
            return
        async with self._holding:  # the episodes of a group may bring the same image at once
            new = {hash: file for hash, file in files.items() if hash not in self.image_files}
            if new and self.hold_images:
                await self.hold_images(new)
            self.image_files.update(new)

    async def append(self, record: bytes) -> None:
        """Add a record, and return once it is saved. If the job is lost, this waits until it is cancelled."""
        self.journal += record
        end = len(self.journal)
        async with self._saving:  # records that come meanwhile go together
            while self.save and self.saved_bytes < end:
                await self.save()

    async def try_elsewhere(self, error: PipelineError, *, progressed: bool) -> None:
        """Leave what a user's code failed on to another worker, or to a later try if it is `Unavailable`.

        This returns only if no try is left. `progressed` says that this attempt saved a part of the job.
        """
        if self.reject:
            await self.reject(error, progressed)

    async def wait_until_held(self) -> None:
        """Return when no other worker can have the job, and so no other can have added to its journal."""
        while not self.is_held():
            await asyncio.sleep(_POLL_SECONDS)


class Role(ABC, Generic[M]):
    """Does the jobs of one stage. `Worker` deals with the queue, so a role never sees a lease."""

    stage: str  # `kind` or `kind:name`
    job_type: type[M]

    @property
    def version(self) -> int:
        """The policy version that it holds. Pacing admits new groups only to the current one."""
        return 0

    @abstractmethod
    def free_slots(self, held: int) -> int:
        """Return how many more jobs could start now, beside the `held` that are running."""

    def session_slots(self) -> int:
        """Return how many jobs of its own sessions it has room for, even if no other job could start now."""
        return 0

    @abstractmethod
    async def handle(self, job: M, context: JobContext) -> Message:
        """Do one job. Cancellation must free all that it used.

        A `PipelineError` fails the job, unless it is the worker's fault. That, or any other error, sends
        the job to another worker.
        """

    def batch_size(self, held: int) -> int:
        """Return how many sequences advance together now, or 0 if the speed should not be measured now."""
        return min(held, 1)

    async def run(self) -> None:
        """Do the role's background work. It never returns; if it raises, the worker dies."""
        await asyncio.Future()

    def report(self) -> WorkerInfo:
        """Return what the next heartbeat reports, and `status` shows."""
        return WorkerInfo()
