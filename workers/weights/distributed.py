"""Collectives of a trainer's ranks: to gather sharded weights, plain values, and a publish's outcome."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from pipeline.protocol.errors import PipelineError, error_for
from workers.model.checkpoint.architecture import one_line

T = TypeVar("T")


def is_fsdp(model: nn.Module) -> bool:
    """Whether FSDP or FSDP2 shards some part of the model."""
    if not dist.is_initialized():
        return False
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    return any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in model.modules())


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Gather a sharded model's weights in rank 0's host memory. Every rank must call it."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    offload = torch.accelerator.is_available()  # FSDP1 fails to offload from a CPU
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=offload))


def gather(value: T) -> list[T]:
    """Return every rank's value, on every rank. Values travel as JSON, as torch would pickle objects."""
    if not dist.is_initialized():
        return [value]
    device = "cpu" if "cpu:" in dist.get_backend_config() else torch.accelerator.current_accelerator()
    encoded = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(device)
    max_length = torch.tensor(len(encoded), device=device)
    dist.all_reduce(max_length, dist.ReduceOp.MAX)
    # `all_gather` needs tensors of one length, and JSON ignores trailing spaces.
    padded = nn.functional.pad(encoded, (0, int(max_length) - len(encoded)), value=ord(" "))
    gathered = [torch.empty_like(padded) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, padded)
    return [json.loads(tensor.cpu().numpy().tobytes()) for tensor in gathered]


def on_first_rank(publish: Callable[[], int]) -> int:
    """Call `publish` on rank 0. Every rank returns its version, or raises its error."""
    if dist.is_initialized() and dist.get_rank() != 0:
        outcome: dict[str, Any] = gather({})[0]
        if "version" not in outcome:
            raise error_for(outcome["code"], outcome["message"])
        return int(outcome["version"])
    try:
        version = publish()
    except PipelineError as error:
        gather({"code": error.code, "message": str(error)})
        raise
    except Exception as error:
        gather({"code": PipelineError.code, "message": f"rank 0 could not publish: {one_line(error)}"})
        raise
    gather({"version": version})
    return version
