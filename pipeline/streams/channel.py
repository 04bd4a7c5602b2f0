"""Direct messages between two processes, with no lease and no ledger. One may be lost, or arrive twice.

Each token of split decode waits for two messages. So a channel has connections of its own, and passes
messages through callbacks with no task in between.
"""

import asyncio
import time
import uuid
from collections.abc import Callable
from typing import Any

from pipeline.streams.transport.client import Command, RespConnection
from pipeline.streams.transport.connection import Connection, bounded, load_script

_SEND = load_script("send")
_TTL_MS = 60_000
_READ_SECONDS = 1.0
_START = b"0"  # the stream id before every entry


class Channel:
    """Receives the messages sent to `name`, and sends messages to other channels, while `run` runs."""

    def __init__(self, connection: Connection) -> None:
        self.name = uuid.uuid4().hex
        self._connection = connection
        self._key = f"{connection.prefix}inbox:{self.name}"
        self._reading: RespConnection | None = None
        self._writing: RespConnection | None = None
        self._unsent: list[tuple[str, bytes]] = []  # channel and body, until Redis has them
        self._in_flight = 0  # how many of those have been written to the socket
        self._all_sent = asyncio.Event()
        self._last_read = _START

    def post(self, channel: str, body: bytes) -> None:
        """Queue a message. Those posted in one turn of the event loop arrive together."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._send_batch)
        self._unsent.append((channel, body))

    async def flush(self) -> None:
        """Wait until Redis has every message that was posted."""
        if self._unsent:
            self._all_sent.clear()
            self._send_batch()
            await self._all_sent.wait()

    async def run(self, receive: Callable[[bytes], None]) -> None:
        """Call `receive` with each message that arrives, until cancelled. Reconnects after an outage."""
        try:
            while True:
                await self._connection.retry(lambda: self._read_and_trim(receive))
        finally:
            self._disconnect()

    async def _read_and_trim(self, receive: Callable[[bytes], None]) -> None:
        """Read messages for about a second, and then delete them from Redis."""
        deadline = time.monotonic() + _READ_SECONDS

        def on_read(reply: Any) -> Command | None:
            for entry, (_, body) in reply[0][1] if reply else []:
                self._last_read = entry
                receive(body)
            return self._read_command(deadline) if time.monotonic() < deadline else None

        redis = self._connection.redis
        try:
            if not self._reading or not self._writing:
                await redis.script_load(_SEND.source)
                self._reading = await redis.open_resp_connection()
                self._writing = await redis.open_resp_connection()
                self._send_batch()
            await self._reading.request(self._read_command(deadline), on_read)
            await self._writing.request(self._send_command())
        except Exception:
            self._disconnect()
            raise
        self._last_read = _START  # because after a failover, the new server's clock may give smaller ids

    def _read_command(self, deadline: float) -> Command:
        block_ms = max(1, round(1000 * (deadline - time.monotonic())))
        return "XREAD", "COUNT", 1024, "BLOCK", block_ms, "STREAMS", self._key, self._last_read

    def _send_command(self, *messages: str | bytes) -> Command:
        """Return the call of `send.lua`. With no messages, it only deletes what this channel has read."""
        prefix = self._connection.prefix
        return "EVALSHA", _SEND.sha, 1, prefix, self.name, self._last_read, _TTL_MS, *messages

    def _send_batch(self) -> None:
        """Send the oldest unsent messages, unless a batch is in flight already."""
        if self._in_flight or not self._writing or not self._unsent:
            return
        batch = next(bounded(self._unsent))
        self._in_flight = len(batch)
        arguments = [field for message in batch for field in message]
        self._writing.send(self._send_command(*arguments), self._on_batch_sent)

    def _on_batch_sent(self, _: Any) -> None:
        del self._unsent[: self._in_flight]
        self._in_flight = 0
        if self._unsent:
            self._send_batch()
        else:
            self._all_sent.set()

    def _disconnect(self) -> None:
        """Close both connections. A batch that was in flight is sent again on the next ones."""
        for connection in (self._reading, self._writing):
            if connection:
                connection.close()
        self._reading = None
        self._writing = None
        self._in_flight = 0
