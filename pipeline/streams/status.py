"""Reads a snapshot of a run's queues and consumers, for `status` and for clients that wait."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from pipeline.protocol.stages import BASIC_STAGES
from pipeline.protocol.status import ConsumerInfo, TrainerInfo, WorkerInfo
from pipeline.streams.transport.connection import RESULTS, Connection, load_script, text
from pipeline.streams.versions import PublisherSnapshot, parse_publishers

_STATUS = load_script("pacing", "publishers", "status")
_REPORT_LOADING = load_script("report_loading")

_SILENT_SECONDS = 600  # as in lib.lua
_LOADING_SECONDS = 3600

Info = TypeVar("Info", bound=ConsumerInfo)


@dataclass(frozen=True)
class ConsumerSnapshot(Generic[Info]):
    """A worker or a trainer, as Redis knows it."""

    name: str
    lease_left: float  # seconds; negative once the lease has expired
    held: int  # jobs
    info: Info

    @property
    def heard_seconds(self) -> float:
        """The time since it last renewed its lease."""
        return max(0.0, self.info.lease - self.lease_left)


@dataclass(frozen=True)
class QueueSnapshot(Generic[Info]):
    """One stream and its consumers."""

    length: int  # jobs, waiting or held
    held_back: int  # waiting jobs that pacing will not start until a trainer wants them
    oldest_seconds: float  # 0 unless the snapshot was read `in_full`
    consumers: list[ConsumerSnapshot[Info]]
    loading_seconds: float | None  # since a worker began to load, if none has joined since; only `in_full`

    @property
    def silent(self) -> list[ConsumerSnapshot[Info]]:
        """The consumers whose lease has expired lately. That of a pseudo-consumer ended in 1970."""
        return [consumer for consumer in self.consumers if -_SILENT_SECONDS < consumer.lease_left <= 0]

    @property
    def live(self) -> list[ConsumerSnapshot[Info]]:
        """The consumers whose lease has not expired."""
        return [consumer for consumer in self.consumers if consumer.lease_left > 0]

    @property
    def unserved(self: "QueueSnapshot[WorkerInfo]") -> bool:
        """True if it has jobs, and no live worker that takes them."""
        return bool(self.length) and all(consumer.info.refusing for consumer in self.live)

    @property
    def waiting(self) -> int:
        """How many jobs no live consumer holds."""
        return self.length - sum(consumer.held for consumer in self.live)


@dataclass(frozen=True)
class RunSnapshot:
    """A whole run at one moment."""

    stages: dict[str, QueueSnapshot[WorkerInfo]]
    results: QueueSnapshot[TrainerInfo]
    unconsumed: int  # submitted for `results`, and not yet read by a trainer
    dead: int  # dead letters
    version: int
    publishers: list[PublisherSnapshot]
    counts: dict[str, int]
    time: float  # on Redis's clock

    # These are read only `in_full`.
    paced: bool
    data_lost_seconds: float | None  # since a loss was found
    publisher_silent: bool  # the last one's report has lapsed, and it did not close
    producer_leases: list[float]  # the seconds left, of those for `results` that have not closed
    roster: dict[str, WorkerInfo]  # as from `read_roster`
    has_had_trainer: bool

    def workers(self, *stages: str) -> list[WorkerInfo]:
        """Return the reports of the live workers of these stages or, if none is named, of all stages."""
        return [worker.info for stage in stages or self.stages for worker in self.stages[stage].live]


async def read_snapshot(
    connection: Connection,
    stages: Sequence[str] = BASIC_STAGES,
    *,
    in_full: bool = False,
    brief: bool = False,
) -> RunSnapshot:
    """Read the run's state in one atomic call.

    It has `stages` first, in order. After them come all others that have a worker or jobs.
    What only a diagnosis needs is read only `in_full`: finding a stage's oldest job may read that job.

    Clients that poll ask for a `brief` one, whose cost does not grow with the workers. Each stage then has
    only the live worker that is best placed to serve the current version, and all its jobs count as waiting.
    """
    results_stream = f"reply:{RESULTS}"
    stage_streams = [f"stage:{stage}" for stage in stages]
    reply = await connection.call(_STATUS, int(in_full), int(brief), results_stream, *stage_streams)
    now_ms, counts, load, dead, version, publishers, rows, rest = reply
    paced, data_lost_ms, publisher_silent, producer_lease_ends, flat_roster = rest
    roster = dict(zip(flat_roster[::2], flat_roster[1::2], strict=True))
    queues = {text(stream): row for stream, *row in sorted(rows)}
    results = _parse_queue(TrainerInfo, now_ms, queues.pop(results_stream))
    return RunSnapshot(
        stages={
            stream.removeprefix("stage:"): _parse_queue(WorkerInfo, now_ms, queues[stream])
            for stream in dict.fromkeys([*stage_streams, *queues])
        },
        results=results,
        unconsumed=_parse_counts(load).get("jobs", 0),
        dead=dead,
        version=version,
        publishers=parse_publishers(publishers),
        counts=_parse_counts(counts),
        time=now_ms / 1000,
        paced=bool(paced),
        data_lost_seconds=_seconds_since(data_lost_ms, now_ms),
        publisher_silent=bool(publisher_silent),
        producer_leases=[(end_ms - now_ms) / 1000 for end_ms in producer_lease_ends],
        roster=_parse_roster(roster),
        has_had_trainer=results_stream.encode() in roster,
    )


async def read_roster(connection: Connection) -> dict[str, WorkerInfo]:
    """Return, for each stage that has ever had a worker, the first report of the one that joined last."""
    key = f"{connection.prefix}roster"
    return _parse_roster(await connection.retry(lambda: connection.redis.hgetall(key)))


async def report_loading(url: str, run: str, stage: str, *, is_loading: bool) -> None:
    """Tell `status` that a worker loads, or has failed to. Raises `RedisUnavailable` unless Redis answers."""
    async with Connection(url, run, outage_timeout=0) as connection:
        await connection.call(_REPORT_LOADING, f"stage:{stage}", _LOADING_SECONDS if is_loading else 0)


class Fleet:
    """A cached `read_snapshot`, for callers that ask about the workers with every job."""

    def __init__(
        self, connection: Connection, stages: Sequence[str] = BASIC_STAGES, *, brief: bool = False
    ) -> None:
        self._read = partial(read_snapshot, connection, stages, brief=brief)
        self.latest: RunSnapshot | None = None
        self._read_at = -math.inf

    async def snapshot(self, max_age: float) -> RunSnapshot:
        """Return a snapshot whose read began at most `max_age` seconds before this call."""
        now = time.monotonic()
        if self.latest is None or now - self._read_at >= max_age:
            snapshot = await self._read()
            if self.latest is None or now >= self._read_at:  # a later read may have ended first
                self.latest, self._read_at = snapshot, now
        return self.latest


def _parse_counts(flat: list[bytes]) -> dict[str, int]:
    return {text(name): int(value) for name, value in zip(flat[::2], flat[1::2], strict=True)}


def _parse_roster(stored: dict[bytes, bytes]) -> dict[str, WorkerInfo]:
    return {
        text(stream).removeprefix("stage:"): WorkerInfo.model_validate_json(info)
        for stream, info in stored.items()
        if stream.startswith(b"stage:")
    }


def _seconds_since(then_ms: int, now_ms: int) -> float | None:
    return max(0, now_ms - then_ms) / 1000 if then_ms else None


def _parse_queue(info_type: type[Info], now_ms: int, row: list[Any]) -> QueueSnapshot[Info]:
    length, held_back, first_entries, consumers, loading_ms = row
    oldest_ms = min((int(entry.partition(b"-")[0]) for entry in first_entries if entry), default=now_ms)
    return QueueSnapshot(
        length=length,
        held_back=held_back,
        oldest_seconds=max(0, now_ms - oldest_ms) / 1000,
        loading_seconds=_seconds_since(loading_ms, now_ms),
        consumers=[
            ConsumerSnapshot(
                name=text(name),
                lease_left=(lease_end_ms - now_ms) / 1000,
                held=held,
                info=info_type.model_validate_json(info),
            )
            for name, lease_end_ms, held, info in consumers
        ],
    )
