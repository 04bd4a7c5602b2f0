"""bfloat16 on a CPU: rollouts beside vLLM, scoring beside the matrix-product rate, and a worker's memory."""

import asyncio
import time
from contextlib import ExitStack

import torch
from transformers import AutoModelForCausalLM

from benchmarks import memory, shapes, vllm_peer, workloads
from benchmarks.harness import MODEL, Line, fleet, rates, speedup
from benchmarks.rollout import Ours
from pipeline.config import WorkerConfig


async def against_vllm(options, model, measures):
    """Yield a line for each workload in `measures`, beside the faster of vLLM's dtypes."""
    with ExitStack() as stack:
        vllm = {
            dtype: stack.enter_context(vllm_peer.peer(options.vllm_python, model, dtype))
            for dtype in (options.vllm_dtypes.split(",") if options.vllm_python else [])
        }
        async with fleet(WorkerConfig(role="generate", model=model, dtype="bfloat16")) as pipe:
            for measure, workload in measures.items():
                contenders = {**vllm, "ours": Ours(pipe.generate)}
                found = await rates(contenders, workload, options.rounds, workloads.ROLLOUT_WARM_UP)
                if vllm:
                    best = max(vllm, key=found.get)
                    yield speedup(f"{measure} against vLLM in {best}", found["ours"], found[best])
                else:
                    yield Line(measure, f"{found['ours']:,.1f} tokens/s", "", "not run: give --vllm-python")


async def bfloat16_small(options):
    measures = {
        "Rollout on SmolLM2-135M": workloads.rollout,
        "Long prompt on SmolLM2-135M": workloads.long_prompt,
    }
    async for line in against_vllm(options, MODEL, measures):
        yield line


async def bfloat16_large(options):
    measures = {"Rollout on Qwen3-0.6B's shape": workloads.rollout}
    async for line in against_vllm(options, shapes.qwen3_checkpoint(), measures):
        yield line


def matrix_product_rate():
    """The best FLOP/s of torch's product of large matrices, in bfloat16 or float32."""
    best = 0.0
    for dtype in torch.bfloat16, torch.float32:
        left, right = torch.randn(2, 2048, 2048, dtype=dtype)
        until = time.perf_counter() + 3
        while (began := time.perf_counter()) < until:
            left @ right.T
            best = max(best, 2 * 2048**3 / (time.perf_counter() - began))
    return best


async def bfloat16_scoring(options):
    folder = shapes.qwen3_checkpoint()
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(shapes.QWEN3_06B)
    async with fleet(WorkerConfig(role="reference", model=folder, dtype="bfloat16")) as pipe:

        async def ours(jobs):
            await asyncio.gather(*(pipe.score(*job) for job in jobs))
            scored = sum(len(completion) for _, completions in jobs for completion in completions)
            return workloads.linear_flops(skeleton, [prompt for prompt, _ in jobs], scored) / 1e9

        found = await rates({"ours": ours}, workloads.scoring, options.rounds, workloads.SCORING_WARM_UP)
    measure = "Scoring on Qwen3-0.6B's shape against torch's matrix product"
    yield speedup(measure, found["ours"], matrix_product_rate() / 1e9, unit="GFLOP/s")
    held, checkpoint = memory.measure("loaded", folder)
    sizes = f"{held / 1e6:,.0f} MB", f"{checkpoint / 1e6:,.0f} MB", f"{held / checkpoint:.2f}x"
    yield Line("Memory of that model, loaded, against its checkpoint", *sizes)
