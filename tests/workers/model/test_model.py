"""The forward path against each model's own forward pass."""

import asyncio

import pytest
from safetensors.torch import load_file, save_file

from pipeline import Sampling
from pipeline.client.jobs import make_job
from pipeline.protocol.errors import InvalidRequest, ModelRefused
from pipeline.serving.role import JobContext
from tests.support.models import HYBRIDS, REFUSED, SUPPORTED, build, ids, oracle, plain
from tests.support.serving import running
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.model.backends.cpu.fused import FusedDecoder
from workers.model.backends.cpu.kernels import load_kernels
from workers.model.backends.cpu.layers import PackedLinear
from workers.model.builder import build_model
from workers.roles.generate import Generate
from workers.roles.reference import Reference


@pytest.mark.parametrize("path", ["fast", "plain"])
@pytest.mark.parametrize("kind", SUPPORTED | HYBRIDS)
async def test_generation_and_scoring_match_the_models_own_pass(tiny, kind, path):
    name, shared = tiny(kind), ids(37)
    sampling = Sampling(n=3, max_tokens=20, temperature=0.8, ignore_eos=True)
    prompts = [[5], shared, shared + ids(150, 1), ids(33, 2)]
    engine = NativeEngine(ModelRunner(name, "cpu", plain=path == "plain", cache_gib=0.01), step_tokens=140)
    async with running(engine):
        groups = await asyncio.gather(
            *(Generate(engine).handle(make_job(p, sampling), JobContext()) for p in prompts)
        )
        await asyncio.gather(*(Reference(engine).handle(one, JobContext()) for one in groups))
    for group in groups:
        for sample in group.samples:
            expected = pytest.approx(oracle(name, group.prompt_ids, sample.token_ids, 0.8), abs=1e-3)
            assert sample.logprobs == expected
            assert sample.ref_logprobs == expected


def test_the_soft_caps_of_the_tiny_gemma_bind(tiny):
    capped, tokens = plain(tiny("gemma2")), ids(30)
    for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
        uncapped = plain(tiny("gemma2", **{cap: None}))
        assert oracle(capped, [5], tokens) != pytest.approx(oracle(uncapped, [5], tokens), abs=0.1)


@pytest.mark.parametrize("kind", REFUSED)
def test_what_would_be_wrong_is_refused_by_name(tiny, kind):
    with pytest.raises(ModelRefused, match=rf"\({kind}\).*--engine vllm"):
        build_model(tiny(kind), "cpu")


def test_the_load_time_check_catches_attention_that_is_not_ours(tiny, monkeypatch):
    monkeypatch.setattr("workers.model.checkpoint.architecture.sliding_windows", lambda model: [3] * 4)
    with pytest.raises(ModelRefused, match="differs from its own forward pass"):
        build_model(tiny(), "cpu")


def test_longrope_is_capped_at_its_original_context(tiny):
    factors = {"short_factor": [1.0] * 16, "long_factor": [2.0] * 16}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64, **factors}
    name = tiny("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert build_model(name, "cpu").max_model_len == 64


def test_a_missing_model_or_weight_is_refused(tmp_path):
    with pytest.raises(ModelRefused, match=tmp_path.name):
        build_model(str(tmp_path))
    build().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ModelRefused, match=r"model\.norm\.weight"):
        build_model(str(tmp_path), "cpu")


@pytest.mark.parametrize("plain_path", [False, True])
def test_the_cache_is_allocated_at_load_and_fills_its_budget(tiny, plain_path):
    model = build_model(tiny(), "cpu", layers=slice(1, 3), cache_gib=2**-10, plain=plain_path)
    assert list(model.kv_cache.layers) == [1, 2]
    assert sum(part.nbytes for cache in model.kv_cache.layers.values() for part in cache) == 2**20


def test_a_budget_under_two_blocks_is_refused(tiny):
    with pytest.raises(InvalidRequest, match="holds only 4 tokens"):
        build_model(tiny(), "cpu", cache_gib=2**-17)


@pytest.mark.expect_log("failed (its|their) check")
@pytest.mark.parametrize(
    ("kind", "broken", "backend", "reason"),
    [
        ("llama", (FusedDecoder, "forward"), "cpu", "its fused layers failed their check"),
        ("llama", (PackedLinear, "__call__"), "plain", "failed its check"),
        ("gpt2", (PackedLinear, "__call__"), "plain", "failed its check"),
    ],
)
def test_the_fast_backend_steps_down_if_wrong(tiny, kind, broken, backend, reason, monkeypatch, caplog):
    if not load_kernels():
        pytest.skip("no C compiler with OpenMP")
    right = getattr(*broken)
    monkeypatch.setattr(*broken, lambda *args: right(*args) + 0.1)
    chosen = build_model(tiny(kind), "cpu").backend
    assert (chosen.name, chosen.batch_invariant) == (backend, False)
    assert reason in chosen.slow_path
    assert reason in caplog.text


@pytest.mark.expect_log("no C compiler")
def test_a_machine_without_a_compiler_gets_the_plain_backend(tiny, monkeypatch):
    monkeypatch.setenv("CC", "/no/such/compiler")
    monkeypatch.setattr("workers.model.backends.selection.load_kernels", load_kernels.__wrapped__)
    assert build_model(tiny(), "cpu").backend.name == "plain"
