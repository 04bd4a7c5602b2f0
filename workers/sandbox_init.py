"""The first process of a sandbox. It runs commands within their limits, and reads and writes the box's files.

As process 1 it gets no signal from the box, and the kernel kills the whole box when it exits. Between two
commands no other process lives. Every box pays for its start, so it imports only light standard modules.
"""

# ruff: noqa: PTH103, PTH110, PTH116, PTH120, PTH123, PTH202, PTH208, SIM105

import _socket
import ctypes
import errno
import io
import os
import resource
import select
import stat
import struct
import sys
import time

HOME = "/tmp"
NOBODY = 65534
MAX_SLOWDOWN = 10
"""However busy the host is, a command ends after this many times its timeout."""

_TICK_SECONDS = 0.02
_STALL_SECONDS = 0.25
_OPEN_FILES = 256
_INODE_BYTES = 1024
_SIGINT, _SIGKILL, _SIGPIPE, _SIGXFSZ = 2, 9, 13, 25
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 4, 22, 2
_CLONE_NEWUSER, _AF_VSOCK = 0x10000000, 40
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_ALWAYS = (0, _IF_AT_LEAST, 0)
# A system call's number on each architecture, and when it is refused: an argument, a test and a value.
_REFUSED_CALLS = {
    # In a user namespace of its own, a program could mount a file system of any size.
    "clone": ((56, 220), (0, _IF_ANY_BIT, _CLONE_NEWUSER)),
    "unshare": ((272, 97), (0, _IF_ANY_BIT, _CLONE_NEWUSER)),
    "clone3": ((435, 435), _ALWAYS),
    # These hold memory that belongs to no process.
    "memfd_create": ((319, 279), _ALWAYS),
    "memfd_secret": ((447, 447), _ALWAYS),
    "shmget": ((29, 194), _ALWAYS),
    "semget": ((64, 190), _ALWAYS),
    "msgget": ((68, 186), _ALWAYS),
    # No namespace hides the user's keyring, or a virtual machine's host. A ring would open sockets unseen.
    "add_key": ((248, 217), _ALWAYS),
    "request_key": ((249, 218), _ALWAYS),
    "keyctl": ((250, 219), _ALWAYS),
    "socket": ((41, 198), (0, _IF_EQUAL, _AF_VSOCK)),
    "io_uring_setup": ((425, 425), _ALWAYS),
    # These could starve this process, and so pass a program's failure off as ours.
    "prlimit64": ((302, 261), (0, _IF_EQUAL, 1)),
    "setpriority": ((141, 140), _ALWAYS),
    "sched_setscheduler": ((144, 119), _ALWAYS),
    "sched_setattr": ((314, 274), _ALWAYS),
}


def send(stream: io.RawIOBase, fields: list[bytes]) -> None:
    """Send a message: the number of its fields, their sizes, and their bytes."""
    rest = memoryview(b"".join([struct.pack(f"{len(fields) + 1}Q", len(fields), *map(len, fields)), *fields]))
    while rest:
        rest = rest[stream.write(rest) :]


def receive(stream: io.RawIOBase) -> list[bytes]:
    def take(size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (chunk := stream.read(min(size - len(data), 1 << 18))):
                raise EOFError("its process ended")
            data += chunk
        return bytes(data)

    (count,) = struct.unpack("Q", take(8))
    return [take(size) for size in struct.unpack(f"{count}Q", take(8 * count))]


class _Usage:
    """Measures the time and the memory of all of a command's processes."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._elapsed = 0.0
        self._ran: dict[str, float] = {}
        self._waited: dict[str, float] = {}

    def is_due(self) -> bool:
        return time.monotonic() - self._last >= _TICK_SECONDS

    def exceeded(self, timeout: float, memory: int) -> bytes:
        """Return the name of the limit that the command is past, if any."""
        now = time.monotonic()
        self._elapsed += min(now - self._last, _STALL_SECONDS)  # a longer gap is a pause of the host
        self._last = now
        resident = {}
        for process in filter(str.isdigit, os.listdir("/proc")):
            for thread in _threads(process) if process != "1" else ():
                if times := _read_proc(f"{thread}/schedstat").split():
                    self._ran[thread], self._waited[thread] = int(times[0]) / 1e9, int(times[1]) / 1e9
                # Ask each thread, as the first one may have exited.
                if process not in resident and (
                    size := _memory(f"{thread}/status", b"RssAnon:", b"RssShmem:")
                ):
                    resident[process] = thread, size
        disk = os.statvfs(HOME)
        memory -= (disk.f_files - disk.f_ffree) * _INODE_BYTES  # empty files cost memory, and no disk
        # Forks share pages. Counting each page once is slow, so that is done only when it decides.
        if sum(size for _, size in resident.values()) > memory:
            shares = (
                _memory(f"{thread}/smaps_rollup", b"Pss_Anon:", b"Pss_Shmem:")
                or _memory(f"{thread}/status", b"RssAnon:", b"RssShmem:")
                for thread, _ in resident.values()
            )
            if sum(shares) > memory:
                return b"memory"
        # Waiting for a core is free, unless the command's own processes kept the cores busy.
        used = max(self._elapsed - sum(self._waited.values()), min(self._elapsed, sum(self._ran.values())))
        return b"time" if max(used, self._elapsed / MAX_SLOWDOWN) > timeout else b""


def _threads(process: str) -> list[str]:
    try:
        return [f"{process}/task/{thread}" for thread in os.listdir(f"/proc/{process}/task")]
    except OSError:
        return []


def _read_proc(path: str) -> bytes:
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.read()
    except OSError:  # the thread has ended
        return b""


def _memory(path: str, *names: bytes) -> int:
    return 1024 * sum(
        int(line.split()[1]) for line in _read_proc(path).split(b"\n") if line.startswith(names)
    )


def _spawn(command: bytes, passed: dict[int, int], memory: int, processes: int) -> tuple[int, int, int, int]:
    """Start a command. Return its id, and our ends of its standard input, output and error."""
    (their_in, stdin), (stdout, their_out), (stderr, their_err) = os.pipe(), os.pipe(), os.pipe()
    theirs = passed | {0: their_in, 1: their_out, 2: their_err}
    if not (pid := os.fork()):
        try:
            for target in theirs:
                while theirs[target] in theirs:  # or it could be overwritten before it is copied
                    theirs[target] = os.dup(theirs[target])
            for target, fd in theirs.items():
                os.dup2(fd, target)
            os.setpgid(0, 0)
            for kind, limit in {
                resource.RLIMIT_CORE: 0,
                resource.RLIMIT_NOFILE: _OPEN_FILES,
                resource.RLIMIT_NPROC: processes + 2,  # with this process and the shell
                resource.RLIMIT_DATA: memory,
            }.items():
                hard = resource.getrlimit(kind)[1]
                resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)
            shell = b"/bin/bash" if os.path.exists("/bin/bash") else b"/bin/sh"
            os.execv(shell, [shell, b"-c", b"--", command])
        except (OSError, ValueError) as error:  # the command is too long, or has a null byte
            os.write(2, f"cannot run the command: {error}\n".encode())
        finally:
            os._exit(126)
    for fd in (their_in, their_out, their_err, *passed.values()):
        os.close(fd)
    os.set_blocking(stdin, False)
    return pid, stdin, stdout, stderr


def _run(request: list[bytes], fds: list[int], memory: int, output: int, processes: int) -> list[bytes]:
    command, text, timeout, *numbers = request
    pid, stdin, stdout, stderr = _spawn(
        command, dict(zip(map(int, numbers), fds, strict=True)), memory, processes
    )
    unsent, printed = memoryview(text), {stdout: bytearray(), stderr: bytearray()}
    readers, writers = [0, stdout, stderr], [stdin]
    usage, status, exceeded = _Usage(), None, b""
    while status is None and not exceeded:
        # A command that has closed its output is most likely about to exit.
        readable, writable, _ = select.select(
            readers, writers, [], _TICK_SECONDS if len(readers) > 1 else 0.001
        )
        if 0 in readable:
            raise EOFError
        for fd in readable:
            printed[fd] += (chunk := os.read(fd, 1 << 16))
            if not chunk:
                readers.remove(fd)
        if writable:
            try:
                unsent = unsent[os.write(stdin, unsent[: 1 << 16]) :]
            except BlockingIOError:
                pass
            except BrokenPipeError:
                unsent = unsent[:0]
            if not unsent:
                os.close(writers.pop())
        status = _reap(os.WNOHANG).get(pid)
        if any(len(data) > output for data in printed.values()):
            exceeded = b"output"
        elif status is None and usage.is_due():
            exceeded = usage.exceeded(float(timeout), memory)

    try:
        os.kill(-1, _SIGKILL)  # every process of the box but this one
    except ProcessLookupError:
        pass
    _reap(0)
    for fd in writers:
        os.close(fd)
    for fd, data in printed.items():
        os.set_blocking(fd, False)
        with open(fd, "rb", buffering=0) as pipe:
            data += pipe.read() or b""
        if len(data) > output:
            exceeded = exceeded or b"output"
    code = -_SIGKILL if exceeded or status is None else os.waitstatus_to_exitcode(status)
    return [
        b"%d" % (code if code >= 0 else 128 - code),
        *(bytes(data[:output]) for data in printed.values()),
        exceeded,
    ]


def _reap(flags: int) -> dict[int, int]:
    """Return the statuses of the children that have ended. Every orphan of the box is our child."""
    statuses = {}
    try:
        while (ended := os.waitpid(-1, flags))[0]:
            statuses[ended[0]] = ended[1]
    except ChildProcessError:
        pass
    return statuses


def _use_file(path: bytes, content: bytes | None = None) -> list[bytes]:
    """Read a file, or write it. Return an error number or 0, and what was read."""
    try:
        real = os.path.realpath(os.fsdecode(path))
        if not real.startswith(f"{HOME}/"):
            return [b"%d" % errno.EACCES, b""]
        if os.path.exists(real) and stat.S_ISFIFO(os.stat(real).st_mode):  # opening it would block
            return [b"%d" % errno.EINVAL, b""]
        if content is None:
            disk = os.statvfs(HOME)
            if os.path.getsize(real) > disk.f_blocks * disk.f_frsize:  # a file with holes
                return [b"%d" % errno.EFBIG, b""]
            with open(real, "rb") as source:
                return [b"0", source.read()]
        os.makedirs(os.path.dirname(real), exist_ok=True)
        with open(real, "wb") as target:
            target.write(content)
        return [b"0", b""]
    except (OSError, ValueError, RecursionError) as error:
        return [b"%d" % (getattr(error, "errno", None) or errno.EINVAL), b""]


def _seccomp_filter() -> bytes:
    """Return a BPF program that answers ENOSYS to the refused calls, and to other architectures'."""
    if (machine := os.uname().machine) not in _ARCHITECTURES:
        sys.exit(f"there is no sandbox for {machine}")
    column, architecture = _ARCHITECTURES[machine]
    refuse, allow = (_RETURN, 0, 0, 0x50000 | errno.ENOSYS), (_RETURN, 0, 0, 0x7FFF0000)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), refuse]
    program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, 0x40000000), refuse]  # x32 has numbers of its own
    for numbers, (argument, test, value) in _REFUSED_CALLS.values():
        program += [(_IF_EQUAL, 0, 4, numbers[column]), (_LOAD, 0, 0, 16 + 8 * argument), (test, 0, 1, value)]
        program += [refuse, allow]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, allow])


def _lock_down() -> None:
    """Give up root, and put this process out of the programs' reach."""
    if os.getpid() != 1:  # anywhere else, ending a command would kill all of the user's processes
        sys.exit("this runs only as the first process of a sandbox")
    os.closerange(3, 2**31 - 1)
    with open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # a host that runs out of memory kills the box first
    if _read_proc("self/uid_map").split()[2:] != [b"1"]:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    if os.getuid() == 0 == os.stat("/proc/version").st_uid:
        sys.exit("we are the host's root, with no other user to change to")
    # Otherwise every program would fail, and be blamed for it.
    if not (os.access(sys.executable, os.X_OK) and os.access(os.__file__, os.R_OK)):
        sys.exit(f"user {os.getuid()} may not run {sys.executable}: make its installation readable for all")
    libc = ctypes.CDLL(None, use_errno=True)
    # Python handles or ignores these. With the default, process 1 does not get them, and commands do.
    for number in (_SIGINT, _SIGPIPE, _SIGXFSZ):
        libc.signal(number, None)
    instructions = ctypes.create_string_buffer(_seccomp_filter())
    program = struct.pack("HP", len(instructions) // 8, ctypes.addressof(instructions))
    if libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0) or libc.prctl(
        _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0
    ):
        sys.exit(f"seccomp: {os.strerror(ctypes.get_errno())}")


def _serve(memory: int, output: int, processes: int) -> None:
    _lock_down()
    os.chdir(HOME)
    stream = io.FileIO(0, "r+")
    link = _socket.socket(fileno=0)
    send(stream, [])
    while True:
        rights = link.recvmsg(1, 4096, _socket.MSG_CMSG_CLOEXEC)[1]
        fds = [fd for *_, data in rights for fd in memoryview(data).cast("i")]
        verb, *fields = receive(stream)
        if verb == b"run":
            send(stream, _run(fields, fds, memory, output, processes))
        else:
            send(stream, _use_file(*fields))


if __name__ == "__main__":
    try:
        _serve(*map(int, sys.argv[1:]))
    except (EOFError, ConnectionError):
        os._exit(0)
