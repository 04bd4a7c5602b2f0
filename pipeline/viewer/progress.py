"""Says whether the trainer of a folder runs, has finished, has died or hangs."""

import fcntl
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.client.diagnosis import duration
from pipeline.outputs import steps
from pipeline.outputs.steps import StepMetrics
from pipeline.runtime.shared_folder import try_lock
from pipeline.viewer.settings import checkpoint_state, output_settings

# A step is overdue after this long, and this many times the longest of the latest steps and evaluations.
_MIN_OVERDUE_SECONDS = 900
_OVERDUE_FACTOR = 5
_LATEST = 20


def progress(
    folder: Path, training: Sequence[StepMetrics], held_out: Sequence[StepMetrics]
) -> tuple[str | None, bool]:
    """Return a sentence on the trainer, and whether that is a problem."""
    step = training[-1].step if training else 0
    if (folder / steps.BATCHES).exists():  # the user's own trainer has no lock, and no last step that we know
        return f"Step {step:,} was saved {duration(_seconds_since_write(folder, steps.BATCHES))} ago.", False
    planned = output_settings(folder / steps.ROLLOUTS).get("steps")
    of_all = f"step {step:,} of {planned:,}" if isinstance(planned, int) else f"step {step:,}"
    if _is_held(folder / steps.LOCK):
        quiet = _seconds_since_write(folder, steps.METRICS, steps.EVALUATION_METRICS, steps.LOCK)
        longest = max((line.seconds for line in (*training[-_LATEST:], *held_out[-_LATEST:])), default=0)
        if quiet > max(_MIN_OVERDUE_SECONDS, _OVERDUE_FACTOR * longest):
            return f"The trainer runs, but has ended no step for {duration(quiet)}. It is at {of_all}.", True
        return f"The trainer runs, and is at {of_all}.", False
    saved = checkpoint_state(folder).get("step")
    if not isinstance(planned, int):  # an older folder, or that of an own trainer before its first batch
        return f"No trainer runs in this folder, which ends at {of_all}." if training else None, False
    if (saved if isinstance(saved, int) else step) >= planned:
        return f"Training has finished, at step {step:,}.", False
    again = f"resumes after step {saved}" if saved else "starts anew, as there is no checkpoint"
    return f"The trainer has stopped at {of_all}. The same `rollstream train` command {again}.", True


def _is_held(lock: Path) -> bool:
    with suppress(OSError), lock.open("rb") as file:
        return not try_lock(file, fcntl.LOCK_SH)
    return False


def _seconds_since_write(folder: Path, *names: str) -> float:
    times = [0.0]
    for name in names:
        with suppress(OSError):
            times.append((folder / name).stat().st_mtime)
    return max(time.time() - max(times), 0)
