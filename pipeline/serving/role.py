"""The interface between the worker loop and the work of one stage."""

import asyncio
from abc import ABC, abstractmethod
from typing import Generic

from pipeline.protocol.base import Message
from pipeline.protocol.codec import M
from pipeline.protocol.status import WorkerInfo
from pipeline.serving.context import JobContext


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
