"""Generates the turns of conversations, for a worker that runs episodes.

A turn is a generate job that this client awaits, so pacing does not hold it back. It goes to the worker of
its session, brings only the ids that are new there, and gets back only its sample.
"""

import asyncio
import itertools
import uuid
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pipeline.client.jobs import make_job, wrap
from pipeline.client.producer import Producer, QueueLimits
from pipeline.protocol.codec import decode_outcome
from pipeline.protocol.images import ImageFiles, ImagePosition
from pipeline.protocol.messages import Failure, GenerateJob, Group, SessionHistory, Turn
from pipeline.protocol.samples import Sample, Sampling
from pipeline.streams.job_queue import affinity_of
from pipeline.streams.queue_consumer import paced_version
from pipeline.streams.transport.connection import Connection

_CLOSE_TIMEOUT = 1.0


class Sessions:
    """Sends the turns of any number of sessions. A turn waits for as long as no generate worker serves."""

    def __init__(self, connection: Connection, reply_ttl: float = 10.0) -> None:
        """The turns of a process that has died are cancelled after `reply_ttl` seconds."""
        limits = QueueLimits(max_jobs=1 << 20, max_bytes=1 << 30, worker_timeout=None, reply_ttl=reply_ttl)
        self.connection = connection
        self._producer = Producer(connection, uuid.uuid4().hex, limits)
        self._request_ids = itertools.count()

    def open(self, name: str, *, group: str | None = None) -> "Session":
        """Start a session, which needs no closing. Those of one `group` begin on the same worker."""
        return Session(self, affinity_of(name, group))

    async def close(self) -> None:
        """Cancel the turns that are running."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                await self._producer.close()

    async def ask(self, job: Group, affinity: str) -> Group:
        """Run one generate job, or raise its `PipelineError`."""
        encoded = wrap(job, ["generate"])
        # A turn's images already count for its episode's job.
        encoded = encoded._replace(id=str(next(self._request_ids)), cost=len(encoded.body), affinity=affinity)
        outcome = decode_outcome(*await self._producer.ask(encoded))
        if isinstance(outcome, Failure):
            raise outcome.error
        return outcome


class Session:
    """One conversation. Its turns may run at the same time, and need not extend each other."""

    def __init__(self, sessions: Sessions, affinity: str) -> None:
        self.tokenizer: str | None = None  # the fingerprint of the vocabulary that sampled the last turn
        self._sessions = sessions
        self._affinity = affinity
        self._id = uuid.uuid4().hex
        self._history = SessionHistory(self._id)
        self._start_version: int | None = None

    async def generate(
        self,
        prompt_ids: list[int],
        sampling: Sampling,
        *,
        min_version: int = 0,
        seed_is_random: bool = False,
        image_hashes: Sequence[str] = (),
        image_positions: Sequence[ImagePosition] = (),
        image_files: ImageFiles | None = None,
        processor_kwargs: dict[str, Any] | None = None,
    ) -> Sample:
        """Generate one sample behind the whole prompt, whatever `sampling.n` is. Cancelling cancels the job.

        On a paced run it also waits for the version that was the latest at the session's first turn.
        `image_hashes` are those of the whole prompt, in order. A file is sent only if Redis lacks it.
        """
        if self._start_version is None:
            self._start_version = await paced_version(self._sessions.connection)
        sampling = sampling.model_copy(update={"n": 1})
        ids = array("i", prompt_ids)
        turn = self._history.turn_for(ids)
        job = make_job(
            prompt_ids[turn.prefix_tokens :],
            sampling,
            id="turn",
            min_version=max(min_version, self._start_version),
        )
        job.seed_is_random |= seed_is_random
        job.turn = turn
        if image_hashes:
            job.image_hashes = list(image_hashes)
            job.image_positions = list(image_positions)
            job.image_files = image_files or {}
            job.processor_kwargs = processor_kwargs

        result = await self._sessions.ask(job, self._affinity)
        if isinstance(result, GenerateJob) and result.turn and result.turn.missed:
            job.prompt_ids, job.turn, job.samples = prompt_ids, Turn(session=self._id), result.samples
            result = await self._sessions.ask(job, self._affinity)
        sample = result.samples[0]
        self._history.add(ids + array("i", sample.token_ids))
        self.tokenizer = result.tokenizer
        return sample
