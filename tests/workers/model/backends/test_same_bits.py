"""On the fused CPU path, a logprob has the same bits however it is computed."""

import asyncio

import pytest
import torch

from pipeline import Sampling
from pipeline.client.jobs import make_job
from pipeline.serving.role import JobContext
from tests.support.models import ids
from tests.support.serving import running
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.model.backends.cpu.kernels import Kernels, load_kernels
from workers.roles.generate import Generate
from workers.roles.reference import Reference

PROMPTS = [[5], ids(37), ids(37) + ids(90, 1), ids(64, 2)]
SAMPLING = Sampling(n=3, max_tokens=20, temperature=0.8, ignore_eos=True, seed=1)


@pytest.fixture(scope="module", params=["native", "widening"])
def kernels(request):
    if not load_kernels():
        pytest.skip("no C compiler with OpenMP")
    return load_kernels() if request.param == "native" else Kernels("-DLANES=8")


async def run(name, dtype, *, threads, **limits):
    """Generate and score. Returns the samples of all prompts."""
    runner = ModelRunner(name, "cpu", dtype, threads=threads, cache_gib=0.01)
    assert (runner.model.backend.name, runner.model.backend.slow_path) == ("cpu", None)
    assert await runner.call(torch.get_num_threads) == threads
    engine = NativeEngine(runner, **limits)
    async with running(engine):
        groups = await asyncio.gather(
            *(Generate(engine).handle(make_job(p, SAMPLING), JobContext()) for p in PROMPTS)
        )
        await asyncio.gather(*(Reference(engine).handle(one, JobContext()) for one in groups))
    return [sample for group in groups for sample in group.samples]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])  # with biases and a window; with norms on the heads
async def test_batches_threads_and_the_reference_stage_agree(
    tiny, kernels, kind, dtype, monkeypatch, request
):
    monkeypatch.setattr("workers.model.backends.selection.load_kernels", lambda: kernels)
    threads_before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads_before))
    together = await run(tiny(kind), dtype, threads=3, step_tokens=200)
    alone = await run(tiny(kind), dtype, threads=1, step_tokens=7, max_sequences=1)
    for one, other in zip(together, alone, strict=True):
        assert one.token_ids == other.token_ids
        assert one.logprobs == other.logprobs == one.ref_logprobs == other.ref_logprobs
