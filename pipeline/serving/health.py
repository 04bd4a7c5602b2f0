"""Decides from the outcomes of a worker's jobs how many more it may take.

Failures alone prove nothing, as the jobs may be bad. A worker is set aside only when other workers have
completed jobs that it failed. While a service is away or limits its rate, the worker holds fewer jobs.
"""

import logging
import math
import time

from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.tasks import Backoff

log = logging.getLogger(__name__)

_EVIDENCE = 3  # failures in a row, and refuted failures, that set a worker aside
_FIRST_PROBE_SECONDS = 5.0
_MAX_PROBE_SECONDS = 300.0
_OUTAGE_GAP_SECONDS = 60.0  # twice a job's longest delay in reject.lua; a later error is a new outage
_OUTAGE_SHOWN_SECONDS = 5.0  # once jobs succeed again, so that `status` shows a rate limit steadily


class Health:
    """One worker's record. While it is set aside, it probes with one job at a time, ever more rarely."""

    def __init__(self, outage_timeout: float) -> None:
        self.outage = Outage(outage_timeout)
        self.set_aside = False
        self.proven = False  # it completed its last job
        self._failures = 0  # since the last success
        self._last_error = ""
        self._refuted = 0
        self._refuted_before = 0  # at the last success
        self._probes = Backoff(_FIRST_PROBE_SECONDS, _MAX_PROBE_SECONDS)
        self._probe_at = 0.0

    def limit_slots(self, free_slots: int, held: int) -> int:
        """Return how many of its free slots the worker may fill."""
        if self.set_aside:
            return min(free_slots, int(not held and time.monotonic() >= self._probe_at))
        return int(min(free_slots, self.outage.max_jobs - held))

    def record_success(self) -> None:
        if self.set_aside:
            log.info("this worker has completed a job, and takes jobs again")
        self.set_aside = False
        self.proven = True
        self._failures = 0
        self._refuted_before = self._refuted
        self.outage.record_success()

    def record_failure(self, error: str, *, stays_proven: bool) -> None:
        """Count a job that failed, maybe by this worker's fault."""
        self.proven &= stays_proven
        self._failures += 1
        self._last_error = error
        if self.set_aside and time.monotonic() >= self._probe_at:
            self._probe_at = time.monotonic() + self._probes.next_delay()

    def record_refuted(self, total: int) -> None:
        """Note how many of the jobs that this worker ever failed were completed by others."""
        self._refuted = total
        self._refuted_before = min(self._refuted_before, total)  # Redis may have lost the count
        if not self.set_aside and min(self._failures, total - self._refuted_before) >= _EVIDENCE:
            self.set_aside = True
            self._probes.reset()
            self._probe_at = time.monotonic() + self._probes.next_delay()
            log.warning("this worker is %s", self.report().problem)

    def report(self) -> WorkerInfo:
        if not self.set_aside:
            return self.outage.report()
        problem = f"set aside, as it fails jobs that other workers complete: {self._last_error}"
        return WorkerInfo(refusing=True, problem=problem, problem_kind="worker_sick")


class Outage:
    """A worker's backoff from a service, as a limit on the jobs that it holds.

    Each job that gets nowhere halves the limit, and each second doubles it. So a service that is down is
    tried about once a second, and one that limits its rate gets about what it allows.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._limit = math.inf  # at the last error
        self._error = ""
        self._last_error_at = -math.inf
        self._stalled_at: float | None = None  # from when no job has got anywhere

    @property
    def patience(self) -> float:
        """How many seconds a job may wait for the service: none, once it has been away for that long."""
        is_stalled = self._stalled_at is not None and self._quiet_seconds <= _OUTAGE_GAP_SECONDS
        away = time.monotonic() - (self._stalled_at or 0) if is_stalled else 0
        return self._timeout if away < self._timeout else 0

    @property
    def max_jobs(self) -> float:
        """How many jobs the worker may hold. Past the deadline that is any number, so that they fail now."""
        if self._quiet_seconds > _OUTAGE_GAP_SECONDS or not self.patience:
            return math.inf
        return self._limit * 2**self._quiet_seconds

    def record_error(self, error: str, *, held: int, progressed: bool) -> None:
        """Count a job that found the service away, as one of `held` jobs."""
        is_new = self._quiet_seconds > _OUTAGE_GAP_SECONDS
        if is_new:
            log.warning("waiting for a service: %s", error)
        now = time.monotonic()
        if is_new or progressed or self._stalled_at is None:
            self._stalled_at = now
        pause = min(now - self._stalled_at, 1.0)  # short at first: the next job may not need the service
        self._limit = self.max_jobs if progressed else max(2**-pause, min(self.max_jobs, held) / 2)
        self._error = error
        self._last_error_at = now

    def record_success(self) -> None:
        self._limit += 1
        self._stalled_at = None

    def report(self) -> WorkerInfo:
        shown = _OUTAGE_SHOWN_SECONDS if self._stalled_at is None else _OUTAGE_GAP_SECONDS
        if self._quiet_seconds > shown:
            return WorkerInfo()
        problem = f"it waits for a service that is away or limits its rate: {self._error}"
        return WorkerInfo(problem=problem, problem_kind="service_away")

    @property
    def _quiet_seconds(self) -> float:
        return time.monotonic() - self._last_error_at
