"""A slow worker hands its jobs to faster ones, with the same tokens as if it had kept them."""

import asyncio
from unittest import mock

import pytest

from pipeline import Pipeline, Sampling
from pipeline.protocol.errors import CacheTooSmall
from pipeline.protocol.status import WorkerInfo
from pipeline.serving import stragglers
from pipeline.serving.stragglers import SpeedMeter, StragglerWatch
from pipeline.streams.queue_consumer import Speed
from tests.support.processes import until
from tests.support.serving import serving, state, stub_tokens
from workers.engine.stub import StubEngine
from workers.roles.generate import Generate


async def generate_all(pipe, count, tokens):
    groups = await asyncio.gather(*(pipe.generate([1], Sampling(max_tokens=tokens)) for _ in range(count)))
    for group in groups:
        assert [sample.token_ids for sample in group.samples] == stub_tokens(group)


def drawn(engine):
    return engine.report().tokens


async def problems(url, run):
    return [worker["problem"] for worker in (await state(url, run))["workers"] if worker.get("problem")]


@pytest.mark.slow
async def test_a_slow_worker_hands_over_and_then_takes_jobs_only_from_a_long_queue(real_url, run):
    fast, slow = StubEngine(0.005, max_sequences=4), StubEngine(0.1, max_sequences=4)
    async with (
        Pipeline(real_url, run) as pipe,
        serving(real_url, run, Generate(fast), Generate(slow), lease=4),
    ):
        await generate_all(pipe, 8, 200)
        before = drawn(slow)
        assert 0 < before < 4 * 100
        assert drawn(fast) + before <= 8 * 200 + 4  # only the step in progress is lost
        [problem] = await until(lambda: problems(real_url, run))
        assert "times slower" in problem

        await generate_all(pipe, 8, 100)
        assert drawn(slow) == before

        await generate_all(pipe, 400, 10)
        assert drawn(slow) > before


@pytest.mark.slow
async def test_a_new_idle_worker_takes_over_from_a_slow_one(real_url, run, monkeypatch):
    monkeypatch.setattr(stragglers, "_TRIAL_AGE_SECONDS", 0.2)
    fast, slow = StubEngine(0.005), StubEngine(0.1)
    async with Pipeline(real_url, run) as pipe, serving(real_url, run, Generate(slow)):
        job = asyncio.create_task(generate_all(pipe, 1, 300))
        await until(lambda: drawn(slow))
        async with serving(real_url, run, Generate(fast)):
            await job
    assert drawn(slow) < 100


@pytest.mark.slow
async def test_equal_workers_with_unequal_loads_keep_their_jobs(real_url, run):
    roles = Generate(StubEngine(0.01, max_sequences=1)), Generate(StubEngine(0.01, max_sequences=32))
    async with Pipeline(real_url, run) as pipe, serving(real_url, run, *roles):
        await generate_all(pipe, 33, 250)
        assert "handed_over" not in (await state(real_url, run))["counts"]


def test_a_worker_is_not_measured_while_it_encodes_an_image():
    role, jobs = mock.Mock(batch_size=lambda held: held), [mock.Mock(started_at=0)]
    watch = StragglerWatch(None, role, jobs, lambda: True)
    for now, tokens, encoding in [(1, 0, False), (2, 0, True), (9, 0, True), (10, 0, False), (11, 50, False)]:
        role.report.return_value = WorkerInfo(tokens=tokens, encoding=encoding)
        with mock.patch.object(stragglers, "time", mock.Mock(monotonic=mock.Mock(return_value=now))):
            watch._read_meter()
    assert watch._meter.average().tokens_per_second == 50


class SmallCache(Generate):
    async def handle(self, job, context):
        if len(job.prompt_ids) > 1:
            raise CacheTooSmall("tiny")
        return await super().handle(job, context)


@pytest.mark.slow
async def test_a_slow_worker_takes_a_job_that_the_faster_ones_have_failed(real_url, run):
    fast = [SmallCache(StubEngine(0.005, max_sequences=4)) for _ in range(2)]
    slow = Generate(StubEngine(0.1, max_sequences=4))
    async with Pipeline(real_url, run) as pipe, serving(real_url, run, *fast, slow, lease=4):
        await generate_all(pipe, 12, 200)
        await until(lambda: problems(real_url, run))
        group = await pipe.generate([1, 2], Sampling(max_tokens=2), timeout=15)
    assert group.samples[0].num_tokens == 2


def measure(tokens_each_tenth, batch_size):
    meter = SpeedMeter()
    total = 0
    for tenth, tokens in enumerate([0, *tokens_each_tenth]):
        total += tokens
        meter.read(tenth / 10, tokens=total, batch_size=batch_size)
    return meter


def test_a_pause_lowers_the_average_and_not_the_best():
    meter = measure([40] * 20 + [0] * 20 + [40] * 40, batch_size=4)
    assert meter.best() == pytest.approx(Speed(400, 0.01))
    assert meter.average().tokens_per_second == pytest.approx(300, rel=0.02)


def test_tokens_that_come_in_bursts_do_not_look_fast():
    meter = measure(([0] * 46 + [256] * 4) * 5, batch_size=4)
    assert meter.best().tokens_per_second < 2 * 1024 / 5
