"""The worker's side of one reward process. Only a process can be killed when a function hangs."""

import asyncio
import socket
import tempfile
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from pipeline.protocol.codec import pack, unpacker
from pipeline.protocol.errors import InvalidRequest
from pipeline.runtime.child import Child, python
from pipeline.runtime.tasks import first_of
from workers.rewards.activity import Activity
from workers.rewards.child import timeout_message
from workers.rewards.function import Columns, Traits
from workers.rewards.source import Grade
from workers.user_code import without_secrets

_START_TIMEOUT = 300  # seconds for a process to import the function
_POLL_SECONDS = 0.02
_STUCK_MARGIN = 0.2  # seconds beyond the timeout, for the gaps between an idle loop's records
_MAX_GROWTH = 512 << 20  # bytes of memory since the first reply


@dataclass(frozen=True)
class CallError:
    """Why a call gave no grades."""

    message: str
    ended_process: bool = False
    is_outage: bool = False


@dataclass(frozen=True)
class Interrupted:
    """The process ended while it was not running this call."""

    cause_is_known: bool  # another call was running, and got the error
    message: str


Outcome = list[Grade] | CallError | Interrupted


class RewardProcess:
    """One child process and the calls that it holds."""

    def __init__(self, name: str, timeout: float, digest: str | None = None) -> None:
        """`digest` is that of the code which the worker started with."""
        self.takes_calls = True
        self._name = name
        self._timeout = timeout
        self._digest = digest
        self._socket, child_socket = socket.socketpair()
        self._socket.setblocking(False)
        with child_socket, tempfile.TemporaryFile() as record:
            record.truncate(Activity.SIZE)
            self._activity = Activity(record.fileno())
            fds = child_socket.fileno(), record.fileno()
            command = python("workers.rewards.child", name, timeout, *fds)
            self._child = Child(command, without_secrets(), pass_fds=fds)
        self._kill = weakref.finalize(self, _kill, self._child, self._socket)
        self._started_at = time.monotonic()
        self._traits: Traits | None = None
        self._replies = unpacker()
        self._requests: asyncio.Queue[bytes] = asyncio.Queue()
        self._calls: dict[int, asyncio.Future[Outcome]] = {}
        self._last_call = 0
        self._busy_since = 0.0
        self._is_busy = asyncio.Event()
        self._first_memory: int | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def num_calls(self) -> int:
        return len(self._calls)

    def wait_for_traits(self) -> Traits:
        """Block until the function is loaded. Raises `InvalidRequest` if it cannot be."""
        while not (traits := self._poll_traits()):
            time.sleep(_POLL_SECONDS)
        return traits

    def call(self, columns: Columns) -> asyncio.Future[Outcome]:
        """Start a call, and return its future outcome."""
        self._task = self._task or asyncio.create_task(self._serve())
        if not self._calls:
            self._busy_since = time.monotonic()
            self._is_busy.set()
        call = self._last_call = self._last_call + 1
        self._requests.put_nowait(pack([call, columns]))
        outcome = self._calls[call] = asyncio.get_running_loop().create_future()
        return outcome

    def cancel(self, outcome: asyncio.Future[Outcome]) -> None:
        """Give up a call: an async function is cancelled, and the process of a plain one is killed."""
        for call in [call for call, future in self._calls.items() if future is outcome]:
            self._end_call(call)
            if self._traits and self._traits.is_async:
                self._requests.put_nowait(pack([call, None]))
            elif not self._calls:
                self.close()

    def close(self) -> None:
        self.takes_calls = False
        if self._task:
            self._task.cancel()  # it closes the socket once the loop has let go of it
        self._child.kill()

    def _poll_traits(self) -> Traits | None:
        status = self._child.status
        with suppress(BlockingIOError):
            self._replies.feed(self._socket.recv(1 << 16))
        for first in self._replies:
            if isinstance(first, str):
                raise InvalidRequest(first)
            self._traits = Traits(**first)
            if self._digest not in (None, self._traits.digest):
                raise InvalidRequest(
                    f"the code of {self._name!r} has changed; undo that, or restart the workers"
                )
            return self._traits
        if status is not None:
            raise InvalidRequest(f"cannot load the reward {self._name!r}: {_exit_message(status)}")
        if time.monotonic() - self._started_at > _START_TIMEOUT:
            raise InvalidRequest(f"cannot load the reward {self._name!r} in {_START_TIMEOUT} s")
        return None

    async def _serve(self) -> None:
        """Move requests and replies until the process ends or is stuck, and then end its calls."""
        try:
            while not (self._traits or self._poll_traits()):
                await asyncio.sleep(_POLL_SECONDS)
            self._busy_since = time.monotonic()
            message = await first_of(self._send(), self._receive(), self._watch())
            self._child.kill()
            with suppress(OSError):
                while data := self._socket.recv(1 << 20):
                    self._take_replies(data)
            active_call, _ = self._activity.read()
            interrupted = Interrupted(cause_is_known=active_call in self._calls, message=message)
            for call in list(self._calls):
                self._end_call(
                    call, CallError(message, ended_process=True) if call == active_call else interrupted
                )
        except Exception as error:  # the function no longer loads, or it has written to the socket
            for call in list(self._calls):
                self._end_call(call, CallError(str(error), is_outage=isinstance(error, InvalidRequest)))
        finally:
            self.takes_calls = False
            self._kill()

    async def _send(self) -> None:
        with suppress(OSError):
            while True:
                await asyncio.get_running_loop().sock_sendall(self._socket, await self._requests.get())
        await asyncio.Future()  # `_watch` says how the process ended

    async def _receive(self) -> None:
        with suppress(OSError):
            while data := await asyncio.get_running_loop().sock_recv(self._socket, 1 << 20):
                self._take_replies(data)
                self._check_memory()
        await asyncio.Future()

    async def _watch(self) -> str:
        """Return what happened, once the process has ended or has been stuck for the timeout."""
        while (status := self._child.status) is None:
            _, since = self._activity.read()
            if (
                self._calls
                and time.monotonic() - max(since, self._busy_since) > self._timeout + _STUCK_MARGIN
            ):
                return timeout_message(self._timeout)
            await asyncio.sleep(_POLL_SECONDS)
            await self._is_busy.wait()
        return _exit_message(status)

    def _take_replies(self, data: bytes) -> None:
        self._replies.feed(data)
        for call, reply in self._replies:
            if call in self._calls:
                self._end_call(call, _outcome(reply))

    def _end_call(self, call: int, outcome: Outcome | None = None) -> None:
        future = self._calls.pop(call)
        if outcome is not None and not future.done():
            future.set_result(outcome)
        if not self._calls:
            self._is_busy.clear()

    def _check_memory(self) -> None:
        """Take no more calls if the process has grown too much. The pool closes it after its last one."""
        with suppress(psutil.NoSuchProcess):
            memory = psutil.Process(self._child.pid).memory_info().rss
            self._first_memory = self._first_memory or memory
            if memory - self._first_memory > _MAX_GROWTH:
                self.takes_calls = False


def _outcome(reply: Any) -> Outcome:
    return CallError(**reply) if isinstance(reply, dict) else [Grade(**fields) for fields in reply]


def _exit_message(status: int) -> str:
    return f"its process ended with status {status}"


def _kill(child: Child, sock: socket.socket) -> None:
    child.kill()
    sock.close()
