"""Drives `attention.c`."""

from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workers.model.attention import Attention, Layer, Unsupported
from workers.model.cpu.kernels import Kernels

_BAND_ROWS = 24


def attention_on(kernels: Kernels) -> type[Attention]:
    class CpuAttention(Attention):
        """Keys lie as `[pages, heads, dim, page_size]`, and values as `[pages, heads, page_size, dim]`."""

        page_size = kernels.width

        def allocate(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            (_, heads, dim), pages, size = key.shape, self.store.pages, self.page_size
            if dim % size or value.shape != key.shape or {key.dtype, value.dtype} != {torch.float32}:
                raise Unsupported
            keys, values = key.new_empty(pages, heads, dim, size), key.new_empty(pages, heads, size, dim)
            return keys.permute(0, 3, 1, 2), values.transpose(1, 2)

        def write(self, keys: Tensor, values: Tensor, key: Tensor, value: Tensor) -> None:
            slots = self.once("slots", lambda: torch.from_numpy(self.slots(self.owners, self.positions)))
            kernels.write_pages(*map(Tensor.data_ptr, (key, value, keys, values, slots)), *key.shape)

        def read(self, layer: Layer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            if layer.softcap is not None or layer.sinks is not None:
                raise Unsupported
            _, size, heads, dim = keys.shape
            group, longest = query.shape[1] // heads, self.table.shape[1] * size
            *plan, most = self.once((heads, group), lambda: self._plan(heads, group))
            out = torch.empty_like(query)
            sizes = len(plan[-1]), most, heads, group, dim, layer.window or longest, longest
            if kernels.attend(*map(Tensor.data_ptr, (query, keys, values, out, *plan)), *sizes, layer.scale):
                raise MemoryError
            return out

        def _plan(self, heads: int, group: int) -> list[Any]:
            enough_for_all_threads = len(self.positions) * heads // (2 * torch.get_num_threads())
            most = max(1, min(_BAND_ROWS // group, enough_for_all_threads))
            parts = (
                self.positions,
                self.owners * self.table.shape[1],
                self.table,
                np.array(_bands(self, most)),
            )
            return [*map(torch.from_numpy, parts), most]

    return CpuAttention


def _bands(step: Attention, most: int) -> list[list[int]]:
    """Runs of tokens that read the same pages together: the first, how many, and the positions shared.

    A band is a stretch of one sequence, which shares all positions up to its end, or the next tokens of
    neighbours, which share their first pages.
    """
    size, bands = step.page_size, list[list[int]]()
    for number, (chunk, row) in enumerate(zip(step.chunks, step.first_rows, strict=False)):
        before = step.chunks[number - 1]
        if number and chunk.size == before.size == 1 and bands[-1][1] < most:
            alike = sum(takewhile(bool, map(eq, chunk.pages, before.pages)))
            shared = size * min(alike, chunk.start // size, before.start // size)
            if shared and (bands[-1][1] == 1 or bands[-1][2] == shared):
                bands[-1][1:] = bands[-1][1] + 1, shared
                continue
        for done in range(0, chunk.size, most):
            count = min(most, chunk.size - done)
            bands.append([row + done, count, chunk.start + done + count])
    return bands
