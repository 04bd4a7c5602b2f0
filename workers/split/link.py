"""A client's link to the split workers, which all of its sessions share."""

import asyncio
import logging
import uuid
from typing import NamedTuple

from pipeline.client.no_workers import NoWorkersTimer
from pipeline.client.producer import Producer, QueueLimits
from pipeline.protocol.codec import decode
from pipeline.protocol.errors import InvalidRequest, PipelineError, SessionLost
from pipeline.protocol.samples import Sampling
from pipeline.runtime.tasks import first_of
from pipeline.streams.channel import Channel
from pipeline.streams.connection import Connection
from pipeline.streams.status import read_snapshot
from workers.split.hop import Hop
from workers.split.messages import Answer, Open
from workers.split.route import LayerRange, ModelIdentity, SplitWorker, find_route

log = logging.getLogger(__name__)

_LIVENESS_POLL_SECONDS = 0.5
_ROUTE_POLL_SECONDS = 0.25
_REPLY_TTL = 20  # seconds; workers drop the sessions of a client that has been gone for this long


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
        timer = NoWorkersTimer(self._connection.run, self._worker_timeout)
        while True:
            workers = await self._live_workers()
            try:
                return find_route(workers, self._model, self._layers)
            except InvalidRequest:
                if workers and not wait_if_incomplete:
                    raise
            for error in timer.overdue({"route": "split"}).values():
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
