"""The link between a worker and a process that runs a user's code: msgpack over a socket pair.

The process first loads the code, and sends a map: what the worker must know of it, or the `problem`.
"""

import asyncio
import signal
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pipeline.protocol.codec import pack, unpacker
from pipeline.protocol.errors import InvalidRequest
from workers.user_code import describe

POLL_SECONDS = 0.02
_LOAD_SECONDS = 300
_READ_BYTES = 1 << 18


class Link:
    """One end of the socket pair. The worker's does not block, and the process's does."""

    def __init__(self, sock: socket.socket, *, blocking: bool) -> None:
        sock.setblocking(blocking)
        sock.set_inheritable(False)
        self.socket = sock
        self._messages = unpacker()
        self._send_lock = threading.Lock()

    def send(self, message: Any) -> None:
        """Send a message from any thread of the process."""
        with self._send_lock:
            self.socket.sendall(pack(message))

    async def send_async(self, packed: bytes) -> None:
        """Send a message from one task of the worker. If the process has ended, its status says so."""
        with suppress(OSError):
            await asyncio.get_running_loop().sock_sendall(self.socket, packed)

    def __iter__(self) -> Iterator[Any]:
        """Yield messages until the other end closes, or if this end does not block, until none is here."""
        yield from self._messages
        with suppress(OSError):
            while data := self.socket.recv(_READ_BYTES):
                self._messages.feed(data)
                yield from self._messages

    async def __aiter__(self) -> AsyncIterator[Any]:
        with suppress(OSError):
            while data := await asyncio.get_running_loop().sock_recv(self.socket, _READ_BYTES):
                self._messages.feed(data)
                for message in self._messages:
                    yield message

    def poll_loaded(self, what: str, status: int | None) -> dict[str, Any] | None:
        """Return the process's first message, if it is here. Raises `InvalidRequest` if it cannot load."""
        first = next(iter(self), None)
        if first is None and status is not None:
            is_late = status == -signal.SIGALRM
            first = {"problem": f"it took {_LOAD_SECONDS} s" if is_late else exit_message(status)}
        if first and "problem" in first:
            raise InvalidRequest(f"cannot load {what}: {first['problem']}")
        return first

    def wait_until_loaded(self, what: str, status: Callable[[], int | None]) -> dict[str, Any]:
        while not (first := self.poll_loaded(what, status())):
            time.sleep(POLL_SECONDS)
        return first

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Limit the time in which the process loads the user's code. If that fails, say why and exit."""
        signal.alarm(_LOAD_SECONDS)
        try:
            yield
        except BaseException as error:
            self.send({"problem": str(error) if isinstance(error, InvalidRequest) else describe(error)})
            sys.exit()
        signal.alarm(0)


def exit_message(status: int) -> str:
    return f"its process ended with status {status}"
