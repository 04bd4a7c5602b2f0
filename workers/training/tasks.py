"""What `rollstream train` trains on: an endless, repeatable sequence of prompts."""

import random
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from workers.rewards.builtin import last_number

ARITHMETIC_REWARD = f"{__name__}:arithmetic_reward"


def arithmetic() -> list[dict[str, Any]]:
    # The empty system message keeps a template's default one out, which more than halves the prompt.
    return [
        {
            "prompt": [{"role": "system", "content": ""}, {"role": "user", "content": f"What is {a} + {b}?"}],
            "meta": {"answer": a + b},
        }
        for a in range(10)
        for b in range(10)
    ]


def arithmetic_reward(completions: list[Any], answer: list[int], finish_reasons: list[str]) -> list[float]:
    """0.75 for the right last number, and 0.25 for stopping in time."""
    right = last_number(completions, answer=answer)
    return [
        0.75 * score + 0.25 * (reason == "stop") for score, reason in zip(right, finish_reasons, strict=True)
    ]


def nth(jobs: Sequence[dict[str, Any]], number: int, seed: int) -> dict[str, Any]:
    """Each epoch visits every job once, in an order of its own."""
    epoch, place = divmod(number, len(jobs))
    return jobs[_order(len(jobs), seed, epoch)[place]]


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)
