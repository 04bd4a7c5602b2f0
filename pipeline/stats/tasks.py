"""Sums up an output as a whole and by task, with the histograms that compare it with others."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from pipeline.protocol.codec import encodable
from pipeline.protocol.messages import Failure, Group
from pipeline.stats.summary import PassMark, ResultsById, Summary
from pipeline.stats.tally import Tally

_BINS = 20
_MAX_TASKS = 100  # a column `task` with more values holds something else, such as each row's question


class TaskSummary:
    """The rows of one task, or of all."""

    def __init__(self) -> None:
        self.summary = Summary()
        self.results = ResultsById(PassMark())
        self.prompts_by_reward: Counter[float] = Counter()


class TaskSummaries:
    """An output's summary for each task, and for all rows under the name ""."""

    def __init__(self) -> None:
        self.tasks: dict[str, TaskSummary] = defaultdict(TaskSummary)
        self.rows = 0
        self._has_tasks = True

    def add(self, outcome: Group | Failure, tally: Tally) -> None:
        self.rows += 1
        task, reward = outcome.meta.get("task"), tally.metrics().get("reward")
        for name in {"", encodable(task) if self._has_tasks and isinstance(task, str) else ""}:
            self.tasks[name].summary.add(outcome)
            self.tasks[name].results.add(outcome)
            if reward is not None:
                self.tasks[name].prompts_by_reward[reward] += 1
        if len(self.tasks) > 1 + _MAX_TASKS:
            self.tasks = defaultdict(TaskSummary, {"": self.tasks[""]})
            self._has_tasks = False


class Bin(BaseModel):
    """The share of the values from `low` to `high`, both included."""

    middle: float
    low: float
    high: float
    share: float


def histograms(counts: Sequence[Mapping[float, int] | Mapping[int, int]]) -> list[list[Bin]]:
    """Return a histogram for each count of values, all with the same bins. Few values get a bin each."""
    values = sorted({value for count in counts for value in count if math.isfinite(value)})
    bins: dict[float, list[float]] = {value: [value] for value in values}
    if len(values) > _BINS:
        low, width = values[0], values[-1] / _BINS - values[0] / _BINS
        if isinstance(low, int):  # so that each bin spans as many whole numbers
            width = math.floor(width) + 1
        middles = [low + (number + 0.5) * width for number in range(_BINS)]
        bins = {middle: [] for middle in middles}
        for value in values:
            bins[middles[min(int((value - low) / width), _BINS - 1)]].append(value)

    def histogram(count: dict[float, int]) -> list[Bin]:
        total = sum(count.values())
        return [
            Bin(
                middle=middle,
                low=min(members, default=middle),
                high=max(members, default=middle),
                share=sum(count.get(value, 0) for value in members) / total,
            )
            for middle, members in bins.items()
            if total
        ]

    return [histogram(dict(count.items())) for count in counts]
