"""What a source gives the viewer's routes: its groups, its metrics, and what is wrong with it."""

from collections import Counter
from typing import Literal, Protocol

from pydantic import BaseModel

from pipeline.protocol.errors import PipelineError
from pipeline.protocol.status import RunStatus
from pipeline.viewer.index import GroupIndex
from pipeline.viewer.table import Outcome, TableQuery

_MOSTLY = 0.5
_MAX_NAMED_WORKERS = 3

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


class DeadLetterRow(BaseModel):
    """A job that kept killing its workers."""

    id: str
    stage: str
    message: str


class Overview(BaseModel):
    """The view of the run. Only a live run has `status` and `dead_letters`."""

    series: dict[str, list[Point]]
    totals: dict[str, float] = {}  # of a whole output
    problems: list[Problem]
    status: RunStatus | None = None
    dead_letters: list[DeadLetterRow] = []


def status_problems(status: RunStatus) -> list[Problem]:
    """Say what holds up a live run, the gravest first."""
    texts = [
        f"The {name} stage has a backlog of {stage.backlog:,} and no worker. Start one with `rollstream up`."
        for name, stage in status.stages.items()
        if stage.backlog and not stage.workers
    ]
    texts += _worker_problems(status)
    if status.dead_letters:
        texts.append(f"Dead letters: {status.dead_letters:,}. `rollstream dead retry` runs them again.")
    return [Problem(text=text) for text in texts]


def _worker_problems(status: RunStatus) -> list[str]:
    """Return `all_problems`. Many sick workers get one sentence for each stage."""
    sick = [one for one in status.workers if one.problem]
    if len(sick) <= _MAX_NAMED_WORKERS:
        return status.problems
    texts = list(status.problems)
    for name, stage in status.stages.items():
        if problems := Counter(one.problem for one in sick if one.role == name):
            refusing = sum(one.refusing for one in sick if one.role == name)
            [(commonest, _)] = problems.most_common(1)
            texts.append(
                f"Sick {name} workers: {problems.total()} of {stage.workers}, "
                f"with {refusing} taking no jobs. Most often: {commonest}"
            )
    return texts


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
