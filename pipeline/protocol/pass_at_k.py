"""The unbiased estimate of pass@k, and means with their standard error."""

import math
from typing import NamedTuple


class Passes(NamedTuple):
    """How many samples a prompt has, and how many of them passed."""

    samples: int
    passed: int

    def at(self, k: int) -> float | None:
        """Return the share of all choices of `k` samples that hold a pass, or None if there are too few."""
        if self.samples < k:
            return None
        return 1 - math.comb(self.samples - self.passed, k) / math.comb(self.samples, k)


class Estimate:
    """A mean over prompts and its standard error, by Welford's update."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = 0.0
        self._squared_deviations = 0.0

    def add(self, value: float, times: int = 1) -> None:
        self.count += times
        deviation = value - self.mean
        self.mean += deviation * (times / self.count)
        self._squared_deviations += times * deviation * (value - self.mean)

    @property
    def stderr(self) -> float | None:
        """The mean's standard error. None for a single prompt, which says nothing of the spread."""
        if self.count < 2:
            return None
        return math.sqrt(max(0.0, self._squared_deviations) / (self.count - 1) / self.count)


def default_ks(n: int) -> list[int]:
    """Return the powers of two below `n`, and `n`."""
    return sorted({n, *(2**power for power in range(n.bit_length()))}) if n else []
