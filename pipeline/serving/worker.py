"""The worker loop: take as many jobs as the role can start, renew their lease, save progress, finish them."""

import asyncio
import logging
import os
import signal
import socket
import time
from contextlib import suppress
from typing import Generic

from pipeline.config import WorkerConfig
from pipeline.protocol.codec import M
from pipeline.protocol.errors import ModelRefused, RedisUnavailable
from pipeline.protocol.messages import Group
from pipeline.protocol.stages import Stage
from pipeline.protocol.status import RELEASE, WorkerInfo
from pipeline.runtime.tasks import cancel, first_of
from pipeline.serving.health import Health
from pipeline.serving.history import HistoryWriter
from pipeline.serving.jobs import RunningJobs
from pipeline.serving.role import Role
from pipeline.serving.stragglers import StragglerWatch
from pipeline.streams.images import ImageFetcher
from pipeline.streams.queue_consumer import Delivery, QueueConsumer, take_paced
from pipeline.streams.transport.connection import Connection

log = logging.getLogger(__name__)

# A full worker polls its role, because slots can become free while no job ends.
_MIN_POLL_SECONDS = 0.01
_MAX_POLL_SECONDS = 0.25
_MAX_ATTEMPTS = 5  # workers that may die on a job, or proven ones that may fail it
_MAX_TAKE = 512  # jobs in one call
_IMAGE_CACHE_BYTES = 256 << 20  # so that an episode's turns do not fetch its earlier images again
_SHUTDOWN_TIMEOUT = 3.0
# The fields of `WorkerInfo` on which all workers of a stage must agree, and what an error calls each.
_MUST_MATCH = {
    "tokenizer": "tokenizer",
    "fingerprint": "model",
    "reward": "reward",
    "reward_digest": "reward, as its code differs",
    "agent_digest": "agent, agent's code or --max-turns",
    "hidden_dtype": "dtype",
    "chat_template": "chat template or image processor",
    "response_template": "response template",
    "stop_tokens": "set of stop tokens",
}


class Worker(Generic[M]):
    """Serves one role's stage until it is drained or stopped."""

    def __init__(self, connection: Connection, role: Role[M], config: WorkerConfig) -> None:
        self._connection = connection
        self._role = role
        self._stage = Stage.parse(role.stage)
        lease = config.lease or (5 if self._stage.kind == "split" else 30)
        self._config = config
        self._flags = config.shared_arguments()
        self._save_interval = lease / 6
        self._queue = QueueConsumer(connection, f"stage:{self._stage}", lease, _MAX_ATTEMPTS)
        self._health = Health(config.outage_timeout)
        self._history = HistoryWriter(connection, int(config.history_mib * 2**20))
        images = ImageFetcher(connection, _IMAGE_CACHE_BYTES)
        self._jobs = RunningJobs(self._queue, role, self._health, self._history, images)
        self._stragglers = StragglerWatch(self._queue, role, self._jobs, self._takes_jobs)
        self._draining = asyncio.Event()
        self._stopped = asyncio.Event()

    def drain(self) -> None:
        """Take no more jobs. Return from `run` when those held are done, or stop when the grace is over."""
        self._draining.set()

    def stop(self) -> None:
        """Save and release the jobs held, and return from `run` now."""
        self._stopped.set()

    def install_signal_handlers(self) -> None:
        """Drain on SIGTERM. Stop on SIGINT, or on a second SIGTERM."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self.stop)
        loop.add_signal_handler(signal.SIGTERM, self._on_sigterm)

    async def run(self) -> None:
        """Serve until drained or stopped. Raises if the role's background work does."""
        try:
            await first_of(
                self._serve(), self._jobs.send_outcomes(), self._wait_out_grace(), self._stopped.wait()
            )
        finally:
            unfinished = list(self._jobs)
            await cancel(*(running.task for running in unfinished))
        # Not reached after a crash: those jobs wait out the lease, and the attempt counts against them.
        with suppress(RedisUnavailable, TimeoutError):
            async with asyncio.timeout(_SHUTDOWN_TIMEOUT):
                await self._jobs.save(unfinished)
                await self._queue.leave()
                await self._history.send()

    def _on_sigterm(self) -> None:
        if self._draining.is_set():
            self.stop()
        else:
            self.drain()

    async def _serve(self) -> None:
        conflict = await self._queue.register(self._report(), _MUST_MATCH)
        if conflict and conflict.field == "release":
            raise ModelRefused(
                f"{conflict.peer} works for run {self._connection.run!r} with another release of Rollstream; "
                "stop all workers of that release first, and wait one lease"
            )
        if conflict:
            raise ModelRefused(
                f"{conflict.peer} serves {self._stage} in run {self._connection.run!r} with another "
                f"{_MUST_MATCH[conflict.field]} ({conflict.info.model}); "
                "stop it and wait one lease, or use another --run"
            )
        log.info("%s worker %s has joined", self._stage, self._queue.name)
        loops = self._take_loop(), self._heartbeat_loop(), self._save_loop(), self._stragglers.run()
        await first_of(*loops, self._history.run(), self._role.run())

    async def _take_loop(self) -> None:
        """Start jobs while the role has free slots. After a drain, return once no job is held."""
        last_take = time.monotonic()
        while not self._draining.is_set():
            free_slots = self._free_slots()
            taken = await (self._take(free_slots) if free_slots > 0 else self._take_own())
            if free_slots <= 0 and not taken:
                # The longer the worker has been full, the less often it polls.
                if self._free_slots() <= 0:
                    await self._wait_for_job_end((time.monotonic() - last_take) / 2)
                continue
            if taken and taken[0].alone:
                await self._run_alone(taken[0])
                continue
            await self._start(taken)
            if len(taken) < free_slots:
                await self._queue.wait()
            else:
                await asyncio.sleep(0)  # the jobs reach the engine, so that `free_slots` counts them
            last_take = time.monotonic()
        while self._queue.held:
            await self._wait_for_job_end()

    async def _start(self, taken: list[Delivery]) -> None:
        """Start jobs, and wait for those that are decoded on a thread: an engine does not count them yet."""
        started = [self._jobs.start(delivery) for delivery in taken]
        for running in started:
            await running.decoded.wait()

    def _free_slots(self) -> int:
        if self._stragglers.yields:
            return 0
        held = len(self._jobs)
        return min(self._health.limit_slots(self._role.free_slots(held), held), _MAX_TAKE)

    async def _take(self, max_jobs: int) -> list[Delivery]:
        if self._stage.paced:
            return await take_paced(self._queue, max_jobs, version=self._role.version)
        return await self._queue.take(max_jobs)

    async def _take_own(self) -> list[Delivery]:
        """Take its sessions' jobs while it is busy with prefill. Elsewhere they would cost a whole one."""
        slots = 0 if self._stragglers.yields or self._health.set_aside else self._role.session_slots()
        return await self._queue.take_own(min(slots, _MAX_TAKE)) if slots > 0 else []

    async def _wait_out_grace(self) -> None:
        """Return when a drain has lasted for the whole grace period."""
        await self._draining.wait()
        await self._jobs.save(self._jobs)  # the machine may be gone before the grace is over
        await asyncio.sleep(self._config.grace)

    async def _run_alone(self, delivery: Delivery) -> None:
        """Let all other jobs end, and then run this one to its end."""
        while self._queue.held.keys() - {delivery.entry}:
            await self._wait_for_job_end()
        if delivery.entry in self._queue.held:
            self._jobs.start(delivery)
        while self._queue.held:
            await self._wait_for_job_end()

    async def _wait_for_job_end(self, timeout: float = 0) -> None:
        """Return when a job ends, or after `timeout`, which is clamped to the polling range."""
        self._jobs.job_ended.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(min(max(timeout, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)):
                await self._jobs.job_ended.wait()

    async def _heartbeat_loop(self) -> None:
        """Renew the lease, and abort the jobs that were cancelled or reclaimed."""
        while True:
            await asyncio.sleep(self._queue.heartbeat_interval)
            for lost in await self._queue.renew(self._report()):
                self._jobs.abort(lost)
            self._health.record_refuted(self._queue.refuted)

    async def _save_loop(self) -> None:
        """Save the jobs' progress. It is apart from the heartbeat, which a slow link must not delay."""
        while True:
            await asyncio.sleep(self._queue.heartbeat_interval)
            due = time.monotonic() - self._save_interval
            await self._jobs.save(running for running in self._jobs if running.saved_at < due)

    def _takes_jobs(self) -> bool:
        return not (self._draining.is_set() or self._health.set_aside)

    def _report(self) -> WorkerInfo:
        report = self._role.report()
        if self._stage.kind == "generate":
            self._history.count_tokens(report.tokens)
        if not report.problem:
            report |= self._stragglers.report()
        oldest = next((running.started_at for running in self._jobs), None)
        activity = self._jobs.activity.report(report, oldest_started_at=oldest)
        activity.allowed_pause_seconds = self._allowed_pause()
        process = WorkerInfo(release=RELEASE, host=socket.gethostname(), pid=os.getpid(), flags=self._flags)
        return report | self._health.report() | activity | process

    def _allowed_pause(self) -> float:
        """Return for how many seconds its timeouts let its jobs show no work. Only generating has tokens."""
        match self._stage.kind:
            case "reward":  # a group's samples may be graded one after the other
                sizes = (len(one.job.samples) for one in self._jobs if isinstance(one.job, Group))
                return self._config.reward_timeout * (1 + max(sizes, default=0))
            case "episode":
                return self._config.episode_timeout
            case "reference":
                return self._config.stall_timeout
        return 0.0
