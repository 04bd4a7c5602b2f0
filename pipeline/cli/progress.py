"""The progress bar, or the progress lines in a log, and the summary line of `rollstream run`."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from pipeline.cli import terminal
from pipeline.cli.report import short_form
from pipeline.files.output import Output
from pipeline.files.output_rows import outcome_of
from pipeline.protocol.messages import Failure, Group
from pipeline.protocol.summary import Summary

_SHOWN_FAILURES = 5
_LINE_SECONDS = 30


class RunProgress:
    """Counts the outcomes in `output`, earlier ones included, and prints the first few new failures."""

    def __init__(self, output: Output, total_rows: int) -> None:
        self._output = output
        self._rows = 0
        self._tokens = 0
        self._failures = 0
        self._summary = Summary()
        for row in output.earlier_rows():
            self._summary.add(outcome_of(row))
        self._started_at = time.monotonic()
        self._last_outcome_at = self._started_at
        console = Console(stderr=True)
        self._bar = progress.Progress(
            *progress.Progress.get_default_columns(),
            progress.MofNCompleteColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("starting workers", total=total_rows, completed=len(output.done))

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Show the bar. Where standard error is no terminal, print a line now and then."""
        ended = threading.Event()

        def print_lines() -> None:
            [task] = self._bar.tasks
            while not ended.wait(_LINE_SECONDS):
                rows = f"{task.completed:,} of {task.total:,} rows ({self._output.failed:,} failed)"
                terminal.say(f"{self._output.path}: {rows}; {task.description}")

        if self._bar.disable:
            threading.Thread(target=print_lines, daemon=True).start()
        try:
            with self._bar:
                yield
        finally:
            ended.set()

    def start(self) -> None:
        """Start the clock, once the workers are ready."""
        self._started_at = time.monotonic()
        self._bar.update(self._task, description="rolling out")

    def add(self, outcome: Group | Failure) -> None:
        self._rows += 1
        self._last_outcome_at = time.monotonic()
        self._summary.add(outcome)
        if isinstance(outcome, Group):
            self._tokens += sum(sample.num_loss_tokens for sample in outcome.samples)
        else:
            self._failures += 1
            if self._failures <= _SHOWN_FAILURES:
                terminal.say(f"id {outcome.id!r} failed: {outcome.message}")
        self._bar.update(self._task, advance=1, description=f"{self._tokens_per_second():,.0f} tokens/s")

    def summary(self) -> str:
        output = self._output
        earlier = f", {len(output.done):,} from before" if output.done else ""
        parts = [
            f"{output.path}: {self._rows + len(output.done):,} rows ({output.failed:,} failed{earlier})",
            f"{self._tokens:,} tokens in {self._seconds():.1f} s, {self._tokens_per_second():,.0f} tokens/s",
        ]
        return "; ".join([*parts, *short_form(self._summary.report())])

    def every_reward_failed(self) -> bool:
        """True if the output has reward errors, and no reward."""
        metrics = self._summary.report()
        return metrics.reward_errors > 0 and metrics.mean_reward is None

    def _seconds(self) -> float:
        return self._last_outcome_at - self._started_at

    def _tokens_per_second(self) -> float:
        return self._tokens / max(self._seconds(), 1e-3)
