"""The episode stage in the queue: its routes, its pacing, and what shows while it waits."""

import asyncio

import pytest

from pipeline import InvalidRequest, NoWorkers, Pipeline, Sampling
from pipeline.protocol.status import RELEASE, WorkerInfo
from pipeline.streams.queue_consumer import QueueConsumer
from pipeline.streams.transport.connection import Connection
from tests.support.processes import until
from tests.support.serving import serving, state
from tests.support.trainers import OneTurn, announce, generator, paced


async def submit(pipe, count, stage="episode"):
    await asyncio.gather(*(pipe.submit("a", Sampling(max_tokens=2), stages=[stage]) for _ in range(count)))


@pytest.mark.parametrize(
    ("prompt", "stages", "cause"),
    [
        ("a", ["episode", "generate"], "generate or one episode stage"),
        ("a", ["reward", "episode"], "must start at"),
        ("a", ["episode:big", "episode"], "generate or one episode stage"),
        ([1], ["episode"], "text or a chat"),
    ],
)
async def test_a_route_that_no_episode_can_take_is_refused(fake_url, run, prompt, stages, cause):
    async with Pipeline(fake_url, run) as pipe:
        with pytest.raises(InvalidRequest, match=cause):
            await pipe.submit(prompt, stages=stages)


async def test_episodes_start_as_the_trainer_wants_them_and_on_its_version(url, run):
    async with serving(url, run, generator, OneTurn), Pipeline(url, run) as pipe:
        results, first = await paced(pipe, 2)
        await submit(pipe, 10)
        await (await first).commit()
        await asyncio.sleep(0.1)
        status = await state(url, run)
        assert (status["stages"]["episode"]["backlog"], status["bottleneck"]) == (8, "trainer")
        await announce(url, run, 1)
        assert [group.version for group in (await anext(results)).groups] == [1, 1]
        assert "regenerated" not in (await state(url, run))["counts"]


async def test_each_named_episode_stage_has_a_backlog_and_all_share_the_pacing(url, run):
    class Shop(OneTurn):
        stage = "episode:shop"

        async def handle(self, job, context):
            job.meta["by"] = self.stage
            return await super().handle(job, context)

    async with serving(url, run, generator, OneTurn, Shop), Pipeline(url, run) as pipe:
        results, first = await paced(pipe, 2)
        await submit(pipe, 6, "episode:shop")
        await (await first).commit()
        await submit(pipe, 2)
        await asyncio.sleep(0.1)
        stages = (await state(url, run))["stages"]
        assert (stages["episode:shop"]["backlog"], stages["episode"]["backlog"]) == (4, 2)
        groups = [group for _ in range(3) for group in (await anext(results)).groups]
    assert sorted((*group.stages, group.meta.get("by", "episode")) for group in groups) == [
        *[("episode", "episode")] * 2,
        *[("episode:shop", "episode:shop")] * 4,
    ]


async def test_a_paced_turn_waits_for_a_worker_that_is_behind(url, run):
    def behind(connection):
        role = generator(connection)
        load = role._weights._load

        async def load_late(announcement):
            await until(lambda: role._weights._waiters)
            return await load(announcement)

        role._weights._load = load_late
        return role

    async with serving(url, run, behind, OneTurn), Pipeline(url, run) as pipe:
        await pipe.generate([1], Sampling(max_tokens=1))
        await announce(url, run, 1)
        _, batch = await paced(pipe, 1)
        await submit(pipe, 1)
        assert (await batch).groups[0].version == 1
        assert "regenerated" not in (await state(url, run))["counts"]


async def test_no_episode_starts_on_a_version_that_every_worker_refused(url, run):
    async with Connection(url, run) as connection, Pipeline(url, run) as pipe:
        await QueueConsumer(connection, "stage:generate", 30).renew(
            WorkerInfo(release=RELEASE, refused=1, problem="is sick")
        )
        await announce(url, run, 1)
        _, batch = await paced(pipe, 1)
        async with serving(url, run, OneTurn):
            await submit(pipe, 1)
            await asyncio.sleep(0.1)
            assert (await state(url, run))["stages"]["episode"]["backlog"] == 1
        batch.cancel()


@pytest.mark.parametrize("stage", ["episode", "episode:shop"])
async def test_a_stale_group_runs_its_episodes_again_from_its_prompt(url, run, stage, monkeypatch):
    monkeypatch.setattr(OneTurn, "stage", stage)

    async def finished():
        return (await state(url, run))["results"]["waiting"]

    async with serving(url, run, generator, OneTurn), Pipeline(url, run) as pipe:
        await submit(pipe, 1, stage)
        await until(finished)
        await announce(url, run, 2)
        (group,) = (await anext(pipe.results(max_staleness=0))).groups
    assert (group.version, group.prompt_ids) == (2, list(b"a"))


@pytest.mark.expect_log("no live generate worker")
async def test_episodes_without_a_generate_worker_say_so(any_url, run):
    async with Pipeline(any_url, run, worker_timeout=0.1, lease=1, reply_ttl=1) as pipe:
        assert "episode" not in (await state(any_url, run))["stages"]
        await submit(pipe, 1)
        with pytest.raises(NoWorkers, match="no live episode worker"):
            await anext(pipe.results())
        async with serving(any_url, run, OneTurn):
            with pytest.raises(NoWorkers, match="no live generate worker"):
                await pipe.generate("a", stages=["episode"])
            with pytest.raises(NoWorkers, match="no live generate worker"):
                await anext(pipe.results())
            status = await state(any_url, run)
    assert status["bottleneck"] == "generate"
    assert [(one["kind"], one["stage"]) for one in status["diagnosis"]] == [("no_worker", "generate")]
