"""The defaults and limits that depend on the kind of device."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import psutil
import torch


@dataclass(frozen=True)
class Hardware:
    """What suits one kind of device, whichever backend runs on it."""

    default_dtype: torch.dtype
    tower_dtype: torch.dtype | None  # that towers run in, if not the model's
    asynchronous: bool  # whether the host is free while the device computes
    step_tokens: int  # the default for the tokens in one step
    max_sequences: Callable[[int], int]  # the default for the sequences in one step, given the threads
    # The memory that a KV cache may take by default, given the bytes of the weights that load after it
    spare_bytes: Callable[[torch.device, int], float]
    logit_bytes: int  # the most logits that are held at once
    tile_keys: int  # the most keys that plain attention gathers at once, which bounds a step's memory
    state_bytes: int  # the most recurrent state that one layer gathers at once
    # Top-p first looks among so many tokens. None is for a device where a second look would stall the host.
    top_p_candidates: int | None
    check_tokens: int  # the length of the load-time check's sequence, which must fill more than a block


def _spare_host_bytes(_: torch.device, __: int) -> float:
    return float(min(psutil.virtual_memory().available / 4, 4 << 30))


def _spare_cuda_bytes(device: torch.device, late_bytes: int) -> float:
    """Size a cache by what is left of this process's share of the GPU, or by the free memory if less."""
    torch.cuda.empty_cache()
    free_on_gpu, total = torch.cuda.mem_get_info(device)
    share = torch.cuda.get_per_process_memory_fraction(device)
    free = max(0.0, min(free_on_gpu, share * total - torch.cuda.memory_reserved(device)))
    usable = free - (2 << 30)  # the rest is for a step's activations and logits, or an image's
    return max(min(0.8 * usable, usable - late_bytes), free / 5)


CPU = Hardware(
    default_dtype=torch.float32,
    tower_dtype=torch.float32,  # torch's half precision is many times slower on most processors
    asynchronous=False,
    step_tokens=512,
    # A CPU gains little from a larger batch, and jobs that stay in the queue go to the first free worker.
    max_sequences=lambda threads: min(128, 24 * threads),
    spare_bytes=_spare_host_bytes,
    logit_bytes=8 << 20,
    tile_keys=1 << 13,
    state_bytes=10 << 20,
    top_p_candidates=1024,
    check_tokens=48,
)
_ACCELERATOR = replace(
    CPU,
    tower_dtype=None,
    asynchronous=True,
    step_tokens=8192,
    max_sequences=lambda _: 1024,
    logit_bytes=128 << 20,
    tile_keys=1 << 17,
    state_bytes=256 << 20,
    top_p_candidates=None,
)
CUDA = replace(_ACCELERATOR, default_dtype=torch.bfloat16, spare_bytes=_spare_cuda_bytes, check_tokens=300)


def hardware_of(device: torch.device) -> Hardware:
    return {"cpu": CPU, "cuda": CUDA}.get(device.type, _ACCELERATOR)
