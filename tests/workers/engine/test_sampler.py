import math

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from pipeline import Sampling
from workers.engine.samples import rng_keys
from workers.model.backends.hardware import CPU
from workers.model.backends.plain_sampler import sample_logits
from workers.model.step import SampleRequest, SamplingBatch


def sample(logits, requests, num_top):
    return sample_logits(
        logits, SamplingBatch.of(requests), num_top=num_top, top_p_candidates=CPU.top_p_candidates
    )


def sample_many(logits, sampling, count):
    requests = [
        SampleRequest(sampling, rng_key, i % 5) for i, rng_key in enumerate(rng_keys(1, [1], range(count)))
    ]
    return sample(logits.repeat(count, 1), requests, 0)


@pytest.mark.parametrize(
    "fields", [{}, {"temperature": 0.5}, {"top_k": 7}, {"top_p": 0.6}, {"top_k": 9, "top_p": 0.8}]
)
def test_draws_follow_the_distribution(fields):
    sampling, count = Sampling(**fields), 8000
    logits = torch.randn(1, 700, generator=torch.Generator().manual_seed(0)) * 2.5
    full = kept = (logits / sampling.temperature).log_softmax(-1)
    kept = TopPLogitsWarper(sampling.top_p)(None, TopKLogitsWarper(sampling.top_k or 700)(None, kept))[0]
    tokens, logprobs, masses = sample_many(logits, sampling, count).T
    torch.testing.assert_close(logprobs, full[0, tokens.long()])
    torch.testing.assert_close(logprobs - masses, kept.log_softmax(-1)[tokens.long()])
    expected = kept.softmax(-1) * count
    assert ((tokens.long().bincount(minlength=700) - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


def test_a_nucleus_wider_than_the_first_guess_is_found():
    logits = torch.linspace(0, 1, 5000)[None]
    assert sample_many(logits, Sampling(top_p=0.9), 2)[:, 2].exp().tolist() == pytest.approx(
        [0.9] * 2, abs=1e-3
    )


@pytest.mark.parametrize("fields", [{"top_k": 100_000}, {"top_p": 0.99999999}])
def test_a_cut_that_keeps_everything(fields):
    logits = torch.arange(2000.0)[None] * 50
    assert sample_many(logits, Sampling(**fields), 1).tolist() == [[1999, 0, 0]]


def test_a_draw_does_not_depend_on_its_batch_mates():
    logits = torch.randn(4, 3000, generator=torch.Generator().manual_seed(0))
    kinds = [Sampling(temperature=0), Sampling(top_p=0.5), Sampling(top_k=2000, temperature=2), Sampling()]
    requests = [SampleRequest(sampling, 5 + row, row) for row, sampling in enumerate(kinds)]
    alone = torch.cat([sample(logits[row : row + 1].clone(), [one], 2) for row, one in enumerate(requests)])
    torch.testing.assert_close(sample(logits.clone(), requests, 2), alone)
    assert alone[0, 0] == logits[0].argmax()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("fields", [{}, {"temperature": 0}, {"top_p": 0.5}, {"top_k": 3}])
def test_non_finite_logits_never_give_a_finite_logprob(poison, fields):
    logits = torch.zeros(1, 300)
    logits[0, 280] = poison
    assert not sample_many(logits, Sampling(**fields), 4)[:, 1].isfinite().any()
