"""A trainer that holds large results, or many."""

import asyncio
import threading
import time

import msgpack
import pytest

from pipeline import JobTimeout, Pipeline
from pipeline.client.trainer import consumer
from pipeline.streams.job_queue import EncodedJob, JobQueue
from pipeline.streams.transport.connection import Connection
from tests.support.processes import until
from tests.support.serving import state


def array(dtype, *shape):
    size = 4 * shape[0] * (shape[1] if shape[1:] else 1)
    return {"dtype": dtype, "shape": shape, "data": bytes(size)}


async def add_results(url, run, count, *, n=1, tokens=1, top_logprobs=0):
    """Put finished groups on the result stream."""
    sample = {"token_ids": array("int32", tokens), "logprobs": array("float32", tokens)}
    if top_logprobs:
        sample["top_token_ids"] = array("int32", tokens, top_logprobs)
        sample["top_logprobs"] = array("float32", tokens, top_logprobs)
    async with Connection(url, run) as connection:
        jobs = [
            EncodedJob(
                id, "", 1, msgpack.packb({"v": 1, "id": id, "prompt_ids": [1], "samples": [sample] * n})
            )
            for id in map(str, range(count))
        ]
        step = 1 if tokens > 1 else 500
        for start in range(0, count, step):
            chunk = jobs[start : start + step]
            assert await JobQueue(connection).submit(chunk, 2**20, 2**40) == [True] * len(chunk)


@pytest.fixture
def decoding(monkeypatch):
    """Holds up decoding. The first event says that it has begun, and the second lets it go on."""
    begun, go_on, decode = threading.Event(), threading.Event(), consumer.decode_outcome

    def held_up(*reply):
        if not begun.is_set():
            begun.set()
            assert go_on.wait(30)
        return decode(*reply)

    monkeypatch.setattr(consumer, "decode_outcome", held_up)
    yield begun, go_on
    go_on.set()


async def test_decoding_may_outlast_the_lease(any_url, run, decoding):
    begun, go_on = decoding
    await add_results(any_url, run, 1, n=16, tokens=8000)
    async with Pipeline(any_url, run, lease=0.6) as one, Pipeline(any_url, run, lease=0.6) as two:
        batch = asyncio.ensure_future(anext(one.results()))
        await until(begun.is_set)
        with pytest.raises(JobTimeout):
            await anext(two.results(timeout=1))
        go_on.set()
        assert len((await batch).groups) == 1


async def test_a_rank_that_lost_its_lease_does_not_get_the_batch(any_url, run, decoding):
    begun, go_on = decoding
    await add_results(any_url, run, 1)  # a small group is decoded on the loop, so this freezes the rank
    async with Pipeline(any_url, run, lease=0.3) as frozen, Pipeline(any_url, run, lease=0.3) as other:
        batch = asyncio.ensure_future(anext(frozen.results(timeout=0.1)))
        await until(begun.is_set)
        assert len((await anext(other.results())).groups) == 1
        go_on.set()
        with pytest.raises(JobTimeout):
            await batch


async def test_a_caller_who_stops_waiting_during_decoding_loses_nothing(any_url, run, decoding):
    begun, go_on = decoding
    await add_results(any_url, run, 1, n=16, tokens=8000)
    async with Pipeline(any_url, run) as pipe:
        results = pipe.results(until_empty=True)
        batch = asyncio.ensure_future(anext(results))
        await until(begun.is_set)
        batch.cancel()
        batch = asyncio.ensure_future(anext(results))
        await asyncio.sleep(0.1)
        go_on.set()
        assert len((await batch).groups) == 1


@pytest.mark.slow
async def test_each_of_twelve_real_sized_groups_goes_to_one_rank(server, run):
    await add_results(server.url, run, 12, n=16, tokens=8000, top_logprobs=20)
    async with Pipeline(server.url, run) as one, Pipeline(server.url, run) as two:
        batch = await anext(one.results(groups=12))
        assert sorted(int(group.id) for group in batch.groups) == list(range(12))
        assert [batch async for batch in two.results(until_empty=True)] == []


@pytest.mark.parametrize("count", [100, pytest.param(50_000, marks=pytest.mark.slow)])
async def test_waiting_costs_the_same_however_many_results_are_uncommitted(server, run, count):
    await add_results(server.url, run, count)
    async with Pipeline(server.url, run) as pipe:
        results = pipe.results(groups=100)
        for _ in range(count // 100):
            await anext(results)
        for _ in range(2):  # the first wait also sends the text of its scripts
            server.client.config_resetstat()
            with pytest.raises(JobTimeout):
                await anext(pipe.results(timeout=0.1))
        calls = {name: one["calls"] for name, one in server.client.info("commandstats").items()}
        traffic = server.client.info("stats")
        assert "cmdstat_xrange" not in calls
        assert 0 < sum(calls.values()) < 500
        assert traffic["total_net_input_bytes"] + traffic["total_net_output_bytes"] < 20_000
        assert [delivery.body for delivery in pipe._consuming[0]._queue.held.values()] == [b""] * count


async def test_status_has_the_age_of_the_oldest_job(url, run):
    async with Pipeline(url, run) as pipe:
        before = time.time()
        await pipe.submit([1])
        await asyncio.sleep(0.05)
        age = (await state(url, run))["stages"]["generate"]["oldest_seconds"]
        assert 0.04 < age < time.time() - before + 0.01
