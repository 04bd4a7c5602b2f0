"""Data parallelism under `torchrun`: the few collective operations that the trainer needs."""

import os
from collections.abc import Iterable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from workers.weights import distributed

T = TypeVar("T")

# With long samples, one rank's batch or backward pass can take far longer than torch's default of 10 minutes.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)


class Ranks:
    """This process's place among the trainer's ranks. With a single process, the collectives do nothing."""

    def __init__(self) -> None:
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        self.first = os.environ.get("RANK", "0") == "0"
        self.device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
        if self.count > 1:
            if self.device != "cpu":
                torch.cuda.set_device(self.device)
            backend = "gloo" if self.device == "cpu" else "cpu:gloo,cuda:nccl"
            dist.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)

    @property
    def has_bfloat16(self) -> bool:
        """Whether this rank runs on a GPU that computes in bfloat16."""
        return self.device != "cpu" and torch.cuda.is_bf16_supported(including_emulation=False)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank. JSON must be able to hold it."""
        return distributed.gather(value)

    def barrier(self) -> None:
        """Wait until every rank has got here."""
        self.gather(None)

    def all_reduce_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Replace each gradient with its sum over all ranks."""
        if self.count == 1:
            return
        for parameter in parameters:
            if parameter.grad is None:  # a rank with an empty batch must still take part
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad)

    def close(self) -> None:
        if self.count > 1:
            dist.destroy_process_group()
