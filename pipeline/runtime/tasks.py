"""Runs awaitables together or on a thread of their own, leaves no task behind, and spaces out retries."""

import asyncio
import threading
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Backoff:
    """Delays that double from `first` to `longest` seconds, over the `failures` since the last reset."""

    def __init__(self, first: float, longest: float) -> None:
        self.failures = 0
        self._first = first
        self._longest = longest

    def next_delay(self) -> float:
        """Count a failure, and return how long to wait after it."""
        self.failures += 1
        return min(self._first * 2 ** min(self.failures - 1, 32), self._longest)

    def reset(self) -> None:
        self.failures = 0


async def first_of(*work: Awaitable[Any]) -> Any:
    """Wait for the first awaitable to end, cancel the others, and return its result or raise its error."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        await cancel(*tasks)


async def all_of(*work: Awaitable[T]) -> list[T]:
    """Return all the results, as `gather` does. The first failure cancels the others."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def cancel(*tasks: "asyncio.Future[Any]") -> None:
    """Cancel the tasks and wait until they have ended, ignoring their errors."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class LoopThread:
    """Runs coroutines on a background thread's event loop, for callers on any other thread."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollstream", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Schedule `work`, and return without waiting for it."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def block_on(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work`, and block the calling thread until it ends."""
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # stops the work if Ctrl-C interrupted the wait

    async def wait_on(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work`, and await it from another event loop."""
        return await asyncio.wrap_future(self.start(work))

    @property
    def closed(self) -> bool:
        return self._loop.is_closed()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
