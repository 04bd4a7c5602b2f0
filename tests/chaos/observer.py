"""Reads a chaos run's diagnosis from outside, as `rollstream status` does."""

import asyncio
from contextlib import asynccontextmanager

from pipeline.client.admin import run_status
from pipeline.client.diagnosis import unreachable
from pipeline.protocol.errors import RedisUnavailable
from pipeline.streams.transport.connection import Connection
from tests.chaos.workload import RUN


class Observer:
    """Polls the diagnosis while it is `watching`."""

    def __init__(self, url):
        self.problems = []  # the latest ones
        self.named = {}  # by kind, the first text
        self._url = url

    @asynccontextmanager
    async def watching(self):
        async with asyncio.TaskGroup() as tasks:
            polling = tasks.create_task(self._poll())
            yield self
            polling.cancel()

    async def _poll(self):
        while True:
            connection = Connection(self._url, RUN, outage_timeout=0)
            try:
                async with connection:
                    self.problems = (await run_status(connection)).diagnosis
            except RedisUnavailable as error:
                self.problems = [unreachable(connection, error)]
            for problem in self.problems:
                self.named.setdefault(problem.kind, problem.text)
            await asyncio.sleep(0.2)
