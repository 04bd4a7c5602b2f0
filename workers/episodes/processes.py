"""The worker's side of the episodes' processes: it starts the fork server, and has it start each one."""

import asyncio
import itertools
import socket
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

from pipeline.protocol.errors import InvalidRequest, WorkerError
from pipeline.runtime.child import environment, python
from pipeline.runtime.tasks import first_of
from workers.episodes.agent import NO_UPLOADS
from workers.episodes.fork_server import COMMAND
from workers.usercode import Link, without_secrets

_LOOPBACK = "127.0.0.1"


@dataclass
class EpisodeProcess:
    """One episode's process. `status` becomes its exit status, or None if it could not be forked."""

    status: "asyncio.Future[int | None]"
    link: Link


class AgentProcesses:
    """Runs an agent in one new process for each episode, while `run` runs."""

    def __init__(self, name: str) -> None:
        """Start the fork server, and wait for it to import the agent, so that a bad name fails at start."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            # Not a `Child`, which is killed with this process: the server must first kill the episodes.
            self._server = subprocess.Popen(
                python("workers.episodes.fork_server", name, theirs.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=2,
                env=_agent_environment(),
                start_new_session=True,
                pass_fds=[theirs.fileno()],
            )
        self._link = Link(self._socket, blocking=False)
        self._numbers = itertools.count()
        self._statuses: dict[int, asyncio.Future[int | None]] = {}
        self._commands: asyncio.Queue[tuple[int, socket.socket | None]] = asyncio.Queue()
        try:
            self.digest = self._link.wait_until_loaded(f"the agent {name!r}", self._server.poll)["digest"]
        except InvalidRequest:
            self._server.kill()
            self._close()
            raise

    async def run(self) -> None:
        """Talk to the fork server. Raises if it dies. When this ends, every episode is killed."""
        try:
            with suppress(ConnectionError):
                await first_of(self._send_commands(), self._receive_statuses())
            raise WorkerError("the process that forks the episodes has died")
        finally:
            self._close()

    @asynccontextmanager
    async def start(self) -> AsyncIterator[EpisodeProcess]:
        """Start a process, and kill its whole group afterwards."""
        ours, theirs = socket.socketpair()
        number = next(self._numbers)
        status = self._statuses[number] = asyncio.get_running_loop().create_future()
        self._commands.put_nowait((number, theirs))
        try:
            with ours:
                yield EpisodeProcess(status, Link(ours, blocking=False))
        finally:
            del self._statuses[number]
            self._commands.put_nowait((number, None))

    async def _send_commands(self) -> NoReturn:
        while True:
            number, sock = await self._commands.get()
            while not self._try_send(number, sock):
                await asyncio.sleep(0.01)  # asyncio cannot send a socket, so it cannot wait for room

    def _try_send(self, number: int, sock: socket.socket | None) -> bool:
        try:
            if sock:
                socket.send_fds(self._socket, [COMMAND.pack(number)], [sock.fileno()])
                sock.close()
            else:
                self._socket.send(COMMAND.pack(number))
        except BlockingIOError:
            return False
        return True

    async def _receive_statuses(self) -> None:
        async for number, status in self._link:
            if (future := self._statuses.get(number)) and not future.done():
                future.set_result(status)

    def _close(self) -> None:
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):
            self._server.wait(timeout=1)


def _agent_environment() -> dict[str, str]:
    """Return this environment less our own variables, which hold passwords, and with no proxy to loopback."""
    variables = NO_UPLOADS | environment(without_secrets())
    exempt = variables.get("no_proxy") or variables.get("NO_PROXY")
    if exempt != "*":
        variables["no_proxy"] = variables["NO_PROXY"] = f"{exempt},{_LOOPBACK}" if exempt else _LOOPBACK
    return variables
