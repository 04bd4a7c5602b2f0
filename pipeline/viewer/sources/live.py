"""Shows a run on Redis: its status, and the history that its workers keep."""

import re
import time
from collections import defaultdict, deque
from contextlib import suppress
from itertools import zip_longest
from typing import get_args

import msgpack

from pipeline.client.admin import job_id, run_status
from pipeline.protocol.errors import RedisUnavailable
from pipeline.protocol.stages import is_group_stage
from pipeline.protocol.status import RunStatus
from pipeline.stats.tally import Tally
from pipeline.streams import admin, history
from pipeline.streams.history import INTERVAL_SECONDS, Interval, KeptJob, Owner
from pipeline.streams.transport.connection import Connection
from pipeline.viewer.index import GroupIndex
from pipeline.viewer.sources.protocol import (
    READ_SECONDS,
    About,
    DeadLetterRow,
    Gone,
    Overview,
    Point,
    Problem,
    Reading,
    outcome_problems,
    status_problems,
)
from pipeline.viewer.table import Outcome, Place, TableQuery

# The viewer keeps copies of what it has read, so that a group does not vanish while someone looks at it.
_MAX_COPIED_BYTES = 1 << 30
_MAX_COPIES = 100_000
_JOBS_PER_CALL = 16
_DEAD_LETTERS = 10
_RECENT_INTERVALS = 6
_STALL_SECONDS = 120
_MAX_POINTS = 200  # on a chart; with more, several intervals make one point
_POINT_SECONDS = INTERVAL_SECONDS, 30, 60, 120, 300, 600, 1800, 3600


class LiveSource:
    """A `Source` for a run. It sends only commands that read."""

    def __init__(self, connection: Connection) -> None:
        title = f"{connection.run} at {connection.address}"
        self.about = About(kind="live", title=title, axis="time", series=list(get_args(Owner)))
        self.index = GroupIndex()
        self._connection = connection
        self._last_entry = "0-0"
        self._copies: deque[tuple[str, int]] = deque()  # each one's entry and size, the oldest first
        self._copied_bytes = 0
        self._dead_letters: list[DeadLetterRow] = []
        self._dead_counts = 0, 0  # of those that are there and those that ever were, when they were read

    async def read(self, query: TableQuery) -> Reading:
        deadline = time.monotonic() + READ_SECONDS
        while jobs := await history.read_jobs(self._connection, after=self._last_entry, count=_JOBS_PER_CALL):
            for entry, job in jobs.items():
                self._add(entry, job)
            if len(jobs) < _JOBS_PER_CALL:
                break
            if time.monotonic() > deadline:
                return Reading(complete=False)
        return Reading(complete=True)

    async def overview(self) -> tuple[Overview, Reading]:
        status = await run_status(self._connection)
        intervals = await history.read_intervals(self._connection)
        dead_counts = status.dead_letters, status.counts.get("dead_lettered", 0)
        if dead_counts != self._dead_counts:  # they hold whole jobs, so they are not read again
            letters = await admin.latest_dead_letters(self._connection, _DEAD_LETTERS)
            rows = [DeadLetterRow(id=job_id(one), stage=one.route[0], message=one.message) for one in letters]
            self._dead_letters, self._dead_counts = rows, dead_counts
        overview = Overview(
            series=_series(intervals),
            problems=[*status_problems(status), *_stall(status, intervals), *_recent_problems(intervals)],
            status=status,
            dead_letters=self._dead_letters,
        )
        return overview, Reading(complete=True)

    async def find(self, key: str) -> Outcome | None:
        # Workers may write faster than this reads, so it stops when it is past the key.
        while _entry_order(self._last_entry) < _entry_order(key):
            if (await self.read(TableQuery())).complete:
                break
        copy = self.index.copy(key)
        return Outcome.of_job(KeptJob(*msgpack.unpackb(copy))) if copy else None

    async def image(self, key: str, hash: str) -> bytes:
        if not (file := await history.read_image(self._connection, hash)):
            raise Gone("A live run keeps only the images of its latest groups.")
        return file

    async def models(self) -> list[str]:
        with suppress(RedisUnavailable):
            workers = (await run_status(self._connection)).workers
            return sorted(
                {one.model for one in workers if one.model and one.role in ("generate", "reference")}
            )
        return []

    def _add(self, entry: str, job: KeptJob) -> None:
        place = Place(key=entry, series=job.owner, position=int(entry.partition("-")[0]) // 1000)
        self.index.add(Outcome.of_job(job), place, copy=msgpack.packb(job))
        self._last_entry = entry
        self._copies.append((entry, len(job.body)))
        self._copied_bytes += len(job.body)
        while self._copied_bytes > _MAX_COPIED_BYTES or len(self._copies) > _MAX_COPIES:
            oldest, size = self._copies.popleft()
            self.index.remove(oldest)
            self._copied_bytes -= size


def _entry_order(entry: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]{1,20}", entry)]


def _series(intervals: list[Interval]) -> dict[str, list[Point]]:
    """Return each owner's metrics, and under `run` those of the whole run."""
    fitting = (one for one in _POINT_SECONDS if len({each.start // one for each in intervals}) <= _MAX_POINTS)
    seconds = next(fitting, _POINT_SECONDS[-1])
    blocks = defaultdict(list)  # by their start
    for interval in intervals:
        blocks[interval.start // seconds * seconds].append(interval)

    def point(start: int, values: dict[str, float]) -> Point:
        return Point(start=start, end=start + seconds - 1, values=values)

    series: dict[str, list[Point]] = {name: [] for name in (*get_args(Owner), "run")}
    for (start, block), following in zip_longest(blocks.items(), list(blocks)[1:]):
        for owner in get_args(Owner):
            if tallies := [one.tallies[owner] for one in block if owner in one.tallies]:
                series[owner].append(point(start, Tally.merged(tallies).metrics()))
        # The last interval is not over, and so has no rate.
        if ended := [one for one in block if one is not intervals[-1]]:
            covered = min(start + seconds, intervals[-1].start) - max(start, intervals[0].start)
            values = {"tokens_per_second": sum(one.tokens for one in ended) / covered}
            if reported := [one.staleness for one in ended if one.staleness is not None]:
                values["staleness"] = max(reported)
            series["run"].append(point(start, values))
        idle = range(start + seconds, following or 0, seconds)
        series["run"] += [point(at, {"tokens_per_second": 0}) for at in sorted({*idle[:1], *idle[-1:]})]
    return series


def _stall(status: RunStatus, intervals: list[Interval]) -> list[Problem]:
    """Say so if workers hold jobs, and none has sampled a token or ended a job for long."""
    silent_seconds = time.time() - intervals[-1].start if intervals else 0
    stages = [
        name
        for name, stage in status.stages.items()
        if is_group_stage(name)
        and stage.running
        and min(silent_seconds, stage.oldest_seconds) > _STALL_SECONDS
    ]
    text = f"No token was drawn and no job ended for {silent_seconds / 60:,.0f} minutes. Jobs are held at: "
    return [Problem(text=f"{text}{', '.join(stages)}.")] if stages else []


def _recent_problems(intervals: list[Interval]) -> list[Problem]:
    recent = [interval for interval in intervals if interval.tallies][-_RECENT_INTERVALS:]
    if not recent:
        return []
    metrics = Tally.merged(tally for interval in recent for tally in interval.tallies.values()).metrics()
    return outcome_problems(metrics, where="Most recently", filter={"start": recent[0].start})
