"""On the fused CPU path, a logprob has the same bits however it is computed."""

import asyncio

import pytest
import torch

from pipeline import Sampling
from pipeline.client.jobs import make_job
from pipeline.serving.role import JobContext
from tests.support.adapters import lora
from tests.support.models import FUSED, build, ids
from tests.support.serving import running
from tests.support.unmerged import MIXED_RANKS, adapter_of
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.model.backends.cpu.kernels import Kernels, load_kernels
from workers.roles.generate import Generate
from workers.roles.reference import Reference

PROMPTS = [[5], ids(37), ids(37) + ids(90, 1), ids(64, 2)]
SHARED_EXPERT = {"target_modules": ["q_proj", "up_proj", "down_proj", "shared_expert_gate"]}
SAMPLING = Sampling(n=3, max_tokens=20, temperature=0.8, ignore_eos=True, seed=1)


@pytest.fixture(scope="module", params=["native", "widening"])
def kernels(request):
    if not load_kernels():
        pytest.skip("no C compiler with OpenMP")
    return load_kernels() if request.param == "native" else Kernels("-DLANES=8")


async def run(name, dtype, adapter, *, threads, **limits):
    """Generate and score. Returns the samples of all prompts."""
    runner = ModelRunner(name, "cpu", dtype, threads=threads, cache_gib=0.01)
    assert (runner.model.backend.name, runner.model.backend.slow_path) == ("cpu", None)
    assert await runner.call(torch.get_num_threads) == threads
    engine = NativeEngine(runner, **limits)
    async with running(engine):
        await engine.swap({}, set(), 0, adapter)
        groups = await asyncio.gather(
            *(Generate(engine).handle(make_job(p, SAMPLING), JobContext()) for p in PROMPTS)
        )
        await asyncio.gather(*(Reference(engine).handle(one, JobContext()) for one in groups))
    return [sample for group in groups for sample in group.samples]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("qwen2", None),  # with biases and a window
        ("qwen3", None),  # with norms on the heads
        pytest.param("qwen2", MIXED_RANKS, marks=pytest.mark.slow),
        pytest.param("gemma2", None, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe_text", SHARED_EXPERT, marks=pytest.mark.slow),
    ],
)
async def test_batches_threads_and_the_reference_stage_agree(
    tiny, kernels, kind, ranks, dtype, monkeypatch, request
):
    monkeypatch.setattr("workers.model.backends.selection.load_kernels", lambda: kernels)
    threads_before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads_before))
    changes = FUSED.get(kind, {})
    name = tiny(kind, **changes)
    adapter = adapter_of(lora(build(kind, **changes), **ranks)) if ranks else None
    together = await run(name, dtype, adapter, threads=3, step_tokens=200)
    alone = await run(name, dtype, adapter, threads=1, step_tokens=7, max_sequences=1)
    for one, other in zip(together, alone, strict=True):
        assert one.token_ids == other.token_ids
        assert one.logprobs == other.logprobs == one.ref_logprobs == other.ref_logprobs
