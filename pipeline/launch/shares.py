"""Divides a device's memory and a host's cores among the processes that are placed there.

Processes that share a GPU each get what they need, and an equal part of the rest. What the user gave stays.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from pipeline.config import (
    WorkerConfig,
)
from pipeline.launch.plan import Device, DoesNotFit, Host, Process, gigabytes

_PLANNED_SHARE = 0.9  # of a GPU; the rest is for each process's CUDA context
_TRAINER_SHARE = 0.6  # if the sizes are unknown: a trainer holds 16 bytes for each parameter, and a worker 2
_MIN_SHARE = 0.01
_SERVER_SHARE_FLAG = re.compile(r"--(?:gpu.memory.utilization|mem.fraction.static)[= ]+(\d*\.?\d+)")


def server_share(arguments: str) -> float | None:
    """Return the memory fraction that these flags give to vLLM or SGLang, if they give one."""
    values = _SERVER_SHARE_FLAG.findall(arguments)
    return float(values[-1]) if values else None


def is_busy(gpu: Device) -> bool:
    """Whether other programs hold more of a GPU than a plan can ignore."""
    return gpu.taken > (gpu.memory or math.inf) * (1 - _PLANNED_SHARE) / 2


def share_memory(hosts: Sequence[Host], processes: Sequence[Process]) -> list[Process]:
    """Return the processes with their shares of GPUs, or raise `DoesNotFit`."""
    tenants: dict[tuple[str, Device], list[int]] = {}
    for index, process in enumerate(processes):
        if not process.worker or process.worker.uses("memory_share"):
            for device in process.devices:
                tenants.setdefault((process.host, device), []).append(index)
    shares: dict[int, float] = {}
    memory = {host.name: host.memory for host in hosts}
    for (host, device), indices in tenants.items():
        where = device.name if len(hosts) == 1 else f"{device.name} of {host}"
        here = [processes[index] for index in indices]
        if device.is_gpu:
            for index, share in zip(indices, _divide(device, where, here), strict=True):
                if share:
                    shares[index] = min(share, shares.get(index, 1))
        elif device.name == "cpu" and (total := memory[host]) and sum(one.needs or 0 for one in here) > total:
            raise _refusal(where, total, here)
    return [replace(process, share=shares.get(index)) for index, process in enumerate(processes)]


def with_shares(process: Process, workers: Sequence[Process], cores: int) -> Process:
    """Give a worker its part of the host's cores and of its device's memory, where the user gave none."""
    worker = process.worker
    if not worker or not process.devices:
        return process
    neighbours = [one.devices for one in workers if one.host == process.host and one.devices]
    shares: dict[str, float | None] = {"threads": max(1, cores // len(neighbours))}
    if not process.devices[0].is_gpu:
        shares["cache_share"] = 1 / neighbours.count(process.devices)
    elif worker.cache_gib is None and worker.cache_share is None and _given_share(worker) is None:
        shares["memory_share"] = process.share  # one whose cache is sized gets no limit; its part stays free
    unset = {
        name: one
        for name, one in shares.items()
        if one and worker.uses(name) and getattr(worker, name) is None
    }
    return replace(process, worker=worker.replace(**unset))


def _divide(gpu: Device, where: str, processes: Sequence[Process]) -> list[float | None]:
    """Return each process's share of a GPU, which is None for one that has all of it."""
    total = gpu.memory or math.inf
    given = [_given_share(one.worker) if one.worker else None for one in processes]
    for process, share in zip(processes, given, strict=True):
        if share and (process.needs or 0) > share * total:
            raise _refusal(f"the {share:.0%} of {where} that it is given", share * total, [process])
    if None not in given:
        return given
    is_alone = len(processes) == 1 and not is_busy(gpu)
    room = _PLANNED_SHARE - (0 if is_alone else gpu.taken / total)
    # A trainer whose share is a guess takes no part of the rest.
    fixed = [
        share or (None if is_alone or one.worker or (one.needs and gpu.memory) else _TRAINER_SHARE)
        for one, share in zip(processes, given, strict=True)
    ]
    least = [share or (one.needs or 0) / total for one, share in zip(processes, fixed, strict=True)]
    spare = room - sum(least)
    if spare < 0 and gpu.memory and all(one.needs for one in processes):
        raise _refusal(where, room * total, processes, gpu.taken)
    if len(processes) == 1 and (is_alone or not processes[0].worker):
        return [None]
    parts = [share or one + spare / fixed.count(None) for share, one in zip(fixed, least, strict=True)]
    if min(parts) < _MIN_SHARE or (spare < 0 and None not in fixed):
        raise DoesNotFit(
            f"{_PLANNED_SHARE - spare:.0%} of {where} is given away, which leaves no memory for its other "
            "workers; lower the server's memory fraction, or give them a --memory-share"
        )
    return [round(part, 3) for part in parts]


def _refusal(where: str, room: float, processes: Sequence[Process], taken: float = 0) -> DoesNotFit:
    def needs(one: Process) -> str:
        share = _given_share(one.worker) if one.worker and len(processes) > 1 else None
        who = f"the {one.name} worker" if one.worker else "a trainer rank"
        return f"{who} is given {share:.0%}" if share else f"{who} needs {gigabytes(one.needs or 0)}"

    others = f" beside the {gigabytes(taken)} of other programs" if taken >= 1e9 else ""
    return DoesNotFit(
        f"{where} has room for {gigabytes(max(room, 0))}{others}, and {', '.join(map(needs, processes))}"
    )


def _given_share(worker: WorkerConfig) -> float | None:
    return server_share(worker.engine_args) or worker.memory_share
