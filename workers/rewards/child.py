"""The program of a reward process. It talks to its worker over a `Link`.

It first sends the function's traits. A request is `[call, columns]`, or
`[call, None]` to cancel. A reply is `[call, grades]`, or `[call, fields of CallError]` if it failed.
"""

import asyncio
import contextvars
import inspect
import socket
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from pipeline.protocol.codec import pack, unpacker
from pipeline.protocol.errors import is_outage
from workers.rewards.activity import CURRENT_CALL, Activity, RecordingLoop
from workers.rewards.function import Columns, RewardFunction
from workers.rewards.results import CallLog
from workers.user_code import describe
from workers.user_link import Link

_Reply = list[dict[str, Any]] | dict[str, Any]
_TICK_SECONDS = 0.05


def timeout_message(timeout: float) -> str:
    return f"it gave no answer in {timeout:g} s"


def _failure(error: BaseException) -> _Reply:
    return {"message": describe(error), "is_outage": is_outage(error)}


def _serve_plain(function: RewardFunction, worker: Link, activity: Activity) -> None:
    """Answer one call at a time. The function has the main thread and no running loop, as in a script."""
    runner = asyncio.Runner()  # for a plain wrapper around an async function; its calls may share a client
    for call, columns in worker:
        activity.write(call)
        log = CallLog()
        reply: _Reply
        try:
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
        self._tick()
        while data := await reader.read(1 << 20):
            requests.feed(data)
            for call, columns in requests:
                if columns is not None:
                    self._calls[call] = asyncio.create_task(self._answer(call, columns, writer))
                    self._calls[call].add_done_callback(lambda _, call=call: self._calls.pop(call))  # type: ignore[misc]
                elif call in self._calls:
                    self._calls[call].cancel()

    def _tick(self) -> None:
        """Keep the activity record fresh while every call waits."""
        self._loop.call_later(_TICK_SECONDS, self._loop.call_soon, self._tick)

    async def _answer(self, call: int, columns: Columns, writer: asyncio.StreamWriter) -> None:
        context = contextvars.copy_context()
        context.run(CURRENT_CALL.set, call)
        task = asyncio.create_task(self._call(columns), context=context)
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

    async def _call(self, columns: Columns) -> _Reply:
        log = CallLog()
        try:
            result = await self._function.start(columns, log)
            return [asdict(grade) for grade in self._function.read(result, columns, log)]
        except BaseException as error:
            return _failure(error)


def _main(name: str, timeout: float, sock: socket.socket, activity: Activity) -> None:
    worker = Link(sock, blocking=True)
    with worker.loading():
        function = RewardFunction(name)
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
