"""The load-time check accepts what is right in half precision, and still catches planted faults."""

from contextlib import nullcontext

import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from pipeline.protocol.errors import ModelRefused
from tests.support.models import SMOL, SUPPORTED, ids, plain
from workers.model import checks
from workers.model.attention import IMPLEMENTATION
from workers.model.backends import plain as paged_attention
from workers.model.backends.plain import PlainBackend
from workers.model.builder import build_model
from workers.model.checkpoint import architecture
from workers.model.forward_batch import ForwardBatch
from workers.model.linear import float32_linear
from workers.model.step import Chunk
from workers.model.transformers_model import TransformersModel

DTYPES = ["float32", "bfloat16"]
LONG_WINDOW = {"sliding_window": 4096, "max_position_embeddings": 8192}


def load(name, dtype, **options):
    return build_model(name, "cpu", dtype, cache_gib=0.01, **options)


def assert_refused(name, dtype):
    with pytest.raises(ModelRefused, match="differs from its own forward pass"):
        load(name, dtype, plain=True)


@pytest.mark.parametrize("kind", SUPPORTED)
def test_tiny_models_load_in_bfloat16(tiny, kind):
    assert load(tiny(kind), "bfloat16").dtype == torch.bfloat16


@pytest.mark.parametrize(("spoiled", "loads"), [(2, True), (3, False)])
def test_half_precision_is_refused_only_if_every_sequence_differs(tiny, spoiled, loads, monkeypatch):
    run, factors = checks._Trial.run, iter([2] * spoiled + [1])
    monkeypatch.setattr(checks._Trial, "run", lambda *args: next(factors) * run(*args))
    with nullcontext() if loads else pytest.raises(ModelRefused, match="differs"):
        load(tiny(), "bfloat16", plain=True)


@pytest.mark.slow
def test_a_middle_range_of_a_real_model_loads_in_bfloat16():
    assert load(SMOL, "bfloat16", layers=slice(3, 15)).layers == range(3, 15)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("llama", lambda layer: {"scale": 1.25 * layer.scale}),
        ("granite", lambda layer: {"scale": 32**-0.5}),
        ("gemma2", lambda layer: {"softcap": None}),
        ("gemma2", lambda layer: {"softcap": 2 * layer.softcap}),
    ],
    ids=["scale", "default-scale", "no-cap", "cap"],
)
def test_a_wrong_scale_or_cap_is_caught(tiny, kind, fault, dtype, monkeypatch):
    attend = paged_attention._attend
    monkeypatch.setattr(
        paged_attention, "_attend", lambda layer, *rest: attend(layer._replace(**fault(layer)), *rest)
    )
    assert_refused(tiny(kind), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 2048, 4095, 4097])
def test_a_wrong_window_is_caught_however_long_it_is(tiny, window, dtype, monkeypatch):
    monkeypatch.setattr(architecture, "sliding_windows", lambda model: [window] * 4)
    # Without the keyword, which some models leave out, only the comparison can tell.
    attention = ALL_ATTENTION_FUNCTIONS[IMPLEMENTATION]
    monkeypatch.setitem(
        ALL_ATTENTION_FUNCTIONS,
        IMPLEMENTATION,
        lambda *args, sliding_window, **keywords: attention(*args, **keywords),
    )
    assert_refused(tiny("mistral", **LONG_WINDOW), dtype)


def test_the_window_has_its_length_again_after_the_check(tiny):
    model = load(tiny("mistral", **LONG_WINDOW), "float32")
    assert model.config.sliding_window == 4096
    tokens = ids(60)
    batch = ForwardBatch([Chunk([0, 1, 2, 3], 0, 60)], model.backend.block_size)
    [logits] = model.logits(model.forward(batch, tokens))
    assert torch.allclose(logits, plain(model.name)(torch.tensor([tokens])).logits[0], atol=1e-3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "fault",
    [
        lambda chunk: chunk._replace(copy_from=None if chunk.copy_from is None else 0),
        lambda chunk: chunk._replace(start=0) if chunk.size > 1 and chunk.copy_from is None else chunk,
        lambda chunk: chunk._replace(block_table=[3]) if chunk.block_table == [0] else chunk,
    ],
    ids=["fork", "resume", "mix"],
)
def test_a_fault_in_forks_resumed_chunks_or_mixed_batches_is_caught(tiny, fault, dtype, monkeypatch):
    forward = PlainBackend.forward

    def faulty(self, batch, *rest):
        return forward(self, ForwardBatch(list(map(fault, batch.chunks)), batch.block_size), *rest)

    monkeypatch.setattr(PlainBackend, "forward", faulty)
    assert_refused(tiny(), dtype)


@pytest.mark.parametrize(
    ("kind", "finish"),
    [("llama", lambda x: x), ("granite", lambda x: x / 4), ("gemma2", lambda x: 1.5 * (x / 1.5).tanh())],
)
def test_logits_are_never_rounded_to_bfloat16(tiny, kind, finish, monkeypatch):
    monkeypatch.setattr("workers.model.linear._TILE_VALUES", 128 * 64)
    model = load(tiny(kind), "bfloat16")
    hidden = torch.randn(5, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    for _ in range(2):
        weight = model.module.lm_head.weight
        [logits] = model.logits(hidden)
        assert torch.allclose(logits.double(), finish(hidden.double() @ weight.double().T), atol=1e-5)
        model.update_weights({"lm_head.weight": weight.flip(0)})


def test_the_transformers_engine_does_not_round_its_logits_either(tiny):
    logits = TransformersModel(tiny("granite"), "cpu", "bfloat16").forward(ids(5), 5)
    assert (logits != logits.bfloat16()).float().mean() > 0.99


def test_the_heads_bias_is_added_in_float32():
    hidden, weight, bias = (torch.full(shape, 1.0).bfloat16() for shape in [(1, 2, 512), (3, 512), (3,)])
    assert float32_linear(hidden, weight, bias).tolist() == [[[513.0] * 3] * 2]
