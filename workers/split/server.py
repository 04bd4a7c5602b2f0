"""The sessions of one split worker: it receives their steps, runs them in batches and answers them."""

import asyncio
import logging
from dataclasses import dataclass, field
from functools import partial

from pipeline.protocol.codec import decode, encode, encode_fields
from pipeline.protocol.errors import InvalidRequest, PipelineError, SessionLost
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.tasks import first_of
from pipeline.streams.channel import Channel
from pipeline.streams.transport.connection import Connection
from workers.engine.model_runner import ModelRunner
from workers.model.step import SampleRequest
from workers.split.batcher import Batcher, KVReservation, StepResult
from workers.split.messages import MAX_STEP_TOKENS, Answer, HiddenStates, Open, StepRequest
from workers.split.threads import ModelLoop

log = logging.getLogger(__name__)


@dataclass
class _SessionState:
    job: Open
    reservation: KVReservation
    position: int = 0  # where the next step begins
    computing: bool = False
    # Idle time is counted in ticks, since a clock would run on while a long step keeps messages unread.
    idle_ticks: int = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    # The last answer is kept, in case the client did not get it and resends its step.
    answered_position: int | None = None
    answer_body: bytes = b""


class Server:
    """Serves sessions on one range of layers.

    Call the public methods from the worker's event loop. The private ones run on the `ModelLoop`.
    """

    def __init__(self, runner: ModelRunner, url: str, run: str, session_timeout: float) -> None:
        self._model = runner.model
        self._session_timeout = session_timeout
        self._model_loop = ModelLoop(runner)
        self._batcher = Batcher(runner, self._model_loop.run_step)
        self._connection = Connection(url, run)  # not the worker's: a connection belongs to one event loop
        self._channel = Channel(self._connection)
        self._sessions: dict[str, _SessionState] = {}

    async def run(self) -> None:
        """Receive steps and run batches until cancelled."""
        await self._model_loop.run(self._run())

    async def serve(self, job: Open, reservation: KVReservation) -> None:
        """Serve one session until it ends. Raises `SessionLost` if it stays idle for too long."""
        await self._model_loop.submit(self._serve(job, reservation))

    def report(self) -> WorkerInfo:
        return WorkerInfo(inbox=self._channel.name, tokens=self._batcher.num_computed_tokens)

    async def _run(self) -> None:
        try:
            # Answers are flushed after each batch, because the next batch blocks this loop.
            await first_of(
                self._batcher.run(after_batch=self._channel.flush), self._channel.run(self._receive)
            )
        finally:
            await self._connection.close()

    async def _serve(self, job: Open, reservation: KVReservation) -> None:
        session = _SessionState(job, reservation)
        self._sessions[job.session] = session
        try:
            with self._batcher.session(reservation):
                await self._wait_until_ended(session)
        finally:
            if self._sessions.get(job.session) is session:  # a redelivered job may have replaced it
                del self._sessions[job.session]

    async def _wait_until_ended(self, session: _SessionState) -> None:
        """Tell the client that its session is open, and enforce the idle timeout."""
        job = session.job
        tick_seconds = min(1.0, self._session_timeout)
        while not session.ended.is_set():
            if session.position == 0:  # repeated until a first step shows that the client has got it
                self._channel.post(job.inbox, encode(Answer(session=job.session, inbox=self._channel.name)))
            await first_of(session.ended.wait(), asyncio.sleep(tick_seconds))
            if not session.computing and session.idle_ticks * tick_seconds >= self._session_timeout:
                raise SessionLost(f"the session was idle for {self._session_timeout:g} s")
            session.idle_ticks += 1

    def _receive(self, body: bytes) -> None:
        try:
            step = decode(body, StepRequest)
        except PipelineError as error:
            log.warning("a message that is not a step was dropped: %s", error)
            return
        try:
            self._handle_step(step)
        except PipelineError as error:
            self._fail_session(step, error)

    def _handle_step(self, step: StepRequest) -> None:
        """End the session, repeat an answer or submit a new step, as the message asks."""
        session = self._sessions.get(step.session)
        if session is None:
            if step.hidden:
                raise SessionLost("this worker has no such session")
        elif step.hidden is None:
            session.ended.set()
        elif step.position >= session.position:
            self._submit(session, step, step.hidden)
        elif step.position == session.answered_position:
            self._channel.post(step.inbox, session.answer_body)

    def _submit(self, session: _SessionState, step: StepRequest, hidden: HiddenStates) -> None:
        """Validate a new step, and queue it for the next batch."""
        job = session.job
        hidden.validate(self._model.hidden_size, self._model.dtype)
        if session.computing or step.position > session.position:
            raise SessionLost(f"this worker lacks what precedes the step at {step.position}")
        if hidden.num_tokens > MAX_STEP_TOKENS or step.position + hidden.num_tokens > job.length:
            raise InvalidRequest(
                f"a step has {MAX_STEP_TOKENS} tokens at most, and this session {job.length}"
            )

        sample_request = None
        if step.draw is not None:
            sample_request = SampleRequest(job.sampling, rng_key=job.stream, position=step.draw)
        session.position += hidden.num_tokens
        session.computing = True
        on_result = partial(self._answer, session, step)
        self._batcher.submit(session.reservation, step.position, hidden, sample_request, on_result)

    def _answer(self, session: _SessionState, step: StepRequest, result: StepResult) -> None:
        session.computing = False
        session.idle_ticks = 0
        if isinstance(result, PipelineError):
            self._fail_session(step, result)
            return
        if isinstance(result, HiddenStates):
            body = encode_fields(session=step.session, position=step.position, hidden=vars(result))
        else:
            body = encode_fields(session=step.session, position=step.position, pick=result)
        session.answered_position = step.position
        session.answer_body = body
        self._channel.post(step.inbox, body)

    def _fail_session(self, step: StepRequest, error: PipelineError) -> None:
        """Answer a step with an error, and end its session."""
        answer = Answer(session=step.session, position=step.position, code=error.code, message=str(error))
        self._channel.post(step.inbox, encode(answer))
        if session := self._sessions.get(step.session):
            session.ended.set()
