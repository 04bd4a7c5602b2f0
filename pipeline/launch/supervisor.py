"""Starts local workers, restarts those that die, and stops them."""

import asyncio
import signal
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import NoReturn, TypeVar

from pipeline.config import WorkerConfig, variable_name
from pipeline.launch.placement import share_machine
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.child import Child, RestartingChild, cores, python
from pipeline.runtime.tasks import first_of
from pipeline.streams.status import read_snapshot
from pipeline.streams.transport.connection import Connection

T = TypeVar("T")

# Seconds from a stop signal to SIGKILL. After SIGTERM, a worker's own `grace` normally ends it first.
_KILL_TIMEOUTS = {signal.SIGINT: 4.0, signal.SIGTERM: 3600.0}


class Supervisor:
    """Runs one process for each `WorkerConfig`.

    `max_crashes` is how many crashes in a row one worker may have; None is any number.
    """

    def __init__(
        self, url: str, run: str, workers: Sequence[WorkerConfig], *, max_crashes: int | None = 10
    ) -> None:
        self._url = url
        self._run = run
        self._workers = [
            RestartingChild(f"{config.stage} worker", partial(self._start, config), max_crashes=max_crashes)
            for config in share_machine(workers, cores())
        ]
        self._ready = False
        self._stop_signal = signal.SIGINT

    async def run(self, work: Awaitable[T]) -> T:
        """Keep the workers alive while `work` runs, and then stop them."""
        try:
            result: T = await first_of(
                work, *(one.keep_alive(self._failed_to_start) for one in self._workers)
            )
            return result
        finally:
            kill_timeout = _KILL_TIMEOUTS[self._stop_signal]
            await asyncio.gather(*(child.stop(self._stop_signal, kill_timeout) for child in self._children()))

    async def run_until_signal(self, on_ready: Callable[[], None]) -> None:
        """Keep the workers alive until SIGINT or SIGTERM, and pass that signal on to them."""
        stopping = asyncio.Event()

        def stop(stop_signal: signal.Signals) -> None:
            self._stop_signal = stop_signal
            stopping.set()

        async def report_ready() -> None:
            await self.ready()
            on_ready()
            await stopping.wait()

        for stop_signal in _KILL_TIMEOUTS:
            asyncio.get_running_loop().add_signal_handler(stop_signal, stop, stop_signal)
        await self.run(first_of(report_ready(), stopping.wait()))

    async def ready(self) -> None:
        """Wait until every worker has joined the run and its engine is up."""
        host = socket.gethostname()
        async with Connection(self._url, self._run) as connection:
            while not self._ready:
                await asyncio.sleep(0.05)
                queues = (await read_snapshot(connection)).stages.values()
                infos = [worker.info for queue in queues for worker in queue.live]
                pids = {info.pid for info in infos if info.host == host and not info.starting}
                self._ready = all(child.pid in pids for child in self._children())

    async def run_checked(
        self,
        work: Callable[[], Awaitable[T]],
        stages: Collection[str],
        check: Callable[[str, WorkerInfo], None],
    ) -> T:
        """Run `work`, unless `check` raises. It gets one worker's report of each stage, whoever started that.

        The stages that are served now are checked first, and the others when their first worker joins.
        """
        unchecked = set(stages)

        async def check_served() -> None:
            snapshot = await read_snapshot(connection, sorted(unchecked), brief=True)
            for stage, queue in snapshot.stages.items():
                infos = [worker.info for worker in queue.live if not worker.info.starting]
                if infos and stage in unchecked:
                    unchecked.remove(stage)
                    check(stage, infos[0])

        async def check_later() -> NoReturn:
            while True:
                await asyncio.sleep(0.25)
                if unchecked:
                    await check_served()

        async with Connection(self._url, self._run) as connection:
            await check_served()
            result: T = await first_of(work(), check_later())
            return result

    def _children(self) -> list[Child]:
        return [worker.child for worker in self._workers if worker.child]

    def _start(self, config: WorkerConfig) -> Child:
        command = python("workers", *config.arguments(), "--quiet", f"--run={self._run}")
        # The URL may hold a password, and anyone can read a command line.
        return Child(command, env={**config.environment(), variable_name("redis"): self._url})

    def _failed_to_start(self, status: int) -> bool:
        """Whether a worker reported an error before all were ready, which a restart would not cure.

        Raises if that error was bad input, so that the command exits with status 2 as well.
        """
        if self._ready:
            return False
        if status == 2:
            raise InvalidRequest  # with no message: the worker has printed it
        return status == 1
