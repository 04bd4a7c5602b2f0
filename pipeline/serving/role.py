"""What a worker does with its jobs."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any, Generic

from pipeline.protocol.codec import M
from pipeline.protocol.messages import Message


class NotHere(Exception):
    """Another worker should do this job. It goes back at no cost in attempts."""


class EngineDied(NotHere):
    """The job goes back too, but may be the cause, so the attempt counts."""


class Role(ABC, Generic[M]):
    stage: str
    job_type: type[M]

    @property
    def version(self) -> int:
        """The policy version that it holds."""
        return 0

    @abstractmethod
    def room(self, held: int) -> int:
        """How many more jobs could start now."""

    @abstractmethod
    async def handle(self, job: M) -> Message:
        """Do one job. A `PipelineError` fails it. Cancellation must free all that it used."""

    def progress(self, job: M) -> int:
        """How far `handle` has got. When this has grown, the job is saved for the next worker."""
        return 0

    async def run(self) -> None:
        """Background work. It never returns; if it raises, the worker dies."""
        await asyncio.Future()

    def report(self) -> dict[str, Any]:
        """What `status` shows."""
        return {}
