"""The advantages of a group's samples, as GRPO defines them."""

import math
import statistics
from collections.abc import Sequence

from pipeline.protocol.samples import Sample


def floored_rewards(samples: Sequence[Sample]) -> list[float | None]:
    """Return a group's rewards, with the lowest one for each sample that broke its grader or its agent.

    Left out, such a sample would get the advantage 0, which beats a wrong answer.
    """
    lowest = min((sample.reward for sample in samples if sample.reward is not None), default=None)
    return [
        lowest if sample.sequences and (sample.error or sample.reward_error) else sample.reward
        for sample in samples
    ]


def advantages(rewards: Sequence[float | None], scale: bool = True) -> list[float]:
    """Return each of a group's rewards minus their mean, divided by their standard deviation if `scale`.

    A reward that is missing or not finite is left out of both, and gets 0. Equal rewards get exactly 0.
    """
    cleaned = [None if reward is None or not math.isfinite(reward) else reward for reward in rewards]
    known = [reward for reward in cleaned if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean = statistics.fmean(known)
    std = statistics.stdev(known) + 1e-6 if scale else 1.0
    return [0.0 if reward is None else (reward - mean) / std for reward in cleaned]
