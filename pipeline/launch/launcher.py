"""Where a plan's processes run: what a launcher does, and the launcher for this host."""

import os
import socket
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, nullcontext
from typing import Protocol

import psutil

from pipeline.config import variable_name
from pipeline.launch.memory import read_size
from pipeline.launch.placement import Sizes, plan
from pipeline.launch.plan import Device, Host, Job, Plan, Process
from pipeline.runtime.child import Child, Running, cores, python, scratch_folder

RENDEZVOUS = variable_name("rendezvous")  # where ranks meet, as torch's `init_method`


class Launcher(Protocol):
    """Knows its hosts, and starts processes on them."""

    @property
    def hosts(self) -> Sequence[Host]: ...

    @property
    def address(self) -> str | None:
        """The address at which the hosts reach this machine, or None if it is the only one."""

    def start(self, process: Process) -> Running:
        """Start a process on its host. It must not outlive this one."""

    def rendezvous(self, ranks: Sequence[Process]) -> AbstractAsyncContextManager[Mapping[str, str]]:
        """Give the variables by which these ranks find each other, for one start of them."""


class Local:
    """The `Launcher` for this host."""

    address = None

    @property
    def hosts(self) -> Sequence[Host]:
        return [local_host()]

    def start(self, process: Process) -> Running:
        return Child(python(*process.arguments), process.environment)

    @asynccontextmanager
    async def rendezvous(self, ranks: Sequence[Process]) -> AsyncIterator[Mapping[str, str]]:
        """Ranks meet in a file and talk on loopback. torch's TCP store would listen on every interface."""
        loopback = socket.if_indextoname(1)
        with scratch_folder() as folder:
            yield {
                RENDEZVOUS: f"file://{folder}/store",
                "GLOO_SOCKET_IFNAME": loopback,
                "NCCL_SOCKET_IFNAME": loopback,
            }


def open_launcher(ray: str | None) -> AbstractContextManager[Launcher]:
    """Return the launcher for the Ray cluster at this address, or else for this host."""
    if not ray:
        return nullcontext(Local())
    from pipeline.launch.ray import RayCluster  # an extra

    return RayCluster(ray)


def read_sizes(job: Job) -> Sizes:
    return {model: read_size(model) for model in job.models}


def plan_here(job: Job) -> Plan:
    """Plan a job on this host."""
    return plan([local_host()], job, read_sizes(job))


def local_host() -> Host:
    """Describe this machine. It avoids torch, which would hold memory on each GPU until this process ends."""
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    return Host(socket.gethostname(), _visible_gpus(), cores(), memory)


def _visible_gpus() -> list[Device]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = _list_cards() if visible != "" else []
    if len({(card[2], card[4]) for card in cards}) > 1:  # CUDA would number unlike cards by their speed
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    names = [card[0] for card in cards] if visible is None else [name.strip() for name in visible.split(",")]
    gpus: list[Device] = []
    for name in names:
        if name in ("", "-1"):  # CUDA reads no further
            break
        gpu = Device(f"cuda:{len(gpus)}")
        for index, uuid, total, used, capability in cards:
            if name == index or (name.startswith("GPU-") and uuid.startswith(name)):
                memory, taken = (int(mib) << 20 if mib.isdigit() else 0 for mib in (total, used))
                is_old = capability[:2] in ("5.", "6.", "7.")
                gpu = Device(gpu.name, memory or None, has_bfloat16=not is_old, taken=taken)
        gpus.append(gpu)
    return gpus


def _list_cards() -> list[list[str]]:
    query = "--query-gpu=index,uuid,memory.total,memory.used,compute_cap", "--format=csv,noheader,nounits"
    try:
        listing = subprocess.check_output(["nvidia-smi", *query], text=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    return [row for line in listing.splitlines() if len(row := line.split(", ")) == 5]
