"""The consumer's side of the queue at real sizes, and when Redis's clock or a link misbehaves."""

import asyncio
import random
from dataclasses import replace

import pytest

from pipeline import Group, Sample, Sampling
from pipeline.gateway.run_client import RunClient
from pipeline.protocol.messages import GenerateJob
from pipeline.protocol.progress import ProgressWriter
from pipeline.protocol.status import TrainerInfo, WorkerInfo
from pipeline.runtime.tasks import cancel
from pipeline.streams.job_queue import EncodedJob, JobQueue
from pipeline.streams.queue_consumer import QueueConsumer, take_paced
from pipeline.streams.transport.connection import Connection
from tests.support.processes import until
from tests.support.serving import serving
from workers.engine.stub import StubEngine
from workers.roles.generate import Generate

RESULTS = "reply:results"


@pytest.fixture
async def connection(real_url, run):
    async with Connection(real_url, run) as connection:
        yield connection


async def submit(connection, count, *, route="", body=b"x", max_bytes=2**40):
    jobs = [EncodedJob(str(id), route, len(body), body) for id in range(count)]
    while jobs:
        del jobs[: len(await JobQueue(connection).submit(jobs[:500], 10**6, max_bytes))]


@pytest.mark.parametrize("route", ["generate", "reference"])
async def test_a_take_is_bounded_in_bytes(connection, route):
    await submit(connection, 10, route=route, body=bytes(3 << 19))
    worker = QueueConsumer(connection, f"stage:{route}", 30)
    take = (lambda: take_paced(worker, 99, version=0)) if route == "generate" else lambda: worker.take(99)
    assert [len(await take()) for _ in range(5)] == [3, 3, 3, 1, 0]
    await worker.leave()
    assert len(await take()) == 3


async def test_generation_stops_while_unread_results_fill_the_budget(connection):
    await submit(connection, 10, route="generate", max_bytes=2500)
    worker = QueueConsumer(connection, "stage:generate", 30)

    async def generate():
        count = 0
        while taken := await take_paced(worker, 1, version=0):
            await worker.finish([replace(taken[0], body=bytes(1000))])
            count += 1
        return count

    assert await generate() == 3
    await QueueConsumer(connection, RESULTS, 30).take(2)
    assert await generate() == 2
    await JobQueue(connection).forget(["4"])
    assert await generate() == 1


async def test_a_forward_step_of_the_clock_moves_no_live_consumers_jobs(connection):
    await submit(connection, 2)
    live, dead, other = (QueueConsumer(connection, RESULTS, 1) for _ in range(3))
    await live.take(1)
    [orphan] = await dead.take(1)
    for consumer in (live, dead):  # to Redis, every stored time is now 15 s further back
        await connection.redis.zincrby(f"{connection.prefix}leases:{RESULTS}", -15_000, consumer.name)
    await connection.redis.hincrby(f"{connection.prefix}clock:{RESULTS}", "seen", -15_000)
    assert await other.take(2) == []

    async def heartbeat_and_take():
        assert await live.renew(TrainerInfo()) == []
        return await other.take(2)

    assert [delivery.id for delivery in await until(heartbeat_and_take)] == [orphan.id]


async def test_a_take_that_is_slow_to_arrive_delays_no_heartbeat(connection, monkeypatch):
    await submit(connection, 2, route="reference")
    worker = QueueConsumer(connection, "stage:reference", 0.4)
    await worker.take(1)
    call, arrived = worker.call, asyncio.Event()

    async def slow_call(*arguments):
        monkeypatch.undo()
        reply = await call(*arguments)
        await arrived.wait()
        return reply

    monkeypatch.setattr(worker, "call", slow_call)
    taking = asyncio.create_task(worker.take(1))
    await asyncio.sleep(0.05)
    assert await asyncio.wait_for(worker.renew(WorkerInfo()), 10) == []
    arrived.set()
    await taking
    assert (await worker.renew(WorkerInfo()), len(worker.held)) == ([], 2)


@pytest.mark.slow
async def test_a_heartbeat_costs_the_same_with_50000_uncommitted_results(server, run):
    def commands():
        return server.client.info("stats")["total_commands_processed"]

    async with Connection(server.url, run) as connection:
        await submit(connection, 50_000)
        trainer = QueueConsumer(connection, RESULTS, 600)
        while await trainer.take(1000):
            pass
        await trainer.renew(TrainerInfo())
        before = commands()
        assert await trainer.renew(TrainerInfo()) == []
        assert commands() - before < 20

        await JobQueue(connection).forget(["7"])
        assert [lost.id for lost in await trainer.renew(TrainerInfo())] == ["7"]
        await trainer.leave()
        assert len(await QueueConsumer(connection, RESULTS, 600).take(10)) == 10


class Unrepeatable(StubEngine):
    """Draws other tokens each time, as an engine in half precision may."""

    def generate(self, request):
        sampling = request.sampling.model_copy(update={"seed": random.getrandbits(60)})
        return super().generate(replace(request, sampling=sampling))


async def test_a_stream_survives_the_death_of_its_worker(real_url, run, monkeypatch):
    client = RunClient(real_url, run, max_jobs=9)
    receiving = asyncio.create_task(client.receive_updates())
    seen = []

    async def read():
        async for group in client.stream([1, 2], Sampling(n=2, max_tokens=120)):
            seen.append([(list(sample.token_ids), sample.text or "") for sample in group.samples])

    async with client.pipe, client.connection:
        async with serving(real_url, run, Generate(Unrepeatable(0.005)), lease=1) as [worker]:
            await until(lambda: worker._queue.registered)
            reading = asyncio.create_task(read())
            await until(lambda: len(seen) >= 2)
            monkeypatch.setattr(worker._jobs, "save", lambda _: asyncio.sleep(0))  # as after a kill
            await asyncio.sleep(0.1)
        before = len(seen)
        async with serving(real_url, run, Generate(Unrepeatable(0.005)), lease=1):
            await reading
        await cancel(receiving)
    assert len(seen) > before + 1
    for partial in seen:
        for (ids, text), (final_ids, final_text) in zip(partial, seen[-1], strict=True):
            assert (final_ids[: len(ids)], final_text[: len(ids)]) == (ids, text)


async def test_a_stream_never_joins_the_tokens_of_two_attempts(real_url, run):
    """As when Redis has lost the saved tokens: the second attempt starts anew, and draws others."""
    client = RunClient(real_url, run, max_jobs=9)
    final = Group(id="q", prompt_ids=[1], samples=[Sample(token_ids=[7] * 4)])

    async def generate(*_, id, watcher):
        for token, length in ((5, 2), (7, 4)):
            group = GenerateJob(id=id, prompt_ids=[1], watcher=watcher)
            progress = ProgressWriter(group, b"", lambda *_: "")
            records = b""
            for count in range(1, length + 1):
                group.samples = [Sample(token_ids=[token] * count)]
                records += progress.next_record()
            client._on_update(records)
        return [final]

    client.generate = generate
    seen = [list(group.samples[0].token_ids) async for group in client.stream([1], Sampling())]
    assert seen == [[5], [5, 5], [7] * 4]
