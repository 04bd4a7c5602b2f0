"""Runs untrusted programs in a box made by bubblewrap.

This side decides what the box can see. Its first process, `sandbox_init.py`, runs and limits the commands.
The box ends when the socket between the two closes, so also when our process is killed.
"""

import json
import math
import os
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pipeline.protocol.errors import Unavailable
from workers import sandbox_init
from workers.sandbox_init import HOME, MAX_SLOWDOWN, NOBODY, receive, send

_REQUIREMENTS = (
    "It needs Linux 5.14 or later, bubblewrap 0.7 or later (`apt install bubblewrap`), and "
    "permission to create user namespaces: see docs/code.md"
)
_REPLY_SECONDS = 60
# Never a whole prefix: /usr/src, or the folder of a virtual environment, may hold the user's project.
_SYSTEM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
_PYTHON_FOLDERS = ("bin", "lib", "lib64", "pyvenv.cfg")


class SandboxError(Unavailable):
    """The sandbox could not start, or broke. That is our fault, and counts as an outage."""


@dataclass(frozen=True)
class CommandResult:
    exit_code: int
    """As a shell gives it: 128 and the signal's number if the command was killed."""
    stdout: str
    stderr: str
    exceeded: str | None
    """The limit for which the command was killed: "time", "memory" or "output"."""

    @property
    def timed_out(self) -> bool:
        return self.exceeded == "time"


class Sandbox:
    """A box with no network and none of the user's files. Its own files last until the `with` block ends.

    `timeout` and `output_mib` are for each command. Calls block, and those from several threads take turns.
    """

    def __init__(
        self,
        *,
        timeout: float = 10,
        memory_mib: int = 1024,
        disk_mib: int = 256,
        output_mib: int = 16,
        processes: int = 64,
    ) -> None:
        _check_limits(
            timeout=timeout,
            memory_mib=memory_mib,
            disk_mib=disk_mib,
            output_mib=output_mib,
            processes=processes,
        )
        self._timeout = timeout
        self._disk_bytes = math.ceil(disk_mib * 2**20)
        self._limits = [
            str(math.ceil(limit)) for limit in (memory_mib * 2**20, output_mib * 2**20, processes)
        ]
        self._lock = threading.Lock()
        self._bwrap: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        if self._bwrap:
            raise RuntimeError("this sandbox is already open")
        try:
            self._start()
        except (OSError, EOFError) as error:
            raise SandboxError(f"cannot start a sandbox: {self._close() or error}. {_REQUIREMENTS}") from None
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def run(
        self,
        command: str,
        stdin: str | bytes = "",
        *,
        timeout: float | None = None,
        pass_fds: Sequence[int] = (),
    ) -> CommandResult:
        """Run a shell command in the box's folder. What it leaves running is killed when it ends.

        It inherits `pass_fds` under the same numbers, as in `subprocess`.
        """
        timeout = self._timeout if timeout is None else timeout
        _check_limits(timeout=timeout)
        code, stdout, stderr, exceeded = self._call(
            "run",
            command,
            stdin,
            str(timeout),
            *map(str, pass_fds),
            fds=pass_fds,
            seconds=timeout * MAX_SLOWDOWN,
        )
        return CommandResult(int(code), _decode(stdout), _decode(stderr), exceeded.decode() or None)

    def write(self, path: str | os.PathLike[str], content: str | bytes) -> None:
        """Write a file, and make its folders. Raises `OSError` as `open` does, and for a path outside."""
        self._call_on_file("write", path, content)

    def read(self, path: str | os.PathLike[str]) -> str:
        """Return a file's text. Raises `OSError` as `open` does, and for a path outside."""
        return _decode(self._call_on_file("read", path))

    def _call_on_file(self, verb: str, path: str | os.PathLike[str], *content: str | bytes) -> bytes:
        number, data = self._call(verb, os.fspath(path), *content)
        if int(number):
            raise OSError(int(number), os.strerror(int(number)), os.fspath(path))
        return data

    def _call(self, *request: str | bytes, fds: Sequence[int] = (), seconds: float = 0) -> list[bytes]:
        fields = [field.encode(errors="replace") if isinstance(field, str) else field for field in request]
        with self._lock:
            if not self._bwrap:
                raise RuntimeError("this sandbox is not open: use it inside its `with` block")
            try:
                self._socket.settimeout(seconds + _REPLY_SECONDS)
                socket.send_fds(self._socket, [b"\0"], fds)
                send(self._stream, fields)
                return receive(self._stream)
            except BaseException as error:
                self._hang_up()  # a late reply would be taken for the next call's
                if isinstance(error, OSError | EOFError):
                    raise SandboxError(f"the sandbox broke: {error}") from None
                raise

    def _start(self) -> None:
        if not (bwrap := shutil.which("bwrap")):
            raise FileNotFoundError("bwrap is not installed")
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_REPLY_SECONDS)
        self._stream = self._socket.makefile("rwb", buffering=0)
        # RLIMIT_NPROC does not bind root, so root's box changes to another user. Only we can map that one.
        id_maps = _id_maps() if os.getuid() == 0 else {}
        options = ["--unshare-all", "--unshare-user", "--new-session", "--as-pid-1", "--cap-drop", "ALL"]
        hosts, writer = socket.socketpair()
        with writer:
            writer.sendall(b"127.0.0.1 localhost sandbox\n")
        with theirs, theirs.dup() as block, hosts:
            if id_maps:
                options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
                options += ["--info-fd", str(theirs.fileno()), "--userns-block-fd", str(block.fileno())]
            options += ["--dir", "/etc", "--perms", "0444", "--file", str(hosts.fileno()), "/etc/hosts"]
            options += ["--hostname", "sandbox", *_mounts(self._disk_bytes)]
            self._bwrap = subprocess.Popen(
                [bwrap, *options, sys.executable, "-I", "-S", "/run/init.py", *self._limits],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno(), block.fileno(), hosts.fileno()],
                env=_environment(),
            )
        if id_maps:
            info = b""
            while not info.endswith(b"}\n"):
                info += (chunk := self._socket.recv(4096))
                if not chunk:
                    raise EOFError("bwrap ended")
            for name, ranges in id_maps.items():
                Path(f"/proc/{json.loads(info)['child-pid']}/{name}").write_text(ranges)
            self._socket.sendall(b"\0")
        receive(self._stream)

    def _hang_up(self) -> None:
        with suppress(OSError):  # unlike `close`, this works if a fork of ours has the socket too
            self._socket.shutdown(socket.SHUT_RDWR)

    def _close(self) -> str:
        """End the box, wait until its processes are gone, and return what bubblewrap printed."""
        bwrap, self._bwrap = self._bwrap, None
        if not bwrap:
            return ""
        self._hang_up()
        with self._lock:  # a call in another thread fails first
            self._stream.close()
            self._socket.close()
        try:
            return _decode(bwrap.communicate(timeout=_REPLY_SECONDS)[1]).strip()[-500:]
        except subprocess.TimeoutExpired:
            bwrap.kill()
            raise SandboxError("the sandbox did not end") from None


def _check_limits(**limits: float) -> None:
    for name, limit in limits.items():
        if not 0 < limit < math.inf:
            raise ValueError(f"{name} must be a positive number, not {limit!r}")


def _decode(data: bytes) -> str:
    return data.decode(errors="replace")


def _id_maps() -> dict[str, str]:
    """Return maps that keep all our user and group ids, or none in a rootless container with one user."""
    maps = {}
    for name in ("uid_map", "gid_map"):
        ranges = [[*map(int, line.split())] for line in Path("/proc/self", name).read_text().splitlines()]
        if not any(first <= NOBODY < first + count for first, _, count in ranges):
            return {}
        maps[name] = "".join(f"{first} {first} {count}\n" for first, _, count in ranges)
    return maps


def _environment() -> dict[str, str]:
    python = Path(sys.executable).parent if sys.prefix != sys.base_prefix else f"/run/bin:{sys.prefix}/bin"
    return {
        "PATH": f"{python}:/usr/local/bin:/usr/bin:/bin",
        "HOME": HOME,
        "USER": "sandbox",  # with no /etc/passwd, `getpass.getuser` would raise
        "LANG": "C.UTF-8",
        "PYTHONHASHSEED": "0",  # a replay prints its sets in the same order
        "OMP_NUM_THREADS": "1",  # or NumPy starts a thread for each core, past the limit on processes
    }


def _mounts(disk_bytes: int) -> list[str]:
    """Return the box's file system: programs and libraries to read, and one folder in memory to write."""
    shared = [Path(prefix, name) for prefix in ("/", "/usr", "/usr/local") for name in _SYSTEM_FOLDERS]
    shared += [Path("/etc/alternatives"), Path("/etc/ld.so.cache")]
    prefixes = {sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)}
    shared += [Path(prefix, name) for prefix in sorted(prefixes) for name in _PYTHON_FOLDERS]
    python = os.path.realpath(sys.executable)
    links = {
        "/run/bin/python": python,
        "/run/bin/python3": python,
        "/dev/shm": HOME,
        "/dev/fd": "/proc/self/fd",
    }
    links |= {f"/dev/{name}": f"/proc/self/fd/{fd}" for fd, name in enumerate(("stdin", "stdout", "stderr"))}
    step = Path(sys.executable)
    while step.is_symlink():  # the way to the interpreter may lead through a folder that is not shared
        step = Path(os.path.normpath(step.parent / step.readlink()))
        if not any(map(step.is_relative_to, shared)) and str(step) != python:
            links[str(step)] = python

    options = ["--perms", "1777", "--size", str(disk_bytes), "--tmpfs", HOME, "--proc", "/proc"]
    for path in dict.fromkeys(filter(os.path.exists, shared)):
        options += ["--dir", str(path.parent), "--ro-bind", str(path), str(path)]
    options += ["--dir", "/dev", "--dir", "/run", "--ro-bind", sandbox_init.__file__, "/run/init.py"]
    for device in ("null", "zero", "random", "urandom"):
        options += ["--dev-bind", f"/dev/{device}", f"/dev/{device}"]
    for link, target in links.items():
        options += ["--symlink", target, link]
    return [*options, "--remount-ro", "/"]
