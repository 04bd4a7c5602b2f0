"""What episodes cost: prefill tokens on several workers, bytes through Redis, and processor time."""

import asyncio
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import NamedTuple

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks import episode_agent
from benchmarks.harness import MODEL, RUN, Line
from pipeline import Pipeline, Sampling
from pipeline.config import WorkerConfig
from pipeline.launch.private_redis import redis_or_private
from pipeline.protocol.codec import encode
from pipeline.protocol.status import WorkerInfo
from pipeline.serving.worker import Worker
from pipeline.streams.status import read_snapshot
from pipeline.streams.transport.connection import Connection
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.engine.stub import StubEngine
from workers.roles.episode import Episodes
from workers.roles.generate import Generate
from workers.text import template_process
from workers.text.tokenizer import Tokenizer

MAX_PREFILL_RATIO = 1.3
MAX_BYTES_RATIO = 10
MAX_TIME_RATIO = 16
MAX_SEQUENCES = 32  # of each worker, so that one can run all episodes at once


class Workload(NamedTuple):
    groups: int
    n: int
    turns: int
    prompt_words: int
    reply_tokens: int
    observation_words: int


class Counts(NamedTuple):
    """What a run of a workload cost."""

    prefill_tokens: list[int]  # of each generate worker
    redis_bytes: int  # in and out, heartbeats and polls included
    result_bytes: int


class CountingRunner(ModelRunner):
    """Counts the tokens that go through the model."""

    num_tokens = 0

    def execute(self, step):
        self.num_tokens += sum(chunk.end - chunk.start for chunk in step.chunks)
        return super().execute(step)


class NoModel(StubEngine):
    """Makes up tokens for a real tokenizer, so that the time is that of the work around the model."""

    def __init__(self, model):
        super().__init__()
        self.tokenizer = Tokenizer(model)
        self._info = WorkerInfo(engine="none", model=model, tokenizer=self.tokenizer.fingerprint)

    def report(self):
        return super().report() | self._info


@asynccontextmanager
async def serving(url, build_role):
    """Run a worker in this process, on a connection of its own."""
    async with Connection(url, RUN) as connection:
        worker = Worker(connection, build_role(connection), WorkerConfig())
        task = asyncio.create_task(worker.run())
        try:
            yield
        finally:
            worker.stop()
            await task


async def redis_bytes(connection):
    stats = await connection.redis.info("stats")
    return stats["total_net_input_bytes"] + stats["total_net_output_bytes"]


async def wait_until_ready(connection, num_workers):
    while True:
        stages = (await read_snapshot(connection, ["generate", "episode"])).stages
        workers = stages["generate"].live + stages["episode"].live
        if sum(not worker.info.problem for worker in workers) == num_workers:
            return
        await asyncio.sleep(0.1)


async def run_episodes(pipe, workload):
    """Submit the workload, and return its groups."""
    meta = {"turns": workload.turns, "words": workload.observation_words}
    for number in range(workload.groups):
        prompt = episode_agent.made_up_text(number, workload.prompt_words)
        sampling = Sampling(n=workload.n, max_tokens=workload.reply_tokens, seed=number, ignore_eos=True)
        await pipe.submit(prompt, sampling, meta=meta, stages=["episode"])
    batch = await anext(pipe.results(groups=workload.groups))
    await batch.commit()
    errors = [sample.error for group in batch.groups for sample in group.samples if sample.error]
    if errors or batch.failures:
        raise RuntimeError(f"an episode failed: {[*batch.failures, *errors][0]}")
    return batch.groups


@asynccontextmanager
async def fleet(engines):
    """Yield a client and a connection of a new run, with one episode worker and a worker for each engine."""
    agent = f"{episode_agent.__file__}:solve"
    async with AsyncExitStack() as stack:
        url = await stack.enter_async_context(redis_or_private(None))
        for engine in engines:
            await stack.enter_async_context(serving(url, lambda _, engine=engine: Generate(engine)))
        await stack.enter_async_context(serving(url, lambda own: Episodes(own, WorkerConfig(agent=agent))))
        connection = await stack.enter_async_context(Connection(url, RUN))
        pipe = await stack.enter_async_context(Pipeline(url, RUN))
        await wait_until_ready(connection, len(engines) + 1)
        yield pipe, connection


async def count(model, workload, *, workers):
    """Run a workload on a Redis of its own, with one episode worker and so many native generate workers."""
    runners = [CountingRunner(model, "cpu", cache_gib=0.1) for _ in range(workers)]
    engines = [NativeEngine(runner, MAX_SEQUENCES) for runner in runners]
    async with fleet(engines) as (pipe, connection):
        before = await redis_bytes(connection)
        groups = await run_episodes(pipe, workload)
        moved = await redis_bytes(connection) - before
    # Each drawn token costs one token through the model. All the others are prefill.
    prefill = [one.num_tokens - engine.report().tokens for one, engine in zip(runners, engines, strict=True)]
    return Counts(prefill, moved, sum(len(encode(group)) for group in groups))


@contextmanager
def small_model():
    """Yield the folder of a random model of two layers, with SmolLM2's tokenizer and chat template."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=32_768, **shape)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        yield folder


def ratio_line(measure, ours, peer, unit, limit):
    error = f"{measure}: over {limit} times" if ours > limit * peer else None
    return Line(measure, f"{ours:,} {unit}", f"{peer:,} {unit}", f"{ours / peer:.2f}x", error)


async def episode_prefill(options):
    """The prefill tokens of ten-turn episodes on four workers, against those on one."""
    workload = Workload(groups=8, n=4, turns=10, prompt_words=400, reply_tokens=32, observation_words=60)
    with small_model() as model:
        one = await count(model, workload, workers=1)
        four = await count(model, workload, workers=4)
    print(f"  prefill tokens of each worker: {four.prefill_tokens}", file=sys.stderr)
    measure = "Prefill of 32 ten-turn episodes, four workers against one"
    yield ratio_line(measure, sum(four.prefill_tokens), sum(one.prefill_tokens), "tokens", MAX_PREFILL_RATIO)


async def episode_bytes(options):
    """The bytes that a 30-turn episode moves through Redis, against those of its result."""
    workload = Workload(groups=1, n=1, turns=30, prompt_words=400, reply_tokens=100, observation_words=150)
    with small_model() as model:
        counts = await count(model, workload, workers=4)
    measure = "Bytes through Redis for an episode of 30 turns, against its result"
    yield ratio_line(measure, counts.redis_bytes, counts.result_bytes, "bytes", MAX_BYTES_RATIO)


def processor_seconds():
    """Return the processor time of this process, which has the workers, and of their chat templates."""
    children = [one for one in psutil.Process().children() if template_process.__name__ in one.cmdline()]
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


async def episode_time(options):
    """The workers' processor time for an episode of 100 turns, against that for one of 10."""
    short = Workload(groups=1, n=1, turns=10, prompt_words=400, reply_tokens=100, observation_words=150)

    async def seconds(pipe, workload, repeats):
        before = processor_seconds()
        for _ in range(repeats):
            await run_episodes(pipe, workload)
        return (processor_seconds() - before) / repeats

    with small_model() as model:
        async with fleet([NoModel(model)]) as (pipe, _):
            await run_episodes(pipe, short)  # starts the processes
            rounds = [
                (await seconds(pipe, short._replace(turns=100), 1), await seconds(pipe, short, 10))
                for _ in range(options.rounds)
            ]
    ours, peer = (round(1000 * statistics.median(column)) for column in zip(*rounds, strict=True))
    yield ratio_line(
        "Processor time for an episode of 100 turns, against 10", ours, peer, "ms", MAX_TIME_RATIO
    )
