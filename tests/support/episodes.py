"""A generate worker for episodes, and a check on their processes."""

import asyncio

import psutil

from pipeline import WorkerError
from workers.engine.stub import StubEngine
from workers.roles.generate import Generate

AGENT = "tests.support.agents:by_name"


class Counting(Generate):
    """Counts the turns that it is asked for, and fails those of one token."""

    def __init__(self, step_seconds=0.0):
        super().__init__(StubEngine(step_seconds))
        self.turns = 0
        self.open = asyncio.Event()
        self.open.set()

    async def handle(self, job, context):
        self.turns += 1
        await self.open.wait()
        if job.sampling.max_tokens == 1:
            raise WorkerError("the device is lost")
        return await super().handle(job, context)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
