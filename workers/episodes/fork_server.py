"""The process that imports the agent once, and forks a process for each episode.

It has no thread and no event loop, so that forking is safe. Each episode leads a process group, which is
killed when the episode's process ends, when the worker asks, and when the worker is gone.
"""

import gc
import inspect
import os
import select
import signal
import socket
import struct
import sys
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from pipeline.protocol.codec import pack
from pipeline.protocol.errors import InvalidRequest
from workers.episodes.agent import Agent, run_episode
from workers.episodes.environment import EnvironmentAgent
from workers.usercode import Link, import_with_digest

# An episode's number. With a socket attached it starts the episode, and without one it kills it.
COMMAND = struct.Struct("!Q")


class _Server:
    def __init__(self, agent: Agent, worker: socket.socket) -> None:
        self._agent = agent
        self._worker = worker
        self._pids: dict[int, int] = {}  # by episode
        self._signals, self._signal_writer = socket.socketpair()

    def serve(self) -> None:
        """Handle the worker's commands until it closes the socket."""
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        try:
            while True:
                ready, _, _ = select.select([self._worker, self._signals], [], [])
                if self._signals in ready:
                    self._signals.recv(4096)
                    self._reap()
                if self._worker in ready and not self._handle_command():
                    return
        finally:
            signal.set_wakeup_fd(-1)  # the episodes' SIGCHLD may come after the socket is closed
            for pid in self._pids.values():
                _kill_group(pid)

    def _handle_command(self) -> bool:
        """Start or kill one episode. Returns False if the worker has closed the socket."""
        command, fds, _, _ = socket.recv_fds(self._worker, COMMAND.size, 1)
        if not command:
            return False
        [number] = COMMAND.unpack(command)
        if fds:
            with socket.socket(fileno=fds[0]) as sock:
                self._fork(number, sock)
        elif number in self._pids:
            _kill_group(self._pids[number])
        return True

    def _fork(self, number: int, sock: socket.socket) -> None:
        try:
            pid = os.fork()
        except OSError:
            self._worker.sendall(pack([number, None]))
            return
        if not pid:
            self._become_episode(sock)
        with suppress(OSError):  # both sides set the group, so that it exists before either goes on
            os.setpgid(pid, pid)
        self._pids[number] = pid

    def _become_episode(self, sock: socket.socket) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (self._worker, self._signals, self._signal_writer):
                inherited.close()
            run_episode(self._agent, sock)
        finally:
            os._exit(0)

    def _reap(self) -> None:
        """Tell the worker the exit status of each episode that has ended, and kill what it left running."""
        for number, pid in list(self._pids.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                _kill_group(pid)
                del self._pids[number]
                self._worker.sendall(pack([number, os.waitstatus_to_exitcode(status)]))


def _kill_group(pid: int) -> None:
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def _load(name: str) -> tuple[Agent, str]:
    """Return the agent that `name` gives, a function or an environment class, and its code's digest."""
    if ":" not in name:
        raise InvalidRequest("write it as file.py:function or module:function")
    agent, digest = import_with_digest(name)
    if inspect.isclass(agent):
        return EnvironmentAgent(agent), digest
    try:
        inspect.signature(agent).bind(None)
    except TypeError:
        raise InvalidRequest("it must be a function of one argument, the episode") from None
    for module in ("openai.resources.chat", "openai.resources.responses", "anthropic.resources.messages"):
        if module.partition(".")[0] in sys.modules:
            with suppress(ImportError):
                import_module(module)  # the SDK would import it anew in each episode
    return agent, digest


def _main(name: str, worker: Link) -> None:
    with worker.loading():
        agent, digest = _load(name)
    sys.stdout.flush()  # or each episode would print again what the import printed
    gc.freeze()  # so that an episode's collector does not copy the pages that it shares
    worker.send({"digest": digest})
    _Server(agent, worker.socket).serve()


if __name__ == "__main__":
    with suppress(ConnectionError, SystemExit):
        _main(sys.argv[1], Link(socket.socket(fileno=int(sys.argv[2])), blocking=True))
    os._exit(0)  # a thread that the agent's module started must not keep this process alive
