"""A worker that returns each job as it came, and the same on bare streams."""

import asyncio
import os
import sys

from redis.asyncio import Redis

from pipeline import Group
from pipeline.config import WorkerConfig
from pipeline.serving.role import Role
from pipeline.serving.worker import Worker
from pipeline.streams.transport.connection import Connection


class Echo(Role):
    job_type = Group

    def __init__(self, stage):
        self.stage = stage

    def free_slots(self, held):
        return 256 - held

    async def handle(self, job, context):
        return job


async def bare(redis):
    while True:
        for _, entries in await redis.xreadgroup("all", "worker", {"bare:jobs": ">"}, 256, 2000, noack=True):
            async with redis.pipeline(transaction=False) as commands:
                for _, fields in entries:
                    commands.xadd("bare:replies", fields, maxlen=2000)
                await commands.execute()


async def main(url, run):
    """Serve `run`, the same without a history as the run `RUN-plain`, and the bare streams."""
    workers = []
    for stage in ("generate", "reference"):
        workers.append(Worker(Connection(url, run), Echo(stage), WorkerConfig()))
        workers.append(Worker(Connection(url, f"{run}-plain"), Echo(stage), WorkerConfig(history_mib=0)))
    await asyncio.gather(*(worker.run() for worker in workers), bare(Redis.from_url(url, protocol=2)))


if __name__ == "__main__":
    asyncio.run(main(os.environ["ROLLSTREAM_REDIS"], *sys.argv[1:]))
