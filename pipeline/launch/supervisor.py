"""Starts a plan's workers and trainer ranks, restarts those that die, and stops them."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn, TypeVar

from pipeline.config import variable_name
from pipeline.launch.launcher import Launcher, Local
from pipeline.launch.plan import Process
from pipeline.protocol.errors import InvalidRequest, WorkerError
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.child import RestartingChild, Running
from pipeline.runtime.tasks import cancel, first_of
from pipeline.streams.status import read_snapshot
from pipeline.streams.transport.connection import Connection

T = TypeVar("T")

log = logging.getLogger(__name__)

LAUNCHED_REDIS = variable_name("launched_redis")  # tells a rank that its Redis and its workers are there

# Seconds from a stop signal to SIGKILL. After SIGTERM, a worker's own `grace` normally ends it first.
_KILL_TIMEOUTS = {signal.SIGINT: 4.0, signal.SIGTERM: 3600.0}
_MAX_RANK_FAILURES = 3  # in a row, with no new checkpoint


class Supervisor:
    """Runs the workers of a plan, by default on this host.

    `max_crashes` is how many crashes in a row one worker may have; None is any number.
    """

    def __init__(
        self,
        url: str,
        run: str,
        workers: Sequence[Process],
        *,
        launcher: Launcher | None = None,
        max_crashes: int | None = 10,
    ) -> None:
        self._url = url
        self._run = run
        self._launcher = launcher or Local()
        self._workers = [
            RestartingChild(f"{worker.name} worker", partial(self._start, worker), max_crashes=max_crashes)
            for worker in workers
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
        async with Connection(self._url, self._run) as connection:
            while not self._ready:
                await asyncio.sleep(0.05)
                queues = (await read_snapshot(connection)).stages.values()
                infos = [worker.info for queue in queues for worker in queue.live]
                up = {(info.host, info.pid) for info in infos if not info.starting}
                self._ready = all((child.host, child.pid) in up for child in self._children())

    async def served(self, stages: Collection[str]) -> None:
        """Wait until each of these stages has a worker whose engine is up, whoever started that."""
        async with Connection(self._url, self._run) as connection:
            while len(await _serving(connection, stages)) < len(set(stages)):
                await asyncio.sleep(0.1)

    async def run_ranks(self, ranks: Sequence[Process], checkpoint: Callable[[], object]) -> None:
        """Run a trainer's ranks to their end. If one dies, stop the others and start all again.

        `checkpoint` names the latest one. Failures that keep coming before the next are given up on.
        """
        failures, latest = 0, checkpoint()
        while status := await self._run_ranks_once(ranks):
            if status == 2:
                raise InvalidRequest  # with no message: the rank has printed it
            failures, latest = failures + 1 if checkpoint() == latest else 1, checkpoint()
            if failures == _MAX_RANK_FAILURES:
                raise WorkerError(f"the trainer failed {failures} times in a row (exit status {status})")
            log.warning("a trainer rank ended with status %d; starting all again from the checkpoint", status)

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
            for stage, info in (await _serving(connection, unchecked)).items():
                unchecked.remove(stage)
                check(stage, info)

        async def check_later() -> NoReturn:
            while True:
                await asyncio.sleep(0.25)
                if unchecked:
                    await check_served()

        async with Connection(self._url, self._run) as connection:
            await check_served()
            result: T = await first_of(work(), check_later())
            return result

    def _children(self) -> list[Running]:
        return [worker.child for worker in self._workers if worker.child]

    def _start(self, worker: Process) -> Running:
        # The URL may hold a password, and anyone can read a command line.
        flags, variables = ["--quiet", f"--run={self._run}"], {variable_name("redis"): self._url}
        return self._launcher.start(replace(worker, flags=flags, variables=variables))

    async def _run_ranks_once(self, ranks: Sequence[Process]) -> int:
        """Return 0 once all ranks have ended well, or else the exit status of the first that fails."""
        running: list[Running] = []
        async with self._launcher.rendezvous(ranks) as meeting:
            shared = {**meeting, LAUNCHED_REDIS: self._url}
            waits = []
            try:
                for rank in ranks:
                    running.append(
                        self._launcher.start(replace(rank, variables={**rank.variables, **shared}))
                    )
                    waits.append(asyncio.create_task(running[-1].wait()))
                for ended in asyncio.as_completed(waits):
                    if status := await ended:
                        return status
                return 0
            finally:
                for one in running:  # they would wait for each other, and a kill harms no checkpoint
                    one.kill()
                await cancel(*waits)

    def _failed_to_start(self, status: int) -> bool:
        """Whether a worker reported an error before all were ready, which a restart would not cure.

        Raises if that error was bad input, so that the command exits with status 2 as well.
        """
        if self._ready:
            return False
        if status == 2:
            raise InvalidRequest  # with no message: the worker has printed it
        return status == 1


async def _serving(connection: Connection, stages: Collection[str]) -> dict[str, WorkerInfo]:
    """Return the report of one worker whose engine is up, for each of these stages that has one."""
    queues = (await read_snapshot(connection, sorted(stages), brief=True)).stages
    workers = ((stage, worker) for stage, queue in queues.items() if stage in stages for worker in queue.live)
    return {stage: worker.info for stage, worker in workers if not worker.info.starting}
