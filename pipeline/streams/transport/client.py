"""redis-py's commands over a small pool of our own connections, which time out only on silence.

redis-py's own connection times a whole command. It also cannot hand a reply to a callback, which saves a turn
of the event loop for each reply in split decode.
"""

import asyncio
import socket
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, cast

import hiredis
from redis import exceptions
from redis.asyncio import Connection, ConnectionPool, Redis, SSLConnection, UnixDomainSocketConnection
from redis.connection import DefaultParser

from pipeline.streams.transport.address import Address

_TICKS_PER_TIMEOUT = 10
# A proxy or a tunnel acknowledges bytes long before it has passed them on, which looks like silence. So a
# large command gets one more timeout for each 2 MiB, up to what such buffers hold.
_BYTES_PER_TIMEOUT = 2 << 20
_MAX_BUFFERED_BYTES = 16 << 20
_BYTES_ACKED = slice(120, 128)  # of Linux's `struct tcp_info`


Command = tuple[Any, ...]
Settings = Connection | UnixDomainSocketConnection

_POOL_SIZE = 8
_LARGE_COMMAND_BYTES = 1 << 16
_MAX_LARGE_COMMANDS = 3  # at once, so that a heartbeat always finds a connection


class SilenceTimer:
    """Calls `on_silence` if a reply is due, and no byte has moved in either direction for `timeout` seconds.

    It counts ticks, so that time in which this event loop was blocked does not count.
    """

    def __init__(
        self, transport: asyncio.Transport, timeout: float, on_silence: Callable[[Exception], None]
    ) -> None:
        self._transport = transport
        self._timeout = timeout
        self._on_silence = on_silence
        self._unanswered_bytes = 0
        self._silent_ticks = 0
        self._last_progress = (0, b"")
        self._next_tick: asyncio.TimerHandle | None = None

    def sent(self, size: int) -> None:
        """Note that a command of `size` bytes was written."""
        self._unanswered_bytes += size
        if not self._next_tick:
            self._schedule_tick()

    def received(self, *, all_answered: bool) -> None:
        """Note that bytes have arrived."""
        self._silent_ticks = 0
        if all_answered:
            self._unanswered_bytes = 0

    def stop(self) -> None:
        if self._next_tick:
            self._next_tick.cancel()

    def _schedule_tick(self) -> None:
        delay = self._timeout / _TICKS_PER_TIMEOUT
        self._next_tick = asyncio.get_running_loop().call_later(delay, self._tick)

    def _tick(self) -> None:
        self._next_tick = None
        if not self._unanswered_bytes:
            return
        progress = self._send_progress()
        self._silent_ticks = self._silent_ticks + 1 if progress == self._last_progress else 0
        self._last_progress = progress
        timeouts = 1 + min(self._unanswered_bytes, _MAX_BUFFERED_BYTES) / _BYTES_PER_TIMEOUT
        if self._silent_ticks >= round(timeouts * _TICKS_PER_TIMEOUT):
            self._on_silence(exceptions.TimeoutError(f"no answer in {timeouts * self._timeout:.3g} s"))
        else:
            self._schedule_tick()

    def _send_progress(self) -> tuple[int, bytes]:
        """Return a value that changes while bytes leave this process or, on Linux, the kernel's buffer."""
        acked = b""
        if sys.platform == "linux" and (sock := self._transport.get_extra_info("socket")):
            with suppress(OSError):  # a Unix socket
                acked = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)[_BYTES_ACKED]
        return self._transport.get_write_buffer_size(), acked


class RespConnection(asyncio.Protocol):
    """One socket to Redis, on which one task at a time may wait.

    The first error ends it: no callback runs after that, and `request` and `execute` raise it.
    """

    _transport: asyncio.Transport
    _silence: SilenceTimer

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._reader = hiredis.Reader(exceptions.InvalidResponse, DefaultParser.parse_error)
        self._callbacks: deque[Callable[[Any], None]] = deque()  # one for each reply that is due
        self._error: Exception | None = None
        self._request_done = asyncio.Event()

    @classmethod
    async def open(cls, settings: Settings, timeout: float) -> Self:
        """Connect and log in as the redis-py connection `settings` would."""
        connection = cls(timeout)
        try:
            async with asyncio.timeout(settings.socket_connect_timeout):
                await _open_socket(settings, connection)
        except TimeoutError:
            raise exceptions.TimeoutError("timed out while connecting") from None
        try:
            for command in _login_commands(settings):
                await connection.request(command)
        except BaseException:
            connection.close()
            raise
        return connection

    @property
    def is_idle(self) -> bool:
        """True if it is open, and no reply is due."""
        return not self._error and not self._callbacks

    def send(self, command: Command, on_reply: Callable[[Any], None]) -> None:
        """Send a command without waiting. `on_reply` is called with its reply."""
        self._write(hiredis.pack_command(command), lambda reply: on_reply(_checked(reply)))

    async def request(
        self, command: Command, next_command: Callable[[Any], Command | None] = lambda _: None
    ) -> None:
        """Send a command and wait for its reply.

        `next_command` is called with each reply. If it returns a command, that is sent and awaited too.
        """

        def on_reply(reply: Any) -> None:
            if following := next_command(reply):
                self.send(following, on_reply)
            else:
                self._request_done.set()

        if not self._error:
            self._request_done.clear()
            self.send(command, on_reply)
            await self._request_done.wait()
        if self._error:
            raise self._error

    async def execute(self, packed_command: bytes) -> Any:
        """Send a command and return its reply. An error reply is raised, but leaves the connection open."""
        replies = []

        def on_reply(reply: Any) -> None:
            replies.append(reply)
            self._request_done.set()

        if not self._error:
            self._request_done.clear()
            self._write(packed_command, on_reply)
            await self._request_done.wait()
        return _checked(replies[0] if replies else self._error)

    def close(self) -> None:
        self.connection_lost(exceptions.ConnectionError("the connection was closed"))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._silence = SilenceTimer(self._transport, self._timeout, self.connection_lost)

    def data_received(self, data: bytes) -> None:
        try:
            self._reader.feed(data)
            while (reply := self._reader.gets()) is not False:
                if not self._callbacks:  # such as the server's reason for closing
                    raise exceptions.ConnectionError(f"the server sent {reply!r:.200} unasked")
                self._callbacks.popleft()(reply)
        except Exception as error:
            self.connection_lost(error)
        self._silence.received(all_answered=not self._callbacks)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._error:
            self._error = exc or exceptions.ConnectionError("the server closed the connection")
            self._silence.stop()
            self._transport.abort()
            self._request_done.set()

    def _write(self, packed_command: bytes, callback: Callable[[Any], None]) -> None:
        if not self._error:
            self._callbacks.append(callback)
            self._transport.write(packed_command)
            self._silence.sent(len(packed_command))


async def _open_socket(settings: Settings, protocol: asyncio.Protocol) -> None:
    loop = asyncio.get_running_loop()
    if isinstance(settings, UnixDomainSocketConnection):
        await loop.create_unix_connection(lambda: protocol, settings.path)
        return
    tls = settings.ssl_context.get() if isinstance(settings, SSLConnection) else None
    transport, _ = await loop.create_connection(lambda: protocol, settings.host, settings.port, ssl=tls)
    if settings.socket_keepalive and (sock := transport.get_extra_info("socket")):
        with suppress(OSError):  # the server has closed it already, which the first command reports
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            options = cast(dict[int, int], settings.socket_keepalive_options)  # redis-py types it as object
            for option, value in options.items():
                sock.setsockopt(socket.IPPROTO_TCP, option, value)


def _checked(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise reply
    return reply


def _login_commands(settings: Settings) -> list[Command]:
    commands: list[Command] = []
    if settings.username:
        commands.append(("AUTH", settings.username, settings.password or ""))
    elif settings.password:
        commands.append(("AUTH", settings.password))
    if settings.client_name:
        commands.append(("CLIENT", "SETNAME", settings.client_name))
    if settings.db:
        commands.append(("SELECT", settings.db))
    return commands


class Client(Redis):
    """Sends each command at most once, on a connection that carries no other command meanwhile."""

    def __init__(self, address: Address) -> None:
        super().__init__(connection_pool=ConnectionPool(**address.options))
        self._address = address
        self._idle: list[RespConnection] = []
        self._busy: set[RespConnection] = set()
        self._pool_slots = asyncio.Semaphore(_POOL_SIZE)
        self._large_slots = asyncio.Semaphore(_MAX_LARGE_COMMANDS)

    async def execute_command(self, name: Any, *args: Any, **options: Any) -> Any:
        command = hiredis.pack_command((*name.split(), *args))
        if len(command) < _LARGE_COMMAND_BYTES:
            reply = await self._execute(command)
        else:
            async with self._large_slots:
                reply = await self._execute(command)
        options.pop("keys", None)  # for redis-py's cache
        parse = self.response_callbacks.get(name)
        return parse(reply, **options) if parse else reply

    async def open_resp_connection(self) -> RespConnection:
        """Open a connection outside the pool, which the caller closes."""
        settings = self.connection_pool.make_connection()
        if self._address.discovery:
            settings.host, settings.port = await self._address.find_master()
        return await RespConnection.open(settings, self._address.timeout)

    def disconnect_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def disconnect_all(self) -> None:
        self.disconnect_idle()
        for connection in self._busy:
            connection.close()
        await asyncio.sleep(0)  # the sockets close in the next turn of the event loop

    async def _execute(self, command: bytes) -> Any:
        async with self._pool_slots:
            connection = self._pop_idle() or await self.open_resp_connection()
            self._busy.add(connection)
            try:
                return await connection.execute(command)
            finally:
                self._busy.remove(connection)
                if connection.is_idle:
                    self._idle.append(connection)
                else:  # it has failed, or the caller was cancelled in mid-command
                    connection.close()

    def _pop_idle(self) -> RespConnection | None:
        """Return a pooled connection that the server has not closed."""
        while self._idle:
            connection = self._idle.pop()
            if connection.is_idle:
                return connection
        return None
