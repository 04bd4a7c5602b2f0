"""What a source gives the viewer's routes: its groups, its metrics, and what is wrong with it."""

from typing import Literal, Protocol

from pydantic import BaseModel

from pipeline.protocol.errors import PipelineError
from pipeline.protocol.status import Problem as Diagnosed
from pipeline.protocol.status import RunStatus
from pipeline.viewer.index import GroupIndex
from pipeline.viewer.table import Outcome, TableQuery

_MOSTLY = 0.5

# No task reads in the background. A request reads for this long, and the page asks again until all is read.
READ_SECONDS = 0.4


class Point(BaseModel):
    """The metrics of the groups from position `start` to `end`."""

    start: float
    end: float
    values: dict[str, float]


class Problem(BaseModel):
    """One sentence. `filter` selects the groups that it is about, if there are any."""

    text: str
    filter: dict[str, str | float] | None = None


class Overview(BaseModel):
    """The view of the run. Only a live run has a `status`, and that holds its diagnosis."""

    series: dict[str, list[Point]]
    totals: dict[str, float] = {}  # of a whole output
    progress: str | None = None  # of a folder's trainer, unless that is among the problems
    problems: list[Problem]
    status: RunStatus | None = None


def outcome_problems(
    metrics: dict[str, float], *, where: str, filter: dict[str, str | float]
) -> list[Problem]:
    """Say what is wrong with the groups that have these metrics. `where` and `filter` name those groups."""
    checks = [
        ("failed", 0, "of the jobs failed", {"problem": "failed"}),
        ("errors", 0, "of the samples have an error in place of a reward", {"problem": "samples"}),
        ("dropped", _MOSTLY, "of the groups were dropped", {"problem": "dropped"}),
        ("truncated", _MOSTLY, "of the samples were cut off at their token limit", {"finish": "length"}),
    ]
    return [
        Problem(text=f"{where}, {100 * metrics[name]:.3g}% {what}.", filter={**filter, **more})
        for name, threshold, what, more in checks
        if metrics.get(name, 0) > threshold
    ]


class About(BaseModel):
    """What a source is."""

    kind: Literal["live", "output", "training"]
    title: str
    axis: Literal["time", "row", "step"]  # what a group's position is
    series: list[str]


class Reading(BaseModel):
    """How far a source has been read."""

    complete: bool
    notices: list[str] = []  # of what could not be read


class Gone(PipelineError):
    """The group or the image that a link names is not there any more."""

    code = "gone"


class Unreachable(Exception):
    """Redis does not answer. `problem` is the diagnosis."""

    def __init__(self, problem: Diagnosed) -> None:
        self.problem = problem


class Source(Protocol):
    """Its methods are called one at a time."""

    about: About
    index: GroupIndex

    async def read(self, query: TableQuery) -> Reading:
        """Index more of the groups that may match, for about `READ_SECONDS`."""

    async def overview(self) -> tuple[Overview, Reading]: ...

    async def find(self, key: str) -> Outcome | None:
        """Return the group at a `Place.key`, whether it has been indexed or not."""

    async def image(self, key: str, hash: str) -> bytes:
        """Return the file of an image of the group at `key`, or raise `Gone` or `InvalidRequest`."""

    async def models(self) -> list[str]:
        """Return the names or folders of the models that may have sampled the ids."""
