"""The CUDA path. These tests need a GPU; those in tests/triton also run without one."""

import asyncio

import pytest
import torch

from pipeline import Sampling
from pipeline.client.jobs import make_job
from pipeline.serving.role import JobContext
from tests.support.models import SUPPORTED, build, ids, oracle
from tests.support.serving import running
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.model.builder import build_model
from workers.model.forward_batch import ForwardBatch
from workers.model.step import Chunk, SampleRequest, SamplingBatch
from workers.roles.generate import Generate


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "mean_gap"), [("float32", 1e-3), ("bfloat16", 0.1)])
@pytest.mark.parametrize("kind", SUPPORTED)
async def test_generation_and_a_weight_update(tiny, kind, dtype, mean_gap):
    runner, model = ModelRunner(tiny(kind), "cuda", dtype, cache_gib=0.2), build(kind)
    assert (runner.model.backend.name == "cuda") == (dtype == "bfloat16")
    fused = dtype == "bfloat16" and kind in ("llama", "mistral", "qwen2", "qwen3")
    assert (runner.model.backend.slow_path is None) == fused, runner.model.backend.slow_path
    async with running(NativeEngine(runner)) as engine:
        for version in (1, 2):
            jobs = [
                make_job(ids(size), Sampling(n=3, max_tokens=20, top_p=0.9, ignore_eos=True))
                for size in (1, 37, 300)
            ]
            for group in await asyncio.gather(*(Generate(engine).handle(one, JobContext()) for one in jobs)):
                sample = group.samples[-1]
                gaps = torch.tensor(sample.logprobs) - torch.tensor(
                    oracle(model, group.prompt_ids, sample.token_ids)
                )
                assert gaps.abs().mean() < mean_gap
            weights = {name: weight.data.mul_(0.9) for name, weight in model.named_parameters()}
            await engine.swap(weights, set(weights), version)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "chunks", [[Chunk([0], 0, 2)], [Chunk([0], 0, 1), Chunk([1], 0, 1)]], ids=["prefill", "decode"]
)
def test_a_step_never_waits_for_the_device(tiny, chunks):
    model = build_model(tiny(), "cuda", cache_gib=0.1)
    backend = model.backend
    requests = [
        SampleRequest(Sampling(top_p=0.9, temperature=0.7), 1, 0),
        SampleRequest(Sampling(temperature=0), 2, 0),
    ]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.inference_mode():
            [logits] = model.logits(model.forward(ForwardBatch(chunks, backend.block_size), [5, 6]))
            sampled = backend.sample_logits(
                logits,
                SamplingBatch.of(requests),
                num_top=2,
            )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sampled.isfinite().all()
