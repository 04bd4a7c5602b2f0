"""What a worker reports of its own work, from which `status` tells whether a stage moves and how fast."""

import time
from collections import deque

from pipeline.protocol.status import FAILING_FROM, WorkerInfo

_RATE_HEARTBEATS = 30  # over which the reported rates are averaged
_TIMED_JOBS = 64  # over which a job's time is averaged


class Activity:
    """Follows a worker's jobs. Only `record` runs for each job; the rest is done once a heartbeat."""

    def __init__(self) -> None:
        self.saves = 0  # of jobs' progress
        self.ended = 0
        self._job_seconds: deque[float] = deque(maxlen=_TIMED_JOBS)
        self._succeeded_at: float | None = None
        self._failed_at: deque[float] = deque(maxlen=FAILING_FROM)
        self._last_error = ""
        self._totals: deque[tuple[float, int, int]] = deque(maxlen=_RATE_HEARTBEATS)  # time, jobs and tokens
        self._counters: tuple[object, ...] = ()  # any change in them is a sign of work
        self._moved_at = time.monotonic()
        self._was_working = False
        self._longest_pause = 0.0

    def record(self, *, started_at: float, error: str | None) -> None:
        """Count a job that has ended, with its error if nothing came of it."""
        now = time.monotonic()
        self.ended += 1
        self._job_seconds.append(now - started_at)
        if error is None:
            self._succeeded_at = now
        else:
            self._failed_at.append(now)
            self._last_error = error[:300]

    def report(self, role: WorkerInfo, *, oldest_started_at: float | None) -> WorkerInfo:
        """Take a reading, with the role's report and the start of the oldest job that the worker holds."""
        now = time.monotonic()
        is_busy = oldest_started_at is not None
        counters = self.ended, self.saves, is_busy, role.tokens, role.cache, role.version, role.starting
        if counters != self._counters:
            if self._was_working:
                self._longest_pause = max(self._longest_pause, now - self._moved_at)
            self._counters, self._moved_at = counters, now
        self._was_working = is_busy and not (role.problem or role.starting)

        self._totals.append((now, self.ended, role.tokens))
        then, jobs_then, tokens_then = self._totals[0]
        seconds = (now - then) or 1
        mean_seconds = sum(self._job_seconds) / (len(self._job_seconds) or 1)
        info = WorkerInfo(
            jobs_per_second=(self.ended - jobs_then) / seconds,
            tokens_per_second=(role.tokens - tokens_then) / seconds,
            job_seconds=round(max(mean_seconds, now - (oldest_started_at or now)), 4),
            still_seconds=round(now - self._moved_at, 1),
            idle=not is_busy,
            longest_pause_seconds=round(self._longest_pause, 1),
        )
        if self._succeeded_at is not None:
            info.succeeded_seconds = round(now - self._succeeded_at, 4)
        if self._failed_at:
            info.failed_seconds = [round(now - at, 4) for at in self._failed_at]
            info.last_error = self._last_error
        return info
