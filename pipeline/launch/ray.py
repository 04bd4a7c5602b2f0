"""The launcher for a Ray cluster. Ray only places processes; Redis still carries the work.

Each host of the plan is one actor, which holds all GPUs of a node, or else all its CPUs, and runs that host's
processes as its children. If the node is lost, Ray restarts the actor on another one, and the supervisor
starts the processes again. Children die with their actor, and actors with this process.
"""

import asyncio
import contextlib
import logging
import os
import re
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Self

import psutil

from pipeline.config import variable_name
from pipeline.launch.launcher import local_host
from pipeline.launch.plan import Host, Process
from pipeline.protocol.errors import InvalidRequest, WorkerError
from pipeline.runtime.child import Child, Running, free_port, python, unique_name
from pipeline.runtime.extras import require
from pipeline.runtime.tasks import Backoff, all_of

ray = require("ray", "ray")

log = logging.getLogger(__name__)

_LOST = -signal.SIGKILL.value  # the exit status of a process whose node is gone
_FORWARDED = variable_name(""), "NCCL_", "GLOO_"  # the variables that processes get from this one
_LOCAL_REDIS = re.compile(r"unix:|\w+://(.*@)?(localhost|127\.[\d.]+|\[::1\])([:/?]|$)")


class RayCluster:
    """The `Launcher` for the cluster at `address`, as a context manager. This machine must be a node."""

    def __init__(self, address: str) -> None:
        self._ray_address = address

    def __enter__(self) -> Self:
        _connect(self._ray_address)
        try:
            self.address: str = ray.util.get_node_ip_address()
            nodes = [_Node(info) for info in _usable_nodes()]
            self._nodes = {node.name: node for node in nodes}
            log.info("using %d Ray nodes, with %d GPUs", len(nodes), sum(node.gpus for node in nodes))
            self.hosts = asyncio.run(all_of(*(node.describe() for node in nodes)))
        except BaseException:
            ray.shutdown()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        ray.shutdown()

    def start(self, process: Process) -> Running:
        node, url = self._nodes[process.host], process.environment.get(variable_name("redis"), "")
        if node.address != self.address and _LOCAL_REDIS.match(url):
            raise InvalidRequest(f"the Ray node {node.name} cannot reach this machine's own --redis")
        return _RemoteChild(node, process)

    @contextlib.asynccontextmanager
    async def rendezvous(self, ranks: Sequence[Process]) -> AsyncIterator[Mapping[str, str]]:
        address, port = await self._nodes[ranks[0].host].call("the trainer", "free_endpoint")
        yield {"MASTER_ADDR": address, "MASTER_PORT": str(port)}


def _connect(address: str) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto" and ("/" in address or not host or not port.isdecimal()):
        raise InvalidRequest("--ray takes `auto` or the head's HOST:PORT; run it on a node of the cluster")
    try:
        if address != "auto":  # Ray itself would try for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        with contextlib.chdir("/"):  # actors import from this folder, and ours may have its own `pipeline.py`
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, OverflowError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise WorkerError(f"cannot join the Ray cluster at {address}: {error}") from None


def _usable_nodes() -> list[dict[str, Any]]:
    """Return the nodes with GPUs, or if there are none those with CPUs. Ours is first."""
    ours = ray.get_runtime_context().get_node_id()
    alive = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"] != ours)
    for resource in "GPU", "CPU":
        if nodes := [node for node in alive if node["Resources"].get(resource)]:
            return nodes
    raise WorkerError("the Ray cluster has no node with a GPU or a CPU")


class _Node:
    """A host of the plan: at first the node of `info`, and later any other of its kind."""

    def __init__(self, info: Mapping[str, Any]) -> None:
        resources = info["Resources"]
        self.name = f"{info['NodeManagerHostname']}/{info['NodeID'][:6]}"
        self.address = info["NodeManagerAddress"]
        self._cpus, self.gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
        self.killed: set[str] = set()  # the keys of its processes that must not run
        self.actor = ray.remote(
            num_cpus=0 if self.gpus else self._cpus,
            num_gpus=self.gpus,
            resources={name: 1 for name in resources if name.startswith("accelerator_type:")},
            scheduling_strategy=ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                info["NodeID"], soft=True
            ),
            max_restarts=-1,
        )(_Actor).remote()

    async def describe(self) -> Host:
        return replace(await self.call("the run", "describe"), name=self.name, cores=max(1, self._cpus))

    async def call(self, waiter: str, method: str, *arguments: object) -> Any:
        """Call the actor once Ray has placed it. Until then, keep saying what `waiter` waits for."""
        answer = asyncio.create_task(self._retry(method, arguments))
        backoff = Backoff(10.0, 300.0)
        try:
            while not (await asyncio.wait([answer], timeout=backoff.next_delay()))[0]:
                needs = f"{self.gpus} GPUs" if self.gpus else f"{self._cpus} CPUs"
                log.warning("%s waits for a Ray node like %s, with %s free", waiter, self.name, needs)
            return answer.result()
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            raise WorkerError(f"{waiter} cannot start on the Ray node {self.name}: {cause}") from None
        finally:
            answer.cancel()

    async def _retry(self, method: str, arguments: Sequence[object]) -> Any:
        """Repeat a call while the actor is away. Ray's own retries can crash us during `ray.shutdown`."""
        while True:
            with contextlib.suppress(ray.exceptions.ActorUnavailableError):
                return await getattr(self.actor, method).remote(*arguments)
            await asyncio.sleep(1)


class _RemoteChild:
    """A process on a node, whose output goes to our stderr. Its `host` and `pid` are empty until it runs."""

    def __init__(self, node: _Node, process: Process) -> None:
        self.host, self.pid = "", 0
        self._node = node
        self._key = unique_name()
        self._status = asyncio.create_task(self._run(process))

    async def wait(self) -> int:
        return await asyncio.shield(self._status)

    async def stop(self, stop_signal: signal.Signals = signal.SIGINT, kill_timeout: float = 3.0) -> None:
        try:
            if self.pid:
                self._node.actor.stop.remote(self._key, stop_signal, kill_timeout)
                await asyncio.wait([self._status], timeout=kill_timeout)
        finally:
            self.kill()

    def kill(self) -> None:
        self._status.cancel()
        self._node.killed.add(self._key)
        self._node.actor.kill.remote({self._key})

    async def _run(self, process: Process) -> int:
        # Secrets travel as arguments of a call. Ray would log them, and show them, in a `runtime_env`.
        options = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
        waiter = f"the {process.name} worker" if process.worker else "a trainer rank"
        command = self._key, process.arguments, options | process.environment, Path.cwd()
        await self._node.call(waiter, "kill", self._node.killed)  # it may have been away when we killed them
        self.host, self.pid = await self._node.call(waiter, "start", *command)
        status = None
        try:
            while status is None:
                output, status = await self._node.actor.follow.remote(self._key)
                print(output, end="", file=sys.stderr, flush=True)
        except ray.exceptions.RayActorError:
            log.warning("%s has lost its Ray node, %s", waiter, self.host)
            return _LOST
        return status


class _Actor:
    """Runs processes on a node. Calls may be repeated or reordered, so each process has a key."""

    def __init__(self) -> None:
        self._children: dict[str, tuple[Child, IO[str]]] = {}
        self._killed: set[str] = set()
        # Or gloo takes what the host's name resolves to, which on Debian and Ubuntu is loopback.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(one.address == ray.util.get_node_ip_address() for one in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    async def describe(self) -> Host:
        return local_host()

    async def free_endpoint(self) -> tuple[str, int]:
        return ray.util.get_node_ip_address(), free_port()

    async def start(
        self, key: str, arguments: Sequence[str], variables: Mapping[str, str], folder: Path
    ) -> tuple[str, int]:
        if key in self._killed:
            return "", 0
        if key not in self._children:
            os.chdir(folder)
            with tempfile.NamedTemporaryFile() as output:
                reader = Path(output.name).open(errors="replace")  # noqa: SIM115
                self._children[key] = Child(python(*arguments), variables, output), reader
        child, _ = self._children[key]
        return child.host, child.pid

    async def follow(self, key: str) -> tuple[str, int | None]:
        """Wait for new output or for the exit, and return that output and the exit status, if any."""
        while key in self._children:
            child, reader = self._children[key]
            status, output = child.status, reader.read()
            if output or status is not None:
                return output, status
            await asyncio.sleep(0.1)
        return "", _LOST

    async def stop(self, key: str, stop_signal: signal.Signals, kill_timeout: float) -> None:
        if key in self._children:
            await self._children[key][0].stop(stop_signal, kill_timeout)

    async def kill(self, keys: set[str]) -> None:
        self._killed |= keys
        for key in keys & self._children.keys():
            child, reader = self._children.pop(key)
            child.kill()
            reader.close()
