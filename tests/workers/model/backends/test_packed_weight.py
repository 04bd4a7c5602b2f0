"""Weights that are held once: in the kernels' layout, and outside the checkpoint's mapping."""

import gc
import weakref
from pathlib import Path

import pytest
import torch

from tests.support.models import FUSED, build, save
from workers.model.backends.cpu.kernels import load_kernels
from workers.model.backends.cpu.packed_weight import PackedWeight, pack_weights
from workers.model.builder import build_model
from workers.weights.layout import Layout


@pytest.fixture(autouse=True)
def needs_kernels():
    if not load_kernels():
        pytest.skip("no C compiler with OpenMP")


def assert_holds(model, reference):
    ours, theirs = (Layout.of(one).model_dump(exclude={"model"}) for one in (model.module, reference))
    assert ours == theirs
    torch.testing.assert_close(model.module.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_names_shapes_and_values_survive_packing_updates_and_stepping_down(kind, dtype, tmp_path):
    tied = FUSED.get(kind, {}) | {"tie_word_embeddings": True}
    reference = build(kind, **tied).bfloat16().to(getattr(torch, dtype)).requires_grad_(False)
    model = build_model(save(reference, tmp_path), "cpu", dtype, cache_gib=0.001)
    unpacked = [name for name, one in model.module.named_parameters() if not isinstance(one, PackedWeight)]
    assert not [name for name in unpacked if "experts" in name]
    assert isinstance(model.module.get_input_embeddings().weight, PackedWeight)
    assert_holds(model, reference)
    if Path("/proc/self/maps").exists():
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()

    model.update_weights({name: weight.mul_(1.1) for name, weight in reference.named_parameters()})
    assert_holds(model, reference)  # in float32, these values no longer fit bfloat16

    model.backend.close()
    assert not any(isinstance(weight, PackedWeight) for weight in model.module.parameters())
    assert_holds(model, reference)


def test_the_unpacked_weight_is_freed_and_misuse_is_refused():
    model = build().requires_grad_(False)
    original = weakref.ref(model.lm_head.weight)
    pack_weights(model, load_kernels())
    gc.collect()
    assert original() is None
    with pytest.raises(TypeError, match="not by `mul_`"):
        model.lm_head.weight.mul_(2)
    for token in (-1, model.config.vocab_size):
        with pytest.raises(IndexError, match="outside the 300 rows"):
            model.get_input_embeddings()(torch.tensor([token]))
