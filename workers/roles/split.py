"""Serves a range of layers. A session is a job, held while it lives, so leases and draining apply."""

from typing import Any

from pipeline.protocol.errors import InvalidRequest
from pipeline.serving.role import NotHere, Role
from pipeline.streams.connection import Connection
from workers.engine.checks import check_length
from workers.engine.device import Device
from workers.engine.host import Host
from workers.split.messages import Open
from workers.split.seats import Seats
from workers.split.server import Server


class Split(Role[Open]):
    job_type = Open

    def __init__(
        self, device: Device, connection: Connection, max_sessions: int = 256, timeout: float = 300.0
    ) -> None:
        self._model, self._host, self._max_sessions = device.model, Host(device), max_sessions
        self._server = Server(device, connection.url, connection.run, timeout)
        self._seats, self._full = Seats(self._model.store), False  # here, so that no step delays a refusal
        self.stage = f"split:{self._model.layers.start}:{self._model.layers.stop}"
        self._facts = device.report()
        self._facts["hidden_dtype"] = self._facts["dtype"]  # which the workers of one range must share

    def room(self, held: int) -> int:
        return int(held < self._max_sessions and not self._full)

    async def handle(self, job: Open) -> Open:
        for name in ("fingerprint", "dtype"):
            if getattr(job, name) != self._facts[name]:
                raise InvalidRequest(
                    f"{self.stage} serves {self._model.name} in {self._facts['dtype']}: another {name}"
                )
        check_length(self._model.context, job.length, 0)
        if not self._seats.fits(job.length):
            self._full = True
            raise NotHere
        with self._seats.reserve(job.length) as seat:
            try:
                await self._host.call(self._server.hold(job, seat))
            finally:
                self._full = False
        return job

    async def run(self) -> None:
        await self._host.run(self._server.run())

    def report(self) -> dict[str, Any]:
        pages = self._seats.pages
        return {**self._facts, **self._server.report(), "cache": 1 - pages.free / pages.count}
