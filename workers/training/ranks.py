"""The trainer's ranks: how they are laid out, and how they share work and keep in step."""

import heapq
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar

import msgpack
import numpy as np
import torch
import torch.distributed as dist

from pipeline import Group, InvalidRequest
from pipeline.launch.launcher import RENDEZVOUS
from pipeline.protocol import codec
from workers.model.backends.cpu.kernels import keep_freed_memory
from workers.weights import distributed

T = TypeVar("T")

# With long samples, one rank's batch or backward pass can take far longer than torch's default of 10 minutes.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)


class Ranks:
    """This process's place among the trainer's ranks. With a single process, the collectives do nothing.

    Each `tp` neighbouring ranks compute on the same groups. Experts are spread over `ep` ranks.
    """

    def __init__(self, *, tp: int = 1, ep: int = 1) -> None:
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        self.rank = int(os.environ.get("RANK", 0))
        for flag, size in ("--trainer-tp", tp), ("--trainer-ep", ep):
            if self.count % size:
                raise InvalidRequest(f"{flag} {size} does not divide the number of ranks, {self.count}")
        if ep > 1 and ep % tp:
            raise InvalidRequest(f"--trainer-ep {ep} is not a multiple of --trainer-tp {tp}")
        self.tp, self.ep = tp, ep
        self.first = self.rank == 0
        self.first_in_tp = self.rank % tp == 0  # of the ranks with the same groups, only its sums count
        self.device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
        if self.count > 1 and not dist.is_initialized():
            if self.device != "cpu":
                torch.cuda.set_device(self.device)
            backend = "gloo" if self.device == "cpu" else "cpu:gloo,cuda:nccl"
            meeting = os.environ.get(RENDEZVOUS)  # or else MASTER_ADDR and MASTER_PORT
            dist.init_process_group(backend, meeting, _COLLECTIVE_TIMEOUT, self.count, self.rank)

    @property
    def has_bfloat16(self) -> bool:
        """Whether this rank's hardware computes in bfloat16."""
        if self.device == "cpu":
            return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def tune_allocator(self, *, recomputes: bool = False) -> None:
        """Reuse freed host memory, but not for gathered or recomputed layers, whose gaps swell the heap."""
        keep_freed_memory(1 << 20 if self.count > 1 or recomputes else 32 << 20)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank. JSON must be able to hold it."""
        return distributed.gather(value)

    def barrier(self) -> None:
        """Wait until every rank has got here."""
        self.gather(None)

    def in_step(self, items: Sequence[T]) -> list[T | None]:
        """Return the items, and then None until this rank has as many as any other."""
        return [*items, *[None] * (max(self.gather(len(items))) - len(items))]

    def balance(self, groups: Sequence[Group]) -> list[Group]:
        """Trade groups so that all ranks have about as many tokens, and return those of this rank."""
        if self.count == 1:
            return list(groups)
        bodies = [msgpack.packb([codec.encode(group), group.image_files]) for group in groups]
        sizes = self.gather([(_tokens(group), len(body)) for group, body in zip(groups, bodies, strict=True)])
        shares = deal([[tokens for tokens, _ in row] for row in sizes], self.count // self.tp)
        outgoing = [
            b"".join(bodies[index] for source, index in shares[rank // self.tp] if source == self.rank)
            for rank in range(self.count)
        ]
        share = shares[self.rank // self.tp]
        incoming = [0] * self.count
        for source, index in share:
            incoming[source] += sizes[source][index][1]
        sent = torch.from_numpy(np.frombuffer(bytearray().join(outgoing), np.uint8))
        received = torch.empty(sum(incoming), dtype=torch.uint8)
        dist.all_to_all_single(received, sent, incoming, [len(part) for part in outgoing])
        parts = received.split([sizes[source][index][1] for source, index in share]) if share else []
        return [_unpacked(part.numpy().tobytes()) for part in parts]

    def close(self) -> None:
        if self.count > 1:
            dist.destroy_process_group()


def deal(tokens: Sequence[Sequence[int]], count: int) -> list[list[tuple[int, int]]]:
    """Deal groups into `count` shares: the largest first, each to the share with the fewest tokens.

    `tokens` has a row for each rank. A share is a sorted list of ranks and of places in their rows.
    """
    places = [(rank, index) for rank, row in enumerate(tokens) for index in range(len(row))]
    shares: list[list[tuple[int, int]]] = [[] for _ in range(count)]
    loads = [(0, share) for share in range(count)]
    for rank, index in sorted(places, key=lambda place: -tokens[place[0]][place[1]]):
        load, share = loads[0]
        shares[share].append((rank, index))
        heapq.heapreplace(loads, (load + tokens[rank][index], share))
    return [sorted(share) for share in shares]


def _unpacked(body: bytes) -> Group:
    message, image_files = msgpack.unpackb(body)
    group = codec.decode(message, Group)
    group.image_files = image_files
    return group


def _tokens(group: Group) -> int:
    return group.num_prompt_tokens + sum(sequence.num_tokens for sequence in group.sequences)
