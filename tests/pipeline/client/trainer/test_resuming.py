"""A trainer's state outranks what Redis remembers."""

import asyncio
import json
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from pipeline import InvalidRequest, JobTimeout, Pipeline, VersionUnavailable
from pipeline.client.trainer import consumer
from pipeline.protocol.status import PublisherInfo
from pipeline.streams.job_queue import EncodedJob, JobQueue
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import VersionRegistry
from tests.support.processes import until
from tests.support.serving import serving, state
from tests.support.trainers import announce, generator, submit

pytestmark = pytest.mark.expect_log("is already known")


def numbers(groups):
    return sorted(int(group.id) for group in groups)


async def drain(results):
    return [group async for batch in results for group in batch.groups]


def saved(results):
    return json.loads(json.dumps(results.state_dict()))


async def publish(url, run, version, *, first_version):
    """Announce a version, as a publisher that began with `first_version` does."""
    async with Connection(url, run) as connection:
        await VersionRegistry(connection).report("publisher", PublisherInfo(), first_version=first_version)
    await announce(url, run, version)


async def train_five_steps(url, run, pipe):
    """Train on 4 of 24 prompts a step. Returns the state and the prompts so far, at steps 2 and 5."""
    await publish(url, run, 1, first_version=1)
    results, trained, checkpoints = pipe.results(groups=4, max_staleness=1), [], {}
    first = asyncio.ensure_future(anext(results))
    await until(lambda: pipe._consuming[0]._demand)
    await submit(pipe, 24)
    for step in range(1, 6):
        trained += (await (first if step == 1 else anext(results))).groups
        await publish(url, run, step + 1, first_version=1)
        if step in (2, 5):
            checkpoints[step] = saved(results), list(trained)
            await results.commit()

    async def last_step_is_ready():
        return (await state(url, run))["results"]["waiting"] == 4

    await until(last_step_is_ready)
    return checkpoints


@pytest.mark.parametrize("order", ["publish results submit", "results submit publish"])
@pytest.mark.parametrize("same_pipeline", [False, True])
async def test_a_step_back_trains_the_later_prompts_again_on_the_restored_weights(
    any_url, run, order, same_pipeline
):
    url = any_url
    async with serving(url, run, generator), AsyncExitStack() as stack:
        pipe = await stack.enter_async_context(Pipeline(url, run))
        checkpoint, before = (await train_five_steps(url, run, pipe))[2]
        if not same_pipeline:
            await stack.aclose()
            pipe = await stack.enter_async_context(Pipeline(url, run))
        for action in order.split():
            if action == "publish":
                await publish(url, run, 7, first_version=1 if same_pipeline else 7)
            elif action == "submit":
                await submit(pipe, 24)
            else:
                results = pipe.results(groups=4, max_staleness=4, state=checkpoint, until_empty=True)
        after = await drain(results)
    assert numbers(before + after) == list(range(24))
    assert {group.version for group in after} == {7}


async def test_only_the_versions_after_the_checkpoint_are_abandoned(url, run):
    async with serving(url, run, generator), Pipeline(url, run) as pipe:
        for version in (1, 2, 3):
            await announce(url, run, version)
            await pipe.submit([1], id=str(version), min_version=version)

            async def ready(version=version):
                return (await state(url, run))["results"]["waiting"] == version

            await until(ready)
            if version == 2:
                checkpoint = saved(pipe.results())
        await announce(url, run, 4)
        results = pipe.results(3, max_staleness=9, on_stale="drop", state=checkpoint, until_empty=True)
        batch = await anext(results)
    assert (numbers(batch.groups), [one.id for one in batch.dropped]) == ([1, 2], ["3"])
    assert "do not descend from" in batch.dropped[0].message
    assert checkpoint["version"] == 2


async def test_a_rank_waits_for_the_restored_weights_and_raises_if_they_never_come(any_url, run, monkeypatch):
    url = any_url
    async with serving(url, run, generator):
        async with Pipeline(url, run) as pipe:
            checkpoint, _ = (await train_five_steps(url, run, pipe))[2]
        async with Pipeline(url, run) as pipe:
            with monkeypatch.context() as patch:
                patch.setattr(consumer, "_REPUBLISH_SECONDS", 1e-6)
                results = pipe.results(max_staleness=4, state=checkpoint)
                for _ in range(2):
                    with pytest.raises(VersionUnavailable, match=r"version 3, and .* still serves version 6"):
                        await anext(results)
        async with Pipeline(url, run) as pipe:
            batch = asyncio.ensure_future(anext(pipe.results(max_staleness=4, state=checkpoint)))
            assert not (await asyncio.wait([batch], timeout=0.2))[0]
            await publish(url, run, 7, first_version=7)
            assert (await batch).groups[0].version == 7


@pytest.mark.parametrize("first_version", [1, 4])  # 4 is of an earlier restart, which made no checkpoint
async def test_a_timeout_of_zero_does_not_wait_for_the_restored_weights(any_url, run, first_version):
    await publish(any_url, run, 6, first_version=first_version)
    async with Connection(any_url, run) as connection:
        await VersionRegistry(connection).leave("publisher")
    async with Pipeline(any_url, run) as pipe:
        results = pipe.results(max_staleness=0, timeout=0, state={"format": 2, "consumed": [], "version": 3})
        with pytest.raises(JobTimeout, match="publish the restored weights"):
            await asyncio.wait_for(anext(results), 10)


async def test_a_resumed_rank_that_finds_the_run_empty_abandons_no_later_version(any_url, run):
    await publish(any_url, run, 7, first_version=7)
    async with Pipeline(any_url, run) as pipe:
        checkpoint = {"format": 2, "consumed": [], "version": 3}
        results = pipe.results(max_staleness=1, state=checkpoint, until_empty=True)
        for version in (8, 9):  # the other ranks get the groups of these steps
            assert await drain(results) == []
            await announce(any_url, run, version)
        assert (saved(results)["version"], saved(results)["abandoned"]) == (9, [[4, 6]])


async def test_ranks_that_resume_from_their_own_states_leave_each_others_commits(url, run):
    async with serving(url, run, generator):
        async with Pipeline(url, run) as one, Pipeline(url, run) as two:
            await submit(one, 8)
            ranks, before = [one.results(groups=2), two.results(groups=2)], []
            for results in ranks:
                before += (await anext(results)).groups
            states = [saved(results) for results in ranks]
            for results in ranks:
                await anext(results)
                await results.commit()
        async with Pipeline(url, run) as one, Pipeline(url, run) as two:
            results = one.results(state=states[0], until_empty=True)
            two.results(state=states[1])
            await submit(one, 8)
            assert numbers(before + await drain(results)) == list(range(8))


async def test_the_states_of_eight_ranks_hold_each_id_once_through_restarts(any_url, run):
    states = []
    for ids in (range(480), range(480, 640), range(640, 800)):
        async with AsyncExitStack() as stack:
            queue = JobQueue(await stack.enter_async_context(Connection(any_url, run)))
            await queue.submit([EncodedJob(str(id), "", 1, b"") for id in ids], 1000, 1000)
            pipes = [await stack.enter_async_context(Pipeline(any_url, run)) for _ in range(8)]
            ranks = [pipe.results(groups=len(ids) // 8, state=states) for pipe in pipes]
            for results in ranks:
                await anext(results)
            for _ in range(2):
                states = [saved(results) for results in ranks]
                assert sorted(int(id) for one in states for id in one["consumed"]) == list(range(ids.stop))


async def test_every_attempt_from_one_checkpoint_keeps_its_ids(url, run):
    for _ in range(2):
        async with Pipeline(url, run) as pipe:
            assert saved(pipe.results(state=[{"format": 1, "consumed": ["a"]}] * 2))["consumed"] == ["a"]


async def test_giving_the_same_state_again_forgets_nothing(url, run):
    async with serving(url, run, generator), Pipeline(url, run) as pipe:
        start = {"format": 1, "consumed": ["a"]}
        for id in "bc":
            await pipe.submit([1], id=id)
            results = pipe.results(state=start)
            await (await anext(results)).commit()
        assert saved(results)["consumed"] == ["a", "b", "c"]


async def test_an_open_pipeline_that_resumes_releases_none_of_the_states_ids(url, run):
    async with serving(url, run, generator), Pipeline(url, run) as one, Pipeline(url, run) as two:
        await submit(one, 4)
        results = one.results(groups=2)
        before = (await anext(results)).groups
        checkpoint = saved(results)
        await anext(results)
        one.results(state=checkpoint)
        assert numbers(before + await drain(two.results(until_empty=True))) == list(range(4))


async def test_a_state_of_format_2_loads(url, run):
    fixture = json.loads((Path(__file__).parents[3] / "fixtures" / "consumer-state-2.json").read_text())
    await announce(url, run, fixture["version"])
    async with Pipeline(url, run) as pipe:
        assert saved(pipe.results(state=fixture)) == fixture


@pytest.mark.parametrize("wrong", [{"format": 3, "consumed": []}, {"format": 2}, {}, ["text"]])
async def test_what_is_not_a_state_is_refused(any_url, run, wrong):
    async with Pipeline(any_url, run) as pipe:
        with pytest.raises(InvalidRequest, match="state_dict"):
            pipe.results(state=wrong)
