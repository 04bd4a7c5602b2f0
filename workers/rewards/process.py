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

from pipeline.protocol.codec import pack
from pipeline.protocol.errors import InvalidRequest
from pipeline.runtime.child import Child, python
from pipeline.runtime.tasks import first_of
from workers.rewards.activity import Activity
from workers.rewards.child import timeout_message
from workers.rewards.function import Columns, Traits
from workers.rewards.source import Grade
from workers.user_code import without_secrets
from workers.user_link import POLL_SECONDS, Link, exit_message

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
        self._what = f"the reward {name!r}"
        self._timeout = timeout
        self._digest = digest
        ours, child_socket = socket.socketpair()
        self._link = Link(ours, blocking=False)
        with child_socket, tempfile.TemporaryFile() as record:
            record.truncate(Activity.SIZE)
            self._activity = Activity(record.fileno())
            fds = child_socket.fileno(), record.fileno()
            command = python("workers.rewards.child", name, timeout, *fds)
            self._child = Child(command, without_secrets(), pass_fds=fds)
        self._kill = weakref.finalize(self, _kill, self._child, ours)
        self._traits: Traits | None = None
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
        self._traits = Traits(**self._link.wait_until_loaded(self._what, lambda: self._child.status))
        return self._traits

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

    async def _load(self) -> Traits:
        while not (first := self._link.poll_loaded(self._what, self._child.status)):
            await asyncio.sleep(POLL_SECONDS)
        if first["digest"] != self._digest:
            raise InvalidRequest(f"the code of {self._what} has changed; undo that, or restart the workers")
        return Traits(**first)

    async def _serve(self) -> None:
        """Move requests and replies until the process ends or is stuck, and then end its calls."""
        try:
            self._traits = self._traits or await self._load()
            self._busy_since = time.monotonic()
            message = await first_of(self._send(), self._receive(), self._watch())
            self._child.kill()
            for call, reply in self._link:
                self._take_reply(call, reply)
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
        while True:
            await self._link.send_async(await self._requests.get())

    async def _receive(self) -> None:
        async for call, reply in self._link:
            self._take_reply(call, reply)
            self._check_memory()
        await asyncio.Future()  # `_watch` says how the process ended

    async def _watch(self) -> str:
        """Return what happened, once the process has ended or has been stuck for the timeout."""
        while (status := self._child.status) is None:
            _, since = self._activity.read()
            if (
                self._calls
                and time.monotonic() - max(since, self._busy_since) > self._timeout + _STUCK_MARGIN
            ):
                return timeout_message(self._timeout)
            await asyncio.sleep(POLL_SECONDS)
            await self._is_busy.wait()
        return exit_message(status)

    def _take_reply(self, call: int, reply: Any) -> None:
        if call in self._calls:
            is_error = isinstance(reply, dict)
            self._end_call(call, CallError(**reply) if is_error else [Grade(**fields) for fields in reply])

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


def _kill(child: Child, sock: socket.socket) -> None:
    child.kill()
    sock.close()
