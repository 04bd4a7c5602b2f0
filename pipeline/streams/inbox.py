"""Letters between two processes, with no lease and no ledger. One may be lost, or come twice."""

import asyncio
import time
import uuid
from collections.abc import Callable

from pipeline.protocol.tasks import first_of
from pipeline.streams.connection import Connection

_LIFETIME_MS = 60_000
_BATCH_BYTES = 16 << 20


class Inbox:
    def __init__(self, connection: Connection) -> None:
        self.name = uuid.uuid4().hex
        self._connection, self._key = connection, f"{connection.prefix}inbox:{self.name}"
        self._letters: asyncio.Queue[tuple[str, bytes]] = asyncio.Queue()
        self._read_to = b"0"

    def post(self, inbox: str, body: bytes) -> None:
        """Letters that are posted together arrive together."""
        self._letters.put_nowait((inbox, body))

    async def run(self, receive: Callable[[bytes], None]) -> None:
        await first_of(self._send(), self._receive(receive))

    async def flush(self) -> None:
        await self._letters.join()

    async def _send(self) -> None:
        while True:
            letters = [await self._letters.get()]
            size = len(letters[0][1])
            while size < _BATCH_BYTES and not self._letters.empty():
                letters.append(self._letters.get_nowait())
                size += len(letters[-1][1])
            flat = [field for letter in letters for field in letter]
            await self._connection.call("post", self.name, self._read_to, _LIFETIME_MS, *flat)
            for _ in letters:
                self._letters.task_done()

    async def _receive(self, receive: Callable[[bytes], None]) -> None:
        redis, tidy_at = self._connection.redis, 0.0
        while True:
            found = await self._connection.retry(lambda: redis.xread({self._key: self._read_to}, 1024, 1000))
            for self._read_to, entry in found[0][1] if found else []:
                receive(entry.get(b"body", b""))
            if self._read_to != b"0" and (not found or time.monotonic() > tidy_at):
                # From the start again, since a new server's clock may give smaller ids.
                await self._connection.call("post", self.name, self._read_to, _LIFETIME_MS)
                tidy_at = time.monotonic() + 1
                self._read_to = b"0"


async def deliver(connection: Connection, inbox: str, body: bytes) -> None:
    """One letter, from a sender with no inbox of its own."""
    await connection.call("post", "", 0, _LIFETIME_MS, inbox, body)
