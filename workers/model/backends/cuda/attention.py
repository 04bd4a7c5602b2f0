"""Paged attention in Triton, for decode, prefill and mixed steps.

`plan_attention` and `paged_attention` read no value on the host, and launch grids that depend on shapes
alone, so a CUDA graph can capture them. They launch on the current device.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from workers.model.attention import AttentionLayer
from workers.model.backends.cuda import attention_kernels as kernels
from workers.model.backends.cuda.attention_cache import copy_slots, write_cache
from workers.model.backends.plain import PagedAttention
from workers.model.cache import KVCache, LayerCache
from workers.model.forward_batch import ForwardBatch, to_device

MAX_HEAD_SIZE = 256
SPLIT_KEYS = 512  # changing this changes the last bits of results
MAX_SPLITS = 1024  # that run in parallel in a step; bounds the scratch memory
_SPLIT_PROGRAMS = 128  # for each key head, beyond one for each query tile
_TILE_ROWS = 64
_MAX_GRID_HEIGHT = 65535
_NO_WINDOW = 2**30


class AttentionPlan(NamedTuple):
    """A step's sequences on the device, and which of their key splits run in parallel. Serves all layers."""

    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    first_splits: Tensor  # each sequence's first planned split, or -1
    split_seqs: Tensor  # each planned split's sequence
    num_splits: Tensor  # how many are planned


def kernel_covers(head_size: int, value_head_size: int) -> bool:
    """Whether the attention kernel takes heads of these sizes."""
    return max(head_size, value_head_size) <= MAX_HEAD_SIZE


def plan_attention(block_table: Tensor, seq_lens: Tensor, cu_seqlens_q: Tensor) -> AttentionPlan:
    """Plan one step. The tensors are as in `ForwardBatch`, and a graph must capture this call too.

    The longest decoding sequences get a program for each split, up to `MAX_SPLITS`. The others take their
    splits in turn, with the same result. A sequence with no new token, or with a length of 0, is padding.
    """
    num_seqs = len(seq_lens)
    plan = AttentionPlan(
        block_table=block_table,
        seq_lens=seq_lens,
        cu_seqlens_q=cu_seqlens_q,
        first_splits=seq_lens.new_empty(num_seqs, dtype=torch.int32),
        split_seqs=seq_lens.new_empty(MAX_SPLITS, dtype=torch.int32),
        num_splits=seq_lens.new_zeros(1, dtype=torch.int32),
    )
    kernels.plan_kernel[(num_seqs,)](
        seq_lens,
        cu_seqlens_q,
        plan.first_splits,
        plan.split_seqs,
        plan.num_splits,
        num_seqs,
        MAX_SPLITS,
        SPLIT_KEYS=SPLIT_KEYS,
    )
    return plan


def paged_attention(plan: AttentionPlan, cache: LayerCache, layer: AttentionLayer, query: Tensor) -> Tensor:
    """Attend to a contiguous cache that already holds the step's keys and values.

    `query` and the result are `[tokens, heads, head_size]`. Rows past `cu_seqlens_q[-1]` are left unwritten.
    """
    if query.stride(2) != 1:
        query = query.contiguous()
    num_tokens, num_heads, head_size = query.shape
    _, block_size, num_kv_heads, value_size = cache.values.shape
    num_seqs, max_blocks = plan.block_table.shape
    group = num_heads // num_kv_heads
    padded_head = max(16, triton.next_power_of_2(head_size))
    padded_value = max(16, triton.next_power_of_2(value_size))
    row_bytes = max(padded_head, padded_value) * query.element_size()
    # Two programs fit in the shared memory of an H100's multiprocessor. Loads through the block table take
    # two stages for each tile of keys that is fetched ahead. The sizes have not been timed.
    tile_keys, num_stages = (64, 5) if row_bytes <= 256 else (32, 3)
    window = layer.window or _NO_WINDOW

    use_splits = min(max_blocks * block_size, window) > SPLIT_KEYS and group <= _TILE_ROWS
    splits_per_seq = triton.cdiv(max_blocks * block_size, SPLIT_KEYS)
    max_splits = min(len(plan.split_seqs), num_seqs * splits_per_seq) if use_splits else 0
    num_tiles = num_tokens * group // _TILE_ROWS + num_seqs
    num_programs = min(num_tiles + min(max_splits, _SPLIT_PROGRAMS), _MAX_GRID_HEIGHT)

    out = query.new_empty(num_tokens, num_heads, value_size)
    scratch_width = padded_value + kernels.SCRATCH_EXTRA.value
    shared = {
        "out": out,
        "sinks": layer.sinks,
        "seq_lens": plan.seq_lens,
        "cu_seqlens_q": plan.cu_seqlens_q,
        "first_splits": plan.first_splits,
        "scratch": query.new_empty(max(max_splits, 1), num_heads, scratch_width, dtype=torch.float32),
        "window": window,
        "NUM_KV_HEADS": num_kv_heads,
        "GROUP": group,
        "VALUE_SIZE": value_size,
        "PADDED_VALUE": padded_value,
        "SPLIT_KEYS": SPLIT_KEYS,
        "enable_fp_fusion": False,
    }
    kernels.attention_kernel[num_kv_heads, num_programs](
        query=query,
        keys=cache.keys,
        values=cache.values,
        block_table=plan.block_table,
        split_seqs=plan.split_seqs,
        num_splits=plan.num_splits,
        query_token_stride=query.stride(0),
        query_head_stride=query.stride(1),
        table_stride=plan.block_table.stride(0),
        num_seqs=num_seqs,
        num_tiles=num_tiles,
        use_splits=int(use_splits),
        scale=float(layer.scale),
        softcap=None if layer.softcap is None else float(layer.softcap),
        HEAD_SIZE=head_size,
        PADDED_HEAD=padded_head,
        BLOCK_SIZE=block_size,
        TILE_ROWS=_TILE_ROWS,
        TILE_KEYS=tile_keys,
        num_warps=4,
        num_stages=num_stages,
        **shared,
    )
    if use_splits:
        kernels.merge_kernel[num_seqs, num_kv_heads](PADDED_GROUP=triton.next_power_of_2(group), **shared)
    return out


class TritonAttention(PagedAttention):
    """Writes and reads the cache with Triton kernels, from a step's metadata on the host.

    A layer whose heads are too large for the attention kernel reads its cache in plain torch.
    """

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
        device = query.device
        with torch.cuda.device_of(query):
            slots = batch.cached(("slot_mapping", device), lambda: to_device(batch.slot_mapping, device))
            write_cache(cache, key, value, slots)
            self.fill_forks(batch, cache)
            return self.read(batch, cache, layer, query)

    def fill_forks(self, batch: ForwardBatch, cache: LayerCache) -> None:
        if len(batch.slot_copies):
            device = cache.keys.device
            copy_slots(cache, batch.cached(("copies", device), lambda: to_device(batch.slot_copies, device)))

    def read(self, batch: ForwardBatch, cache: LayerCache, layer: AttentionLayer, query: Tensor) -> Tensor:
        if not kernel_covers(cache.keys.shape[-1], cache.values.shape[-1]):
            return super().read(batch, cache, layer, query)
        plan = batch.cached(("attention_plan", query.device), lambda: _plan_batch(batch, query.device))
        return self.read_two_way(batch, cache, layer, query, paged_attention(plan, cache, layer, query))


def _plan_batch(batch: ForwardBatch, device: torch.device) -> AttentionPlan:
    return plan_attention(
        block_table=to_device(batch.block_table, device, np.int32),
        seq_lens=to_device(batch.seq_lens, device, np.int32),
        cu_seqlens_q=to_device(batch.cu_seqlens_q, device, np.int32),
    )
