"""Times a trainer's waits for its batches, and its work between them, for `status`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.protocol.status import TrainerInfo

_DECAY = 0.8  # of the totals with each batch, so that about the last five steps count


class StepClock:
    """The totals begin with the first batch, as the wait for that one is mostly the run's start."""

    def __init__(self) -> None:
        self._started_at = self._phase_at = time.monotonic()
        self._waiters = 0
        self._has_had_batch = False
        self._waited = self._worked = self._longest_step = 0.0
        self._wait_since_batch = 0.0  # a trainer that polls waits many times for one batch

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the block as a wait for a batch."""
        self._end_phase()
        self._waiters += 1
        try:
            yield
        finally:
            self._end_phase()
            self._waiters -= 1

    def record_batch(self) -> None:
        kept = _DECAY if self._has_had_batch else 0
        self._waited *= kept
        self._worked *= kept
        self._wait_since_batch = 0.0
        self._has_had_batch = True

    def report(self) -> TrainerInfo:
        now = time.monotonic()
        phase = now - self._phase_at
        info = TrainerInfo(age_seconds=now - self._started_at, longest_step_seconds=self._longest_step)
        if self._waiters:
            info.waiting_seconds = self._wait_since_batch + phase
        else:
            info.busy_seconds = phase
        if self._has_had_batch and (total := self._waited + self._worked + phase):
            info.wait_share = (self._waited + (phase if self._waiters else 0)) / total
        return info

    def _end_phase(self) -> None:
        now = time.monotonic()
        phase, self._phase_at = now - self._phase_at, now
        if self._waiters:
            self._waited += phase
            self._wait_since_batch += phase
        else:
            self._worked += phase
            self._longest_step = max(self._longest_step, phase)
