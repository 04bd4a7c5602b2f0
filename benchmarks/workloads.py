"""Seeded workloads. A round changes the ids, never the lengths."""

import random

from pipeline import Sampling

BUDGETS = [16, 20, 24, 28, 32, 36, 40, 48, 56, 64, 72, 88, 104, 128, 176, 256]
COMPLETIONS = [16, 24, 32, 48, 64, 88, 128, 192]


def ids(count, *seed):
    return random.Random(repr(seed)).choices(range(100, 49000), k=count)


def prompts(round):
    lengths = random.Random(0).choices(range(32, 161), k=len(BUDGETS))
    return [ids(96, round, "prefix") + ids(length, round, number) for number, length in enumerate(lengths)]


def rollout(round):
    """16 prompts on a shared prefix, 8 samples each, with a long tail of lengths: 9,504 tokens."""
    budgets = random.Random(0).sample(BUDGETS, len(BUDGETS))
    return [
        (prompt, Sampling(n=8, max_tokens=budget, ignore_eos=True, seed=round))
        for prompt, budget in zip(prompts(round), budgets, strict=True)
    ]


def scoring(round):
    """4 of those prompts, each with 8 completions: 2,368 tokens."""
    return [
        (prompt, [ids(length, round, number, length) for length in COMPLETIONS])
        for number, prompt in enumerate(prompts(round)[:4])
    ]


def sixteen(round):
    """16 separate samples: 8 tokens of prompt and 128 drawn."""
    return [(ids(8, round, row), Sampling(max_tokens=128, ignore_eos=True, seed=round)) for row in range(16)]


def single(round):
    return [(ids(8, round, "single"), Sampling(max_tokens=128, ignore_eos=True, seed=round))]


ROLLOUT_WARM_UP = [(ids(40, "warm", i), Sampling(n=8, max_tokens=4 + i, ignore_eos=True)) for i in range(2)]
SCORING_WARM_UP = [(ids(64, "warm"), [ids(32, "warm", i) for i in range(4)])]
