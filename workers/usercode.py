"""Loads a user's reward or agent in a process of its own, and links that process to its worker.

The process first loads the code, and sends a map: what the worker must know of it, or the `problem`.
"""

import asyncio
import hashlib
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.protocol.codec import pack, unpacker
from pipeline.protocol.errors import InvalidRequest

_PACKAGES = Path(__file__).parents[1]
_LIBRARIES = (
    *(f"{prefix}/lib" for prefix in (sys.prefix, sys.base_prefix)),
    *(f"{_PACKAGES / package}/" for package in ("pipeline", "workers")),
    "<",
)

POLL_SECONDS = 0.02
_LOAD_SECONDS = 300
_READ_BYTES = 1 << 18


def import_with_digest(name: str) -> tuple[Any, str]:
    """Return what `module:attribute` or `file.py:attribute` names, and a hash of the user's code behind it.

    The hash covers its module, and the user's modules that it imports. Importing runs code, so a name never
    comes from a message.
    """
    source, _, attribute = name.rpartition(":")
    before = set(sys.modules)
    if source.endswith(".py"):
        module = _import_file(Path(source).absolute())
    else:
        sys.path.insert(0, str(Path.cwd()))
        module = import_module(source)
    files = (getattr(sys.modules[key], "__dict__", {}).get("__file__") for key in set(sys.modules) - before)
    own = {file for file in files if file and not _is_library(file)} | {module.__file__}
    contents = sorted(Path(file).read_bytes() for file in own if file and Path(file).is_file())
    return getattr(module, attribute), hashlib.sha256(repr([attribute, contents]).encode()).hexdigest()[:16]


def without_secrets() -> dict[str, None]:
    """Return the changes to the environment that remove our own variables, which hold passwords and keys."""
    return dict.fromkeys(name for name in os.environ if name.startswith("ROLLSTREAM_"))


def describe(error: BaseException) -> str:
    """Return an error, and the user's line that raised it, as a short text that UTF-8 can encode."""
    message = f"{type(error).__name__}: {error}"[:500]
    frames = traceback.extract_tb(error.__traceback__)
    if own := [frame for frame in frames if not _is_library(frame.filename)]:
        message += f" ({Path(own[-1].filename).name}, line {own[-1].lineno})"
    return message.encode(errors="replace").decode()


def _import_file(path: Path) -> ModuleType:
    """Import a file, which may import the files beside it. It never hides an installed module of its name."""
    folder = str(path.parent)
    is_free = path.stem.isidentifier() and path.stem not in sys.modules
    if is_free and (not (found := util.find_spec(path.stem)) or found.origin == str(path)):
        name = path.stem
        sys.path.insert(0, folder)
    else:
        name = f"user_{path.stem.replace('.', '_')}"
        sys.path.append(folder)
    spec = util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES) or "-packages/" in filename


class Link:
    """One end of the socket pair. The worker's does not block, and the process's does."""

    def __init__(self, sock: socket.socket, *, blocking: bool) -> None:
        sock.setblocking(blocking)
        sock.set_inheritable(False)
        self.socket = sock
        self._messages = unpacker()
        self._send_lock = threading.Lock()
        self._load_deadline = time.monotonic() + _LOAD_SECONDS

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
            first = {"problem": exit_message(status)}
        if first is None and time.monotonic() > self._load_deadline:
            first = {"problem": f"it took over {_LOAD_SECONDS} s"}
        if first and "problem" in first:
            raise InvalidRequest(f"cannot load {what}: {first['problem']}")
        return first

    def wait_until_loaded(self, what: str, status: Callable[[], int | None]) -> dict[str, Any]:
        while not (first := self.poll_loaded(what, status())):
            time.sleep(POLL_SECONDS)
        return first

    @contextmanager
    def loading(self) -> Iterator[None]:
        """If the process cannot load the user's code in this block, send why and exit."""
        try:
            yield
        except BaseException as error:
            self.send({"problem": str(error) if isinstance(error, InvalidRequest) else describe(error)})
            sys.exit()


def exit_message(status: int) -> str:
    return f"its process ended with status {status}"
