"""The loop that serves every role: take what there is room for, renew, finish, drain."""

import asyncio
import logging
import signal
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any, Generic

from pipeline.protocol.codec import M, decode, encode
from pipeline.protocol.errors import PipelineError, RedisUnavailable, WorkerError
from pipeline.protocol.tasks import cancel, first_of
from pipeline.serving.role import NotHere, Role
from pipeline.streams.connection import Connection
from pipeline.streams.lease import ALONE_FROM, Delivery, Lease

log = logging.getLogger(__name__)

_ROOM_POLL = 0.01
_FINISH_BATCH = 128
_RATE_SAMPLES = 30


class Worker(Generic[M]):
    def __init__(
        self, connection: Connection, role: Role[M], lease: float = 30.0, max_attempts: int = 5
    ) -> None:
        self._role = role
        self._lease = Lease(connection, f"stage:{role.stage}", lease, max_attempts)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._outcomes: asyncio.Queue[Delivery] = asyncio.Queue()
        self._freed = asyncio.Event()
        self._draining = asyncio.Event()
        self._stopped = asyncio.Event()
        self._finished = 0
        self._history: deque[tuple[float, int, int]] = deque(maxlen=_RATE_SAMPLES)

    def drain(self) -> None:
        """Take no more jobs, and return from `run` when those held are done."""
        self._draining.set()

    def stop(self) -> None:
        """Give back the jobs held, and return from `run` now."""
        self._stopped.set()

    def obey_signals(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self.stop)
        loop.add_signal_handler(
            signal.SIGTERM, lambda: self.stop() if self._draining.is_set() else self.drain()
        )

    async def run(self) -> None:
        await self._lease.renew(self._report())
        log.info("%s worker %s is ready", self._role.stage, self._lease.name)
        try:
            await first_of(
                self._serve(), self._renew(), self._finish(), self._role.run(), self._stopped.wait()
            )
        finally:
            await cancel(*self._tasks.values())
        # Not reached after a crash: those jobs wait out the lease, and the attempt counts against them.
        with suppress(RedisUnavailable):
            await self._lease.leave()

    async def _serve(self) -> None:
        while not self._draining.is_set():
            room = self._role.room(len(self._tasks))
            if room <= 0:
                await self._until_freed()
                continue
            taken = await self._lease.take(room, self._role.version)
            if taken and taken[0].attempt >= ALONE_FROM:
                await self._run_alone(taken[0])
                continue
            for delivery in taken:
                self._start(delivery)
            if len(taken) < room:
                await self._lease.wait()
            else:
                await asyncio.sleep(0)  # the jobs reach the engine, so that `room` counts them
        while self._lease.held:
            await self._until_freed()

    async def _run_alone(self, suspect: Delivery) -> None:
        while self._lease.held.keys() - {suspect.entry}:
            await self._until_freed()
        if suspect.entry in self._lease.held:
            self._start(suspect)
        while self._lease.held:
            await self._until_freed()

    async def _until_freed(self) -> None:
        self._freed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(_ROOM_POLL):
                await self._freed.wait()

    def _start(self, delivery: Delivery) -> None:
        self._abandon(delivery)  # an earlier attempt, if this worker lost the job and now has it again
        self._tasks[delivery.entry] = asyncio.create_task(self._work(delivery))

    def _abandon(self, delivery: Delivery) -> None:
        if task := self._tasks.pop(delivery.entry, None):
            task.cancel()

    async def _work(self, delivery: Delivery) -> None:
        try:
            result = await self._role.handle(decode(delivery.body, self._role.job_type))
            self._outcomes.put_nowait(replace(delivery, body=encode(result)))
        except NotHere:
            self._lease.drop(delivery)
        except Exception as error:
            if not isinstance(error, PipelineError):
                log.exception("job %r failed", delivery.id)
                error = WorkerError(f"{type(error).__name__}: {error}")
            message = str(error)[:2000].encode(errors="replace").decode()
            self._outcomes.put_nowait(replace(delivery, code=error.code, message=message))
        if self._tasks.get(delivery.entry) is asyncio.current_task():
            del self._tasks[delivery.entry]
        self._freed.set()

    async def _finish(self) -> None:
        while True:
            outcomes = [await self._outcomes.get()]
            while len(outcomes) < _FINISH_BATCH and not self._outcomes.empty():
                outcomes.append(self._outcomes.get_nowait())
            await self._lease.finish(outcomes)
            self._finished += len(outcomes)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(self._lease.interval)
            for lost in await self._lease.renew(self._report()):
                self._abandon(lost)

    def _report(self) -> dict[str, Any]:
        report = self._role.report()
        self._history.append((time.monotonic(), self._finished, report.get("tokens", 0)))
        seconds, jobs, tokens = (
            new - old for new, old in zip(self._history[-1], self._history[0], strict=True)
        )
        return {
            **report,
            "jobs_per_second": jobs / (seconds or 1),
            "tokens_per_second": tokens / (seconds or 1),
        }
