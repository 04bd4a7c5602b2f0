"""Staleness, pacing, ranks and resuming, on the stub engine."""

import asyncio
import json

import pytest

from pipeline import Pipeline
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import VersionRegistry
from tests.support.processes import until
from tests.support.serving import rewarder, serving, state
from tests.support.trainers import SHORT, announce, generated, generator, submit
from workers.engine.stub import StubEngine
from workers.roles.reference import Reference


@pytest.mark.parametrize("bound", [0, 2])
async def test_pacing_makes_no_stale_work(url, run, bound):
    async with Pipeline(url, run) as pipe:
        await submit(pipe, 40)
        results, lags = pipe.results(groups=3, max_staleness=bound), []
        first = asyncio.ensure_future(anext(results))
        await asyncio.sleep(0.3)
        async with serving(url, run, generator):
            for step in range(5):
                batch = await (first if step == 0 else anext(results))
                lags += [batch.version - group.version for group in batch.groups]
                await asyncio.sleep(0.15)
                assert await generated(url, run) <= 3 * (step + 1 + bound)
                await announce(url, run, step + 1)
    assert (len(lags), max(lags)) == (15, bound)
    assert (await state(url, run))["counts"] == {}


@pytest.mark.parametrize("on_stale", ["regenerate", "drop"])
async def test_a_stale_group_is_made_again_or_dropped_and_counted(url, run, on_stale):
    async with Pipeline(url, run) as pipe, serving(url, run, generator, Reference(StubEngine())):
        await submit(pipe, 4, stages=["generate", "reference"], meta={"a": 1})

        async def ready():
            return (await state(url, run))["results"]["waiting"] == 4

        await until(ready)
        await announce(url, run, 2)
        batch = await anext(pipe.results(groups=4, max_staleness=1, on_stale=on_stale))
    counts = (await state(url, run))["counts"]
    if on_stale == "drop":
        assert ([(one.code, one.meta) for one in batch.dropped], counts) == (
            [("stale", {"a": 1})] * 4,
            {"stale": 4},
        )
    else:
        assert ([group.version for group in batch.groups], counts) == ([2] * 4, {"regenerated": 4})
        assert all(group.samples[0].ref_logprobs for group in batch.groups)
    assert not batch.failures
    assert batch.metrics["regenerated"] == (0.5 if on_stale == "regenerate" else 0)


async def test_uniform_groups_are_dropped_before_the_reference(url, run):
    scorer, stages = StubEngine(), ["reward", "reference"]
    grader = rewarder("tests.support.rewards:moody_async")
    async with Pipeline(url, run) as pipe, serving(url, run, grader, Reference(scorer)):
        await pipe.submit("q", id="flat", completions=["aa", "bb"], stages=stages, skip_uniform=True)
        await pipe.submit("q", id="given", completions=["a", "b"], rewards=[1, 1], skip_uniform=True)
        await pipe.submit("q", id="mixed", completions=["a", "bb"], stages=stages, skip_uniform=True)
        batch = await anext(pipe.results(groups=3))
    assert ([group.id for group in batch.groups], {one.id for one in batch.dropped}) == (
        ["mixed"],
        {"flat", "given"},
    )
    assert (scorer.report().tokens, (await state(url, run))["counts"]) == (3, {"uniform_rewards": 2})
    stages = (await state(url, run))["stages"].values()
    assert [(stage["finished"], stage["failed"]) for stage in stages] == [(0, 0), (2, 0), (2, 0)]


async def test_ranks_share_the_results_evenly_and_without_overlap(url, run):
    """The ranks step together, as they do around a gradient sync, so one that gets nothing stops them all."""
    step = asyncio.Barrier(3)

    async def rank():
        async with Pipeline(url, run, lease=1) as pipe:
            seen = []
            async for batch in pipe.results(groups=2, max_staleness=0, until_empty=True):
                seen += [int(group.id) for group in batch.groups]
                await batch.commit()
                async with asyncio.timeout(30):
                    await step.wait()
            return seen

    async with Pipeline(url, run) as pipe, serving(url, run, generator):
        await submit(pipe, 24)
        shares = await asyncio.gather(rank(), rank(), rank())
    assert [len(share) for share in shares] == [8, 8, 8]
    assert sorted(id for share in shares for id in share) == list(range(24))


@pytest.mark.parametrize("redis_kept", [True, False])
@pytest.mark.expect_log("is already known")
async def test_a_resumed_trainer_trains_each_prompt_once(url, run, redis_kept):
    trained = []
    async with serving(url, run, generator), Pipeline(url, run) as trainer:
        await submit(trainer, 20)
        results = trainer.results(groups=2)
        for step in range(5):
            trained += [group.id for group in (await anext(results)).groups]
            if step == 2:
                await results.commit()
        checkpoint = json.dumps(results.state_dict())  # it dies before it commits, and one step later
        await anext(results)
    run = run if redis_kept else f"{run}-new"
    async with serving(url, run, generator), Pipeline(url, run) as trainer:
        results = trainer.results(groups=2, state=json.loads(checkpoint), until_empty=True)
        await submit(trainer, 20)
        trained += [group.id async for batch in results for group in batch.groups]
    assert sorted(map(int, trained)) == list(range(20))


async def test_holding_many_batches_does_not_deadlock(url, run):
    async with Pipeline(url, run, max_jobs=4) as pipe, serving(url, run, generator):
        producer, results = asyncio.create_task(submit(pipe, 30)), pipe.results(groups=3, max_staleness=1)
        for _ in range(10):
            await anext(results)
        await producer
        assert (await state(url, run))["results"]["uncommitted"] == 30
        await results.commit()
        assert (await state(url, run))["results"]["uncommitted"] == 0


@pytest.mark.slow
async def test_jobs_for_later_versions_do_not_block_those_for_this_one(url, run):
    async with Pipeline(url, run) as pipe, serving(url, run, generator):
        await submit(pipe, 100, min_version=1)
        assert (await pipe.generate([1], SHORT)).version == 0
        await announce(url, run, 1)
        assert {group.version for group in (await anext(pipe.results(groups=100))).groups} == {1}


async def test_a_broken_promise_makes_nothing_stale(url, run):
    async with Pipeline(url, run) as pipe, serving(url, run, generator), Connection(url, run) as connection:
        results = pipe.results(max_staleness=0, on_stale="drop")
        await VersionRegistry(connection).promise(1)
        batch = asyncio.ensure_future(anext(results))
        await until(lambda: connection.redis.exists(f"{connection.prefix}paced"))
        await submit(pipe, 1)
        assert not (await asyncio.wait([batch], timeout=0.3))[0]
        await VersionRegistry(connection).promise(0)
        assert (len((await batch).groups), (await batch).version) == (1, 0)


async def test_a_checkpoint_keeps_more_ids_than_redis_does(url, run, monkeypatch):
    monkeypatch.setattr("pipeline.client.trainer.state.REMEMBERED_IDS", 2)
    async with Pipeline(url, run) as pipe, serving(url, run, generator):
        await submit(pipe, 6)
        async for _ in (results := pipe.results(groups=2, until_empty=True)):
            checkpoint = results.state_dict()
            await results.commit()
    assert sorted(checkpoint["consumed"]) == list("012345")
