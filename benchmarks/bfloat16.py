"""bfloat16 on a CPU: rollouts beside vLLM, scoring beside the matrix-product rate, and a worker's memory."""

import asyncio
import time
from argparse import Namespace
from contextlib import ExitStack
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from benchmarks import memory, peers, shapes, vllm_peer, workloads
from benchmarks.harness import MODEL, Line, fleet, gap_line, rates, run_contender, speedup
from benchmarks.rollout import Ours
from pipeline.config import WorkerConfig

_VLLM_DRAFTS = 3  # tokens
_ROUNDING = 0.1  # the most that bfloat16 may move a logprob


async def against_vllm(options, model, measures, *, in_turn=False):
    """Yield lines for each workload in `measures`: beside vLLM at its best, and beside `--no-drafts`.

    With `in_turn`, each group waits for the one before it, and vLLM also tries its own drafts.
    """
    worker = partial(WorkerConfig, role="generate", model=model, dtype="bfloat16")
    dtypes = options.vllm_dtypes.split(",") if options.vllm_python else []
    with ExitStack() as stack:
        vllm = {
            f"vLLM in {dtype}{' with drafts' * bool(drafts)}": stack.enter_context(
                vllm_peer.peer(options.vllm_python, model, dtype, drafts)
            )
            for dtype in dtypes
            for drafts in ([0, _VLLM_DRAFTS] if in_turn else [0])
        }
        async with fleet(worker()) as pipe, fleet(worker(drafts=False)) as plain:
            ours, without = Ours(pipe.generate), Ours(plain.generate)
            contenders = {**vllm, "ours": ours, "--no-drafts": without}
            if in_turn:
                contenders = {name: partial(one_at_a_time, one) for name, one in contenders.items()}
            for measure, workload in measures.items():
                found = await rates(contenders, workload, options.rounds, workloads.ROLLOUT_WARM_UP)
                if vllm:
                    best = max(vllm, key=found.get)
                    yield speedup(f"{measure} against {best}", found["ours"], found[best])
                line = speedup(f"{measure} against `--no-drafts`", found["ours"], found["--no-drafts"])
                same = drawn(ours.groups) == drawn(without.groups)
                yield line._replace(error=None if same else "drafts changed an id or a logprob")
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    gap = peers.gap(ours.groups[0], oracle)
    yield gap_line("Logprobs against a plain forward pass in float32", gap, _ROUNDING)


async def one_at_a_time(contender, jobs):
    return sum([await run_contender(contender, [job]) for job in jobs])


def drawn(groups):
    return [(list(one.token_ids), list(one.logprobs)) for group in groups for one in group.samples]


async def bfloat16_small(options):
    measures = {
        "Rollout on SmolLM2-135M": workloads.rollout,
        "Long prompt on SmolLM2-135M": workloads.long_prompt,
    }
    async for line in against_vllm(options, MODEL, measures):
        yield line


async def drafts(options):
    measures = {"Chats on SmolLM2-360M, one group at a time,": partial(workloads.chat, options.questions)}
    async for line in against_vllm(options, "HuggingFaceTB/SmolLM2-360M-Instruct", measures, in_turn=True):
        yield line


def rollout_on(options, shape):
    return against_vllm(
        options, shapes.checkpoint(shape), {f"Rollout on the shape {shape}": workloads.rollout}
    )


def bfloat16_large(options):
    return rollout_on(options, "qwen3-0.6b")


def experts(options):
    return rollout_on(options, "qwen3-moe")


def hybrid(options):
    """On a CPU, vLLM runs this model only in bfloat16, and so slowly that the workload is the short one."""
    in_bfloat16 = Namespace(**vars(options) | {"vllm_dtypes": "bfloat16"})
    measures = {"Short rollout on the shape qwen3.5": workloads.short}
    return against_vllm(in_bfloat16, shapes.checkpoint("qwen3.5"), measures)


def gemma(options):
    return rollout_on(options, "gemma3")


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
    folder = shapes.checkpoint("qwen3-0.6b")
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(shapes.SHAPES["qwen3-0.6b"])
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
