"""The families whose layers are fused on a CPU, against a plain transformers pass."""

import pytest
import torch

from tests.support.models import FUSED, build, ids, save
from workers.model.backends.cpu.kernels import load_kernels
from workers.model.builder import build_model
from workers.model.checks import relative_errors
from workers.model.forward_batch import ForwardBatch
from workers.model.step import Chunk

TOKENS = ids(70)


@pytest.fixture(autouse=True)
def needs_kernels():
    if not load_kernels():
        pytest.skip("no C compiler with OpenMP")


def move_weights(model):
    """Change every weight to values that bfloat16 holds. Norms that are still 1 would hide faults."""
    weights = dict(model.requires_grad_(False).named_parameters())
    return {name: one.copy_((one + torch.randn_like(one) / 20).bfloat16()) for name, one in weights.items()}


def logits(stages, cuts):
    """Run `TOKENS` through the stages of a model, in steps that end at `cuts`."""
    steps = []
    for start, end in zip([0, *cuts], cuts, strict=False):
        hidden = TOKENS[start:end]
        for stage in stages:
            chunk = Chunk(list(range(12)), start, end - start, state_slot=0)
            hidden = stage.forward(ForwardBatch([chunk], stage.backend.block_size), hidden)
        steps.extend(stages[-1].logits(hidden))
    return torch.cat(steps)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", FUSED)
@torch.inference_mode()
def test_a_family_is_fused_and_follows_an_update(kind, dtype, tmp_path):
    reference = build(kind, **FUSED[kind], attn_implementation="eager")
    model = build_model(save(reference, tmp_path), "cpu", dtype, cache_gib=0.01)
    model.update_weights(move_weights(reference))
    assert model.backend.slow_path is None
    found, expected = logits([model], [70]), reference(torch.tensor([TOKENS])).logits[0]
    errors = relative_errors(found, expected)
    if dtype == "float32":
        assert errors.max() < 1e-4
    else:  # rounding can send a token to another expert
        own_errors = relative_errors(reference.bfloat16()(torch.tensor([TOKENS])).logits[0], expected)
        assert errors.median() < own_errors.median()
    assert torch.equal(logits([model], [1, 2, 9, 40, 68, 69, 70]), found)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_moe_text"])
@torch.inference_mode()
def test_ranges_of_layers_give_the_bits_of_the_whole(tiny, kind):
    name, ranges = tiny(kind, **FUSED[kind]), [slice(None), slice(1), slice(1, None)]
    whole, *stages = (build_model(name, "cpu", layers=layers, cache_gib=0.01) for layers in ranges)
    assert [stage.backend.slow_path for stage in stages] == [None, None]
    assert torch.equal(logits(stages, [69, 70]), logits([whole], [70]))


@pytest.mark.slow
@torch.inference_mode()
def test_a_layer_that_clips_keeps_its_own_loop_and_its_experts_use_the_kernel(tmp_path):
    reference = build("olmoe", **FUSED["olmoe"], clip_qkv=100.0)  # too high for any check to notice
    model = build_model(save(reference, tmp_path), "cpu", cache_gib=0.01)
    model.update_weights(move_weights(reference))
    assert model.backend.slow_path.startswith("its layers cannot be fused")
    assert "forward" in vars(model.module.model.layers[0].mlp.experts)
    assert (
        relative_errors(logits([model], [69, 70]), reference(torch.tensor([TOKENS])).logits[0]).max() < 1e-4
    )
