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

Info = TypeVar("Info", bound=ConsumerInfo)


@dataclass(frozen=True)
class ConsumerSnapshot(Generic[Info]):
    """A worker or a trainer, as Redis knows it."""

    name: str
    lease_left: float  # seconds; negative once the lease has expired
    held: int  # jobs
    info: Info


@dataclass(frozen=True)
class QueueSnapshot(Generic[Info]):
    """One stream and its consumers."""

    length: int  # jobs, waiting or held
    held_back: int  # waiting jobs that pacing will not start until a trainer wants them
    oldest_seconds: float  # 0 unless the snapshot was read `with_ages`
    consumers: list[ConsumerSnapshot[Info]]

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

    def workers(self, *stages: str) -> list[WorkerInfo]:
        """Return the reports of the live workers of these stages or, if none is named, of all stages."""
        return [worker.info for stage in stages or self.stages for worker in self.stages[stage].live]


async def read_snapshot(
    connection: Connection,
    stages: Sequence[str] = BASIC_STAGES,
    *,
    with_ages: bool = False,
    brief: bool = False,
) -> RunSnapshot:
    """Read the run's state in one atomic call.

    It has `stages` first, in order. After them come all others that have a worker or jobs.
    Finding a stage's oldest job may read that job, so it is done only `with_ages`.

    Clients that poll ask for a `brief` one, whose cost does not grow with the workers. Each stage then has
    only the live worker that is best placed to serve the current version, and all its jobs count as waiting.
    """
    results_stream = f"reply:{RESULTS}"
    stage_streams = [f"stage:{stage}" for stage in stages]
    reply = await connection.call(_STATUS, int(with_ages), int(brief), results_stream, *stage_streams)
    now_ms, counts, load, dead, version, publishers, rows = reply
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
    )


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


def _parse_queue(info_type: type[Info], now_ms: int, row: list[Any]) -> QueueSnapshot[Info]:
    length, held_back, oldest_entry, consumers = row
    oldest_ms = int(oldest_entry.partition(b"-")[0]) if oldest_entry else now_ms
    return QueueSnapshot(
        length=length,
        held_back=held_back,
        oldest_seconds=max(0, now_ms - oldest_ms) / 1000,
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
