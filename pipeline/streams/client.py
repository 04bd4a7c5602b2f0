"""redis-py's commands and connections, joined directly. Its own pool costs more than Redis does."""

import asyncio
from typing import Any

import hiredis
from redis import exceptions
from redis.asyncio import ConnectionPool, Redis

_POOL_SIZE = 8


class Client(Redis):
    """It never sends a command twice. A connection that is interrupted in mid-command closes itself."""

    def __init__(self, socket_timeout: float, **options: Any) -> None:
        super().__init__(connection_pool=ConnectionPool(**options, socket_timeout=None))
        self._timeout = socket_timeout
        self._all: list[Any] = []
        self._idle: list[Any] = []
        self._places = asyncio.Semaphore(_POOL_SIZE)

    async def execute_command(self, name: Any, *args: Any, **options: Any) -> Any:
        async with self._places:
            if not self._idle:
                self._all.append(self.connection_pool.make_connection())
                self._idle.append(self._all[-1])
            wire = self._idle.pop()
            try:
                async with asyncio.timeout(self._timeout):
                    if wire.is_connected and await _hung_up(wire):
                        await wire.disconnect(nowait=True)
                    await wire.send_packed_command(hiredis.pack_command((*name.split(), *args)))
                    return await self.parse_response(wire, name, **options)
            except TimeoutError:
                await wire.disconnect(nowait=True)
                raise exceptions.TimeoutError(f"no answer in {self._timeout:g} s") from None
            finally:
                self._idle.append(wire)

    async def hang_up(self, busy_too: bool = False) -> None:
        for wire in list(self._all):
            if busy_too or wire in self._idle:
                await wire.disconnect(nowait=True)


async def _hung_up(wire: Any) -> bool:
    try:
        return await wire.can_read()
    except exceptions.ConnectionError:
        return True
