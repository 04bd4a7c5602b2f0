"""Weight updates: their size, their time, and what they take from a worker that decodes."""

import asyncio
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks import peers, shapes, workloads
from benchmarks.harness import MODEL, RUN, Line, speedup
from pipeline import Sampling
from pipeline.client.jobs import make_job
from pipeline.launch.private_redis import redis_or_private
from pipeline.runtime.child import scratch_folder
from pipeline.runtime.tasks import cancel
from pipeline.serving.role import JobContext
from pipeline.streams.transport.connection import Connection
from workers import Publisher
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.roles.generate import Generate

ROOT = Path(__file__).parents[1]
# Small enough to be published every second on the worker's own cores.
SMALL = LlamaConfig(
    vocab_size=2048,
    hidden_size=256,
    intermediate_size=768,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=8192,
)


def train_step(model, optimizer, round):
    """AdamW at 1e-6 on float32 master weights, from a real gradient."""
    ids = torch.tensor([workloads.ids(64, round, row) for row in range(4)])
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


async def update(publisher, model, engine):
    """Seconds that the trainer is held, until the worker has the version, and of the longest decode gap."""
    began = last = time.perf_counter()
    version, gap, tokens, swapped = engine.version + 1, 0.0, engine.report().tokens, None
    copying = asyncio.create_task(asyncio.to_thread(lambda: publisher.publish(model) and time.perf_counter()))
    while True:
        await asyncio.sleep(0.005)
        now, report = time.perf_counter(), engine.report()
        if report.tokens > tokens:
            gap, last, tokens = max(gap, now - last), now, report.tokens
            if swapped:
                return await copying - began, swapped - began, gap
        if report.version == version:
            swapped = swapped or now


async def weights(options):
    """A full and a delta update of a bfloat16 policy, while a worker decodes."""
    model = copy.deepcopy(peers.model())
    optimizer, sizes = torch.optim.AdamW(model.parameters(), 1e-6), {}
    engine = NativeEngine(ModelRunner(MODEL, "cpu"))
    async with redis_or_private(None) as url, Connection(url, RUN) as connection:
        role = Generate(engine, connection)
        running = asyncio.create_task(role.run())
        with (
            tempfile.TemporaryDirectory() as store,
            Publisher(store, url, RUN, dtype=torch.bfloat16) as publisher,
        ):
            for round, kind in enumerate(["full", "delta"]):
                train_step(model, optimizer, round)
                job = make_job(workloads.ids(128, round), Sampling(n=8, max_tokens=2000, ignore_eos=True))
                decoding = asyncio.create_task(role.handle(job, JobContext()))
                await asyncio.sleep(1.5)
                held, arrived, gap = await update(publisher, model, engine)
                await cancel(decoding)
                sizes[kind] = sum(file.stat().st_size for file in max(Path(store, RUN).iterdir()).iterdir())
                times = (
                    f"trainer held {held:.2f} s, served after {arrived:.2f} s, decoding paused {gap:.2f} s"
                )
                yield Line(f"A {kind} update", f"{sizes[kind] / 1e6:.1f} MB", "", times)
        await cancel(running)
    ratio = sizes["full"] / sizes["delta"]
    yield Line("A delta against a full update", "", "", f"{ratio:.0f}x smaller")


async def large_update(options):
    """Publishing and loading a 0.6B model."""
    async with redis_or_private(None) as url:
        with scratch_folder() as store:
            arguments = [shapes.checkpoint("qwen3-0.6b"), RUN, store, str(options.rounds)]
            command = [sys.executable, "-m", "benchmarks.update_trainer", *arguments]
            environment = os.environ | {"ROLLSTREAM_REDIS": url}
            output = await asyncio.to_thread(subprocess.check_output, command, cwd=ROOT, env=environment)
    print(f"  {output.decode().strip()}", file=sys.stderr)
    for kind, seconds in json.loads(output).items():
        measure = f"A {kind} update of a 0.6B model, until it is served"
        yield Line(measure, f"{statistics.median(seconds):.2f} s", "", "")


async def publish_every_second(publisher, model):
    while True:
        for weight in model.parameters():
            weight.data *= 1.001
        await asyncio.gather(asyncio.to_thread(publisher.publish, model), asyncio.sleep(1))


async def long_decode(folder, model=None, keep_kv=False):
    """Decode 8 samples behind long prompts, while `model` is published if there is one.

    Returns tokens/s, the longest time without a token, and the longest pause that the worker reported.
    """
    engine = NativeEngine(ModelRunner(str(folder), "cpu", cache_gib=0.5), keep_kv=keep_kv)
    sampling = Sampling(max_tokens=2000, ignore_eos=True)
    jobs = [make_job([id % SMALL.vocab_size for id in workloads.ids(4000, n)], sampling) for n in range(8)]
    async with redis_or_private(None) as url, Connection(url, RUN) as connection:
        role = Generate(engine, connection)
        background = [asyncio.create_task(role.run())]
        decoding = asyncio.gather(*(role.handle(one, JobContext()) for one in jobs))
        while not decoding.done() and not all(job.samples and job.samples[0].token_ids for job in jobs):
            await asyncio.sleep(0.01)
        with scratch_folder() as store, Publisher(store, url, RUN) as publisher:
            if model:
                background.append(asyncio.create_task(publish_every_second(publisher, model)))
            began = time.perf_counter()
            tokens_before = engine.report().tokens
            last_token_at = {}  # by job and length
            gap = pause = 0.0
            while not decoding.done():
                await asyncio.sleep(0.02)
                now = time.perf_counter()
                for number, [sample] in enumerate(job.samples for job in jobs):
                    if not sample.finish_reason:
                        gap = max(gap, now - last_token_at.setdefault((number, len(sample.token_ids)), now))
                pause = max(pause, engine.report().swap_seconds)
            await decoding
            await cancel(*background)
    return (engine.report().tokens - tokens_before) / (now - began), gap, pause


async def frequent_versions(options):
    """Decoding behind 4,000-token prompts with a new version every second, beside none."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(SMALL)
    with scratch_folder() as folder:
        model.save_pretrained(folder)
        undisturbed, _, _ = await long_decode(folder)
        rate, gap, pause = await long_decode(folder, model)
        yield speedup("Decoding with a version every second against none", rate, undisturbed)
        measure = "The pause shown against a sample's longest wait"
        yield Line(measure, f"{pause:.2f} s", f"{gap:.2f} s", f"{pause / gap:.2f}x")
        rate, _, _ = await long_decode(folder, model, keep_kv=True)
        yield speedup("The same decoding with `--keep-kv`", rate, undisturbed)
