"""Adds the jobs that end at a worker to the run's history, at a cost that does not grow with their rate."""

import asyncio
import time

from pipeline.protocol.arrays import Message
from pipeline.protocol.messages import Failure, GenerateJob, Group
from pipeline.stats.tally import Tally
from pipeline.streams import history
from pipeline.streams.history import Figures, KeptJob, Owner
from pipeline.streams.queue_consumer import Delivery
from pipeline.streams.transport.connection import RESULTS, Connection

_MAX_MEMORY_SHARE = 1 / 32  # of a Redis with `maxmemory`, so that the history cannot fill it
_SEND_SECONDS = 1.0
# A token bucket decides which jobs are copied. A small job counts as `_MIN_COST`.
_BYTES_PER_SECOND = 1 << 20
_BURST_BYTES = 8 << 20
_MIN_COST = 16 << 10


class HistoryWriter:
    """Counts every job that ends, and copies as many as its rate allows. It sends them while `run` runs."""

    def __init__(self, connection: Connection, max_bytes: int) -> None:
        """`max_bytes` is the budget of the run's whole history. With 0, nothing is kept."""
        self._connection = connection
        self._max_bytes = max_bytes
        self._figures = Figures()
        self._jobs: list[KeptJob] = []
        self._images: list[list[str]] = []  # of each of those jobs
        self._has_new_images = False
        self._sending = asyncio.Lock()
        self._tokens = 0
        self._allowance = float(_BURST_BYTES)
        self._refilled_at = time.monotonic()

    def add(self, outcome: Delivery, job: Message | None) -> None:
        """Note a job's outcome at this stage, if it is the last. An episode's turns are not noted."""
        is_last = bool(outcome.code) or not outcome.route
        if not (self._max_bytes and is_last and isinstance(job, Group)):
            return
        if isinstance(job, GenerateJob) and (job.turn or job.encode_only):
            return
        owner: Owner = "trainer" if outcome.reply == RESULTS else "clients"
        if owner not in self._figures.tallies:
            self._figures.tallies[owner] = Tally()
        failure = Failure(job.id, outcome.code, outcome.message, {}) if outcome.code else None
        self._figures.tallies[owner].add(failure or job)
        if self._allowance > 0:
            self._allowance -= max(len(outcome.body), _MIN_COST)
            self._jobs.append(KeptJob(owner, job.id, outcome.body, outcome.code, outcome.message))
            self._images.append(list(dict.fromkeys(job.all_image_hashes)))
            self._has_new_images |= bool(self._images[-1])

    async def keep_images(self) -> None:
        """Send now if a noted job has images. Once the job is finished, they may be deleted at any time."""
        if self._has_new_images:
            self._has_new_images = False
            await self.send()

    def count_tokens(self, total: int) -> None:
        """Note how many tokens the worker has drawn since it started."""
        self._figures.tokens += max(0, total - self._tokens)
        self._tokens = total

    async def run(self) -> None:
        """Send what is noted, for ever."""
        if max_memory := await self._connection.max_memory():
            self._max_bytes = min(self._max_bytes, int(max_memory * _MAX_MEMORY_SHARE))
        while True:
            await asyncio.sleep(_SEND_SECONDS)
            await self.send()

    async def send(self) -> None:
        """Send what is noted, and refill the token bucket."""
        now = time.monotonic()
        self._allowance = min(self._allowance + (now - self._refilled_at) * _BYTES_PER_SECOND, _BURST_BYTES)
        self._refilled_at = now
        async with self._sending:
            figures, jobs, images = self._figures, self._jobs, self._images
            self._figures, self._jobs, self._images = Figures(), [], []
            if self._max_bytes and (figures.tokens or figures.tallies):
                await history.keep(self._connection, figures, jobs, images, max_bytes=self._max_bytes)
