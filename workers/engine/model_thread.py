"""The thread on which a model runs, and the size of its steps, which shrinks when memory runs out."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from pipeline.protocol.errors import WorkerError

_FIRST_INTERVAL = 4  # steps between two doublings
_STABLE_STEPS = 1024  # after so many at the full size, earlier errors are forgotten

log = logging.getLogger(__name__)

T = TypeVar("T")


class StepSize:
    """Shrinks and grows `limit`, up to `full_size`. Its owner chooses the unit: tokens or sequences.

    A step that runs out of memory can cost the whole KV cache. So each time that growing leads to another
    error, it waits twice as long before it grows again.
    """

    def __init__(self, full_size: int) -> None:
        self._full_size = full_size
        self.reset()

    def reset(self) -> None:
        """Return to the full size, and forget all errors."""
        self.limit = self._full_size
        self._interval = _FIRST_INTERVAL
        self._good_steps = 0  # at this size
        self._has_grown = False  # since the last error

    def step_failed(self, size: int) -> None:
        """Note that a step of this size ran out of memory."""
        self.limit = max(1, size // 2)
        if self._has_grown:
            self._interval *= 2
        self._good_steps = 0
        self._has_grown = False

    def step_succeeded(self) -> None:
        """Note that a step ran."""
        self._good_steps += 1
        if self.limit < self._full_size and self._good_steps >= self._interval:
            self.limit = min(2 * self.limit, self._full_size)
            self._good_steps = 0
            self._has_grown = True
        elif self.limit == self._full_size and self._good_steps >= _STABLE_STEPS:
            self.reset()


class OutOfMemory(Exception):
    """The step did not fit in the device's memory. A smaller one may."""


class ModelThread:
    """One thread for all of a model's work, under a watchdog."""

    def __init__(self, threads: int | None, stall_timeout: float | None) -> None:
        # Loading happens on the same thread, since each thread that uses torch starts its own OpenMP team.
        self.thread = ThreadPoolExecutor(1, "model")
        self._stall_timeout = stall_timeout
        if threads:
            self.thread.submit(torch.set_num_threads, threads).result()
        self.threads = self.thread.submit(torch.get_num_threads).result()

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function on the thread, under the watchdog."""
        loop = asyncio.get_running_loop()
        return await self.watchdog(loop.run_in_executor(self.thread, function, *arguments))

    async def wait(self, future: Future[T]) -> T:
        """Wait for a result of the thread, under the watchdog."""
        return future.result() if future.done() else await self.watchdog(asyncio.wrap_future(future))

    async def watchdog(self, work: Awaitable[T]) -> T:
        """Await work of the model's thread, and raise `WorkerError` if it outlasts the stall timeout."""
        try:
            async with asyncio.timeout(self._stall_timeout):
                return await work
        except TimeoutError:
            raise WorkerError(f"the model hangs: one step took over {self._stall_timeout:g} s") from None


@contextmanager
def detect_out_of_memory() -> Iterator[None]:
    """Turn the out-of-memory errors of Python, CUDA and torch's CPU allocator into `OutOfMemory`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            log.warning("out of memory; trying a smaller step")
            raise OutOfMemory from None
        raise
