"""Writes and reads a version's safetensors files.

A transfer holds one shard's bytes in memory, and moves them a block at a time so that silence is noticed.
"""

import io
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from pipeline.protocol.errors import BadWeights
from workers.weights.watchdog import Progress

BLOCK_BYTES = 8 << 20
_SHARD_BYTES = 64 << 20  # several transfers run at once, and each copies its shard


def split(entries: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Group entries into shards of up to 64 MiB. A larger tensor is a shard of its own."""
    shard: dict[str, Tensor] = {}
    size = 0
    for key, tensor in entries.items():
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        shard[key] = tensor
        size += tensor.nbytes
    if shard:
        yield shard


def write(file: BinaryIO, shard: dict[str, Tensor], progress: Progress) -> None:
    """Write a shard to an open file."""
    try:
        data = memoryview(safetensors.torch.save(shard))
    except KeyError as dtype:
        raise BadWeights(f"a weight has the dtype {dtype}, which cannot be published") from None
    for start in range(0, len(data), BLOCK_BYTES):
        file.write(data[start : start + BLOCK_BYTES])
        progress()


def read(file: BinaryIO, progress: Progress) -> dict[str, Tensor]:
    """Read a shard from an open file. Each tensor has memory of its own."""
    data = io.BytesIO()
    while block := file.read(BLOCK_BYTES):
        data.write(block)
        progress()
    try:
        return safetensors.torch.load(data.getvalue())
    except (SafetensorError, KeyError) as error:  # the latter for a dtype that torch lacks
        raise BadWeights(f"a shard is damaged: {error}") from None
