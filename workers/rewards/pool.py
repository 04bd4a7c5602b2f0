"""The processes of one reward function. They start on demand, and are reused.

A call of a plain function has a process to itself. The calls of an async function share a few. If one of
those ends its process, the others run again, which does not count as a try.
"""

import asyncio
from collections.abc import Callable

from pipeline.runtime.child import cores
from workers.rewards.function import Columns
from workers.rewards.process import CallError, Interrupted, Outcome, RewardProcess
from workers.rewards.source import Grade

_SHARED_PROCESSES = 2
_MAX_UNEXPLAINED = 2  # ends of a shared process with no call running, after which its calls are isolated


class RewardPool:
    """Runs calls of one function. `size` bounds its shared processes, and those with one call each."""

    def __init__(self, name: str, *, timeout: float, size: int | None) -> None:
        """Start the first process. Raises `InvalidRequest` if the function does not load."""
        self._name = name
        self._timeout = timeout
        first = RewardProcess(name, timeout)
        try:
            self.traits = first.wait_for_traits()
        except BaseException:
            first.close()
            raise
        self.max_isolated = size or min(cores(), 8) + 1
        self._max_shared = size or _SHARED_PROCESSES
        self._isolated_slots = asyncio.Semaphore(self.max_isolated)
        self._shared = [first] if self.traits.is_async else []
        self._isolated = [] if self.traits.is_async else [first]

    async def call(self, columns: Callable[[], Columns], *, isolate: bool) -> list[Grade] | CallError:
        """Call the function. With `isolate`, an async one has a process to itself too.

        `columns` is called only when a process is ready, as its lists are far larger than the packed job.
        """
        unexplained = 0
        while self.traits.is_async and not isolate and unexplained < _MAX_UNEXPLAINED:
            outcome = await self._call(self._shared, self._max_shared, columns)
            if not isinstance(outcome, Interrupted):
                return outcome
            unexplained += not outcome.cause_is_known
        async with self._isolated_slots:
            outcome = await self._call(self._isolated, self.max_isolated, columns)
        return CallError(outcome.message, ended_process=True) if isinstance(outcome, Interrupted) else outcome

    def close(self) -> None:
        for process in self._shared + self._isolated:
            process.close()

    async def _call(
        self, processes: list[RewardProcess], size: int, columns: Callable[[], Columns]
    ) -> Outcome:
        """Run a call in an idle process, or else in a new one, or else in the one with the fewest calls."""
        usable = [process for process in processes if process.takes_calls]
        process = min(usable, key=lambda process: process.num_calls, default=None)
        if process is None or (process.num_calls and len(usable) < size):
            process = RewardProcess(self._name, self._timeout, self.traits.digest)
            processes.append(process)
        outcome = process.call(columns())
        try:
            return await outcome
        except asyncio.CancelledError:
            process.cancel(outcome)
            raise
        finally:
            if not process.takes_calls and not process.num_calls and process in processes:
                processes.remove(process)
                process.close()
