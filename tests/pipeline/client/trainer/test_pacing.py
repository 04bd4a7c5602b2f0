"""Pacing belongs to the trainers that asked for it."""

import asyncio

import pytest

from pipeline import Pipeline
from tests.support.processes import until
from tests.support.serving import serving, state
from tests.support.trainers import announce, first_paced_batch, generated, generator, submit


async def test_another_client_gets_its_result_and_pacing_holds(url, run):
    async with serving(url, run, generator), Pipeline(url, run) as trainer, Pipeline(url, run) as other:
        await first_paced_batch(trainer, 200)
        assert len((await anext(other.results())).groups) == 1
        await asyncio.sleep(0.2)
        status = await state(url, run)
    assert (status["stages"]["generate"]["finished"], status["bottleneck"]) == (3, "trainer")
    assert status["problems"] == []


async def test_jobs_wait_for_a_trainer_that_left_until_an_unpaced_one_comes(url, run):
    async with serving(url, run, generator):
        async with Pipeline(url, run, lease=0.3) as trainer:
            await (await first_paced_batch(trainer, 20)).commit()
        await asyncio.sleep(0.4)
        status = await state(url, run)
        assert status["bottleneck"] == "trainer"
        [problem] = status["problems"]
        assert problem.startswith("No trainer is connected, with 18 groups waiting for one.")

        async def all_are_generated():
            return await generated(url, run) == 20

        async with Pipeline(url, run) as other:
            await anext(other.results())
            await until(all_are_generated)


@pytest.mark.expect_log("does not answer", "lost")
async def test_pacing_holds_when_redis_loses_its_data(server, run):
    url = server.url
    async with serving(url, run, generator, lease=10), Pipeline(url, run) as trainer:
        await first_paced_batch(trainer, 2)
        server.client.flushall()
        async with Pipeline(url, run) as producer:
            await asyncio.gather(*(producer.submit([1]) for _ in range(200)))
            await until(lambda: server.client.exists(f"rollstream:{{{run}}}:paced"))
            assert len((await anext(trainer.results(groups=2, max_staleness=0))).groups) == 2
            await asyncio.sleep(0.2)
            assert await generated(url, run) <= 4  # the trainer's first two may have been sent again


async def test_a_run_without_pacing_goes_on_after_a_data_loss(server, run):
    async with serving(server.url, run, generator, lease=0.4), Pipeline(server.url, run) as pipe:
        server.client.flushall()
        await submit(pipe, 20)

        async def all_are_generated():
            return await generated(server.url, run) == 20

        await until(all_are_generated)


@pytest.mark.parametrize("max_staleness", [None, 5])
async def test_a_batch_has_the_version_that_came_while_it_waited(url, run, max_staleness):
    async with serving(url, run, generator), Pipeline(url, run) as pipe:
        await submit(pipe, 1, min_version=3)
        batch = asyncio.ensure_future(anext(pipe.results(max_staleness=max_staleness)))
        await asyncio.sleep(0.1)
        await announce(url, run, 3)
        assert ((await batch).version, (await batch).groups[0].version) == (3, 3)
