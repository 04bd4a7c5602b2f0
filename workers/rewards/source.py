"""What the reward stage needs from each source of a reward: a function, or a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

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
