"""The interface between the viewer's routes and what they show."""

from typing import Literal, Protocol

from pydantic import BaseModel

from pipeline.protocol.errors import PipelineError
from pipeline.viewer.index import GroupIndex
from pipeline.viewer.outcome import Outcome
from pipeline.viewer.overview import Overview
from pipeline.viewer.table import TableQuery

# No task reads in the background. A request reads for this long, and the page asks again until all is read.
READ_SECONDS = 0.4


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
    """The group that a link names is not there any more."""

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

    async def models(self) -> list[str]:
        """Return the names or folders of the models that may have sampled the ids."""
