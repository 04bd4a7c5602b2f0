"""What a run asks for, the hosts that it has, and the `Plan` of processes that `placement.py` makes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pipeline.config import (
    LOCAL_ENGINES,
    MODEL_ROLES,
    REMOTE_ENGINES,
    WorkerConfig,
    parse_rewards,
)
from pipeline.protocol.errors import InvalidRequest

PROMPT_TOKENS = 1024  # assumed, since only a worker counts them


@dataclass(frozen=True)
class Device:
    """A GPU, or the CPU."""

    name: str  # on its host, such as `cuda:3` or `cpu`
    memory: float | None = None  # bytes, if known
    has_bfloat16: bool = True
    taken: float = 0  # the bytes that other programs hold

    @property
    def is_gpu(self) -> bool:
        return self.name.startswith("cuda")


@dataclass(frozen=True)
class Host:
    """A machine. Without `devices`, it has one place for workers, and they choose its CPU."""

    name: str
    devices: Sequence[Device]
    cores: int
    memory: float | None = None  # bytes, if known


@dataclass(frozen=True)
class Training:
    """What the plan must know of a trainer. It chooses what is None."""

    model: str
    ranks: int | None = None
    lora_rank: int = 0
    micro_batch_tokens: int | None = None
    earlier_ranks: int | None = None  # of the run that it resumes, which keep its batch
    multiple: int = 1  # the ranks are a multiple of it
    dtype: str | None = None  # the workers'
    overlaps: bool = False  # whether workers generate while it trains
    shares_gpus: bool = False  # whether workers run beside its ranks even if other GPUs are free
    train_towers: bool = False


@dataclass(frozen=True)
class Job:
    """What to place: one config for each stage, and perhaps a trainer."""

    stages: Sequence[WorkerConfig]
    training: Training | None = None
    sample_tokens: int = 4096  # of the longest sample, with its prompt
    reference_workers: int | None = None  # for each reference stage
    caches_hold_context: bool = False  # whether a worker must have room for the longest sample of its model

    @property
    def models(self) -> set[str]:
        """The models whose sizes count."""
        held = {model for stage in self.stages for model in models_of(stage)}
        return held | {self.training.model} if self.training else held


@dataclass(frozen=True)
class Process:
    """A worker, or without `worker` a trainer rank."""

    host: str
    devices: Sequence[Device]
    worker: WorkerConfig | None = None
    needs: float | None = None  # the least bytes on each device, if known
    share: float | None = None  # of each GPU, if that is limited
    flags: Sequence[str] = ()  # beyond the worker's own
    variables: Mapping[str, str] = field(default_factory=dict)  # beyond the worker's own

    @property
    def name(self) -> str:
        return self.worker.stage if self.worker else "trainer"

    @property
    def arguments(self) -> list[str]:
        """The module to run and its arguments, as `child.python` takes them."""
        return [
            *(["workers", *self.worker.arguments()] if self.worker else ["workers.training"]),
            *self.flags,
        ]

    @property
    def environment(self) -> dict[str, str]:
        """The variables to add to those of its host. They may hold secrets."""
        return {**(self.worker.environment() if self.worker else {}), **self.variables}


@dataclass(frozen=True)
class Plan:
    """The processes of a run."""

    workers: Sequence[Process]
    ranks: Sequence[Process] = ()
    training: Training | None = None  # with the plan's choices
    rank_threads: int | None = None  # for each rank, if it shares the cores

    @property
    def workers_load_first(self) -> bool:
        """Whether a server shares a GPU with a rank. It would count what that loads meanwhile as its own."""
        held = {(rank.host, gpu) for rank in self.ranks for gpu in rank.devices if gpu.is_gpu}
        servers = (one for one in self.workers if one.worker and one.worker.engine in REMOTE_ENGINES)
        return any((one.host, device) in held for one in servers for device in one.devices)

    def table(self) -> str:
        """Return a line for each process, with its devices and its memory on each."""
        rows = [("process", "host", "devices", "dtype", "needs", "gets")]
        for number, one in enumerate([*self.ranks, *self.workers]):
            total = min((device.memory or 0 for device in one.devices if device.is_gpu), default=0)
            gets = gigabytes(total * (one.share or 1)) if total else f"{one.share:.0%}" if one.share else "-"
            devices = ",".join(device.name for device in one.devices) or "-"
            name = one.name if one.worker else f"trainer rank {number}"
            dtype = (one.worker.dtype or default_dtype(one.devices)) if one.worker and one.devices else "-"
            rows.append((name, one.host, devices, dtype, gigabytes(one.needs) if one.needs else "-", gets))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class DoesNotFit(InvalidRequest):
    """The processes need more memory than their devices have."""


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
    for name, frozen_model in references:  # a server would score only at temperature 1
        engine = "native" if options.engine in REMOTE_ENGINES else options.engine
        workers.append(
            options.for_role("reference", model=frozen_model, name=name, engine=engine, engine_url=None)
        )
    return workers


def runs_model(worker: WorkerConfig) -> bool:
    """Whether a worker needs a device."""
    return (worker.role in MODEL_ROLES and not worker.engine_url) or worker.has_reward_model


def models_of(worker: WorkerConfig) -> list[str]:
    """Return the models whose weights a worker, or the server that it launches, holds whole."""
    if worker.role == "reward":
        return [spec.model for spec in parse_rewards(worker.reward or []) if spec.model]
    is_whole = runs_model(worker) and worker.engine != "stub" and not worker.layers
    return [worker.model] if worker.model and is_whole else []


def device_names(text: str) -> list[str]:
    """Turn a list such as `0,1`, `cuda` or `cpu,cpu` into device names."""
    names = (name.strip() for name in text.split(","))
    return [f"cuda:{name}" if name.isdigit() else "cuda:0" if name == "cuda" else name for name in names]


def named_devices(host: Host, text: str) -> list[Device]:
    """Return the devices of such a list, with what `host` knows of them."""
    known = {device.name: device for device in host.devices}
    return [known.get(name, Device(name)) for name in device_names(text)]


def default_dtype(devices: Sequence[Device]) -> str:
    """Return the best dtype that all these devices have."""
    if not any(device.is_gpu for device in devices):
        return "float32"
    return "bfloat16" if all(device.has_bfloat16 for device in devices) else "float16"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
