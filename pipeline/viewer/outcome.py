"""A job's outcome as the viewer reads it, from a row of a file or from a run's history."""

from collections.abc import Iterator
from typing import NamedTuple, Self

from pipeline.files.output_rows import job_of, outcome_of
from pipeline.protocol.codec import decode
from pipeline.protocol.errors import PipelineError
from pipeline.protocol.messages import Failure, Group
from pipeline.streams.history import KeptJob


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
    """Yield the strings within plain data, but not the roles and types that structure a chat."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, dict):
        yield from texts_in([item for key, item in value.items() if key not in ("role", "type")])
