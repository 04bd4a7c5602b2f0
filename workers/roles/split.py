"""The split role: serves a range of a model's layers to split-decode clients."""

from pipeline.protocol.errors import InvalidRequest, Requeue
from pipeline.protocol.status import WorkerInfo
from pipeline.serving.role import JobContext, Role
from pipeline.streams.transport.connection import Connection
from workers.engine.model_runner import ModelRunner
from workers.engine.samples import refuse_processors
from workers.split.batcher import KVReservations
from workers.split.link import LayerRange
from workers.split.messages import Open
from workers.split.server import Server
from workers.validation import check_length


class Split(Role[Open]):
    """Admits sessions, and hands them to a `Server`.

    A session is a job that the worker holds for as long as it lasts, so leases and draining apply to it.
    It is ended after `timeout` seconds without a step.
    """

    job_type = Open

    def __init__(
        self, runner: ModelRunner, connection: Connection, max_sessions: int = 256, timeout: float = 300.0
    ) -> None:
        layers = LayerRange(runner.model.layers.start, runner.model.layers.stop)
        self.stage = layers.stage
        self._model = runner.model
        self._max_sessions = max_sessions
        self._server = Server(runner, connection.url, connection.run, session_timeout=timeout)
        # Kept outside the server, so that a long model step cannot delay requeueing a session.
        self._reservations = KVReservations(runner.num_blocks, runner.block_size, runner.num_state_slots)
        self._cache_full = False  # a session did not fit, and none has ended since
        self._info = runner.report()
        self._info.layers = layers.start, layers.stop
        self._info.hidden_dtype = self._info.dtype  # the workers of one range must agree on it

    def free_slots(self, held: int) -> int:
        """Return 1 at most, because the next session's length decides whether another fits."""
        return int(held < self._max_sessions and not self._cache_full)

    async def handle(self, job: Open, context: JobContext) -> Open:
        """Reserve a session's KV cache and serve it to its end. Requeue it if the cache is too full now."""
        self._check_model(job)
        refuse_processors(job.sampling, "split decode")
        check_length(self._model.max_model_len, job.length, 0)
        if not self._reservations.can_reserve(job.length):
            self._cache_full = True
            raise Requeue
        with self._reservations.reserve(job.length) as reservation:
            try:
                await self._server.serve(job, reservation)
            finally:
                self._cache_full = False
        return job

    async def run(self) -> None:
        await self._server.run()

    def report(self) -> WorkerInfo:
        return self._info | self._server.report() | WorkerInfo(cache=self._reservations.usage)

    def _check_model(self, job: Open) -> None:
        serves = f"{self.stage} serves {self._model.name} in {self._info.dtype}"
        if job.fingerprint != self._info.fingerprint:
            raise InvalidRequest(f"{serves}: another fingerprint")
        if job.dtype != self._info.dtype:
            raise InvalidRequest(f"{serves}: another dtype")
