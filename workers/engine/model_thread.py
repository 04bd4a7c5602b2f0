"""The thread on which a model runs, and the size of its steps, which shrinks when memory runs out."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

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

    async def call_long(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function on the thread. The watchdog starts anew as long as it goes on calling modules."""
        progress = threading.Event()

        def work() -> T:
            with register_module_forward_pre_hook(lambda *_: progress.set()):
                return function(*arguments)

        future = asyncio.wrap_future(self.thread.submit(work))
        try:
            while not (await asyncio.wait([future], timeout=self._stall_timeout))[0]:
                if not progress.is_set():
                    raise self._hang()
                progress.clear()
            return future.result()
        finally:
            future.cancel()

    async def wait(self, future: Future[T]) -> T:
        """Wait for a result of the thread, under the watchdog."""
        return future.result() if future.done() else await self.watchdog(asyncio.wrap_future(future))

    async def watchdog(self, work: Awaitable[T]) -> T:
        """Await work of the model's thread, and raise `WorkerError` if it outlasts the stall timeout."""
        try:
            async with asyncio.timeout(self._stall_timeout):
                return await work
        except TimeoutError:
            raise self._hang() from None

    def _hang(self) -> WorkerError:
        return WorkerError(f"the model hangs: one step took over {self._stall_timeout:g} s")


def is_out_of_memory(error: Exception) -> bool:
    """Whether it is the out-of-memory error of Python, CUDA or torch's CPU allocator."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


@contextmanager
def detect_out_of_memory() -> Iterator[None]:
    """Turn out-of-memory errors into `OutOfMemory`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            log.warning("out of memory; trying a smaller step")
            raise OutOfMemory from None
        raise
