"""Runs chat templates in child processes, with limits on their time, their memory and their output.

Jinja's sandbox has no such limits, and a thread cannot be stopped in the middle of `9 ** 9 ** 9`.
"""

import marshal
import os
import queue
import resource
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.protocol.errors import InvalidRequest, WorkerError
from pipeline.runtime.child import python

_CPU_SECONDS = 10.0  # of processor time, so that a busy host fails no job
_MEMORY_BYTES = 2 << 30
_ADDED_CHARS = 16 << 20  # an output may have so many characters, beyond a multiple of the input
_GROWTH = 8  # as when a template writes a text as JSON, with an escape for each character
_PROCESSES = 2  # the second starts only when the first is busy


class TemplateFailed(Exception):
    """The template raised an error."""


class TemplateOverLimit(InvalidRequest):
    """The template passed a limit."""


def run_template(template: str, messages: list[dict[str, Any]], /, **keywords: Any) -> str:
    """Return a chat's text, by transformers' `render_jinja_template`. It blocks, and any thread may call."""
    # Version 2 gives equal values equal bytes. Unlike msgpack, marshal takes integers of any size.
    request = marshal.dumps((_CPU_SECONDS, template, messages, keywords), 2)
    process = _idle.get()
    try:
        return process.render(request)
    finally:
        _idle.put(process)


class _Process:
    """One child process, which starts at the first request and again after it has ended.

    It ends when its socket closes. It is no `Child`, whose watcher would hold that socket open after a crash.
    """

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def render(self, request: bytes) -> str:
        if reason := _over_limit.get(hash(request)):
            raise TemplateOverLimit(reason)
        if self._running and self._running[0].poll() is not None:
            self._stop()
        _, connection = self._running = self._running or self._start()
        try:
            connection.send_bytes(request)
            kind, text = marshal.loads(connection.recv_bytes())
        except BaseException as error:  # after Ctrl-C too, the next request must not get this one's reply
            status = self._stop()
            if not isinstance(error, EOFError | OSError):
                raise
            if status != -signal.SIGPROF:
                raise WorkerError(
                    f"the process that runs chat templates ended with status {status}"
                ) from None
            kind, text = "limit", f"it did not end within {_CPU_SECONDS:g} s of processor time"
        if kind == "limit":
            _over_limit[hash(request)] = text
            raise TemplateOverLimit(text)
        if kind == "error":
            raise TemplateFailed(text)
        return str(text)

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = python(__name__, theirs.fileno())
            try:
                child = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    env={**os.environ, "OMP_NUM_THREADS": "1"},
                    start_new_session=True,
                    pass_fds=[theirs.fileno()],
                )
            except OSError as error:
                raise WorkerError(f"cannot start the process that runs chat templates: {error}") from None
            return child, Connection(ours.detach())

    def _stop(self) -> int:
        """End the process, and return its exit status."""
        assert self._running
        child, connection = self._running
        self._running = None
        child.kill()
        connection.close()
        return child.wait()


def _new_pool() -> None:
    global _idle
    _idle = queue.LifoQueue()
    for _ in range(_PROCESSES):
        _idle.put(_Process())


_idle: "queue.LifoQueue[_Process]"
_over_limit: dict[int, str] = {}  # why, by the request's hash: all of a run's jobs may repeat one
_new_pool()
os.register_at_fork(after_in_child=_new_pool)


def _speed_up_attributes() -> None:
    """Make the sandbox read attributes faster, with the same results. That is most of a long chat's cost."""
    sandbox: Any = ImmutableSandboxedEnvironment
    read, is_safe = sandbox.getattr, sandbox.is_safe_attribute
    methods = frozenset(dir(dict))
    verdicts: dict[tuple[type, str], bool] = {}

    def read_item_first(self: Any, owner: Any, name: str) -> Any:
        if type(owner) is not dict or name in methods:
            return read(self, owner, name)
        return owner[name] if name in owner else self.undefined(obj=owner, name=name)

    def is_safe_by_type(self: Any, owner: Any, name: str, value: Any) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = is_safe(self, owner, name, value)
        return verdicts[key]

    sandbox.getattr, sandbox.is_safe_attribute = read_item_first, is_safe_by_type


def _serve(connection: Connection) -> None:
    """Answer requests in the child, until the parent hangs up."""
    from transformers.utils.chat_template_utils import render_jinja_template

    _speed_up_attributes()
    with suppress(ValueError):  # the limit is lower already
        limit = psutil.Process().memory_info().vms + _MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # it ends the process, even in the middle of C code
    while True:
        request = connection.recv_bytes()
        seconds, template, messages, keywords = marshal.loads(request)
        max_chars = _ADDED_CHARS + _GROWTH * len(request)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            [text], _ = render_jinja_template([messages], chat_template=template, **keywords)
            reply = "text", text
            if len(text) > max_chars:
                reply = "limit", f"it wrote {len(text):,} characters, far more than the chat has"
            del text
        except MemoryError:
            reply = "limit", f"it needs more than {_MEMORY_BYTES >> 30} GiB of memory"
        except Exception as error:  # a template can raise anything
            reply = "error", str(error)[:1000]
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.send_bytes(marshal.dumps(reply))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
