"""The GRPO loss and its gradient, against closed forms and against a plain forward pass."""

import copy
from math import log, sqrt

import pytest
import torch

from pipeline import Group, Sample, Sampling
from tests.support.gradients import accumulate
from tests.support.models import build, ids, oracle
from workers.training.gradient import micro_batches
from workers.training.options import Recipe

ADVANTAGE = sqrt(0.5)  # of the reward 1 beside the reward 0
# The gradient of log p(token) in the logits is onehot(token) - p, here for p = (1/2, 1/4, 1/4).
GRADIENT_OF_0 = torch.tensor([0.5, -0.25, -0.25])
GRADIENT_OF_1 = torch.tensor([-0.5, 0.75, -0.25])


def loss_and_gradient(*samples, sampling=None, total_tokens=2, **recipe):
    """Train a model whose next token has the probabilities (1/2, 1/4, 1/4) in any context."""
    model = build(vocab_size=3, num_hidden_layers=1)
    model.lm_head = torch.nn.Linear(model.config.hidden_size, 3)
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data = torch.tensor([0.5, 0.25, 0.25]).log()
    group = Group(id="a", prompt_ids=[2], sampling=Sampling(**sampling or {}), samples=list(samples))
    result = accumulate(model, [group], Recipe(**{"beta": 0, **recipe}), total_tokens=total_tokens)
    return result, model.lm_head.bias.grad


@pytest.mark.parametrize(
    ("ratios", "in_loss", "in_gradient"),  # each for the better sample and the worse one
    [
        pytest.param((1.0, 1.0), (1.0, 1.0), (1.0, 1.0), id="on policy"),
        pytest.param((1.19, 0.81), (1.19, 0.81), (1.19, 0.81), id="inside the range"),
        pytest.param((1.5, 1.0), (1.2, 1.0), (0.0, 1.0), id="better and more likely is clipped"),
        pytest.param((1.0, 0.5), (1.0, 0.8), (1.0, 0.0), id="worse and less likely is clipped"),
        pytest.param((0.5, 1.0), (0.5, 1.0), (0.5, 1.0), id="better and less likely is not"),
        pytest.param((1.0, 1.5), (1.0, 1.5), (1.0, 1.5), id="worse and more likely is not"),
    ],
)
def test_the_ratio_is_clipped_only_where_that_raises_the_loss(ratios, in_loss, in_gradient):
    result, gradient = loss_and_gradient(
        Sample(token_ids=[0], logprobs=[log(0.5 / ratios[0])], reward=1),
        Sample(token_ids=[1], logprobs=[log(0.25 / ratios[1])], reward=0),
    )
    assert result.loss == pytest.approx(-ADVANTAGE * (in_loss[0] - in_loss[1]) / 2, abs=1e-5)
    expected = -ADVANTAGE * (in_gradient[0] * GRADIENT_OF_0 - in_gradient[1] * GRADIENT_OF_1) / 2
    torch.testing.assert_close(gradient, expected)
    assert result.logprob_gap == pytest.approx(max(abs(log(ratio)) for ratio in ratios), abs=1e-6)
    assert result.kl_sum == 0


def test_the_kl_penalty():
    """With r = reference / policy, a token's KL is r - log r - 1, whose slope in the logprob is 1 - r."""
    result, gradient = loss_and_gradient(
        Sample(token_ids=[0], logprobs=[log(0.5)], ref_logprobs=[log(0.25)], reward=1),  # r = 1/2
        Sample(token_ids=[1], logprobs=[log(0.25)], ref_logprobs=[log(0.75)], reward=1),  # r = 3
        beta=0.1,
    )
    kl_sum = (log(2) - 0.5) + (2 - log(3))
    assert result.kl_sum == pytest.approx(kl_sum, abs=1e-5)
    assert result.loss == pytest.approx(0.1 * kl_sum / 2, abs=1e-6)
    torch.testing.assert_close(gradient, 0.1 * (0.5 * GRADIENT_OF_0 - 2 * GRADIENT_OF_1) / 2)


@pytest.mark.parametrize(
    ("temperature", "probabilities", "factor"),
    [(0.5, (2 / 3, 1 / 6), 2), (0, (1 / 2, 1 / 4), 1)],  # greedy samples have their logprobs at 1
)
def test_logprobs_are_taken_at_the_sampling_temperature(temperature, probabilities, factor):
    result, gradient = loss_and_gradient(
        Sample(token_ids=[0], logprobs=[log(probabilities[0])], reward=1),
        Sample(token_ids=[1], logprobs=[log(probabilities[1])], reward=0),
        sampling={"temperature": temperature},
    )
    assert result.logprob_gap < 1e-6
    torch.testing.assert_close(gradient, -ADVANTAGE * factor * torch.tensor([1.0, -1.0, 0.0]) / 2)


def test_every_token_of_the_step_has_the_same_weight():
    result, gradient = loss_and_gradient(
        Sample(token_ids=[0, 0, 0], logprobs=[log(0.5)] * 3, reward=1),
        Sample(token_ids=[1], logprobs=[log(0.25)], reward=0),
        total_tokens=10,  # six are in other groups
    )
    assert result.loss == pytest.approx(-ADVANTAGE * (3 - 1) / 10, abs=1e-5)
    torch.testing.assert_close(gradient, -ADVANTAGE * (3 * GRADIENT_OF_0 - GRADIENT_OF_1) / 10)


def test_the_entropy_is_that_of_the_whole_distribution():
    result, _ = loss_and_gradient(Sample(token_ids=[0, 1], logprobs=[0, 0]), beta=0.1)
    assert (result.tokens, result.entropy_sum) == (2, pytest.approx(2 * 1.5 * log(2)))


@pytest.mark.parametrize(("importance", "weight"), [("truncate", 3), ("mask", 0)])
def test_an_importance_weight_is_capped_or_dropped_and_never_clipped(importance, weight):
    result, gradient = loss_and_gradient(
        Sample(token_ids=[0], logprobs=[log(0.5 / 2)], reward=1),
        Sample(token_ids=[1], logprobs=[log(0.25 / 4)], reward=0),
        importance=importance,
    )
    torch.testing.assert_close(gradient, -ADVANTAGE * (2 * GRADIENT_OF_0 - weight * GRADIENT_OF_1) / 2)
    assert (result.clipped, result.logprob_gap) == (0, pytest.approx(log(4)))


@pytest.mark.parametrize("importance", ["none", "truncate", "mask"])
@pytest.mark.parametrize("kinds", [(None,) * 3, ("renormalised",) * 3, (None, "renormalised", None)])
def test_top_k_samples_give_the_policy_gradient_over_the_kept_tokens(importance, kinds):
    """Top-2 samples the tokens 0 and 1 as 2 to 1, so this group is the whole expectation."""
    samples = [
        Sample(token_ids=[token], logprobs=[log(chance)], kept_logmass=[log(0.75)], reward=token)
        for token, chance in [(0, 0.5), (0, 0.5), (1, 0.25)]
    ]
    for sample, kind in zip(samples, kinds, strict=True):
        if kind:  # as vLLM gives them
            sample.logprobs_kind, sample.kept_logmass = kind, [0.0]
            sample.logprobs = [sample.logprobs[0] - log(0.75)]
    options = {"sampling": {"top_k": 2}, "scale_rewards": False, "importance": importance}
    result, gradient = loss_and_gradient(*samples, total_tokens=3, **options)
    torch.testing.assert_close(gradient, -(0.5 * -1 / 3 * GRADIENT_OF_0 + 0.25 * 2 / 3 * GRADIENT_OF_1))
    assert (result.clipped, result.logprob_gap) == (0, pytest.approx(0, abs=1e-6))


@pytest.mark.parametrize("importance", ["none", "truncate"])
@pytest.mark.parametrize("sampling", [{"presence_penalty": 1}, {}], ids=["the job's", "a turn's"])
def test_penalised_samples_give_the_models_own_policy_gradient_and_forced_tokens_none(sampling, importance):
    def sample(token, p, q, reward):
        columns = {"logprobs": [log(p), log(0.25)], "kept_logmass": [log(p / q), log(0.25)]}
        return Sample(token_ids=[token, 2], loss_mask=[1, 0], reward=reward, **columns)

    # Tokens 0 and 1 were sampled with 1/3 and 2/3, and come in those shares.
    samples = [sample(0, 0.5, 1 / 3, 3), sample(1, 0.25, 2 / 3, 0), sample(1, 0.25, 2 / 3, 0)]
    options = {"sampling": sampling, "scale_rewards": False, "importance": importance}
    result, gradient = loss_and_gradient(*samples, total_tokens=3, **options)
    torch.testing.assert_close(gradient, -(0.5 * 2 * GRADIENT_OF_0 + 0.25 * -1 * GRADIENT_OF_1))
    assert (result.tokens, result.clipped, result.logprob_gap) == (3, 0, pytest.approx(0, abs=1e-6))


def test_forced_tokens_count_towards_the_overlong_penalty():
    def sample(mask):
        spans = [{"version": 0, "start": 0, "end": len(mask)}]
        return Sample(
            token_ids=[1] * len(mask), loss_mask=mask, versions=spans, finish_reason="stop", reward=0
        )

    sampling = Sampling(max_tokens=5, thinking_budget=2)
    group = Group(
        id="a", prompt_ids=[2], sampling=sampling, samples=[sample([1, 1, 0, 1, 1]), sample([1, 1])]
    )
    (micro,) = micro_batches([group], Recipe(overlong_buffer=2, scale_rewards=False), 100)
    assert sorted(micro.tensors.advantages[micro.tensors.completion_mask].tolist()) == [-0.5] * 4 + [0.5] * 2


def test_the_overlong_penalty_grows_over_the_last_tokens_of_a_turn():
    samples = [Sample(token_ids=[0] * length, reward=1) for length in (2, 6, 7, 10)]
    samples.append(Sample(token_ids=[0] * 13, loss_mask=[1] * 4 + [0] + [1] * 8, reward=1))
    samples.append(Sample(token_ids=[0] * 3, reward_error="it broke"))
    group = Group(id="a", prompt_ids=[2], sampling=Sampling(max_tokens=10), samples=samples)
    (micro,) = micro_batches([group], Recipe(overlong_buffer=4, overlong_penalty=2, scale_rewards=False), 100)
    by_length = {len(row) - 1: row[1].item() for row in micro.tensors.sequences(micro.tensors.advantages)}
    rewards = {2: 1, 6: 1, 7: 0.5, 10: -1, 13: 0, 3: -1}
    assert by_length == pytest.approx({length: reward - 0.5 / 6 for length, reward in rewards.items()})


def test_on_policy_the_groups_add_up_to_the_policy_gradient_of_a_plain_forward_pass():
    model = build()
    plain_model = copy.deepcopy(model)
    for prompt, lengths in [(ids(7, seed=1), (5, 2)), (ids(3, seed=2), (1, 4))]:
        samples = []
        for length, reward, advantage in zip(lengths, (1, 0), (ADVANTAGE, -ADVANTAGE), strict=True):
            completion = ids(length, seed=10 + length)
            logprobs = oracle(model, prompt, completion, temperature=0.7)
            samples.append(Sample(token_ids=completion, logprobs=logprobs, reward=reward))

            logits = plain_model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
            nll = torch.nn.functional.cross_entropy(logits / 0.7, torch.tensor(completion), reduction="sum")
            (advantage * nll / 12).backward()
        group = Group(id="a", prompt_ids=prompt, sampling=Sampling(temperature=0.7), samples=samples)
        accumulate(model, [group], Recipe(beta=0), total_tokens=12)
    for ours, expected in zip(model.parameters(), plain_model.parameters(), strict=True):
        assert (ours.grad - expected.grad).norm() < 1e-4 * expected.grad.norm()
