"""Generation, from submit to the last result."""

import asyncio
import os
import time
from contextlib import ExitStack
from functools import partial

import torch

from benchmarks import peers, vllm_peer, workloads
from benchmarks.harness import MODEL, Line, fleet, gap_line, rates, speedup
from pipeline.client.jobs import make_job
from pipeline.config import WorkerConfig
from pipeline.runtime.tasks import cancel
from pipeline.serving.role import JobContext
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.roles.generate import Generate

GENERATOR = WorkerConfig(role="generate", model=MODEL)


class Ours:
    def __init__(self, generate):
        self._generate, self.groups = generate, []

    async def __call__(self, jobs):
        self.groups = await asyncio.gather(*(self._generate(*job) for job in jobs))
        return sum(len(sample.token_ids) for group in self.groups for sample in group.samples)

    def gap(self):
        return max(map(peers.gap, self.groups[::4]))


def arithmetic_limit(jobs):
    """Tokens/s if the linear layers ran at the speed of a large matrix product, and all else were free."""
    left, right, best = torch.randn(2048, 2048), torch.randn(2048, 2048), 0.0
    for _ in range(12):
        began = time.perf_counter()
        left @ right
        best = max(best, 2 * 2048**3 / (time.perf_counter() - began))
    sampled = sum(sampling.n * sampling.max_tokens for _, sampling in jobs)
    flops = workloads.linear_flops(peers.model(), [prompt for prompt, _ in jobs], sampled)
    return sampled * best / flops, best


async def rollout(options):
    """Against vLLM on three workloads, with both in float32."""
    chat, gaps = partial(workloads.chat, options.questions), []
    with ExitStack() as stack:
        vllm = (
            {"vLLM": stack.enter_context(vllm_peer.peer(options.vllm_python, MODEL, "float32"))}
            if options.vllm_python
            else {}
        )
        async with fleet(GENERATOR) as pipe:
            for name, workload in [
                ("Rollout", workloads.rollout),
                (f"Chat ({options.questions.stem if options.questions else 'built-in'})", chat),
                ("Long context", workloads.long),
            ]:
                contenders = {**vllm, "ours": Ours(pipe.generate)}
                main = workload is workloads.rollout
                found = await rates(contenders, workload, options.rounds, workloads.ROLLOUT_WARM_UP)
                ours, measure = found["ours"], f"{name} against vLLM"
                gaps.append(contenders["ours"].gap())
                if vllm:
                    yield speedup(measure, ours, found["vLLM"])
                else:
                    yield Line(measure, f"{ours:,.1f} tokens/s", "", "not run: give --vllm-python")
                if main:
                    limit, flops = arithmetic_limit(workload(0))
                    measure = f"Rollout against the arithmetic limit at {flops / 1e9:.0f} GFLOP/s"
                    yield speedup(measure, ours, limit)
    yield gap_line("Logprobs against a plain forward pass", max(gaps))


async def direct(options):
    """Many short rounds, as the machine drifts by more than 3% within a long one."""
    role = Generate(NativeEngine(ModelRunner(MODEL, "cpu")))
    engine = asyncio.create_task(role.run())
    async with fleet(GENERATOR) as pipe:
        contenders = {
            "ours": Ours(pipe.generate),
            "direct": Ours(lambda *job: role.handle(make_job(*job), JobContext())),
        }
        found = await rates(contenders, workloads.short, 8 * options.rounds, workloads.ROLLOUT_WARM_UP)
    await cancel(engine)
    yield speedup("Pipeline against the engine called directly", found["ours"], found["direct"])


async def against_generate(measure, workload, rounds):
    async with fleet(GENERATOR) as pipe:
        contenders = {"ours": Ours(pipe.generate), "generate": peers.generate}
        found = await rates(contenders, workload, rounds, workloads.ROLLOUT_WARM_UP)
    return speedup(measure, found["ours"], found["generate"])


async def single(options):
    yield await against_generate("One sample at a time against `generate`", workloads.single, options.rounds)


async def generate(options):
    """One round, as the peer takes minutes."""
    yield await against_generate("Rollout against `generate` per group", workloads.rollout, 1)


async def two_workers(options):
    worker = WorkerConfig(role="generate", model=MODEL, threads=1)
    cores = sorted(os.sched_getaffinity(0))
    async with fleet(worker, cores=cores[:1]) as one, fleet(worker, worker, cores=cores[:2]) as two:
        contenders = {"one": Ours(one.generate), "two": Ours(two.generate)}
        found = await rates(contenders, workloads.rollout, options.rounds, workloads.ROLLOUT_WARM_UP)
    yield speedup("Two workers on one core each against one", found["two"], found["one"])
