"""A source's grade for a sample: how a function's value is read as one, and how several make a reward."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from pipeline.config import RewardSpec
from pipeline.protocol.limits import MAX_FLOAT
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import Sample

NO_TEXT = "the sample has no text; give the reward worker --model to decode its ids"


@dataclass(frozen=True)
class Grade:
    """One source's result for one sample. With no `reward` and no `error`, the source does not apply."""

    reward: float | None = None  # unweighted
    parts: Mapping[str, float] = field(default_factory=dict)  # the numbers of a dict that it returned
    error: str | None = None
    logged: Mapping[str, float] = field(default_factory=dict)  # numbers that do not count in the reward
    is_outage: bool = False  # the error is a service's


class RewardSource(Protocol):
    """Grades the samples of many groups at once."""

    max_jobs: int
    """How many groups the worker should hold to keep this source busy."""
    digest: str
    """Differs between workers whose code or weights differ."""
    pointwise: bool
    """A sample's grade is known not to depend on the other samples."""

    async def grade(self, job: Group, samples: list[Sample]) -> list[Grade]:
        """Return a grade for each of `samples`. Raising counts as the worker's fault."""

    async def run(self) -> None:
        """Do any background work until cancelled, and then free what the source holds."""


class CallLog:
    """TRL's `log_metric` and `log_extra` for one call. The numbers that they get become parts."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = {}
        self._extras: dict[str, list[float | None]] = {}

    def log_metric(self, name: str, value: float) -> None:
        if (number := _number(value)) is not None:
            self._metrics.setdefault(_name(name), []).append(number)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._extras.setdefault(_name(column), []).extend(map(_number, values))

    def parts(self, index: int, count: int) -> dict[str, float]:
        """Return the parts of one of the call's `count` samples. All of them share a metric's mean."""
        parts = {name: statistics.mean(values) for name, values in self._metrics.items()}
        for name, values in self._extras.items():
            if len(values) == count and (value := values[index]) is not None:
                parts[name] = value
        return parts


def total(parts: Mapping[str, float]) -> float | None:
    """Return the reward in a function's or an agent's dict: its `score`, or else the sum of its numbers."""
    return parts.get("score", sum(parts.values())) if parts else None


def read_grades(result: Any, count: int, log: CallLog, *, needs_score: bool = False) -> list[Grade]:
    """Return the grades in a list with an item for each sample, or in a dict of such lists.

    `needs_score` is for verl's forms, whose other numbers are metrics and must not be summed.
    """
    if isinstance(result, Mapping) and _is_list(result.get("score", [])):
        lists = {name: values for name, values in result.items() if _is_list(values)}
        result = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if not _is_list(result):
        raise TypeError(
            f"it returned a {type(result).__name__}, and not a list with a reward for each sample"
        )
    if len(result) != count:
        raise ValueError(f"{len(result)} rewards for {count} completions")
    grades = (_grade(value, needs_score) for value in result)
    return [replace(grade, logged=log.parts(index, count)) for index, grade in enumerate(grades)]


def _grade(value: Any, needs_score: bool) -> Grade:
    """Read one sample's value."""
    parts = {}
    if isinstance(value, Mapping):
        if needs_score and "score" not in value:
            return Grade(error=f"a dict in verl's form needs the key 'score'; it has {list(value)!r:.80}")
        parts = {_name(key): number for key, item in value.items() if (number := _number(item)) is not None}
        value = value.get("score", total(parts))
    if value is None:
        return Grade(parts=parts)
    try:
        reward = float(value)
    except (TypeError, ValueError, OverflowError):
        return Grade(error=f"it returned {value!r:.80}, which is not a number")
    if not abs(reward) <= MAX_FLOAT:
        return Grade(error="it returned NaN or infinity")
    return Grade(reward=reward, parts=parts)


def _number(value: Any) -> float | None:
    """Return a number of Python, numpy or torch as a float, and anything else as None."""
    if isinstance(value, str | bytes) or _is_list(value):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _is_list(value: Any) -> bool:
    is_sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return is_sized and not isinstance(value, str | bytes | Mapping)


def _name(key: Any) -> str:
    return str(key).encode(errors="replace").decode()


def set_reward(sample: Sample, grades: Mapping[RewardSpec, Grade], *, prefixed: bool) -> None:
    """Replace the sample's `reward`, `rewards` and `reward_error`.

    If `prefixed`, each reward is a part under its name, and its own parts are `NAME/KEY`. Otherwise there is
    one reward, and its parts keep their keys. A logged number is always `NAME/KEY` beside `NAME`, so that
    nothing takes it for the reward. A sample with any error gets no reward, never a partial sum.
    """
    parts: dict[str, float] = {}
    terms = []
    errors = []
    for spec, grade in grades.items():
        prefix = f"{spec.name}/" if prefixed else ""
        if grade.error is not None:
            errors.append(f"{spec.name}: {grade.error}" if prefixed else grade.error)
        elif grade.reward is not None:
            terms.append(spec.weight * grade.reward)
            if prefixed or grade.logged:
                parts[spec.name] = grade.reward
        parts.update({f"{spec.name}/{key}": number for key, number in grade.logged.items()})
        parts.update({prefix + key: part for key, part in grade.parts.items()})
    total = sum(terms)
    if not abs(total) <= MAX_FLOAT:
        errors.append(f"the weighted sum is {total}, which is not finite in float32")
    sample.rewards = {name: part for name, part in parts.items() if abs(part) <= MAX_FLOAT} or None
    sample.reward = total if terms and not errors else None
    sample.reward_error = "; ".join(errors) or None
