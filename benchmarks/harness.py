"""Real workers on a private Redis, and contenders that take turns."""

import asyncio
import inspect
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import NamedTuple

import psutil

from pipeline import Pipeline
from pipeline.client.admin import run_status
from pipeline.launch.launcher import plan_here
from pipeline.launch.plan import Job
from pipeline.launch.private_redis import redis_or_private
from pipeline.launch.supervisor import Supervisor
from pipeline.runtime.tasks import cancel, first_of
from pipeline.streams.transport.connection import Connection

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUN = "benchmark"
_PEER_THREAD = ThreadPoolExecutor(1)


class Line(NamedTuple):
    """One row of the printed table."""

    measure: str
    ours: str
    peer: str
    result: str
    error: str | None = None  # set if a result was wrong, which fails the run


def speedup(measure, ours, peer, unit="tokens/s"):
    return Line(measure, f"{ours:,.1f} {unit}", f"{peer:,.1f} {unit}", f"{ours / peer:.2f}x")


def gap_line(measure, gap, limit=1e-3):
    """The largest gap between our logprobs and a plain forward pass, which is an error over `limit`."""
    error = None if gap <= limit else f"logprobs differ from a plain forward pass by more than {limit}"
    return Line(measure, "", "", f"{gap:.0e}", error)


@asynccontextmanager
async def fleet(*specs, cores=()):
    """Yields a pipeline, with the server's address as `url`, once the workers are ready on their cores."""
    async with redis_or_private(None) as url, Pipeline(url, RUN) as pipe:
        supervisor = Supervisor(url, RUN, plan_here(Job(specs)).workers)
        supervising = asyncio.create_task(supervisor.run(asyncio.Future()))
        try:
            await first_of(supervisor.ready(), asyncio.shield(supervising))
            pipe.url = url
            for process, core in zip(await worker_processes(url), cores, strict=False):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, {core})
            yield pipe
        finally:
            await cancel(supervising)


async def worker_processes(url):
    async with Connection(url, RUN) as connection:
        return [psutil.Process(worker.pid) for worker in (await run_status(connection)).workers]


async def redis_seconds(redis):
    """The processor time that the server has used."""
    used = await redis.info("cpu")
    return used["used_cpu_sys"] + used["used_cpu_user"]


async def run_contender(contender, jobs):
    """A blocking peer gets a thread, so that the pipeline's connections stay alive."""
    if inspect.iscoroutinefunction(contender) or inspect.iscoroutinefunction(contender.__call__):
        return await contender(jobs)
    return await asyncio.get_running_loop().run_in_executor(_PEER_THREAD, contender, jobs)


async def rates(contenders, workload, rounds, warm_up):
    """Each contender's median tokens/s. A contender takes jobs and returns how many tokens it made.

    Every round has new ids of the same shape, so the model is warm and the prefix cache is cold.
    `workload` may be a dict that has one for each contender.
    """
    found = {name: [] for name in contenders}
    for contender in contenders.values():
        await run_contender(contender, warm_up)
    for round in range(rounds):
        for name, contender in contenders.items():
            jobs = (workload[name] if isinstance(workload, dict) else workload)(round)
            began = time.perf_counter()
            tokens = await run_contender(contender, jobs)
            found[name].append(tokens / (time.perf_counter() - began))
            print(f"  round {round + 1}, {name}: {found[name][-1]:,.1f} tokens/s", file=sys.stderr)
    return {name: statistics.median(values) for name, values in found.items()}
