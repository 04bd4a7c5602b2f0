"""The table of groups: a job's outcome as the viewer reads it, its row, and how a reader asks for a page."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, Json

from pipeline.protocol.codec import decode, encodable
from pipeline.protocol.errors import Dropped, PipelineError
from pipeline.protocol.images import is_image_part
from pipeline.protocol.messages import Failure, Group, failure_of
from pipeline.protocol.samples import Chat, Sample
from pipeline.rows import job_of, outcome_of, prompt_key
from pipeline.stats.tally import Tally
from pipeline.streams.history import KeptJob
from pipeline.viewer.excerpts import Match, Texts, abridged

_MAX_INTEGER = 2**53

_Integer = Annotated[int, Field(ge=0, le=_MAX_INTEGER)]


class Outcome(NamedTuple):
    """A result or a failure. A failure has a `group` too, if its prompt is known."""

    id: str
    group: Group | None
    failure: Failure | None

    @classmethod
    def of_row(cls, row: object) -> Self:
        """Read a row of an output file, or raise `InvalidRequest`."""
        outcome = outcome_of(row)
        if isinstance(outcome, Group):
            return cls(outcome.id, outcome, None)
        return cls(outcome.id, job_of(row), outcome)

    @classmethod
    def of_job(cls, job: KeptJob) -> Self:
        try:
            group = decode(job.body, Group)
        except PipelineError as error:  # a later release may have written it
            return cls(job.id, None, Failure(job.id, job.code or error.code, job.message or str(error), {}))
        return cls(job.id, group, Failure(job.id, job.code, job.message, group.meta) if job.code else None)

    @property
    def result(self) -> Group | Failure:
        """What the job's owner got."""
        result = self.failure or self.group
        assert result
        return result

    @property
    def samples(self) -> list[Sample]:
        return self.group.samples if self.group else []

    @property
    def prompt_key(self) -> str | None:
        """What the groups of one prompt share."""
        has_prompt = self.group and (self.group.prompt or self.group.num_prompt_tokens)
        return prompt_key(self.group.prompt_columns()) if self.group and has_prompt else None

    def texts(self) -> Texts:
        """Return the texts that belong to no sample."""
        prompt = self.group.prompt if self.group else None
        columns = {f"column {name}": value for name, value in self.result.meta.items()}
        error = self.failure and f"{self.failure.code}: {self.failure.message}"
        values = {"prompt": prompt, **columns, "error": error, "id": self.id}
        return Texts.of({name: _text_of(value) for name, value in values.items()}, shown=_question(prompt))


def sample_texts(sample: Sample) -> Texts:
    sequences = [one.messages or one.text for one in (sample, *(sample.branches or []))]
    named = {"sample": _text_of(sequences), "error": error_of(sample) or ""}
    return Texts.of(named, shown=abridged(sample.text or ""))


def _text_of(value: object) -> str:
    return " ".join(_texts_in(value))


def _texts_in(value: object) -> Iterator[str]:
    """Yield the strings and numbers within plain data, but not a chat's roles, types and hashes of images."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, int | float):
        yield json.dumps(value)
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict) and not is_image_part(value):
        yield from _texts_in([item for key, item in value.items() if key not in ("role", "type")])


class Place(BaseModel):
    """Where a group lies in its source. That does not depend on when it was read."""

    key: str  # by which the source finds it again
    series: str  # such as "training" or "held-out"
    position: float  # on the source's axis: a step, a time or a row's number
    order: tuple[int, int] = (0, 0)  # among the groups at that position


class TableRow(Place):
    """One group, in brief."""

    id: str
    images: int  # how many the prompt and its episodes have
    image: str | None  # the hash of the prompt's first
    samples: int
    rewards: list[float]
    metrics: dict[str, float]  # as `Batch.metrics`
    versions: list[int]
    problem: Literal["failed", "dropped", "samples"] | None
    message: str | None  # of that problem

    # These depend on the query, and on the other rows of the page.
    prompt: str = ""  # from where it differs from theirs
    best: str = ""  # the text of the matching sample with the highest reward
    worst: str = ""
    sample: int | None = None  # the number of that best one, if the query asks something of a sample
    sample_reward: float | None = None
    matching: int | None = None  # how many samples match then
    match: Match | None = None  # of the search

    @classmethod
    def of(cls, outcome: Outcome, place: Place, tally: Tally) -> Self:
        group, samples = outcome.group, outcome.samples
        failure = outcome.failure or (failure_of(group) if group else None)
        errors = [error for sample in samples if (error := error_of(sample))]
        problem: Literal["failed", "dropped", "samples"] | None = "samples" if errors else None
        if failure:
            problem = "dropped" if isinstance(failure.error, Dropped) else "failed"
            errors = [f"{failure.code}: {failure.message}"]
        return cls(
            **vars(place),
            id=encodable(outcome.id),
            images=len(group.all_image_hashes) if group else 0,
            image=next(iter(group.given_image_hashes), None) if group else None,
            samples=len(samples),
            rewards=[sample.reward for sample in samples if sample.reward is not None],
            metrics={encodable(name): mean for name, mean in tally.metrics().items()},
            versions=sorted({version for sample in samples for version in versions_of(sample)}),
            problem=problem,
            message=encodable(abridged(errors[0])) if errors else None,
        )


class TableQuery(BaseModel, extra="forbid", allow_inf_nan=False):
    """Filters, an order and a page. Each range includes its ends."""

    series: str | None = None
    start: float | None = None  # of the positions
    end: float | None = None
    prompt: str | None = Field(default=None, pattern="^[0-9a-f]{16}$")  # an `Outcome.prompt_key`
    task: str | None = None  # the column of that name
    min_reward: float | None = None  # of the group's mean
    max_reward: float | None = None
    problem: Literal["any", "none", "failed", "dropped", "samples"] | None = None
    text: str | None = Field(default=None, max_length=1000)
    # One sample must fit all of these. It must also have the text, if that is not elsewhere in the group.
    min_sample_reward: float | None = None
    max_sample_reward: float | None = None
    version: _Integer | None = None
    finish: Literal["stop", "length"] | None = None

    sort: str = "position"  # or id, best, version, or the name of a metric
    order: Literal["asc", "desc"] = "desc"
    # A place is a position and its `order`.
    after: Json[tuple[float | str | None, float, _Integer, _Integer]] | None = (
        None  # a sorted value and place
    )
    until: Json[tuple[float, _Integer, _Integer]] | None = None  # leaves out the groups at later places
    offset: _Integer = 0
    limit: int = Field(default=50, ge=1, le=500)

    def covers(self, series: str, position: float) -> bool:
        """True if groups at this place may match."""
        is_after_start = self.start is None or position >= self.start
        is_before_end = self.end is None or position <= self.end
        is_newer = self.until is not None and position > self.until[0]
        return self.series in (None, series) and is_after_start and is_before_end and not is_newer


class Page(BaseModel):
    """The rows that a query asks for. `previous`, `next` and `until` are parameters of other queries."""

    rows: list[TableRow]
    offset: int  # how many matching rows come before them
    total: int
    indexed: int  # of all rows that were read
    previous: str | None  # the `after` of the page before, unless that is the first
    next: str | None
    until: str | None
    is_kept: bool  # some group lies at the query's positions, whether it matches or not
    # Of a query for one prompt: by series and position, the means of the groups' metrics
    means: dict[str, dict[float, dict[str, float]]]


def versions_of(sample: Sample) -> set[int]:
    return {span.version for sequence in sample.sequences for span in sequence.versions}


def error_of(sample: Sample) -> str | None:
    """Return why an episode failed, or why a sample has no reward."""
    return f"{sample.error.code}: {sample.error.message}" if sample.error else sample.reward_error


def _question(prompt: str | Chat | None) -> str:
    """Return a text prompt, or the user's last message. A system message is the same in most rows."""
    if not isinstance(prompt, list):
        return prompt or ""
    questions = [message for message in prompt if message["role"] == "user"] or prompt
    return _text_of(questions[-1:])
