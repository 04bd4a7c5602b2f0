"""What a client reads about a stage does not grow with the stage's workers."""

import asyncio

import pytest

from pipeline import JobTimeout, Pipeline
from pipeline.protocol.status import WorkerInfo
from pipeline.streams.queue_consumer import QueueConsumer
from pipeline.streams.status import read_snapshot
from pipeline.streams.transport.connection import Connection
from tests.support.trainers import announce


async def join(connection, count, **report):
    workers = [QueueConsumer(connection, "stage:generate", 600) for _ in range(count)]
    await asyncio.gather(*(worker.renew(WorkerInfo(model="m" * 300, **report)) for worker in workers))


async def test_a_client_and_a_trainer_that_wait_for_1000_workers_read_a_few_kilobytes(server, run):
    def sent():
        return server.client.info("stats")["total_net_output_bytes"]

    async with Connection(server.url, run) as connection, Pipeline(server.url, run, reply_ttl=0.4) as pipe:
        await join(connection, 1000, context=64)
        before = sent()
        await pipe.submit("a")
        with pytest.raises(JobTimeout):
            await anext(pipe.results(max_staleness=0, timeout=0))
        await asyncio.sleep(0.15)  # the producer checks on its job every 0.1 s
        assert 300 < sent() - before < 20_000


async def test_the_one_worker_of_a_brief_snapshot_is_the_best_placed(url, run):
    async def best():
        [worker] = (await read_snapshot(connection, ["generate"], brief=True)).stages["generate"].live
        return worker.info.host

    await announce(url, run, 2)
    async with Connection(url, run) as connection:
        better = {"refused": {"refused": 2}, "starting": {"starting": True}, "behind": {"version": 1}}
        for host, report in better.items():
            await join(connection, 1, host=host, **report)
            await asyncio.sleep(0.002)
            await join(connection, 9, refusing=True, version=2)  # these were heard from later
            assert await best() == host
        await join(connection, 1, host="current", version=2)
        await join(connection, 1, version=1)
        assert await best() == "current"
