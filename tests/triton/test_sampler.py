"""The device sampler against the plain one on a CPU."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from pipeline import Sampling
from tests.support.models import ids, oracle_rows
from tests.triton.support import recorded_launches
from workers.engine.model_runner import ModelRunner, sample
from workers.engine.samples import rng_keys
from workers.model.backends import plain_sampler, selection
from workers.model.backends.cuda import sampler
from workers.model.backends.cuda.backend import CudaBackend
from workers.model.backends.cuda.sampler_kernels import _gumbel_noise
from workers.model.checks import LoadCheck
from workers.model.forward_batch import ForwardBatch
from workers.model.step import Chunk, SampleRequest, SamplingBatch

KINDS = [
    Sampling(),
    Sampling(temperature=0, top_k=5),
    Sampling(temperature=0.6, top_p=0.9),
    Sampling(temperature=2, top_k=3),
    Sampling(top_k=40, top_p=0.7),
    Sampling(top_k=1),
    Sampling(top_p=1e-9),
    Sampling(temperature=3, top_k=5000),
    Sampling(temperature=1.5, top_k=2**31 - 1, top_p=0.8),
]


def batch_of(samplings, scored=()):
    """Draw a token for each of `samplings`, and then score each token of `scored`."""
    keys = rng_keys(1, [1], range(len(samplings)))
    draws = [SampleRequest(sampling, keys[row], 7919 * row) for row, sampling in enumerate(samplings)]
    scores = [SampleRequest(Sampling(temperature=0.8, top_k=1), 0, 0, token) for token in scored]
    return SamplingBatch.of(draws + scores)


def random_logits(num_rows, vocab_size):
    return torch.randn(num_rows, vocab_size, generator=torch.Generator().manual_seed(vocab_size)) * 3


def assert_same_as_plain(logits, batch, num_top, device):
    actual = sampler.sample_logits(logits.to(device), batch, num_top).cpu()
    expected = plain_sampler.sample_logits(logits.clone(), batch, num_top)
    assert actual[:, 0].tolist() == expected[:, 0].tolist()
    logprob_columns = [1, 2, *range(-num_top, 0)]
    torch.testing.assert_close(actual[:, logprob_columns], expected[:, logprob_columns], atol=1e-5, rtol=1e-6)
    assert not actual[~batch.truncated, 2].any()
    by_logit_then_id = logits.argsort(descending=True, stable=True)
    assert actual[:, 3 : 3 + num_top].tolist() == by_logit_then_id[:, :num_top].tolist()


@pytest.mark.parametrize("vocab_size", [6, 256, 257, 4097, 9001])
@pytest.mark.parametrize("ties", [False, True])
def test_every_kind_of_row_matches_the_plain_sampler(device, vocab_size, ties):
    batch = batch_of(KINDS, scored=[0, vocab_size - 1])
    logits = random_logits(len(batch), vocab_size)
    assert_same_as_plain(logits.round() if ties else logits, batch, 2, device)


def test_a_real_vocabulary(device):
    batch = batch_of([Sampling(temperature=0.6, top_p=0.9), Sampling(top_k=40, top_p=0.7)])
    assert_same_as_plain(random_logits(2, 151_936), batch, 3, device)


def test_equal_logits_leave_the_draw_to_the_noise(device):
    batch = batch_of([Sampling(), Sampling(top_k=2), Sampling(top_p=0.1), Sampling(temperature=0)] * 4)
    assert_same_as_plain(torch.zeros(len(batch), 5000), batch, 0, device)


def test_top_p_takes_its_share_of_exactly_k_tokens(device):
    logits = torch.tensor([[3.0, 1, 1, 1, 1, 1]]).log()  # the first holds 3/4 of the top two, and 3/8 of all
    result = sampler.sample_logits(logits.to(device), batch_of([Sampling(top_k=2, top_p=0.7)]), 0)
    assert result[0].tolist() == pytest.approx([0, math.log(3 / 8), math.log(3 / 8)], abs=1e-6)


def test_impossible_tokens_are_never_drawn_and_are_listed_last(device):
    logits = torch.full((len(KINDS), 700), -math.inf)
    logits[:, [3, 699]] = torch.tensor([-0.5, 0.0])
    assert_same_as_plain(logits, batch_of(KINDS), 4, device)


@pytest.mark.parametrize(
    "poisoned, poison", [(280, math.nan), (280, math.inf), (..., math.nan), (..., -math.inf)]
)
def test_non_finite_logits_give_a_valid_id_and_no_finite_logprob(device, poisoned, poison):
    batch = batch_of(KINDS[:4], scored=[0])
    logits = torch.zeros(len(batch), 600)
    logits[:, poisoned] = poison
    result = sampler.sample_logits(logits.to(device), batch, 1).cpu()
    assert not result[:, 1].isfinite().any()
    assert set(result[:, [0, 3]].flatten().tolist()) <= set(range(600))


def test_a_row_has_the_same_bits_alone_and_when_scored(device):
    batch = batch_of(KINDS[:5])
    logits = random_logits(len(batch), 4099).to(device)
    together = sampler.sample_logits(logits, batch, 1)
    alone = [sampler.sample_logits(logits[row : row + 1], batch[row : row + 1], 0) for row in range(5)]
    assert torch.cat(alone).equal(together[:, :3])
    batch.token[:] = together[:, 0].tolist()
    assert sampler.sample_logits(logits, batch, 0)[:, :2].equal(together[:, :2])


@triton.jit
def store_noise(states, noise, COUNT: tl.constexpr):
    row, indices = tl.program_id(0), tl.arange(0, COUNT)
    tl.store(noise + row * COUNT + indices, _gumbel_noise(tl.load(states + row).to(tl.uint64), indices))


def test_the_noise_has_the_bits_of_the_hosts(device):
    batch = batch_of([Sampling()] * 8)
    batch.position[:] = 0
    states = torch.from_numpy(plain_sampler._splitmix64(batch.rng_key).view(np.int64)).to(device)
    noise = torch.empty(8, 1024, device=device)
    store_noise[(8,)](states, noise, 1024)
    assert noise.cpu().equal(torch.from_numpy(plain_sampler._gumbel_noise(batch, 1024)).float())


@pytest.mark.parametrize(
    "row, column, error, message",
    [
        (0, 0, 1, "other tokens"),
        (3, 2, 1e-3, "logprobs lay"),
        (0, -1, math.nan, "lay nan"),
        (-1, 1, 0, "NaN"),
    ],
)
@pytest.mark.triton
def test_the_load_check_catches_a_wrong_sampler(row, column, error, message):
    def wrong(logits, batch, num_top):
        result = plain_sampler.sample_logits(logits.clone(), batch, num_top)
        result[row, column] = result[row, column].nan_to_num() + error
        return result

    with mock.patch.object(sampler, "sample_logits", wrong), pytest.raises(ValueError, match=message):
        sampler.check(300, torch.device("cpu"))


@pytest.mark.parametrize(
    "broken", [False, pytest.param(True, marks=pytest.mark.expect_log("the device sampler failed"))]
)
def test_the_backend_samples_with_the_kernels_unless_they_fail(device, tiny, monkeypatch, broken):
    monkeypatch.setattr(selection, "_fast_backend", lambda decoder, *_, **__: CudaBackend(decoder))
    monkeypatch.setattr(LoadCheck, "__call__", lambda *_: None)  # it takes the interpreter seconds
    launch = mock.Mock(wraps=sampler.sample_logits, side_effect=RuntimeError("no cubin") if broken else None)
    monkeypatch.setattr(sampler, "sample_logits", launch)
    name = tiny("gpt2", num_hidden_layers=1)
    runner = ModelRunner(name, device.type, "float32", cache_gib=0.002)
    assert ("the device sampler failed (" in runner.report().slow_path) == broken

    launch.reset_mock()
    batch, tokens = batch_of(KINDS[:3], scored=[7]), ids(5)
    hidden = runner.model.forward(ForwardBatch([Chunk([0], 0, 4)], runner.block_size), tokens[:4])
    actual = torch.tensor([sampled[:3] for sampled in sample(runner.model, hidden, batch)])
    expected = plain_sampler.sample_logits(oracle_rows(name, tokens[:1], tokens[1:]), batch, 0)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert launch.called != broken


@pytest.mark.triton
@pytest.mark.parametrize("sampling, count", [(Sampling(temperature=0.7), 2), (Sampling(top_p=0.9), 4)])
def test_the_launches_are_few_and_the_host_reads_nothing(interpreter, sampling, count):
    logits = torch.empty(64, 151_936, device="meta")  # reading one of its values would raise
    with recorded_launches(run=False) as launches:
        sampler.sample_logits(logits, batch_of([sampling] * 64), 5)
    assert len(launches) == count


@pytest.mark.triton
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile(compiler, capability):
    logits = torch.empty(len(KINDS), 151_936, device="meta")
    *_, pick_tokens = compiler.compile(lambda: sampler.sample_logits(logits, batch_of(KINDS), 5), capability)
    assert "div.rn.f32" in pick_tokens.ptx  # the temperature rounds as on a CPU
