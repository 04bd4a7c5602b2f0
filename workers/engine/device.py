"""A model and the one thread that runs it, so that the event loop stays free to renew leases."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from pipeline.protocol.errors import WorkerError
from workers.model import architecture, loading
from workers.model.model import Model

log = logging.getLogger(__name__)

T = TypeVar("T")


class OutOfMemory(Exception):
    pass


class Device:
    def __init__(
        self,
        *model: Any,
        cache_gib: float | None = None,
        cache_share: float = 1.0,
        threads: int | None = None,
        stall_timeout: float | None = None,
        **options: Any,
    ) -> None:
        """Other arguments are those of `Model`."""
        # Loading happens on the same thread, since each thread that uses torch starts its own OpenMP team.
        self.thread = ThreadPoolExecutor(1, "model")
        self._stall_timeout = stall_timeout
        self._owner = self.thread.submit(threading.get_ident).result()
        if threads:
            self.thread.submit(torch.set_num_threads, threads).result()
        self.threads = self.thread.submit(torch.get_num_threads).result()
        self.model = self.thread.submit(Model, *model, **options).result()
        self.thread.submit(self.model.allocate, cache_gib, cache_share).result()

    async def run(self, work: Callable[[], T], brief: bool = False) -> T:
        """A `brief` forward pass stays with the caller, if it needs neither torch nor an OpenMP team."""
        try:
            if threading.get_ident() == self._owner or (brief and self.threads == 1 and self.model.fused):
                return work()
            return await self.unless_hung(asyncio.get_running_loop().run_in_executor(self.thread, work))
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
                log.warning("out of memory; trying a smaller step")
                raise OutOfMemory from None
            raise

    async def unless_hung(self, step: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(self._stall_timeout):
                return await step
        except TimeoutError:
            raise WorkerError(f"the model hangs: one step took over {self._stall_timeout:g} s") from None

    def report(self) -> dict[str, Any]:
        model = self.model
        return {
            "model": model.name,
            "fingerprint": architecture.fingerprint(model.config),
            "device": ",".join(map(str, model.devices)),
            "dtype": loading.dtype_name(model.dtype),
        }
