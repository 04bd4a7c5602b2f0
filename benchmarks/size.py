"""The queue at real sizes: groups of 16 x 8k tokens, through three stages to a trainer's tensors."""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from contextlib import asynccontextmanager

import torch
from redis.asyncio import Redis

from benchmarks.harness import RUN, Line, fleet, redis_seconds, speedup
from benchmarks.size_worker import HOPS, IDS, LOGPROBS, PROMPT, SAMPLING, STAGES, bodies
from pipeline import Sampling
from pipeline.client.admin import run_status
from pipeline.config import WorkerConfig
from pipeline.runtime.child import Child
from pipeline.streams.transport.connection import Connection
from workers import to_tensors

_GROUP_TOKENS = SAMPLING.n * SAMPLING.max_tokens
_GROUPS, _BATCH = 64, 4  # in a round, and in a batch
_TRAINER_GROUPS = 32
_GPU_TOKENS_PER_SECOND = 10_000


@asynccontextmanager
async def three_stages():
    """Yields a pipeline and a plain client, with a worker process for each stage."""
    async with fleet() as pipe, Redis.from_url(pipe.url, protocol=2) as redis:
        for stream in HOPS:
            await redis.xgroup_create(stream, "all", mkstream=True)
        command = [sys.executable, "-m", "benchmarks.size_worker", pipe.url, RUN]
        workers = [Child([*command, stage]) for stage in STAGES]
        try:
            yield pipe, redis
        finally:
            for worker in workers:
                worker.kill()


async def submit(pipe, groups, lists=False):
    jobs = [pipe.submit(PROMPT, SAMPLING, stages=STAGES, meta={"lists": lists}) for _ in range(groups)]
    await asyncio.gather(*jobs)


async def ours(pipe, groups, lists=False):
    """Returns the last batch's tensors."""
    await submit(pipe, groups, lists)
    results = pipe.results(groups=_BATCH)
    for _ in range(groups // _BATCH):
        batch = await anext(results)
        tensors = to_tensors(batch)
        await batch.commit()
    return tensors


async def bare(redis, groups):
    """The peer: the same bytes over the same hops, with no guarantees. Nobody decodes them."""
    async with redis.pipeline(transaction=False) as commands:
        for _ in range(groups):
            commands.xadd(HOPS[0], {"body": bodies()[0]})
        await commands.execute()
    while groups:
        for _, entries in await redis.xreadgroup("all", "client", {HOPS[-1]: ">"}, _BATCH, 2000, noack=True):
            await redis.xdel(HOPS[-1], *(entry for entry, _ in entries))
            groups -= len(entries)


def is_right(tensors):
    expected = {"input_ids": IDS, "old_logprobs": LOGPROBS, "ref_logprobs": LOGPROBS}
    return all(
        torch.equal(
            getattr(tensors, name)[:, len(PROMPT) :], torch.tensor(row).expand(_BATCH * SAMPLING.n, -1)
        )
        for name, row in expected.items()
    )


async def throughput(rounds):
    async with three_stages() as (pipe, redis):
        contenders = {
            "packed": lambda groups: ours(pipe, groups),
            "lists": lambda groups: ours(pipe, groups, lists=True),
            "bare": lambda groups: bare(redis, groups),
        }
        right = [is_right(await ours(pipe, _BATCH, lists)) for lists in (False, True)]
        await bare(redis, _BATCH)
        rates, costs = {name: [] for name in contenders}, {name: [] for name in contenders}
        tokens = _GROUPS * _GROUP_TOKENS
        for _ in range(rounds):
            for name, contender in contenders.items():
                before, began = await redis_seconds(redis), time.perf_counter()
                await contender(_GROUPS)
                rates[name].append(tokens / (time.perf_counter() - began))
                costs[name].append((await redis_seconds(redis) - before) / tokens)
    rate = {name: statistics.median(values) for name, values in rates.items()}
    cost, bare_cost = statistics.median(costs["packed"]), statistics.median(costs["bare"])
    line = speedup(
        "Groups of 16 x 8k tokens through three stages against bare streams", rate["packed"], rate["bare"]
    )
    yield line._replace(error=None if all(right) else "the tensors do not hold what the workers sent")
    yield speedup("The same, with the workers packing lists", rate["lists"], rate["bare"])
    gpus = 0.5 / cost / _GPU_TOKENS_PER_SECOND
    yield Line(
        "Redis's processor time for one token and three stages",
        f"{cost * 1e9:.0f} ns",
        f"{bare_cost * 1e9:.0f} ns",
        f"half a core feeds {gpus:,.0f} GPUs of {_GPU_TOKENS_PER_SECOND:,} tokens/s",
    )


async def trainer_cost():
    """One batch whose groups all wait in Redis, so that the trainer has the machine to itself."""
    async with three_stages() as (pipe, _), Connection(pipe.url, RUN) as connection:
        await submit(pipe, _TRAINER_GROUPS)
        while (await run_status(connection)).results.waiting < _TRAINER_GROUPS:
            await asyncio.sleep(0.1)
        command = [sys.executable, "-m", "benchmarks.size_trainer", pipe.url, RUN, str(_TRAINER_GROUPS)]
        done = await asyncio.to_thread(subprocess.run, command, check=True, stdout=subprocess.PIPE)
    peak, seconds = (total / (_TRAINER_GROUPS * _GROUP_TOKENS) for total in json.loads(done.stdout))
    return Line(
        "A trainer's cost for one token, from Redis to tensors",
        f"{peak:.0f} bytes, {seconds * 1e9:.0f} ns",
        "",
        "",
    )


async def bytes_written():
    """One group of 16 from the stub engine, at 1 ms a step. The short lease makes it save twice a second."""
    worker = WorkerConfig(role="generate", engine="stub", step_seconds=0.001, lease=3)
    written = []
    async with fleet(worker) as pipe, Redis.from_url(pipe.url, protocol=2) as redis:
        await redis.config_set("auto-aof-rewrite-percentage", 0)  # a rewrite would shrink the file
        for max_tokens in (1600, 16_000):
            before = (await redis.info("persistence"))["aof_current_size"]
            await pipe.generate(PROMPT, Sampling(n=16, max_tokens=max_tokens))
            written.append((await redis.info("persistence"))["aof_current_size"] - before)
    short, long = written
    measure = "Bytes in the append-only file, 16 x 16,000 tokens against 16 x 1,600"
    return Line(measure, f"{long / 1e6:.2f} MB", f"{short / 1e6:.2f} MB", f"{long / short:.1f}x")


async def size(options):
    async for line in throughput(options.rounds):
        yield line
    yield await trainer_cost()
    yield await bytes_written()
