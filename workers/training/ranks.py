"""The little that the trainer needs of `torchrun`. With one process, nothing happens."""

import json
import os
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class Ranks:
    def __init__(self) -> None:
        self.count, self.first = int(os.environ.get("WORLD_SIZE", 1)), os.environ.get("RANK", "0") == "0"
        self.device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
        if self.count > 1:
            if self.device != "cpu":
                torch.cuda.set_device(self.device)
            dist.init_process_group("gloo" if self.device == "cpu" else "cpu:gloo,cuda:nccl")

    def gather(self, value: T) -> list[T]:
        """Every rank's value, as JSON-like data. No rank goes on before all have come here."""
        if self.count == 1:
            return [value]
        body = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        longest = torch.tensor(len(body))
        dist.all_reduce(longest, dist.ReduceOp.MAX)
        bodies = [torch.empty(int(longest), dtype=torch.uint8) for _ in range(self.count)]
        dist.all_gather(bodies, torch.nn.functional.pad(body, (0, int(longest) - len(body)), value=ord(" ")))
        return [json.loads(body.numpy().tobytes()) for body in bodies]

    def add_gradients(self, parameters: Iterable[Any]) -> None:
        for parameter in parameters if self.count > 1 else []:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad)

    def close(self) -> None:
        if self.count > 1:
            dist.destroy_process_group()
