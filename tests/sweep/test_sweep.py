"""A dozen types of the sweep, one of each kind, and proof that the sweep can fail."""

import pytest

from pipeline.protocol.limits import TOKENS
from tests.support.checkpoints import build
from tests.support.configs import tiny_config
from tests.sweep.trial import Outcome, try_model_type
from workers.model.checkpoint.architecture import max_model_len
from workers.model.model import Head

EXPECTED = {
    "qwen3_5": Outcome.NATIVE,  # gated delta nets, in a wrapper
    "mllama": Outcome.NATIVE,  # skips some layers for text
    "qwen3_next": Outcome.NATIVE,
    "lfm2": Outcome.NATIVE,  # short convolutions
    "granitemoehybrid": Outcome.NATIVE,  # Mamba-2
    "nemotron_h": Outcome.NATIVE,  # layers that are only an MLP
    "deepseek_v3": Outcome.NATIVE,  # latent attention
    "gemma4_text": Outcome.NATIVE,  # layers that share keys and values
    "stablelm": Outcome.NATIVE,  # passes no keyword on to its attention
    "llama4_text": Outcome.TRANSFORMERS,  # chunked attention
    "blt": Outcome.TRANSFORMERS,  # several stacks of layers
    "bloom": Outcome.TRANSFORMERS,  # no attention interface
    "roberta": Outcome.NOT_CAUSAL,  # as a decoder, its cache is wrong behind a padding token
}


@pytest.mark.expect_log("each token recomputes its whole sequence")
@pytest.mark.parametrize("model_type", EXPECTED)
@pytest.mark.slow
async def test_a_type_is_served_exactly_or_refused(model_type, tmp_path):
    result = await try_model_type(model_type, tmp_path)
    assert result.outcome == EXPECTED[model_type], result.detail


async def test_a_mistake_that_the_load_time_check_misses_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("workers.model.checks.LoadCheck.__call__", lambda *_: None)
    right = Head.__call__
    monkeypatch.setattr(Head, "__call__", lambda *args: right(*args) * 1.01)
    assert (await try_model_type("llama", tmp_path)).outcome == Outcome.WRONG


def test_a_tiny_hybrid_has_both_kinds_of_layer_and_no_constant_weight():
    model = build("qwen3_5_text")
    assert set(model.config.layer_types) == {"linear_attention", "full_attention"}
    assert all(weight.std() > 0 for weight in model.parameters())


async def test_a_time_step_limit_is_refused_even_if_the_check_does_not_reach_it(tmp_path):
    result = await try_model_type("mamba2", tmp_path, time_step_limit=(0.0, 100.0))
    assert result.outcome == Outcome.TRANSFORMERS
    assert "limits the time step" in result.detail


@pytest.mark.parametrize(("model_type", "length"), [("whisper", 512), ("mpt", 512), ("xlnet", TOKENS)])
def test_the_maximum_length_is_found_under_each_of_its_names(model_type, length):
    assert max_model_len(tiny_config(model_type)) == length
