"""Shows a run on Redis: its status, and the history that its workers keep."""

import re
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from typing import get_args

import msgpack

from pipeline.client.admin import job_id, run_status
from pipeline.client.diagnosis import unreachable
from pipeline.protocol.errors import DeadLettered, RedisUnavailable
from pipeline.protocol.status import RunStatus
from pipeline.stats.tally import Tally
from pipeline.streams import admin, history
from pipeline.streams.history import INTERVAL_SECONDS, Interval, KeptJob, Owner
from pipeline.streams.images import read_image
from pipeline.streams.transport.connection import RESULTS, Connection
from pipeline.viewer.index import GroupIndex
from pipeline.viewer.sources.protocol import (
    READ_SECONDS,
    About,
    Gone,
    Overview,
    Point,
    Problem,
    Reading,
    Unreachable,
    outcome_problems,
)
from pipeline.viewer.table import Outcome, Place, TableQuery

_MAX_COPIES = 100_000
_JOBS_PER_CALL = 16
_DEAD = "dead-"  # and its entry, as the key of a dead letter
_RECENT_INTERVALS = 6
_MIN_IDLE_SECONDS = 600
_MAX_POINTS = 200  # on a chart; with more, several intervals make one point
_POINT_SECONDS = INTERVAL_SECONDS, 30, 60, 120, 300, 600, 1800, 3600


class _Copies:
    """The latest jobs that were read, in an index. So a group does not vanish while someone looks at it."""

    def __init__(self, index: GroupIndex, max_bytes: int) -> None:
        self._index = index
        self._bytes_left = max_bytes
        self._sizes: deque[tuple[str, int]] = deque()  # each one's key and size, the oldest first

    def add(self, key: str, job: KeptJob) -> None:
        milliseconds, number = _entry_order(key)
        order = milliseconds, 2 * number + key.startswith(_DEAD)  # the two streams may have the same entry
        place = Place(key=key, series=job.owner, position=milliseconds // 1000, order=order)
        self._index.add(Outcome.of_job(job), place, copy=msgpack.packb(job))
        self._sizes.append((key, len(job.body)))
        self._bytes_left -= len(job.body)
        while self._bytes_left < 0 or len(self._sizes) > _MAX_COPIES:
            oldest, size = self._sizes.popleft()
            self._index.remove(oldest)
            self._bytes_left += size


class LiveSource:
    """A `Source` for a run. It sends only commands that read."""

    def __init__(self, connection: Connection) -> None:
        title = f"{connection.run} at {connection.address}"
        self.about = About(kind="live", title=title, axis="time", series=list(get_args(Owner)))
        self.index = GroupIndex()
        self._connection = connection
        self._last_entry = self._last_dead_letter = "0-0"
        # Each kind has its own room, so that none pushes out another.
        self._groups = _Copies(self.index, 1 << 30)
        self._failures = _Copies(self.index, 1 << 27)
        self._dead_letters = _Copies(self.index, 1 << 28)

    async def read(self, query: TableQuery) -> Reading:
        deadline = time.monotonic() + READ_SECONDS
        while any([await self._read_jobs(), await self._read_dead_letter()]):
            if time.monotonic() > deadline:
                return Reading(complete=False)
        return Reading(complete=True)

    async def overview(self) -> tuple[Overview, Reading]:
        with self._diagnosing():
            status = await run_status(self._connection)
            intervals = await history.read_intervals(self._connection)
        series = _series(intervals, status.time)
        series["run"] += _idle_points(intervals, status.time)
        problems = _recent_problems(intervals, status)
        return Overview(series=series, problems=problems, status=status), Reading(complete=True)

    async def find(self, key: str) -> Outcome | None:
        # Workers may write faster than this reads, so it stops when it is past the key.
        is_dead = key.startswith(_DEAD)
        while _entry_order(self._last_dead_letter if is_dead else self._last_entry) < _entry_order(key):
            if not await (self._read_dead_letter() if is_dead else self._read_jobs()):
                break
        copy = self.index.copy(key)
        return Outcome.of_job(KeptJob(*msgpack.unpackb(copy))) if copy else None

    async def image(self, key: str, hash: str) -> bytes:
        if not (file := await read_image(self._connection, hash)):
            raise Gone("A live run keeps only the images of its latest groups.")
        return file

    async def models(self) -> list[str]:
        with suppress(RedisUnavailable):
            workers = (await run_status(self._connection)).workers
            return sorted(
                {one.model for one in workers if one.model and one.role in ("generate", "reference")}
            )
        return []

    async def _read_jobs(self) -> bool:
        """Index the next jobs of the history. Returns whether more may follow."""
        with self._diagnosing():
            jobs = await history.read_jobs(self._connection, after=self._last_entry, count=_JOBS_PER_CALL)
        for entry, job in jobs.items():
            (self._failures if job.has_failed else self._groups).add(entry, job)
            self._last_entry = entry
        return len(jobs) == _JOBS_PER_CALL

    async def _read_dead_letter(self) -> bool:
        """Index the next dead letter, if there is one. No worker ended its job, so the history lacks it."""
        with self._diagnosing():
            letter = await admin.next_dead_letter(self._connection, after=self._last_dead_letter)
        if letter:
            owner = "trainer" if letter.reply == RESULTS else "clients"
            job = KeptJob(owner, job_id(letter), letter.body, DeadLettered.code, letter.message)
            self._dead_letters.add(_DEAD + letter.entry, job)
            self._last_dead_letter = letter.entry
        return bool(letter)

    @contextmanager
    def _diagnosing(self) -> Iterator[None]:
        """Give an outage of Redis the words that `status` has for it."""
        try:
            yield
        except RedisUnavailable as error:
            raise Unreachable(unreachable(self._connection, error)) from None


def _entry_order(entry: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]{1,20}", entry)]


def _series(intervals: list[Interval], now: float) -> dict[str, list[Point]]:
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
        # An interval that is not over has no rate.
        if ended := [one for one in block if one.start + INTERVAL_SECONDS <= now]:
            end = start + seconds if following else ended[-1].start + INTERVAL_SECONDS
            covered = end - max(start, intervals[0].start)
            values = {"tokens_per_second": sum(one.tokens for one in ended) / covered}
            if reported := [one.staleness for one in ended if one.staleness is not None]:
                values["staleness"] = max(reported)
            series["run"].append(point(start, values))
        series["run"] += _zeros(range(start + seconds, following or 0, seconds))
    return series


def _idle_points(intervals: list[Interval], now: float) -> list[Point]:
    """Return the ends of the time without tokens, from the last interval of work until `now`.

    It is cut to the length of the work, so that the charts of a run that ended last night stay readable.
    """
    if not intervals:
        return []
    since = intervals[-1].start + INTERVAL_SECONDS
    until = min(int(now), since + max(since - intervals[0].start, _MIN_IDLE_SECONDS))
    return _zeros(range(since, until - INTERVAL_SECONDS + 1, INTERVAL_SECONDS))


def _zeros(idle: range) -> list[Point]:
    """Return a point without tokens for the first and the last of these starts."""
    starts = sorted({*idle[:1], *idle[-1:]})
    return [Point(start=at, end=at + idle.step - 1, values={"tokens_per_second": 0}) for at in starts]


def _recent_problems(intervals: list[Interval], status: RunStatus) -> list[Problem]:
    """Point to the latest groups that are worth reading. What holds up the run is in `status.diagnosis`."""
    recent = [interval for interval in intervals if interval.tallies][-_RECENT_INTERVALS:]
    if not recent:
        return []
    metrics = Tally.merged(tally for interval in recent for tally in interval.tallies.values()).metrics()
    if any(problem.kind == "jobs_failing" for problem in status.diagnosis):
        metrics.pop("failed", None)
    return outcome_problems(metrics, where="Most recently", filter={"start": recent[0].start})
