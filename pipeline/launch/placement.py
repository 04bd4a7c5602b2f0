"""Decides which local workers to start, on which devices, and with what share of the machine."""

import os
import re
import subprocess
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pipeline.config import LOCAL_ENGINES, MODEL_ROLES, REMOTE_ENGINES, WorkerConfig, variable_name
from pipeline.protocol.errors import InvalidRequest

_PLANNED_SHARE = 0.9  # of a GPU that is shared; the rest is for each process's CUDA context
_TRAINER_SHARE = 0.6  # a trainer holds 16 bytes for each parameter, where a worker holds 2
_MIN_SHARE = 0.01
_SERVER_SHARE_FLAG = re.compile(r"--(?:gpu.memory.utilization|mem.fraction.static)[= ]+(\d*\.?\d+)")


def stage_workers(
    options: WorkerConfig,
    *,
    model: str | None,
    reference: str | None,
    teachers: Mapping[str, str] | None = None,
) -> list[WorkerConfig]:
    """Return one worker for each stage that is asked for, in the order of a job's route.

    Each gets those of `options` that it uses. `teachers` has the model of each named reference.
    """
    references: list[tuple[str | None, str]] = [(None, reference)] if reference else []
    references += (teachers or {}).items()
    workers = []
    if options.agent:
        workers.append(options.for_role("episode", model=None if options.engine == "stub" else model))
    if model or options.engine not in LOCAL_ENGINES:
        workers.append(options.for_role("generate", model=model))
    if options.reward:
        tokenizer_model = model or (references[0][1] if references else None)
        workers.append(options.for_role("reward", model=tokenizer_model))
    for name, frozen_model in references:
        engine = "native" if options.engine in REMOTE_ENGINES else options.engine  # those do not score
        workers.append(options.for_role("reference", model=frozen_model, name=name, engine=engine))
    return workers


def assign_devices(
    stages: Sequence[WorkerConfig], devices: Sequence[str], reference_workers: int | None = None
) -> list[WorkerConfig]:
    """Return one worker for each device, and the episode and reward workers. A reward model shares the last.

    The last devices score, `reference_workers` of them for each reference stage, and the others generate. If
    that leaves none to generate, the first device does both. Stages share devices if there are too few.
    """
    references = [stage.stage for stage in stages if stage.role == "reference"]
    if references and reference_workers and reference_workers > len(devices):
        raise InvalidRequest(
            f"{reference_workers} reference workers need as many devices, and there are {len(devices)}"
        )
    if not references:
        num_scoring = 0
    elif reference_workers:
        num_scoring = reference_workers * len(references)
    else:
        generates = any(stage.role == "generate" for stage in stages)
        num_scoring = max(len(references), len(devices) // 4 if generates else len(devices))

    devices_by_stage = {"generate": list(devices[: max(1, len(devices) - num_scoring)])}
    for index in range(num_scoring):
        reference = references[index * len(references) // num_scoring]
        devices_by_stage.setdefault(reference, []).append(devices[(index - num_scoring) % len(devices)])
    workers: list[WorkerConfig] = []
    for stage in stages:
        if stage.stage in devices_by_stage:
            workers.extend(stage.replace(device=device) for device in devices_by_stage[stage.stage])
        else:
            workers.append(stage.replace(device=devices[-1]) if stage.has_reward_model else stage)
    return workers


def share_machine(workers: Sequence[WorkerConfig], cores: int) -> list[WorkerConfig]:
    """Divide the cores among the workers that run a model, and each device's memory among those on it.

    A value that the config or the environment already gives stays.
    """
    devices = [worker.device for worker in workers if _runs_model(worker)]

    def with_shares(worker: WorkerConfig) -> WorkerConfig:
        if not _runs_model(worker):
            return worker
        shares: dict[str, float] = {"threads": max(1, cores // len(devices))}
        if not _gpus_of(worker):
            shares["cache_share"] = 1 / devices.count(worker.device)
        for name, share in shares.items():
            if worker.uses(name) and _given(worker, name) is None:
                worker = worker.replace(**{name: share})
        return worker

    return [with_shares(worker) for worker in share_gpus(workers)]


def share_gpus(workers: Sequence[WorkerConfig], trainer_gpus: Collection[str] = ()) -> list[WorkerConfig]:
    """Give each worker that shares a GPU a `memory_share`, which is a share of its total memory.

    A trainer's share and those that the user gave come off first, and the other workers get equal parts
    of the rest. A worker whose cache the user sized gets no limit, but its part is left free for it.
    """
    placed = [(worker, _gpus_of(worker)) for worker in workers]

    def equal_part(gpu: str) -> float | None:
        shares = [_given_share(worker) for worker, gpus in placed if gpu in gpus]
        if gpu in trainer_gpus:
            shares.append(_TRAINER_SHARE)
        if len(shares) == 1:
            return None
        taken = sum(share or 0 for share in shares)
        part = round((_PLANNED_SHARE - taken) / shares.count(None), 3)
        if part < _MIN_SHARE:
            raise InvalidRequest(
                f"{taken:.0%} of {gpu} is given away, which leaves no memory for its other workers; "
                "lower the server's memory fraction, or give them a --memory-share"
            )
        return part

    def with_share(worker: WorkerConfig, gpus: set[str]) -> WorkerConfig:
        cache_is_sized = any(_given(worker, name) is not None for name in ("cache_gib", "cache_share"))
        if cache_is_sized or _given_share(worker) is not None:
            return worker
        parts = [part for gpu in gpus if (part := equal_part(gpu))]
        return worker.replace(memory_share=min(parts)) if parts else worker

    return [with_share(worker, gpus) for worker, gpus in placed]


def server_share(arguments: str) -> float | None:
    """Return the memory fraction that these flags give to vLLM or SGLang, if they give one."""
    values = _SERVER_SHARE_FLAG.findall(arguments)
    return float(values[-1]) if values else None


def _runs_model(worker: WorkerConfig) -> bool:
    return worker.role in MODEL_ROLES or worker.has_reward_model


def _given_share(worker: WorkerConfig) -> float | None:
    share = server_share(_given(worker, "engine_args") or "") or _given(worker, "memory_share")
    return None if share is None else float(share)


def _given(worker: WorkerConfig, name: str) -> Any:
    """Return the value that the config or the environment gives to an option that the worker uses."""
    if not worker.uses(name):
        return None
    value = getattr(worker, name)
    return (os.environ.get(variable_name(name)) or None) if value in (None, "") else value


def _gpus_of(worker: WorkerConfig) -> set[str]:
    """Return the GPUs on which a worker, or the server that it launches, holds a model."""
    if not worker.uses("memory_share") or _given(worker, "engine_url"):
        return set()
    device = _given(worker, "device")
    names = parse_devices(device) if device else list_gpus()[:1]
    return {"cuda:0" if name == "cuda" else name for name in names if name.startswith("cuda")}


def parse_devices(text: str | None) -> list[str]:
    """Turn a list such as `0,1` or `cpu,cpu` into device names. With no list, use every GPU, or the CPU."""
    if not text:
        return list_gpus() or ["cpu"]
    names = [name.strip() for name in text.split(",")]
    return [f"cuda:{name}" if name.isdigit() else name for name in names]


def list_gpus() -> list[str]:
    """List the visible GPUs. It avoids torch, which would hold memory on each until this process ends."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        names = [name.strip() for name in visible.split(",")]
        return [f"cuda:{index}" for index, name in enumerate(names) if name not in ("", "-1")]
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    return [f"cuda:{index}" for index in range(listing.stdout.count("(UUID: GPU-"))]
