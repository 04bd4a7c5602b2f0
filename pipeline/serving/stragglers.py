"""Measures a worker's speed while it is busy, and hands its jobs over if it is a straggler.

A worker with a small batch has quick steps and few tokens/s, and one with a large batch has the opposite. So
a worker is slow only if a peer beats it on both, and the fastest worker never finds itself slow. Its own best
speed is compared with the peers' average ones, so that a passing pause does not count.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeline.protocol.stages import Stage, is_group_stage
from pipeline.protocol.status import WorkerInfo
from pipeline.serving.jobs import RunningJobs
from pipeline.serving.role import Role
from pipeline.streams.queue_consumer import UNMEASURED, Peers, QueueConsumer, Speed, exchange_speeds

_MIN_WINDOW_SECONDS = 0.2
_HORIZON_SECONDS = 30.0  # of busy time

_READ_SECONDS = 0.1
_EXCHANGE_SECONDS = 1.0
_EARLY_WINDOWS = 4  # so many first measurements are compared at once, to find a straggler in its first batch
_SLOW_FROM = 3.0  # times slower than a peer
_RETRY_SECONDS = 30.0  # before an idle straggler measures itself anew, and between two trials of a new peer
_TRIAL_AGE_SECONDS = 2.0  # a job that has run so long is likely to run long enough to measure a peer


@dataclass
class _Window:
    seconds: float = 0.0
    sequence_seconds: float = 0.0  # the batch size, integrated over the time
    tokens: int = 0
    longest_gap: float = 0.0  # between two readings that brought tokens

    @property
    def speed(self) -> Speed:
        return Speed(self.tokens / self.seconds, self.sequence_seconds / self.tokens)


class SpeedMeter:
    """Turns readings of a token counter into speeds, one for each window of busy time."""

    def __init__(self) -> None:
        self.windows: deque[_Window] = deque()
        self._open = _Window()
        self._gap = 0.0
        self._time = time.monotonic()
        self._tokens = 0
        self._batch_size = 0

    def read(self, now: float, *, tokens: int, batch_size: int) -> None:
        """Take a reading. A `batch_size` of 0 means that the time since the last one does not count."""
        if batch_size and self._batch_size:
            self._add(now - self._time, tokens - self._tokens, min(batch_size, self._batch_size))
        self._time = now
        self._tokens = tokens
        self._batch_size = batch_size

    def average(self) -> Speed | None:
        if not self.windows:
            return None
        return _Window(
            seconds=sum(window.seconds for window in self.windows),
            sequence_seconds=sum(window.sequence_seconds for window in self.windows),
            tokens=sum(window.tokens for window in self.windows),
        ).speed

    def best(self) -> Speed | None:
        """Return the best of each figure over the recent windows."""
        speeds = [window.speed for window in self.windows]
        if not speeds:
            return None
        return Speed(max(one.tokens_per_second for one in speeds), min(one.step_seconds for one in speeds))

    def _add(self, seconds: float, tokens: int, batch_size: int) -> None:
        window = self._open
        window.seconds += seconds
        window.sequence_seconds += seconds * batch_size
        self._gap += seconds
        if tokens <= 0:
            return
        window.tokens += tokens
        window.longest_gap = max(window.longest_gap, self._gap)
        self._gap = 0.0
        # Some engines deliver tokens in bursts. A window shorter than their gaps would see only a burst.
        last_gap = self.windows[-1].longest_gap if self.windows else 0.0
        if window.seconds >= max(_MIN_WINDOW_SECONDS, last_gap):
            self.windows.append(window)
            self._open = _Window()
            while sum(one.seconds for one in self.windows) - self.windows[0].seconds > _HORIZON_SECONDS:
                self.windows.popleft()


class StragglerWatch:
    """Compares one worker with its peers while `run` runs. While it `yields`, the worker takes no job."""

    def __init__(
        self, queue: QueueConsumer, role: Role[Any], jobs: RunningJobs[Any], takes_jobs: Callable[[], bool]
    ) -> None:
        self.yields = False  # a job would end later here than on a peer, even after its wait in the queue
        self._queue = queue
        self._role = role
        self._jobs = jobs
        self._takes_jobs = takes_jobs
        self._meter = SpeedMeter()
        self._slowdown = 1.0
        self._worked_at = 0.0
        self._trial_at = -math.inf

    async def run(self) -> None:
        # A worker that calls another stage has the speed of that stage's workers, and none of its own.
        if not is_group_stage(self._role.stage) or Stage.parse(self._role.stage).calls:
            await asyncio.Future()
        exchanged_at = -math.inf
        while True:
            windows = len(self._meter.windows)
            info = self._read_meter()
            has_early_window = windows < len(self._meter.windows) <= _EARLY_WINDOWS
            if has_early_window or time.monotonic() - exchanged_at >= _EXCHANGE_SECONDS:
                exchanged_at = time.monotonic()
                peers = await exchange_speeds(self._queue, self._offered_speed(info))
                self._compare(peers)
                await self._hand_over(peers)
            await asyncio.sleep(_READ_SECONDS)

    def report(self) -> WorkerInfo:
        if self._slowdown < _SLOW_FROM:
            return WorkerInfo()
        problem = f"{self._slowdown:.0f} times slower than a peer; it takes jobs only while the queue is long"
        return WorkerInfo(problem=problem, problem_kind="worker_slow")

    def _read_meter(self) -> WorkerInfo:
        info = self._role.report()
        now = time.monotonic()
        never_idle = any(now - running.started_at > _READ_SECONDS for running in self._jobs)
        batch_size = self._role.batch_size(len(self._jobs)) if never_idle and not info.encoding else 0
        self._meter.read(now, tokens=info.tokens, batch_size=batch_size)
        if self._jobs or not self.yields:
            self._worked_at = now
        elif now - self._worked_at > _RETRY_SECONDS:
            self._meter.windows.clear()
        return info

    def _offered_speed(self, info: WorkerInfo) -> Speed | None:
        """Return the speed that the peers may count on, or None if they should hand over no job."""
        if not self._takes_jobs() or info.refusing or info.starting:
            return None
        is_new = not self._jobs and not info.tokens
        return self._meter.average() or (UNMEASURED if is_new else None)

    def _compare(self, peers: Peers) -> None:
        best = self._meter.best()
        self._slowdown = max((_slowdown(best, peer) for peer in peers.fastest if best), default=1.0)
        # The peers need `waiting / held` of their job times to empty the queue, and one more to finish.
        queue_is_long = peers.waiting > (self._slowdown - 1) * max(1, peers.held)
        self.yields = self._slowdown >= _SLOW_FROM and not (queue_is_long or peers.need_help)

    async def _hand_over(self, peers: Peers) -> None:
        """Give up every job if the worker yields. Otherwise give one to an idle new peer, to measure it."""
        movable = [running for running in self._jobs if not running.delivery.pinned]
        now = time.monotonic()
        if self.yields:
            await self._jobs.hand_over(movable)
        elif peers.any_unmeasured and self._meter.windows and now - self._trial_at > _RETRY_SECONDS:
            resumable = [one for one in movable if one.context.collect]
            old = [one for one in resumable if now - one.started_at > _TRIAL_AGE_SECONDS]
            if old:
                self._trial_at = now
                await self._jobs.hand_over(old[-1:])


def _slowdown(ours: Speed, peer: Speed) -> float:
    return min(peer.tokens_per_second / ours.tokens_per_second, ours.step_seconds / peer.step_seconds)
