"""float32 rollouts beside an earlier release, before and after a weight update."""

import asyncio
import os
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness import MODEL, Line, rates, speedup
from benchmarks.rollout import Ours
from pipeline import Pipeline
from pipeline.launch.private_redis import redis_or_private
from pipeline.runtime.child import Child, scratch_folder

# Each release publishes in its own format. bfloat16 no longer holds the scaled weights exactly.
PUBLISH = """
import os, sys, torch, transformers, workers
name, store, run = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
for weight in model.parameters():
    weight.data *= 1.0001
with workers.Publisher(store, os.environ["ROLLSTREAM_REDIS"], run) as publisher:
    publisher.publish(model)
"""


async def release(options):
    if not options.baseline:
        yield Line("float32 rollouts against an earlier release", "", "", "not run: give --baseline")
        return
    checkouts = {"ours": Path(__file__).parents[1], "baseline": options.baseline.resolve()}
    async with redis_or_private(None) as url, AsyncExitStack() as stack:
        store = stack.enter_context(scratch_folder())
        pipes = {}
        for run, checkout in checkouts.items():
            worker = [sys.executable, "-P", "-m", "workers", "generate", "--model", MODEL]
            environment = {"PYTHONPATH": str(checkout), "ROLLSTREAM_REDIS": url}
            stack.callback(Child([*worker, "--run", run], environment).kill)
            pipes[run] = await stack.enter_async_context(Pipeline(url, run, worker_timeout=None))

        async def compare(measure):
            contenders = {run: Ours(pipe.generate) for run, pipe in pipes.items()}
            found = await rates(contenders, workloads.short, 3 * options.rounds, workloads.ROLLOUT_WARM_UP)
            served = {
                span.version for one in contenders.values() for span in one.groups[0].samples[0].versions
            }
            return speedup(f"{measure}, on version {min(served)}", found["ours"], found["baseline"])

        yield await compare("float32 rollouts against the earlier release")
        for run, checkout in checkouts.items():
            command = [sys.executable, "-P", "-c", PUBLISH, MODEL, store, run]
            environment = os.environ | {"PYTHONPATH": str(checkout), "ROLLSTREAM_REDIS": url}
            await asyncio.to_thread(subprocess.run, command, env=environment, check=True)
        await asyncio.sleep(10)  # for the workers to load it
        yield await compare("The same after an update")
