"""Scoring holds one bounded slice of logits at a time."""

import weakref

import pytest
import torch

from pipeline import Sampling
from tests.support.models import ids, oracle
from tests.support.serving import running
from workers.engine import model_runner
from workers.engine.protocol import ModelInput
from workers.engine.transformers import TransformersEngine
from workers.model.backends.hardware import CPU, CUDA
from workers.model.builder import build_model
from workers.model.forward_batch import ForwardBatch
from workers.model.step import Chunk, SampleRequest, SamplingBatch

VOCAB_SIZE = 151_936


@pytest.fixture(scope="module")
def model(tiny):
    return build_model(
        tiny(vocab_size=VOCAB_SIZE, hidden_size=32, num_hidden_layers=1), "cpu", cache_gib=0.01
    )


@pytest.mark.parametrize("hardware, max_mib", [(CPU, 28), (CUDA, 128)])
def test_a_slice_is_bounded(model, monkeypatch, hardware, max_mib):
    monkeypatch.setattr(model.backend, "hardware", hardware)
    monkeypatch.setattr(model, "_head", lambda rows: torch.empty(len(rows), VOCAB_SIZE, device="meta"))
    slices = list(model.logits(torch.zeros(8192, model.hidden_size)))
    assert sum(map(len, slices)) == 8192
    assert max(logits.nbytes for logits in slices) <= max_mib << 20


def test_a_slice_is_freed_before_the_next_is_computed(model, monkeypatch):
    head, slices = model._head, []

    def watched_head(rows):
        assert all(earlier() is None for earlier in slices)
        logits = head(rows)
        slices.append(weakref.ref(logits))
        return logits

    monkeypatch.setattr(model, "_head", watched_head)
    tokens = ids(101)
    chunk = Chunk(list(range(model.kv_cache.num_blocks)), 0, 100)
    hidden = model.forward(ForwardBatch([chunk], model.backend.block_size), tokens[:-1])
    batch = SamplingBatch.of([SampleRequest(Sampling(), 0, 0, token) for token in tokens[1:]])
    logprobs = [scored.logprob for scored in model_runner.sample(model, hidden, batch)]
    assert len(slices) == 3
    assert logprobs == pytest.approx(oracle(model.name, tokens[:1], tokens[1:]), abs=1e-4)


async def test_the_transformers_engine_bounds_the_logits_of_a_long_step(tiny):
    name = tiny(hidden_size=32, num_hidden_layers=1, max_position_embeddings=1024)
    prompt, completion = ids(20), ids(600, seed=1)
    num_rows = []
    async with running(TransformersEngine(name, "cpu", step_tokens=8192)) as engine:
        head = engine.model.module.lm_head
        head.register_forward_hook(lambda _, inputs, logits: num_rows.append(logits.shape[1]))
        [scored] = await engine.score(ModelInput(prompt), [completion], Sampling())
    assert max(num_rows) == 512
    assert scored.logprobs == pytest.approx(oracle(name, prompt, completion), abs=1e-4)
