"""A session's job goes to the worker that took its last one, unless that worker does not take it."""

import asyncio
import itertools
from contextlib import asynccontextmanager

import pytest

from pipeline import InvalidRequest, Pipeline
from pipeline.protocol.status import WorkerInfo
from pipeline.streams.job_queue import EncodedJob, JobQueue, affinity_of
from pipeline.streams.queue_consumer import QueueConsumer
from pipeline.streams.transport.connection import Connection
from tests.support.serving import Scripted, serving, state


@asynccontextmanager
async def two_workers(url, run, lease=30):
    """Yield the owner's queue, a function that submits a job and returns its id, and two consumers."""
    async with Connection(url, run) as connection:
        queue, ids = JobQueue(connection, "client", 60), map(str, itertools.count())
        workers = [QueueConsumer(connection, "stage:generate", lease, max_attempts=1) for _ in range(2)]
        for worker in workers:
            await worker.renew(WorkerInfo())

        async def send(session, group=None):
            job = EncodedJob(next(ids), "generate,reward", 1, b"x", affinity_of(session, group))
            await queue.submit([job], 10_000, 10_000)
            return job.id

        yield queue, send, *workers


async def taken(worker, count=10):
    return [delivery.id for delivery in await worker.take(count)]


async def test_a_job_waits_for_its_worker_which_is_woken_and_counts_no_attempt(url, run):
    async with two_workers(url, run) as (_, send, first, second):
        await send("a")
        await first.take(1)
        mine, other, plain = await send("a"), await send("b"), await send(None)
        assert await taken(second) == [other, plain]
        assert (await state(url, run))["stages"]["generate"]["backlog"] == 1
        async with asyncio.timeout(first.heartbeat_interval * 0.9):
            await first.wait()
        (delivery,) = await first.take(10)
    assert (delivery.id, delivery.attempt, delivery.route, delivery.pinned) == (mine, 1, "reward", False)


async def test_a_session_moves_to_an_idle_worker_when_its_own_is_full_and_stays_there(url, run):
    async with two_workers(url, run) as (_, send, first, second):
        await send("a")
        await first.take(1)
        waiting = await send("a")
        assert await taken(second) == []
        await asyncio.sleep(0.55)
        new = await send("b")
        assert [await taken(second, 1), await taken(second, 1)] == [[new], [waiting]]
        following = await send("a")
        assert [await taken(first), await taken(second)] == [[], [following]]


async def test_a_job_that_has_waited_a_lease_goes_before_new_ones(url, run):
    async with two_workers(url, run, lease=0.3) as (_, send, first, second):
        await send("a")
        await first.take(1)
        waiting = await send("a")
        await second.take(1)
        await asyncio.sleep(0.32)
        await send("b")
        await first.renew(WorkerInfo())
        assert await taken(second, 1) == [waiting]


async def test_nothing_waits_for_a_worker_that_has_left(url, run):
    async with two_workers(url, run) as (_, send, first, second):
        await send("a"), await send("b")
        await first.finish(await first.take(2))
        reserved = await send("a")
        assert await taken(second) == []
        await first.leave()
        later = await send("b")
        assert await taken(second) == [reserved, later]


async def test_siblings_start_together_and_move_alone(url, run):
    async with two_workers(url, run) as (_, send, first, second):
        await send("g/0", "g")
        await first.take(1)
        sibling = await send("g/1", "g")
        assert await taken(second) == []
        (delivery,) = await first.take(1)
        await first.hand_over([delivery])
        assert await taken(second) == [sibling]
        turns = [await send(f"g/{index}", "g") for index in range(3)]
        assert [await taken(first), await taken(second)] == [[turns[0], turns[2]], [turns[1]]]


async def test_a_job_that_waits_for_its_worker_can_be_cancelled(url, run):
    async with two_workers(url, run) as (queue, send, first, second):
        await send("a")
        await first.take(1)
        waiting = await send("a")
        await second.take(1)
        await queue.forget([waiting])
        assert await taken(first) == []


async def test_clients_that_name_one_session_reach_one_worker(url, run):
    roles = [Scripted() for _ in range(3)]
    session = "any text\n{with} \ud800 spaces"
    async with serving(url, run, *roles), Pipeline(url, run) as one, Pipeline(url, run) as other:
        for pipe in [one, other] * 4:
            await pipe.generate([1], session=session)
        with pytest.raises(InvalidRequest, match="session"):
            await one.generate([1], session=7)
    assert sorted(len(role.begun) for role in roles) == [0, 0, 8]
