"""The program of a reward process, which records the call that it runs, so that a hang is charged to it.

The process first sends the function's traits. A request is `[call, arguments]`, or `[call, None]` to cancel.
A reply is `[call, grades]`, or `[call, fields of CallError]` if it failed.
"""

import asyncio
import contextvars
import inspect
import mmap
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import asdict
from typing import Any

from pipeline.protocol.codec import pack, unpacker
from pipeline.protocol.errors import is_outage
from workers.rewards.function import RewardFunction
from workers.rewards.grades import CallLog
from workers.rewards.images import Arguments, HeldFiles, with_images
from workers.usercode import Link, describe

NO_CALL = 0
CURRENT_CALL = ContextVar("CURRENT_CALL", default=NO_CALL)  # the tasks that a call starts inherit it

_RECORD = struct.Struct("qd")

_Reply = list[dict[str, Any]] | dict[str, Any]
_TICK_SECONDS = 0.05


class Activity:
    """A record in shared memory. The worker can read it when the process is stuck or dead."""

    SIZE = _RECORD.size

    def __init__(self, fd: int) -> None:
        self._memory = mmap.mmap(fd, self.SIZE)

    def write(self, call: int) -> None:
        self._memory[:] = _RECORD.pack(call, time.monotonic())

    def read(self) -> tuple[int, float]:
        """Return the call that the process turned to last, and when, by `time.monotonic`."""
        call, since = _RECORD.unpack(self._memory[:])
        return call, since


class RecordingLoop(asyncio.SelectorEventLoop):
    """An event loop that records whose task it runs, and for how long each call has kept it busy."""

    def __init__(self, activity: Activity) -> None:
        super().__init__()
        self.busy_seconds = 0.0
        self.busy_seconds_by_call: dict[int, float] = {}  # of the calls that someone has entered here
        self._activity = activity

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        """Schedule a callback. Every step of a task comes through here."""
        return super().call_soon(self._run_recorded, callback, args, context=context)

    def _run_recorded(self, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        call = CURRENT_CALL.get()
        self._activity.write(call)
        began = time.monotonic()
        try:
            callback(*args)
        finally:
            seconds = time.monotonic() - began
            self.busy_seconds += seconds
            if call in self.busy_seconds_by_call:
                self.busy_seconds_by_call[call] += seconds
        self._activity.write(NO_CALL)  # not after `sys.exit`, which ends the process


def timeout_message(timeout: float) -> str:
    return f"it gave no answer in {timeout:g} s"


def _failure(error: BaseException) -> _Reply:
    return {"message": describe(error), "is_outage": is_outage(error)}


def _serve_plain(function: RewardFunction, worker: Link, activity: Activity) -> None:
    """Answer one call at a time. The function has the main thread and no running loop, as in a script."""
    runner = asyncio.Runner()  # for a plain wrapper around an async function; its calls may share a client
    held = HeldFiles()
    for call, sent in worker:
        activity.write(call)
        arguments = held.complete(Arguments(*sent))
        log = CallLog()
        reply: _Reply
        try:
            columns = with_images(arguments, function.traits.image_columns)
            result = function.start(columns, log)
            if inspect.iscoroutine(result):
                result = runner.run(result)
            reply = [asdict(grade) for grade in function.read(result, columns, log)]
        except BaseException as error:
            reply = _failure(error)
        worker.send([call, reply])


class _AsyncServer:
    """Runs all calls of an async function at once, on one event loop."""

    def __init__(self, function: RewardFunction, loop: RecordingLoop, timeout: float) -> None:
        self._function = function
        self._loop = loop
        self._timeout = timeout
        self._calls: dict[int, asyncio.Task[None]] = {}

    async def serve(self, sock: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=sock)  # many calls write, so it needs a buffer
        requests = unpacker()
        held = HeldFiles()
        self._tick()
        while data := await reader.read(1 << 20):
            requests.feed(data)
            for call, sent in requests:
                if sent is not None:
                    arguments = held.complete(Arguments(*sent))
                    self._calls[call] = asyncio.create_task(self._answer(call, arguments, writer))
                    self._calls[call].add_done_callback(lambda _, call=call: self._calls.pop(call))  # type: ignore[misc]
                elif call in self._calls:
                    self._calls[call].cancel()

    def _tick(self) -> None:
        """Keep the activity record fresh while every call waits."""
        self._loop.call_later(_TICK_SECONDS, self._loop.call_soon, self._tick)

    async def _answer(self, call: int, arguments: Arguments, writer: asyncio.StreamWriter) -> None:
        context = contextvars.copy_context()
        context.run(CURRENT_CALL.set, call)
        task = asyncio.create_task(self._call(arguments), context=context)
        self._loop.busy_seconds_by_call[call] = 0.0
        try:
            began = self._clock(call)
            while not task.done() and (left := self._timeout - (self._clock(call) - began)) > 0:
                await asyncio.wait([task], timeout=left)
            reply = task.result() if task.done() else {"message": timeout_message(self._timeout)}
            writer.write(pack([call, reply]))
        finally:
            task.cancel()
            del self._loop.busy_seconds_by_call[call]

    def _clock(self, call: int) -> float:
        """Return the time for a call's timeout. It stands still while other calls keep the loop busy."""
        return time.monotonic() - self._loop.busy_seconds + self._loop.busy_seconds_by_call[call]

    async def _call(self, arguments: Arguments) -> _Reply:
        log = CallLog()
        try:
            columns = with_images(arguments, self._function.traits.image_columns)
            result = await self._function.start(columns, log)
            return [asdict(grade) for grade in self._function.read(result, columns, log)]
        except BaseException as error:
            return _failure(error)


def _main(name: str, timeout: float, sock: socket.socket, activity: Activity) -> None:
    worker = Link(sock, blocking=True)
    with worker.loading():
        function = RewardFunction(name, timeout)
    worker.send(asdict(function.traits))
    if function.traits.is_async:
        loop = RecordingLoop(activity)
        loop.run_until_complete(_AsyncServer(function, loop, timeout).serve(sock))
    else:
        _serve_plain(function, worker, activity)


if __name__ == "__main__":
    name, timeout, socket_fd, activity_fd = sys.argv[1:]
    with suppress(ConnectionError):  # the worker was killed
        _main(name, float(timeout), socket.socket(fileno=int(socket_fd)), Activity(int(activity_fd)))
