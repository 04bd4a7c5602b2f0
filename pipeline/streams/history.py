"""A run's history in Redis: copies of its latest outcomes, and its figures for each interval of time.

It is apart from the queue. No job depends on it, and reading it changes nothing.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import zip_longest
from typing import Literal, NamedTuple

from pydantic import BaseModel
from redis.exceptions import OutOfMemoryError

from pipeline.protocol.errors import Dropped, RedisUnavailable
from pipeline.protocol.messages import Failure
from pipeline.stats.tally import Tally
from pipeline.streams.transport.connection import Connection, load_script, text

_KEEP = load_script("keep_history")

INTERVAL_SECONDS = 10
_FIGURES_SHARE = 1 / 32  # of the budget

Owner = Literal["trainer", "clients"]  # of jobs from `submit`, and of those that a caller awaits


class Figures(BaseModel):
    """What workers did in some time."""

    tokens: int = 0  # that the policy drew
    tallies: dict[Owner, Tally] = {}  # of the jobs that ended


class Interval(Figures):
    """What all workers did in `INTERVAL_SECONDS`."""

    start: int  # in seconds since 1970
    staleness: int | None = None  # the largest that a trainer last reported


class KeptJob(NamedTuple):
    """A job as it ended. Its `code` is empty unless it failed or was dropped."""

    owner: str
    id: str
    body: bytes
    code: str
    message: str

    @property
    def has_failed(self) -> bool:
        return bool(self.code) and not isinstance(Failure(self.id, self.code, "", {}).error, Dropped)


async def keep(
    connection: Connection,
    figures: Figures,
    jobs: Sequence[KeptJob],
    images: Sequence[Sequence[str]] = (),
    *,
    max_bytes: int,
) -> None:
    """Add to the history. If Redis is away or full, that is lost: a retry could count the figures twice.

    `images` has each job's hashes. Their files are not copied, but outlast the job for `read_image`.
    """
    figures_bytes = int(max_bytes * _FIGURES_SHARE)
    jobs_bytes = max_bytes - figures_bytes
    fields = (
        field
        for job, hashes in zip_longest(jobs, map(",".join, images))
        if len(job.body) < jobs_bytes
        for field in ("failures" if job.has_failed else "groups", *job, hashes or "")
    )
    settings = jobs_bytes, figures_bytes, INTERVAL_SECONDS
    with suppress(RedisUnavailable, OutOfMemoryError):
        await connection.call(_KEEP, *settings, figures.model_dump_json(), *fields, outage_timeout=0)


async def read_intervals(connection: Connection) -> list[Interval]:
    """Return the intervals in which any worker did something, oldest first."""
    key = f"{connection.prefix}history:figures"
    stored = await connection.retry(lambda: connection.redis.lrange(key, 0, -1))
    return [_parse_interval(interval) for interval in stored]


@lru_cache(maxsize=1 << 13)  # a viewer reads them again and again, and only the last one changes
def _parse_interval(stored: bytes) -> Interval:
    return Interval.model_validate_json(stored)


async def read_jobs(connection: Connection, *, after: str, count: int) -> dict[str, KeptJob]:
    """Return the jobs that follow the entry `after`, by entry. An entry begins with its time in ms."""
    key = f"{connection.prefix}history:groups"
    entries = await connection.retry(lambda: connection.redis.xrange(key, f"({after}", count=count))
    return {
        text(entry): KeptJob(
            owner=text(fields[b"owner"]),
            id=text(fields[b"id"]),
            body=fields[b"body"],
            code=text(fields[b"code"]),
            message=text(fields[b"message"]),
        )
        for entry, fields in entries
    }
