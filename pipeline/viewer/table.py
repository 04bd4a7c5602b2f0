"""The table of groups: a job's outcome as the viewer reads it, its row, and how a reader asks for a page."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, Field

from pipeline.protocol.codec import decode, encodable
from pipeline.protocol.errors import Dropped, PipelineError
from pipeline.protocol.images import is_image_part
from pipeline.protocol.messages import Failure, Group, failure_of
from pipeline.protocol.samples import Chat, Sample
from pipeline.rows import job_of, outcome_of
from pipeline.stats.tally import Tally
from pipeline.streams.history import KeptJob

_PREVIEW_CHARACTERS = 240
_MAX_INTEGER = 2**53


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

    def texts(self) -> Iterator[str]:
        """Yield every text that a search looks at."""
        yield self.id
        yield from texts_in(self.result.meta)
        if self.failure:
            yield from (self.failure.code, self.failure.message)
        if self.group:
            yield from texts_in(self.group.prompt)
            for sample in self.group.samples:
                errors = sample.reward_error, sample.error and sample.error.message
                texts = [one.messages or one.text for one in (sample, *(sample.branches or []))]
                yield from texts_in([*texts, *errors])


def texts_in(value: object) -> Iterator[str]:
    """Yield the strings within plain data, but not a chat's roles, types and hashes of images."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, dict) and not is_image_part(value):
        yield from texts_in([item for key, item in value.items() if key not in ("role", "type")])


class Place(BaseModel):
    """Where a group lies in its source."""

    key: str  # by which the source finds it again
    series: str  # such as "training" or "held-out"
    position: float  # on the source's axis: a step, a time or a row's number


class TableRow(Place):
    """One group, in brief."""

    id: str
    prompt: str
    images: int  # how many the prompt and its episodes have
    best: str  # the start of the sample with the highest reward
    rewards: list[float]
    metrics: dict[str, float]  # as `Batch.metrics`
    versions: list[int]
    finish_reasons: list[str]
    problem: Literal["failed", "dropped", "samples"] | None
    message: str | None  # of that problem

    @classmethod
    def of(cls, outcome: Outcome, place: Place, tally: Tally) -> Self:
        group = outcome.group
        failure = outcome.failure or (failure_of(group) if group else None)
        samples = group.samples if group else []
        errors = [error for sample in samples if (error := error_of(sample))]
        best = max(samples, key=lambda one: (one.reward is not None, one.reward or 0), default=None)
        problem: Literal["failed", "dropped", "samples"] | None = "samples" if errors else None
        if failure:
            problem = "dropped" if isinstance(failure.error, Dropped) else "failed"
            errors = [f"{failure.code}: {failure.message}"]
        spans = (span for sample in samples for sequence in sample.sequences for span in sequence.versions)
        return cls(
            **vars(place),
            id=encodable(outcome.id),
            prompt=_preview(_question(group.prompt) if group else ""),
            images=len(group.all_image_hashes) if group else 0,
            best=_preview(best.text or "") if best else "",
            rewards=[sample.reward for sample in samples if sample.reward is not None],
            metrics={encodable(name): mean for name, mean in tally.metrics().items()},
            versions=sorted({span.version for span in spans}),
            finish_reasons=sorted({sample.finish_reason for sample in samples if sample.finish_reason}),
            problem=problem,
            message=_preview(errors[0]) if errors else None,
        )


class TableQuery(BaseModel, extra="forbid", allow_inf_nan=False):
    """Filters, an order and a page. Each range includes its ends."""

    series: str | None = None
    start: float | None = None  # of the positions
    end: float | None = None
    text: str | None = Field(default=None, max_length=1000)
    min_reward: float | None = None  # of the group's mean
    max_reward: float | None = None
    version: int | None = Field(default=None, ge=0, le=_MAX_INTEGER)
    finish: Literal["stop", "length"] | None = None
    problem: Literal["any", "none", "failed", "dropped", "samples"] | None = None
    sort: str = "position"  # or id, best, version, or the name of a metric
    order: Literal["asc", "desc"] = "desc"
    offset: int = Field(default=0, ge=0, le=_MAX_INTEGER)
    limit: int = Field(default=50, ge=1, le=500)

    def covers(self, series: str, position: float) -> bool:
        """True if groups at this place may match."""
        is_after_start = self.start is None or position >= self.start
        is_before_end = self.end is None or position <= self.end
        return self.series in (None, series) and is_after_start and is_before_end


def error_of(sample: Sample) -> str | None:
    """Return why an episode failed, or why a sample has no reward."""
    return f"{sample.error.code}: {sample.error.message}" if sample.error else sample.reward_error


def _question(prompt: str | Chat | None) -> str:
    """Return a text prompt, or the user's last message. A system message is the same in most rows."""
    if not isinstance(prompt, list):
        return prompt or ""
    questions = [message for message in prompt if message["role"] == "user"] or prompt
    return " ".join(texts_in(questions[-1:]))


def _preview(text: str) -> str:
    return encodable(text[:_PREVIEW_CHARACTERS])
