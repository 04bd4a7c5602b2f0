"""Places a run's processes on hosts and devices, given the models' sizes. It reads and starts nothing.

Trainer ranks take the first GPUs. The others form groups of `--tp` on each host, one for each worker.
If ranks leave no group free, workers run beside them. What the user gave always stays.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pipeline.config import (
    REMOTE_ENGINES,
    WorkerConfig,
    variable_name,
)
from pipeline.launch.memory import ModelSize, trainer_bytes, worker_bytes
from pipeline.launch.plan import (
    Device,
    DoesNotFit,
    Host,
    Job,
    Plan,
    Process,
    Training,
    default_dtype,
    models_of,
    named_devices,
    runs_model,
)
from pipeline.launch.shares import is_busy, share_memory, with_shares
from pipeline.protocol.errors import InvalidRequest

_MICRO_BATCH_TOKENS = (4096, 2048, 1024, 512)  # the first that fits is taken
_STEP_TOKENS = {True: 8192, False: 512}  # a worker's default, on a GPU and on a CPU
_ADVISED_LORA_RANK = 32
_SERVER_CONTEXT = re.compile(r"--max.model.len")
_SERVER_SAVES_MEMORY = re.compile(r"quant|offload|--dtype|(?<!\S)-q\b")

Sizes = Mapping[str, ModelSize | None]
_Place = tuple[Host, Sequence[Device]]
_CPU = Device("cpu")


def plan(hosts: Sequence[Host], job: Job, sizes: Sizes) -> Plan:
    """Place a job. If it cannot fit, raise `DoesNotFit` with the sizes and with what would fit.

    A model that has no size is taken to fit.
    """
    if not job.stages:  # what others hold at this moment must not decide the ranks, and so the batch
        hosts = _emptied(hosts, _gpus(hosts))
    try:
        return _first_fit(hosts, job, sizes)
    except DoesNotFit as error:
        advice = {}
        for kind, words, other_hosts, other_job in _alternatives(hosts, job):
            if kind not in advice:
                with suppress(InvalidRequest):
                    _first_fit(other_hosts, other_job, sizes)
                    advice[kind] = words
        ending = f". It would fit with {', or '.join(advice.values())}" if advice else ""
        raise DoesNotFit(f"{error}{ending}") from None


def plan_beside_trainer(hosts: Sequence[Host], job: Job, sizes: Sizes, ranks: int | None) -> Plan:
    """Place workers, and leave room for `ranks` ranks of a trainer that someone else starts.

    That room is for training all weights, or else an adapter. With None, every GPU gets a worker, and the
    first keeps room for one rank if that fits, unless it would cost a server the same on several GPUs.
    """
    model = next((stage.model for stage in job.stages if stage.role == "generate"), None)
    if not model or ranks == 0 or not _gpus(hosts) or (not ranks and _tp(job) > 1):
        return plan(hosts, job, sizes)
    if ranks:  # what its GPUs hold now may be that trainer
        hosts = _emptied(hosts, _gpus(hosts)[:ranks])
    # Room that nobody asked for must not cost a worker its longest samples.
    roomy = job if ranks else replace(job, caches_hold_context=True)
    full = Training(model, ranks or 1, shares_gpus=not ranks)
    lora = replace(full, lora_rank=_ADVISED_LORA_RANK)
    for training in full, lora:
        with suppress(DoesNotFit):
            return _first_fit(hosts, replace(roomy, training=training), sizes)
    return plan(hosts, replace(job, training=lora if ranks else None), sizes)


def place_server(host: Host, worker: WorkerConfig) -> WorkerConfig:
    """Give a lone worker's server the first `--tp` GPUs and a dtype that they have, unless it names them."""
    devices = named_devices(host, worker.device) if worker.device else host.devices[: worker.tp or 1]
    return _on(worker, devices)


def _on(worker: WorkerConfig, devices: Sequence[Device]) -> WorkerConfig:
    if worker.tp and devices and devices[0].is_gpu and worker.tp != len(devices):
        names = ",".join(device.name for device in devices)
        raise InvalidRequest(f"--tp {worker.tp} needs as many GPUs, and the worker has {names}")
    if devices and not worker.device:
        worker = worker.replace(device=",".join(device.name for device in devices))
    if not worker.dtype and default_dtype(devices) == "float16":
        worker = worker.replace(dtype="float16")
    return worker


def _first_fit(hosts: Sequence[Host], job: Job, sizes: Sizes) -> Plan:
    """Try the trainer's possible settings, best first, and each again without the GPUs that others use.

    If none fits, raise the last one's error.
    """
    trainings = _trainings(hosts, job, job.training) if job.training else [None]
    *better, last = [(replace(job, training=one), idle) for one in trainings for idle in (False, True)]
    for choice, only_idle in better:
        with suppress(DoesNotFit):
            return _arrange(hosts, choice, sizes, only_idle)
    return _arrange(hosts, last[0], sizes, last[1])


def _trainings(hosts: Sequence[Host], job: Job, training: Training) -> list[Training]:
    """List the numbers of ranks to try, each with the sizes of a pass, best first."""
    gpus, step = len(_gpus(hosts)), training.multiple
    if training.ranks or not gpus:
        counts = [training.ranks or step]
    elif not job.stages or any(stage.device or stage.engine_url for stage in job.stages):
        counts = list(range(step, gpus + 1, step))  # the fewest, as the other GPUs may be meant for others
    else:  # half of the GPUs, then more, then fewer
        step = math.lcm(step, _tp(job))
        counts = sorted(range(step, gpus + 1, step), key=lambda one: (one < gpus // 2, abs(one - gpus // 2)))
    tokens = [training.micro_batch_tokens] if training.micro_batch_tokens else _MICRO_BATCH_TOKENS
    pairs = [(count, one) for count in counts or [training.multiple] for one in tokens]
    # Sharing all GPUs with the workers comes last, and before it the small passes, which are slow.
    pairs.sort(key=lambda pair: (pair[0] != training.earlier_ranks, pair[0] == gpus, pair[1] < 2048))
    return [replace(training, ranks=count, micro_batch_tokens=one) for count, one in pairs]


def _alternatives(hosts: Sequence[Host], job: Job) -> Iterator[tuple[str, str, Sequence[Host], Job]]:
    """Yield changes that save memory, the smallest of each kind first: the kind, its words and its effect."""
    if training := job.training:
        if not training.lora_rank:
            lora = replace(training, lora_rank=_ADVISED_LORA_RANK)
            yield "lora", f"--lora-rank {_ADVISED_LORA_RANK}", hosts, replace(job, training=lora)
        if training.micro_batch_tokens:
            fewest = replace(training, micro_batch_tokens=_MICRO_BATCH_TOKENS[-1])
            yield (
                "tokens",
                f"--micro-batch-tokens {_MICRO_BATCH_TOKENS[-1]}",
                hosts,
                replace(job, training=fewest),
            )
        for count in range((training.ranks or len(_gpus(hosts))) + 1, len(_gpus(hosts)) + 1):
            yield (
                "ranks",
                f"--trainer-ranks {count}",
                hosts,
                replace(job, training=replace(training, ranks=count)),
            )
    for tp in 2, 4, 8:
        stages = [
            one.replace(tp=tp, engine=one.engine if one.engine in REMOTE_ENGINES else "vllm")
            if one.role == "generate"
            else one
            for one in job.stages
        ]
        has_server = any(one.engine in REMOTE_ENGINES for one in job.stages)
        if _gpus(hosts) and stages != list(job.stages):
            yield (
                "tp",
                f"{'' if has_server else '--engine vllm '}--tp {tp}",
                hosts,
                replace(job, stages=stages),
            )
    if any(one.engine == "vllm" and not _SERVER_CONTEXT.search(one.engine_args) for one in job.stages):
        flag = f"--max-model-len={job.sample_tokens}"
        stages = [one.replace(engine_args=f"{one.engine_args} {flag}") for one in job.stages]
        yield "context", f"--engine-args={flag}", hosts, replace(job, stages=stages)
    if any(is_busy(gpu) for _, [gpu] in _gpus(hosts)):
        yield "gpus", "idle GPUs, which CUDA_VISIBLE_DEVICES chooses", _emptied(hosts, _gpus(hosts)), job
    if gpus := _gpus(hosts):
        job = replace(job, training=replace(training, ranks=None) if training else None)
        host, [gpu] = gpus[0]
        for count in (count for count in (2, 4, 8, 16, 32, 64, 128) if count > len(gpus)):
            cards = [replace(gpu, name=f"cuda:{index}", taken=0) for index in range(min(count, 8))]
            more = [replace(host, name=str(index), devices=cards) for index in range(count // len(cards))]
            yield "gpus", f"{count} such GPUs{' and more ranks' if training else ''}", more, job


def _arrange(hosts: Sequence[Host], job: Job, sizes: Sizes, only_idle: bool) -> Plan:
    """Place a job whose trainer has all its settings."""
    training = job.training
    rank_places = _rank_places(hosts, training) if training else []
    groups = _groups(hosts, _tp(job))
    if only_idle:
        groups = [(host, group) for host, group in groups if not any(map(is_busy, group))] or groups
    is_apart = training and not training.shares_gpus
    held = {(host.name, gpu.name) for host, [gpu] in rank_places if gpu.is_gpu and is_apart}
    free = [
        (host, group) for host, group in groups if not any((host.name, one.name) in held for one in group)
    ]
    workers = [
        _worker(stage, host, devices, job, sizes) for stage, (host, devices) in _assign(job, free or groups)
    ]
    ranks = []
    if training:
        served = [one.worker.dtype for one in workers if one.worker and one.worker.role == "generate"]
        training = replace(training, dtype=training.dtype or next(filter(None, served), None))
        ranks = [_rank(number, rank_places, training, job, sizes) for number in range(len(rank_places))]

    processes = share_memory(hosts, [*ranks, *workers])
    ranks, workers = processes[: len(ranks)], processes[len(ranks) :]
    cores = {host.name: host.cores for host in hosts}
    # On-policy, ranks and workers take turns, so each side gets all the cores.
    sides = 2 if training and training.overlaps and workers else 1
    sharers = {host: count * sides for host, count in Counter(rank.host for rank in ranks).items()}
    threads = min(
        (max(1, cores[host] // count) for host, count in sharers.items() if count > 1), default=None
    )
    return Plan([with_shares(one, workers, cores[one.host]) for one in workers], ranks, training, threads)


def _gpus(hosts: Sequence[Host]) -> list[_Place]:
    return [(host, [device]) for host in hosts for device in host.devices if device.is_gpu]


def _emptied(hosts: Sequence[Host], gpus: Sequence[_Place]) -> list[Host]:
    """Return the hosts as if no other program held memory on these GPUs."""
    return [
        replace(
            host, devices=[replace(one, taken=0) if (host, [one]) in gpus else one for one in host.devices]
        )
        for host in hosts
    ]


def _tp(job: Job) -> int:
    """Return how many devices the plan gives to each worker."""
    return max((stage.tp or 1 for stage in job.stages if not stage.device), default=1)


def _rank_places(hosts: Sequence[Host], training: Training) -> list[_Place]:
    count, gpus = training.ranks or 1, _gpus(hosts)
    if count % training.multiple:
        raise InvalidRequest(f"--trainer-tp and --trainer-ep must divide the number of ranks, {count}")
    if gpus and count > len(gpus):
        raise InvalidRequest(f"{count} trainer ranks need as many GPUs, and there are {len(gpus)}")
    return gpus[:count] or [(hosts[0], [_CPU])] * count


def _groups(hosts: Sequence[Host], tp: int) -> list[_Place]:
    """Cut each host's devices into groups of `tp`. Where any host has devices, the others get no model."""
    groups: list[_Place] = []
    for host in hosts:
        if len(host.devices) % tp and _gpus([host]):
            raise InvalidRequest(f"--tp {tp} does not divide the number of GPUs, {len(host.devices)}")
        groups += [(host, host.devices[start : start + tp]) for start in range(0, len(host.devices), tp)]
    return groups or [(host, []) for host in hosts]


def _assign(job: Job, groups: Sequence[_Place]) -> Iterator[tuple[WorkerConfig, _Place]]:
    """Yield each worker with its place. A reward model shares the last device.

    The last groups score, and the others generate. If that leaves none to generate, the first does both.
    Stages share groups if there are too few.
    """
    references = [stage.stage for stage in job.stages if stage.role == "reference"]
    if references and job.reference_workers and job.reference_workers > len(groups):
        raise InvalidRequest(
            f"{job.reference_workers} reference workers need as many devices, and there are {len(groups)}"
        )
    if not references:
        num_scoring = 0
    elif job.reference_workers:
        num_scoring = job.reference_workers * len(references)
    else:
        generates = any(stage.role == "generate" for stage in job.stages)
        num_scoring = max(len(references), len(groups) // 4 if generates else len(groups))
    places = {"generate": list(groups[: max(1, len(groups) - num_scoring)])}
    for index in range(num_scoring):
        reference = references[index * len(references) // num_scoring]
        places.setdefault(reference, []).append(groups[(index - num_scoring) % len(groups)])

    first_host, (last_host, last_group) = groups[0][0], groups[-1]
    for stage in job.stages:
        if not runs_model(stage):
            yield stage, (first_host, [])
        elif stage.device:
            yield stage, (first_host, named_devices(first_host, stage.device))
        elif stage.stage in places:
            yield from ((stage, place) for place in places[stage.stage])
        else:
            yield stage, (last_host, last_group[-1:])


def _worker(stage: WorkerConfig, host: Host, devices: Sequence[Device], job: Job, sizes: Sizes) -> Process:
    if not runs_model(stage):
        return Process(host.name, [], stage)
    devices = list(dict.fromkeys(devices))  # a group of CPUs is one device
    stage = _on(stage, devices)
    devices = devices or [_CPU]
    held = [sizes.get(model) for model in models_of(stage)]
    known = [size for size in held if size]
    if not held or len(known) < len(held) or _SERVER_SAVES_MEMORY.search(stage.engine_args):
        return Process(host.name, devices, stage)
    # vLLM does not start with a cache that is shorter than the context.
    whole = job.caches_hold_context or (
        stage.engine == "vllm" and not _SERVER_CONTEXT.search(stage.engine_args)
    )
    has_cache = stage.cache_gib is None and stage.role != "reward"
    needs = sum(
        worker_bytes(
            size,
            width=_width(stage.dtype, devices),
            sample_tokens=(size.context if whole else job.sample_tokens) if has_cache else 0,
            step_tokens=stage.step_tokens or _STEP_TOKENS[devices[0].is_gpu],
        )
        for size in known
    )
    return Process(host.name, devices, stage, needs / len(devices) + (stage.cache_gib or 0) * 2**30)


def _rank(number: int, places: Sequence[_Place], training: Training, job: Job, sizes: Sizes) -> Process:
    host, [device] = places[number]
    neighbours = [index for index, (other, _) in enumerate(places) if other is host]
    variables: dict[str, Any] = {
        "RANK": number,
        "WORLD_SIZE": len(places),
        "LOCAL_RANK": neighbours.index(number),
        "LOCAL_WORLD_SIZE": len(neighbours),
        variable_name("micro_batch_tokens"): training.micro_batch_tokens,
        variable_name("dtype"): training.dtype,
    }
    needs = None
    if size := sizes.get(training.model):
        # A host's memory can swap, and passes are seldom full, so a CPU is held only to the model's state.
        needs = trainer_bytes(
            size,
            width=2 if device.is_gpu and device.has_bfloat16 and training.dtype != "float32" else 4,
            ranks=len(places),
            lora_rank=training.lora_rank,
            micro_batch_tokens=(training.micro_batch_tokens or 0) if device.is_gpu else 0,
            sample_tokens=job.sample_tokens if device.is_gpu else 0,
            published_width=0 if device.is_gpu else _width(training.dtype, [device]),
            train_towers=training.train_towers,
        )
    given = {name: str(value) for name, value in variables.items() if value is not None}
    return Process(host.name, [device], needs=needs, variables=given)


def _width(dtype: str | None, devices: Sequence[Device]) -> int:
    return 4 if (dtype or default_dtype(devices)) == "float32" else 2
