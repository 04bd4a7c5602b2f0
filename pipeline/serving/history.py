"""Adds the jobs that end at a worker to the run's history, at a cost that does not grow with their rate."""

import asyncio
import time
from contextlib import suppress

from pipeline.protocol.arrays import Message
from pipeline.protocol.codec import encodable, encode
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import Failure, GenerateJob, Group, failure_of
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
# Failures pass by that bucket. Those that exceed a share of the budget in one send lose their samples.
_WHOLE_FAILURES_SHARE = 1 / 64
_MAX_FAILURES = 1024  # in one send; four such floods fill their share of the default budget
_MAX_MESSAGE_LENGTH = 2000


class HistoryWriter:
    """Counts every job that ends, and copies the failures and as many others as its rate allows.

    It sends them while `run` runs.
    """

    def __init__(self, connection: Connection, max_bytes: int) -> None:
        """`max_bytes` is the budget of the run's whole history. With 0, nothing is kept."""
        self._connection = connection
        self._max_bytes = max_bytes
        self._figures = Figures()
        self._jobs: list[KeptJob] = []
        self._images: list[list[str]] = []  # of each of those jobs
        self._has_new_images = False
        self._failures = 0  # among those jobs
        self._failure_bytes = 0  # of the whole ones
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
        failure = failure or failure_of(job)
        code, message = (failure.code, encodable(failure.message)) if failure else ("", "")
        kept = KeptJob(owner, job.id, outcome.body, code, message[:_MAX_MESSAGE_LENGTH])
        if kept.has_failed:
            self._copy_failure(kept, job)
        elif self._allowance > 0:
            self._allowance -= max(len(kept.body), _MIN_COST)
            self._copy(kept, job.all_image_hashes)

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
            self._failures = self._failure_bytes = 0
            if self._max_bytes and (figures.tokens or figures.tallies):
                await history.keep(self._connection, figures, jobs, images, max_bytes=self._max_bytes)

    def _copy(self, kept: KeptJob, images: list[str]) -> None:
        self._jobs.append(kept)
        self._images.append(list(dict.fromkeys(images)))
        self._has_new_images |= bool(images)

    def _copy_failure(self, kept: KeptJob, job: Group) -> None:
        self._failures += 1
        if self._failures > _MAX_FAILURES:
            return
        if self._failure_bytes + len(kept.body) <= self._max_bytes * _WHOLE_FAILURES_SHARE:
            self._failure_bytes += len(kept.body)
            self._copy(kept, job.all_image_hashes)
        else:
            note = " (Its samples are not kept.)" if job.samples else ""
            self._copy(kept._replace(body=_prompt_only(job), message=kept.message + note), [])


def _prompt_only(job: Group) -> bytes:
    """Encode a job's prompt and `meta`. Returns no bytes if even those are large."""
    with suppress(InvalidRequest):
        body = encode(Group.checked(id=job.id, meta=job.meta, **job.prompt_columns()))
        if len(body) <= _MIN_COST:
            return body
    return b""
