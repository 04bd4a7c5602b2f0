"""A snapshot of a run, for `status` and for anyone who waits."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.protocol.messages import STAGES
from pipeline.streams.connection import RESULTS, Connection, text


@dataclass(frozen=True)
class Holder:
    """A worker or a trainer. Its lease has `lease_left` seconds to run, which is negative once it is over."""

    name: str
    lease_left: float
    held: int
    info: dict[str, Any]


@dataclass(frozen=True)
class Queue:
    length: int
    oldest_seconds: float
    holders: list[Holder]

    @property
    def live(self) -> list[Holder]:
        return [holder for holder in self.holders if holder.lease_left > 0]

    @property
    def unserved(self) -> bool:
        return bool(self.length) and all(holder.info.get("refusing") for holder in self.live)

    @property
    def waiting(self) -> int:
        return self.length - sum(holder.held for holder in self.live)


@dataclass(frozen=True)
class Survey:
    stages: dict[str, Queue]
    results: Queue
    unconsumed: int  # submitted for `results`, and not yet read by a trainer
    dead: int
    version: int
    counts: dict[str, int]


def _numbers(flat: list[bytes]) -> dict[str, int]:
    return {text(name): int(value) for name, value in zip(flat[::2], flat[1::2], strict=True)}


def _queue(now: int, length: int, oldest: bytes, holders: list[Any]) -> Queue:
    return Queue(
        length,
        max(0, now - int(oldest.partition(b"-")[0])) / 1000 if oldest else 0.0,
        [Holder(text(name), (end - now) / 1000, held, json.loads(info)) for name, end, held, info in holders],
    )


async def survey(connection: Connection, stages: Sequence[str] = STAGES) -> Survey:
    streams = [f"reply:{RESULTS}", *(f"stage:{stage}" for stage in stages)]
    now, counts, load, dead, version, found = await connection.call("survey", *streams)
    queues = {text(name): _queue(now, *row) for name, *row in sorted(found)}
    results = queues.pop(streams[0])
    by_stage = {name.removeprefix("stage:"): queues[name] for name in (*streams[1:], *queues)}
    return Survey(by_stage, results, _numbers(load).get("jobs", 0), dead, version, _numbers(counts))
