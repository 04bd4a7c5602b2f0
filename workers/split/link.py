"""A client's link to the split workers: the layer ranges that a session visits, and its hop to each."""

import asyncio
import logging
import math
import random
import time
import uuid
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.client.no_workers import NoWorkersTimer
from pipeline.client.producer import Producer, QueueLimits
from pipeline.protocol.codec import decode, encode, encode_fields
from pipeline.protocol.errors import InvalidRequest, PipelineError, SessionLost, error_for
from pipeline.protocol.samples import Sampling
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.tasks import Backoff, first_of
from pipeline.streams.channel import Channel
from pipeline.streams.job_queue import EncodedJob
from pipeline.streams.status import read_snapshot
from pipeline.streams.transport.connection import Connection
from workers.split.messages import Answer, HiddenStates, Open, StepRequest

_FIRST_RESEND_TIMEOUT = 2.0  # seconds; it doubles with each resend of a step

log = logging.getLogger(__name__)

_LIVENESS_POLL_SECONDS = 0.5
_ROUTE_POLL_SECONDS = 0.25
_REPLY_TTL = 20  # seconds; workers drop the sessions of a client that has been gone for this long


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


class ModelIdentity(NamedTuple):
    """A client's model. Its workers must have the same fingerprint and dtype; the name is for messages."""

    name: str
    fingerprint: str | None
    dtype: str

    def matches(self, worker: WorkerInfo) -> bool:
        return worker.fingerprint == self.fingerprint and worker.dtype == self.dtype


class LayerRange(NamedTuple):
    """The layers from `start` up to, and not including, `stop`."""

    start: int
    stop: int

    def __str__(self) -> str:
        return f"{self.start}:{self.stop}"

    @property
    def stage(self) -> str:
        """The stage whose workers serve these layers."""
        return f"split:{self}"


class SplitWorker(NamedTuple):
    """A live split worker."""

    layers: LayerRange
    info: WorkerInfo


def find_route(workers: Sequence[SplitWorker], model: ModelIdentity, layers: LayerRange) -> list[LayerRange]:
    """Return consecutive ranges that cover `layers`, or raise an `InvalidRequest` that says what is missing.

    Where several ranges end at the same layer, each of their workers is as likely to be chosen as another.
    """
    usable = [worker.layers for worker in workers if model.matches(worker.info)]
    random.shuffle(usable)
    routes: dict[int, list[LayerRange]] = {layers.start: []}  # by the layer at which they stop
    for candidate in sorted(usable, key=lambda candidate: candidate.stop):
        if candidate.start in routes:
            routes.setdefault(candidate.stop, [*routes[candidate.start], candidate])
    if layers.stop in routes:
        return routes[layers.stop]

    for worker in workers:
        if worker.layers.start in routes and worker.layers not in usable:
            raise InvalidRequest(_describe_mismatch(worker, model))
    gap_start = max(routes)
    gap_stop = min((start for start, _ in usable if start > gap_start), default=layers.stop)
    served = ", ".join(sorted({str(worker.layers) for worker in workers}))
    raise InvalidRequest(f"no split worker serves layers {gap_start}:{gap_stop}; the workers have {served}")


def _describe_mismatch(worker: SplitWorker, model: ModelIdentity) -> str:
    prefix = f"the worker for layers {worker.layers} has another"
    if worker.info.fingerprint != model.fingerprint:
        return f"{prefix} model: {worker.info.model}, and this client has {model.name}"
    return f"{prefix} dtype: {worker.info.dtype}, and this client has {model.dtype}"


class SessionParams(NamedTuple):
    """What every worker on a session's route is told about it."""

    length: int  # the most tokens that the session may send
    sampling: Sampling
    rng_key: int


class Link:
    """Opens and closes hops, passes each its answers, and fails those whose worker is gone.

    `layers` are those that the workers must cover between them.
    """

    def __init__(
        self, connection: Connection, model: ModelIdentity, layers: LayerRange, worker_timeout: float | None
    ) -> None:
        self._connection = connection
        self._model = model
        self._layers = layers
        self._worker_timeout = worker_timeout
        self._channel = Channel(connection)
        limits = QueueLimits(
            max_jobs=100_000, max_bytes=1 << 30, worker_timeout=worker_timeout, reply_ttl=_REPLY_TTL
        )
        self._producer = Producer(connection, uuid.uuid4().hex, limits)
        self._hops: dict[str, Hop] = {}  # by session id

    async def run(self) -> None:
        """Receive answers and monitor the workers until cancelled. An error here fails every hop."""
        try:
            await first_of(self._channel.run(self._receive), self._monitor_hops())
        except PipelineError as error:
            for hop in list(self._hops.values()):
                hop.fail(error)
            raise

    async def find_route(self, *, wait_if_incomplete: bool) -> list[LayerRange]:
        """Return the layer ranges for a session to visit, in order.

        With no split worker at all, this waits up to the worker timeout. Workers that leave a gap are an
        error at once, unless `wait_if_incomplete` is set because one of them may be restarting.
        """
        timer = NoWorkersTimer(self._connection, self._worker_timeout)
        while True:
            workers = await self._live_workers()
            try:
                return find_route(workers, self._model, self._layers)
            except InvalidRequest:
                if workers and not wait_if_incomplete:
                    raise
            for error in (await timer.overdue({"route": "split"})).values():
                raise error
            await asyncio.sleep(_ROUTE_POLL_SECONDS)

    def open_hop(self, layers: LayerRange, params: SessionParams) -> Hop:
        """Ask for a session on any worker of `layers`."""
        job = Open.checked(
            session=uuid.uuid4().hex,
            inbox=self._channel.name,
            fingerprint=self._model.fingerprint,
            dtype=self._model.dtype,
            length=params.length,
            sampling=params.sampling,
            stream=params.rng_key,
        )
        hop = Hop(self._channel, self._producer, layers.stage, job)
        self._hops[hop.session_id] = hop
        return hop

    def close_hop(self, hop: Hop) -> None:
        """Close a hop, unless it is closed already."""
        if self._hops.pop(hop.session_id, None):
            hop.close()

    def close_all_hops(self) -> None:
        for hop in list(self._hops.values()):
            self.close_hop(hop)

    async def flush(self) -> None:
        """Wait until Redis has every message sent so far. It needs `run` to be running."""
        await self._channel.flush()

    async def close(self) -> None:
        await self._producer.close()

    async def _live_workers(self) -> list[SplitWorker]:
        workers = (await read_snapshot(self._connection, [])).workers()
        return [SplitWorker(LayerRange(*info.layers), info) for info in workers if info.layers]

    async def _monitor_hops(self) -> None:
        """Fail the hops whose worker is gone, and resend overdue steps."""
        while True:
            await asyncio.sleep(_LIVENESS_POLL_SECONDS)
            # Noted first: a worker that accepts a session during the read may be too new to be in it.
            channels = {hop: hop.worker_channel for hop in self._hops.values()}
            if not channels:
                continue
            workers = await self._live_workers()
            live_channels = {worker.info.inbox for worker in workers}
            live_stages = {worker.layers.stage for worker in workers}
            for hop, channel in channels.items():
                alive = channel in live_channels if channel else hop.stage in live_stages
                if not alive:
                    hop.fail(SessionLost(f"the worker of {hop.stage} is gone"))
                hop.resend_if_overdue()

    def _receive(self, body: bytes) -> None:
        try:
            answer = decode(body, Answer)
        except PipelineError as error:
            log.warning("a message that is not an answer was dropped: %s", error)
            return
        if hop := self._hops.get(answer.session):
            hop.receive(answer)
