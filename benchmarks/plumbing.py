"""The queue without a model: its own speed, its scaling, and its memory over time."""

import asyncio
import random
import statistics
import sys
import time
from contextlib import asynccontextmanager
from functools import partial

import psutil
from redis.asyncio import Redis

from benchmarks import workloads
from benchmarks.harness import RUN, Line, fleet, redis_seconds, speedup, worker_processes
from benchmarks.rollout import Ours
from pipeline import Pipeline, Sampling
from pipeline.config import WorkerConfig
from pipeline.runtime.child import Child, scratch_folder

_JOBS, _TRIPS = 20_000, 1000


async def flood(ask, count, lanes=1000):
    async def lane():
        for _ in range(count // lanes):
            await ask()

    began = time.perf_counter()
    await asyncio.gather(*(lane() for _ in range(lanes)))
    return count / (time.perf_counter() - began)


async def round_trip(ask):
    times = []
    for _ in range(_TRIPS):
        began = time.perf_counter()
        await ask()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


async def bare(redis, batch):
    """The peer: a job and its reply on plain streams, with no guarantees."""
    async with redis.pipeline(transaction=False) as commands:
        for _ in range(batch):
            commands.xadd("bare:jobs", {"body": bytes(2000)}, maxlen=2000)
        await commands.execute()
    while batch:
        [(_, entries)] = await redis.xreadgroup("all", "client", {"bare:replies": ">"}, block=0, noack=True)
        batch -= len(entries)


@asynccontextmanager
async def echoing():
    """Yields a pipeline and a plain client, while `echo.py` serves both."""
    async with fleet() as pipe, Redis.from_url(pipe.url, protocol=2) as redis:
        for stream in ("bare:jobs", "bare:replies"):
            await redis.xgroup_create(stream, "all", mkstream=True)
        echo = Child([sys.executable, "-m", "benchmarks.echo", RUN], {"ROLLSTREAM_REDIS": pipe.url})
        try:
            yield pipe, redis
        finally:
            echo.kill()


async def queue(options):
    prompt, found = workloads.ids(500), []
    async with echoing() as (pipe, redis):
        await pipe.generate(prompt)
        for _ in range(options.rounds):
            before = await redis_seconds(redis)
            rate = await flood(lambda: pipe.generate(prompt), _JOBS)
            cost = (await redis_seconds(redis) - before) / _JOBS
            plain = 500 * await flood(lambda: bare(redis, 500), _JOBS // 500, lanes=1)
            trips = await round_trip(lambda: pipe.generate(prompt)), await round_trip(lambda: bare(redis, 1))
            found.append((rate, plain, *trips, cost))
    rate, plain, trip, plain_trip, cost = map(statistics.median, zip(*found, strict=True))
    yield speedup("Queue alone against bare streams, 2 kB jobs", rate, plain, unit="jobs/s")
    times = f"{trip:.2f} ms", f"{plain_trip:.2f} ms", f"{trip / plain_trip:.2f}x"
    yield Line("Queue alone, median round trip", *times)
    yield Line("Redis's processor time for one job and stage", f"{cost * 1e6:.0f} µs", "", "")


async def history(options):
    """The queue's jobs with and without a history, and the same with graded samples, which it sums up.

    The difference is smaller than the machine's drift, so the two take many short turns, each first in turn.
    """
    prompt = workloads.ids(500)
    graded = {"completion_ids": [prompt[:16]] * 8, "rewards": list(range(8)), "stages": ["reference"]}
    async with echoing() as (keeping, _), Pipeline(keeping.url, f"{RUN}-plain") as plain:
        for measure, job in [("Queue alone", {}), ("The same with 8 graded samples a job", graded)]:
            rates = {keeping: [], plain: []}
            for turn in range(8 * options.rounds):
                for pipe in (keeping, plain)[:: -1 if turn % 2 else 1]:
                    rates[pipe].append(await flood(partial(pipe.generate, prompt, **job), _JOBS // 5))
            ratios = [ours / peer for ours, peer in zip(rates[keeping], rates[plain], strict=True)]
            error = statistics.stdev(ratios) / len(ratios) ** 0.5
            means = (f"{statistics.fmean(rates[pipe]):,.0f} jobs/s" for pipe in (keeping, plain))
            result = f"{statistics.geometric_mean(ratios):.3f}x ± {error:.3f}"
            yield Line(f"{measure}, with the history against without", *means, result)


async def scaling(options):
    """Each worker runs 4 groups at once, at 20 ms a step, and gets 128 groups.

    One round, as sleeping takes the same time in each.
    """
    worker = WorkerConfig(role="generate", engine="stub", step_seconds=0.02, max_sequences=8)
    shapes, found = {"even": [32] * 128, "long-tailed": workloads.BUDGETS * 8}, {}
    for count in (1, 8, 64):
        async with fleet(*[worker] * count) as pipe:
            for shape, lengths in shapes.items():
                budgets = random.Random(0).sample(lengths * count, len(lengths) * count)
                jobs = [([1], Sampling(n=2, max_tokens=budget)) for budget in budgets]
                began = time.perf_counter()
                found[shape, count] = await Ours(pipe.generate)(jobs) / (time.perf_counter() - began)
                if count > 1:
                    measure = f"{count} stub workers against {count} times one, {shape} lengths"
                    yield speedup(measure, found[shape, count], count * found[shape, 1])


async def soak(options):
    """Memory after the usual number of jobs, and after ten times as many."""
    from tests.support.models import Zoo

    with scratch_folder() as folder:
        tiny = {"model": Zoo(folder)(), "device": "cpu", "cache_gib": 0.01}
        for name, settings, usual in [("stub", {"engine": "stub"}, 10_000), ("native", tiny, 1000)]:
            async with (
                fleet(WorkerConfig(role="generate", **settings)) as pipe,
                Redis.from_url(pipe.url) as redis,
            ):
                [worker], sizes = await worker_processes(pipe.url), []
                for count in (usual, 9 * usual):
                    await stream(pipe, count)
                    used = (await redis.info("memory"))["used_memory"]
                    sizes.append((used, worker.memory_info().rss, psutil.Process().memory_info().rss))
            for part, before, after in zip(("Redis", "worker", "client"), *sizes, strict=True):
                measure = f"Memory of the {part} after {10 * usual:,} {name} jobs against {usual:,}"
                yield Line(
                    measure,
                    f"{after / 1e6:.1f} MB",
                    f"{before / 1e6:.1f} MB",
                    f"{(after - before) / 1e6:+.1f} MB",
                )


async def stream(pipe, count):
    rng, sampling = random.Random(count), Sampling(n=2, max_tokens=2)

    async def consume():
        for _ in range(count // 100):
            await (await anext(pipe.results(groups=100))).commit()

    producer = flood(lambda: pipe.submit(rng.choices(range(3, 200), k=20), sampling), count, lanes=100)
    await asyncio.gather(producer, consume())
    await asyncio.sleep(2)
