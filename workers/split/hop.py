"""The client's end of one session on one worker."""

import asyncio
import math
import time
from typing import NamedTuple

from pipeline.client.producer import Producer
from pipeline.protocol.codec import encode, encode_fields
from pipeline.protocol.errors import PipelineError, SessionLost, error_for
from pipeline.runtime.tasks import Backoff
from pipeline.streams.channel import Channel
from pipeline.streams.job_queue import EncodedJob
from workers.split.hidden_states import HiddenStates
from workers.split.messages import Answer, Open, StepRequest

_FIRST_RESEND_TIMEOUT = 2.0  # seconds; it doubles with each resend of a step


class _EncodedStep(NamedTuple):
    position: int
    body: bytes


class Hop:
    """Submits an `Open` job to a stage, and then exchanges steps with the worker that took it.

    One step is in flight at a time. Once the hop has failed, every later step raises the same error.
    """

    def __init__(self, channel: Channel, producer: Producer, stage: str, job: Open) -> None:
        self.stage = stage
        self.session_id = job.session
        self.worker_channel: str | None = None  # known once a worker has accepted the session
        self.bytes_sent = 0
        self._channel = channel
        self._error: BaseException | None = None
        self._answer: asyncio.Future[Answer] = asyncio.Future()  # to `Open`, and later to the last step
        self._last_step: _EncodedStep | None = None
        self._resend_at = 0.0
        self._backoff = Backoff(_FIRST_RESEND_TIMEOUT, math.inf)
        body = encode(job)
        encoded = EncodedJob(id=job.session, route=stage, cost=len(body), body=body)
        self._job_task = asyncio.create_task(self._run_job(producer, encoded))

    async def wait_until_open(self) -> None:
        """Wait until a worker has accepted the session."""
        await self._answer

    async def step(self, position: int, hidden: HiddenStates, sample_position: int | None) -> Answer:
        """Send hidden states and wait for the answer. `sample_position` becomes `StepRequest.draw`."""
        if self._error:
            raise self._error
        body = encode_fields(
            session=self.session_id,
            inbox=self._channel.name,
            position=position,
            hidden=vars(hidden),
            draw=sample_position,
        )
        self._answer = asyncio.Future()
        self._last_step = _EncodedStep(position, body)
        self._backoff.reset()
        self._send_last_step()
        return await self._answer

    def close(self) -> None:
        """Withdraw the job, and tell the worker to end the session."""
        self._job_task.cancel()
        self.fail(SessionLost("the session has ended"))
        if self.worker_channel:
            end = StepRequest(session=self.session_id, inbox=self._channel.name)
            self._channel.post(self.worker_channel, encode(end))

    def receive(self, answer: Answer) -> None:
        """Handle a worker's answer. Duplicates, and answers to earlier steps, are ignored."""
        expected_position = self._last_step.position if self._last_step else None
        if answer.code:
            self.fail(error_for(answer.code, answer.message))
        elif answer.inbox and self.worker_channel not in (None, answer.inbox):
            self.fail(SessionLost(f"{self.stage} moved to another worker"))
        elif answer.position == expected_position and not self._answer.done():
            self.worker_channel = self.worker_channel or answer.inbox
            self._answer.set_result(answer)

    def fail(self, error: BaseException) -> None:
        """Fail the step in flight and all later ones."""
        self._error = self._error or error
        if not self._answer.done():
            self._answer.set_exception(error)

    def resend_if_overdue(self) -> None:
        """Send the step in flight again if its answer is late, since a channel may lose either message."""
        in_flight = self._last_step and not self._answer.done()
        if in_flight and time.monotonic() > self._resend_at:
            self._send_last_step()

    def _send_last_step(self) -> None:
        assert self.worker_channel and self._last_step
        self._channel.post(self.worker_channel, self._last_step.body)
        self._resend_at = time.monotonic() + self._backoff.next_delay()
        self.bytes_sent += len(self._last_step.body)

    async def _run_job(self, producer: Producer, job: EncodedJob) -> None:
        """Submit the job, and fail the hop when the job ends, since the worker's session ends with it."""
        try:
            reply = await producer.ask(job)
        except PipelineError as error:
            self.fail(error)
        else:
            code = reply.code or SessionLost.code
            self.fail(error_for(code, reply.message or "the worker ended the session"))
