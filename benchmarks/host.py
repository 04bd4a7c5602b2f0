"""The host's time for a decode step: the generate role on the native engine, with the model taken out."""

import asyncio
import statistics
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.harness import MODEL, Line
from benchmarks.workloads import ids
from pipeline import Sampling
from pipeline.client.jobs import make_job
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.tasks import cancel
from pipeline.serving.role import JobContext
from workers.engine.model_runner import ModelRunner, StepOutput
from workers.engine.model_thread import ModelThread
from workers.engine.native import NativeEngine
from workers.engine.samples import unpack_tokens
from workers.model.forward_batch import BlockTables, ForwardBatch
from workers.roles.generate import Generate

GROUP_SIZE = 16
PROMPT_TOKENS = 4000
WARM_UP_STEPS = 32
STEPS = 256
BLOCK_SIZE = 16
ARRAYS = ("cu_seqlens_q", "seq_lens", "positions", "block_table", "slot_mapping", "slot_copies")


class NoModel(ModelRunner):
    """Builds the arrays that an accelerator reads, and "draws" the tokens of `text` from anywhere in it."""

    def __init__(self):
        ModelThread.__init__(self, threads=1, stall_timeout=300)
        self.model = SimpleNamespace(name=MODEL, module=None)
        self.num_blocks, self.block_size, self.num_state_slots = 1 << 17, BLOCK_SIZE, 0
        self._block_tables = BlockTables()
        self.text = None
        self.clock = []  # the process's time at each step of `batch_size` tokens
        self.batch_size = 0

    def report(self):
        return WorkerInfo()

    def execute(self, step, on_launch=lambda: None):
        batch = ForwardBatch(step.chunks, self.block_size, self._block_tables)
        for name in ARRAYS:
            getattr(batch, name)
        np.array(step.inputs)
        on_launch()
        sampling = step.sampling
        if len(step.inputs) == len(sampling) == self.batch_size:
            self.clock.append(time.process_time())
        rows = np.zeros((len(sampling), 3), np.float32)
        rows[:, 0] = self.text[((sampling.rng_key >> 32).astype(int) + sampling.position) % len(self.text)]
        return StepOutput(unpack_tokens(rows, sampling), None)


async def step_seconds(engine, runner, num_sequences):
    """The mean processor time, of all threads, between two full decode steps."""
    runner.clock, runner.batch_size = [], num_sequences
    role = Generate(engine)
    sampling = Sampling(n=GROUP_SIZE, max_tokens=4000, stop=["</answer>"], ignore_eos=True, seed=0)
    jobs = [make_job(ids(PROMPT_TOKENS, group), sampling) for group in range(num_sequences // GROUP_SIZE)]
    tasks = [asyncio.create_task(role.handle(job, JobContext())) for job in jobs]
    while len(runner.clock) <= WARM_UP_STEPS + STEPS:
        done, _ = await asyncio.wait(tasks, timeout=0.05, return_when=asyncio.FIRST_COMPLETED)
        if done:
            raise RuntimeError(f"a job ended early: {done.pop()}")
    await cancel(*tasks)
    return (runner.clock[WARM_UP_STEPS + STEPS] - runner.clock[WARM_UP_STEPS]) / STEPS


async def host(options):
    runner = NoModel()
    engine = NativeEngine(runner, max_sequences=1024, step_tokens=8192, requeue_timeout=30)
    text = (Path(__file__).parents[1] / "README.md").read_text()
    runner.text = np.array(engine.tokenizer.encode(text.replace("</answer>", "")[:20_000]))
    running = asyncio.create_task(engine.run())
    try:
        for asynchronous, mode in (True, "queued ahead"), (False, "one at a time"):
            runner.asynchronous = asynchronous
            for size in 1024, 64:
                seconds = [await step_seconds(engine, runner, size) for _ in range(options.rounds)]
                median = statistics.median(seconds)
                measure = f"Host time for a decode step of {size:,} sequences, {mode}"
                yield Line(measure, f"{median * 1e3:.2f} ms", "", f"{median * 1e6 / size:.1f} µs a token")
    finally:
        await cancel(running)
