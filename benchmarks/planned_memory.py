"""The plan's estimates of memory, against the peaks of a trainer and a worker on a CPU in float32.

Each is measured in a process of its own, beyond the interpreter and its imports:
`-m benchmarks.planned_memory train URL FOLDER LORA_RANK TOKENS`, or `-m benchmarks.planned_memory serve`.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import workloads
from benchmarks.harness import MODEL, Line
from benchmarks.memory import baseline, resident
from pipeline import Group, Sample, Sampling
from pipeline.launch.memory import read_size, trainer_bytes, worker_bytes
from pipeline.launch.private_redis import redis_or_private
from pipeline.runtime.child import free_port
from pipeline.runtime.tasks import first_of
from workers import Publisher
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.engine.protocol import ModelInput
from workers.training.policy import Policy
from workers.training.ranks import Ranks
from workers.training.settings import RunIdentity, Settings
from workers.training.update import update

MICRO_BATCH_TOKENS = 256
WORKER_TOKENS = 2048
TRAINERS = {  # ranks, the adapter's rank, and the tokens of each of a rank's two samples
    "all weights": (1, 0, MICRO_BATCH_TOKENS),
    "LoRA": (1, 32, MICRO_BATCH_TOKENS),
    "all weights, one of two ranks": (2, 0, MICRO_BATCH_TOKENS),
    "LoRA, with recomputed layers": (1, 32, 4 * MICRO_BATCH_TOKENS),
}


async def planned_memory(options):
    size = read_size(MODEL)
    for name, (ranks, lora_rank, tokens) in TRAINERS.items():
        with tempfile.TemporaryDirectory() as folder:
            async with redis_or_private(None) as url:
                taken = await asyncio.to_thread(measure, ranks, "train", url, folder, lora_rank, tokens)
        planned = trainer_bytes(
            size,
            width=4,
            ranks=ranks,
            lora_rank=lora_rank,
            micro_batch_tokens=MICRO_BATCH_TOKENS,
            sample_tokens=tokens,
            published_width=4,
        )
        yield compare(f"a trainer, {name}", planned, taken)
    planned = worker_bytes(size, width=4, sample_tokens=WORKER_TOKENS, step_tokens=512)
    yield compare("a worker", planned, await asyncio.to_thread(measure, 1, "serve"))


def compare(what, planned, taken):
    error = None if abs(planned / taken - 1) <= 0.15 else f"the plan is over 15% off for {what}"
    figures = f"{planned / 1e9:.2f} GB", f"{taken / 1e9:.2f} GB", f"{planned / taken:.2f}x"
    return Line(f"Planned and measured memory of {what}", *figures, error)


def measure(ranks, *arguments):
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address] if ranks > 1 else []
    command = [sys.executable, *torchrun, "-m", __name__, *map(str, arguments)]
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=on_cpu).stdout)


def train(url, folder, lora_rank, tokens):
    """A step of two passes, between two publishes."""
    ranks, length = Ranks(), int(tokens) - 1
    settings = Settings(
        model=MODEL,
        steps=1,
        lora_rank=lora_rank,
        micro_batch_tokens=MICRO_BATCH_TOKENS,
        store=Path(folder),
        stages=[],
        seeds_jobs=False,
        served_dtype=torch.float32,
        identity=RunIdentity(model=MODEL, input=None, seed=0, name="a"),
    )
    samples = [
        Sample(token_ids=workloads.ids(length, row), logprobs=[-12.0] * length, reward=row) for row in (1, 2)
    ]
    if settings.lora_rank:
        import peft  # noqa: F401
    ranks.tune_allocator()  # as `train` does
    before = baseline()
    policy = Policy(MODEL, ranks, settings)
    with Publisher(settings.store, url, dtype=settings.served_dtype) as publisher:
        publisher.publish_collective(policy.model, wait=True)
        update(policy, [Group(id="a", prompt_ids=[3], samples=samples)], 1e-5)
        publisher.publish_collective(policy.model, wait=True)
    peaks = ranks.gather(resident("VmHWM") - before)
    if ranks.first:
        print(max(peaks))
    ranks.close()


def serve():
    """Score one long sample, in a cache that just holds it."""
    before, size = baseline(), read_size(MODEL)
    cache_gib = 1.25 * 2 * 4 * size.keys * size.layers * WORKER_TOKENS / 2**30
    engine = NativeEngine(ModelRunner(MODEL, "cpu", cache_gib=cache_gib))
    scoring = engine.score(ModelInput(workloads.ids(8)), [workloads.ids(WORKER_TOKENS - 8)], Sampling())
    asyncio.run(first_of(scoring, engine.run()))
    print(resident("VmHWM") - before)


if __name__ == "__main__":
    {"train": train, "serve": serve}[sys.argv[1]](*sys.argv[2:])
