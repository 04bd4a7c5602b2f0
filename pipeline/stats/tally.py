"""Counts and sums over the outcomes of jobs, and the advantages of a group's samples."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel, Field

from pipeline.protocol.errors import Dropped
from pipeline.protocol.messages import Failure, Group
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


@dataclass(slots=True)
class Mean:
    """A running mean. It is no model, because workers add to it for each sample."""

    total: float = 0
    count: int = 0

    def add(self, total: float, count: int = 1) -> None:
        self.total += total
        self.count += count


class Tally(BaseModel):
    """Running means by name. It does not grow with the outcomes, and tallies can be merged.

    | Name | The mean, over samples unless it says otherwise, of |
    |---|---|
    | `reward`, `reward/NAME` | The reward or its part, where a sample has one |
    | `length` | The tokens that the policy sampled |
    | `truncated` | Ending at `max_tokens` or at the end of the context |
    | `errors` | Being a failed episode, or having a `reward_error` |
    | `failed`, `dropped` | Having that outcome, over jobs |
    """

    means: dict[str, Mean] = Field(default_factory=dict)

    @classmethod
    def of(cls, outcomes: Iterable[Group | Failure]) -> Self:
        tally = cls()
        for outcome in outcomes:
            tally.add(outcome)
        return tally

    @classmethod
    def merged(cls, tallies: Iterable["Tally"]) -> Self:
        total = cls()
        for tally in tallies:
            total.merge(tally)
        return total

    def add(self, outcome: Group | Failure) -> None:
        """Count one job's outcome."""
        is_failure = isinstance(outcome, Failure)
        is_dropped = isinstance(outcome, Failure) and isinstance(outcome.error, Dropped)
        self._mean("failed").add(is_failure and not is_dropped)
        self._mean("dropped").add(is_dropped)
        if isinstance(outcome, Group):
            for sample in outcome.samples:
                self._add_sample(sample)

    def merge(self, other: "Tally") -> None:
        """Count all that `other` has counted."""
        for name, mean in other.means.items():
            self._mean(name).add(mean.total, mean.count)

    def metrics(self) -> dict[str, float]:
        """Return each mean by its name. One with nothing to average is absent."""
        return {name: mean.total / mean.count for name, mean in sorted(self.means.items())}

    def _add_sample(self, sample: Sample) -> None:
        self._mean("errors").add(bool(sample.error or sample.reward_error))
        if sample.error:
            return
        self._mean("length").add(sample.num_loss_tokens)
        self._mean("truncated").add(sample.finish_reason == "length")
        if sample.reward is not None:
            self._mean("reward").add(sample.reward)
        for name, part in (sample.rewards or {}).items():
            self._mean(f"reward/{name}").add(part)

    def _mean(self, name: str) -> Mean:
        if name not in self.means:
            self.means[name] = Mean()
        return self.means[name]
