"""Paged attention with the kernel in `attention.c`. `attention.h` declares the same structures."""

import math
from array import array
from ctypes import Structure, addressof, c_double, c_int64, c_void_p

import numpy as np
from torch import Tensor

from workers.model.attention import AttentionLayer
from workers.model.backends.cpu.kernels import DTYPES, Format, Kernels, allocate_words, fields
from workers.model.backends.plain import PagedAttention
from workers.model.cache import KVCache, KVCacheSpec, LayerCache
from workers.model.forward_batch import ForwardBatch


class PagedLayer(Structure):
    """One layer's cache and attention settings. A `window` or a `softcap` of 0 is none.

    Keys lie as `[blocks, kv_heads, head_size, block_size]`, and values as
    `[blocks, kv_heads, block_size, head_size]`. In bfloat16, each 32-bit word holds two neighbours along
    the third of those dimensions, which is the one that a product sums over.
    """

    _fields_ = (
        *fields(c_void_p, "keys values"),
        *fields(c_int64, "num_kv_heads queries_per_kv head_size window format"),
        *fields(c_double, "scale softcap"),
    )

    def __init__(self, kernels: Kernels, layer: AttentionLayer, cache: LayerCache) -> None:
        _, _, num_kv_heads, head_size = cache.keys.shape
        super().__init__(
            keys=cache.keys.data_ptr(),
            values=cache.values.data_ptr(),
            num_kv_heads=num_kv_heads,
            queries_per_kv=layer.num_heads // num_kv_heads,
            head_size=head_size,
            window=layer.window or 0,
            format=kernels.format_for(cache.keys.dtype),
            scale=layer.scale,
            softcap=layer.softcap or 0,
        )


class BatchMetadata(Structure):
    """A step's metadata as the kernel takes it.

    `block_tables` holds all chunks' tables end to end, and `table_offsets` says where each token's begins.
    A copy is a source block, a target block, and how many of their first slots to copy.
    `last_keys` has the last position that each token sees, and `rotary_rows` its row of the rotary tables.
    Without images both are `positions`, and it is built without numpy, which would slow a lone token's step.
    """

    _fields_ = (
        *fields(c_void_p, "positions table_offsets block_tables copies last_keys rotary_rows"),
        *fields(c_int64, "num_tokens num_copies max_seq_len num_threads"),
    )

    def __init__(self, batch: ForwardBatch, threads: int) -> None:
        block_size = batch.block_size
        self._arrays = [array("q") for _ in range(4)]  # kept alive for the kernel
        positions, table_offsets, block_tables, copies = self._arrays
        max_blocks = 0
        for chunk in batch.chunks:
            positions.extend(range(chunk.start, chunk.end))
            table_offsets.extend([len(block_tables)] * chunk.size)
            block_tables.extend(chunk.block_table)
            max_blocks = max(max_blocks, len(chunk.block_table))
            if chunk.copy_from is not None:
                target = chunk.block_table[chunk.start // block_size]
                copies.extend((chunk.copy_from, target, chunk.start % block_size))
        super().__init__(*[values.buffer_info()[0] for values in self._arrays])
        self.num_tokens = len(positions)
        self.num_copies = len(copies) // 3
        self.max_seq_len = max_blocks * block_size
        self.num_threads = threads
        self.last_keys = self.rotary_rows = self.positions
        if images := batch.images:
            self._last_keys = batch.positions.copy()
            for seq_index, start, end in images.two_way:
                row_offset = batch.cu_seqlens_q[seq_index] - batch.chunks[seq_index].start
                self._last_keys[row_offset + start : row_offset + end] = end - 1
            # For several axes, the step has tables of its own.
            self._rotary_rows = images.positions if images.positions.ndim == 1 else np.arange(self.num_tokens)
            self.last_keys, self.rotary_rows = self._last_keys.ctypes.data, self._rotary_rows.ctypes.data


class CpuAttention(PagedAttention):
    """Writes and reads the cache in one call of the kernel, on `threads` threads."""

    def __init__(self, kernels: Kernels, threads: int) -> None:
        super().__init__(block_size=kernels.width)
        self._kernels = kernels
        self._threads = threads

    def supports(self, layer: AttentionLayer, spec: KVCacheSpec) -> bool:
        return (
            layer.sinks is None
            and spec.dtype in DTYPES
            and spec.head_size == spec.value_head_size
            and spec.head_size % self._kernels.width == 0
        )

    def allocate(self, spec: KVCacheSpec, num_blocks: int) -> LayerCache:
        """Allocate one layer's keys and values. Only the kernel reads them, as `PagedLayer` describes."""
        shape = num_blocks, self.block_size, spec.num_kv_heads, spec.head_size
        words = allocate_words(2 * math.prod(shape) * spec.dtype.itemsize // 4)
        return LayerCache(*words.view(spec.dtype).view(2, *shape))

    def __call__(
        self,
        batch: ForwardBatch,
        kv_cache: KVCache,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        cache = kv_cache.layers[layer.layer_index]
        # The kernel trusts its arguments, so a wrong tensor must not reach it.
        if any(new.shape[1:] != cache.keys.shape[2:] for new in (key, value)):
            raise ValueError(f"the keys and values of layer {layer.layer_index} do not fit its cache")
        paged = PagedLayer(self._kernels, layer, cache)
        metadata = batch.cached("cpu", lambda: BatchMetadata(batch, self._threads))
        inputs = [tensor.float().contiguous() for tensor in (query, key, value)]
        out = query.new_empty(query.shape, dtype=Format(paged.format).input_dtype)
        pointers = map(Tensor.data_ptr, (*inputs, out))
        if self._kernels.attend(addressof(metadata), addressof(paged), *pointers):
            raise MemoryError
        return out.to(query.dtype)
