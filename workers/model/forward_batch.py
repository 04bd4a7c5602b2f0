"""The metadata of one step, which all layers share, and its block tables."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import accumulate
from operator import add, is_
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from workers.model.images import ChunkImages, StepImages
from workers.model.step import Chunk

T = TypeVar("T")


class BlockTables:
    """Copies only the blocks that are new since the last step.

    It knows a table by the identity of its list, so a list may grow between steps but not otherwise change.
    """

    def __init__(self) -> None:
        self._tables: list[list[int]] = []
        self._lengths = np.zeros(0, np.int64)  # how much of each table the array holds
        self._array = np.zeros((0, 0), np.int32)

    def update(self, tables: list[list[int]]) -> np.ndarray:
        """Return a row for each table, padded with 0. It is valid until the next call."""
        lengths = np.fromiter(map(len, tables), np.int64, len(tables))
        width = int(lengths.max())
        if width > self._array.shape[1]:
            self._array = np.pad(self._array, ((0, 0), (0, width + width // 8 - self._array.shape[1])))
        if len(tables) != len(self._tables) or not all(map(is_, tables, self._tables)):
            self._reorder(tables, width)
        grown = (lengths > self._lengths).nonzero()[0]
        starts, ends = self._lengths[grown].tolist(), lengths[grown].tolist()
        for row, start, end in zip(grown.tolist(), starts, ends, strict=True):
            self._array[row, start:end] = tables[row][start:end]
        self._lengths = lengths
        return self._array[:, :width]

    def _reorder(self, tables: list[list[int]], width: int) -> None:
        """Move the rows of known tables to their new places, and give each other table an empty row."""
        row_of = {id(table): row for row, table in enumerate(self._tables)}
        old_rows = np.array([row_of.get(id(table), -1) for table in tables])
        known = old_rows >= 0
        columns = min(self._array.shape[1], 2 * width)
        if known.any():
            self._array, self._lengths = self._array[old_rows, :columns], self._lengths[old_rows] * known
            self._array[~known] = 0
        else:
            self._array = np.zeros((len(tables), columns), np.int32)
            self._lengths = np.zeros(len(tables), np.int64)
        self._tables = tables


def to_device(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """Copy numbers from the host into a tensor, without waiting for a CUDA device."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
    if device.type == "cuda":  # torch reuses pinned memory only after the copy from it has run
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)  # a copy that does not wait could read the array after it is freed


class ForwardBatch:
    """Where a step's tokens lie: in the packed input, in their sequences and in the KV cache.

    Each array is computed on the host when it is first read, so a backend pays only for those that it uses.
    """

    def __init__(
        self,
        chunks: Sequence[Chunk],
        block_size: int,
        tables: BlockTables | None = None,
        images: Sequence[ChunkImages] = (),
    ) -> None:
        """`tables` has the block tables of the step before, so that only new blocks are copied.

        `images` has an element for each chunk, or is empty.
        """
        self.chunks = chunks
        self.block_size = block_size
        self._tables = tables
        self._backend_metadata: dict[Hashable, Any] = {}
        self.images = StepImages(chunks, images, self.positions) if images else None

    @cached_property
    def _sizes(self) -> list[int]:
        return [chunk.size for chunk in self.chunks]

    @cached_property
    def _starts(self) -> list[int]:
        return [chunk.start for chunk in self.chunks]

    @cached_property
    def _one_token_each(self) -> bool:
        return self._sizes.count(1) == len(self.chunks)

    @cached_property
    def cu_seqlens_q(self) -> list[int]:
        """The first row of each chunk in the packed input, and then the number of rows."""
        return [0, *accumulate(self._sizes)]

    @cached_property
    def seq_lens(self) -> list[int]:
        """The length of each sequence after this step."""
        return list(map(add, self._starts, self._sizes))

    @cached_property
    def seq_indices(self) -> np.ndarray:
        """The index of each token's chunk."""
        indices = np.arange(len(self.chunks))
        return indices if self._one_token_each else indices.repeat(self._sizes)

    @cached_property
    def positions(self) -> np.ndarray:
        """The index of each token in its sequence."""
        starts = np.array(self._starts, np.int64)
        if self._one_token_each:
            return starts
        return np.arange(len(self.seq_indices)) + (starts - self.cu_seqlens_q[:-1]).take(self.seq_indices)

    @property
    def rotary_positions(self) -> np.ndarray:
        """Each token's position for the rotary embedding. Only tokens of an image have several axes."""
        return self.images.positions if self.images else self.positions

    @cached_property
    def block_table(self) -> np.ndarray:
        """A row of int32 block numbers for each chunk, padded with 0. The next step may overwrite it."""
        return (self._tables or BlockTables()).update([chunk.block_table for chunk in self.chunks])

    @cached_property
    def slot_mapping(self) -> np.ndarray:
        """The cache slot that takes each token's key and value."""
        return self.slots_at(self.seq_indices, self.positions)

    @cached_property
    def slot_copies(self) -> np.ndarray:
        """A row for each slot that a forked sequence inherits: the source block, target block and offset."""
        forks = [
            (chunk.copy_from, chunk.block_table[chunk.start // self.block_size], chunk.start)
            for chunk in self.chunks
            if chunk.copy_from is not None
        ]
        if not forks:
            return np.empty((0, 3), np.int64)
        sources, targets, starts = np.array(forks).T
        rows, offsets = np.nonzero(np.arange(self.block_size) < starts[:, None] % self.block_size)
        return np.stack([sources[rows], targets[rows], offsets], 1)

    def slots_at(self, seq_indices: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Look up the cache slots of the given positions in the given sequences."""
        blocks = self.block_table[seq_indices, positions // self.block_size]
        return blocks * self.block_size + positions % self.block_size

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """Build a backend's own form of the metadata once, and reuse it for the step's other layers."""
        if key not in self._backend_metadata:
            self._backend_metadata[key] = build()
        return self._backend_metadata[key]
