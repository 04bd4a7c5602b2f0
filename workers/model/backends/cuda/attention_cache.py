"""Triton kernels that write the KV cache. The cache must be contiguous."""

import triton
import triton.language as tl
from torch import Tensor

from workers.model.cache import LayerCache


def write_cache(cache: LayerCache, key: Tensor, value: Tensor, slot_mapping: Tensor) -> None:
    """Store each token's key and value in its slot. A token whose slot is negative is padding."""
    num_tokens, num_kv_heads, head_size = key.shape
    _write_kernel[(num_tokens,)](
        cache.keys,
        cache.values,
        key,
        value,
        slot_mapping,
        *key.stride(),
        *value.stride(),
        NUM_KV_HEADS=num_kv_heads,
        HEAD_SIZE=head_size,
        VALUE_SIZE=value.shape[2],
        TILE=triton.next_power_of_2(num_kv_heads * max(head_size, value.shape[2])),
    )


def copy_slots(cache: LayerCache, slot_copies: Tensor) -> None:
    """Fill forked sequences' blocks. Each row of `slot_copies` is a source block, target block and offset."""
    key_size = cache.keys.stride(1)
    value_size = cache.values.stride(1)
    _copy_kernel[(len(slot_copies),)](
        cache.keys,
        cache.values,
        slot_copies.contiguous(),
        BLOCK_SIZE=cache.keys.shape[1],
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        TILE=triton.next_power_of_2(max(key_size, value_size)),
    )


@triton.jit
def _write_kernel(
    keys: tl.tensor,
    values: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    slot_mapping: tl.tensor,
    key_token_stride: int,
    key_head_stride: int,
    key_dim_stride: int,
    value_token_stride: int,
    value_head_stride: int,
    value_dim_stride: int,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slot_mapping + token).to(tl.int64)
    if slot >= 0:
        key += token * key_token_stride
        value += token * value_token_stride
        _write_slot(keys, slot, key, key_head_stride, key_dim_stride, NUM_KV_HEADS, HEAD_SIZE, TILE)
        _write_slot(values, slot, value, value_head_stride, value_dim_stride, NUM_KV_HEADS, VALUE_SIZE, TILE)


@triton.jit
def _write_slot(
    cache: tl.tensor,
    slot: tl.tensor,
    heads: tl.tensor,
    head_stride: int,
    dim_stride: int,
    NUM_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.arange(0, TILE)
    mask = index < NUM_HEADS * HEAD_SIZE
    row = tl.load(heads + index // HEAD_SIZE * head_stride + index % HEAD_SIZE * dim_stride, mask)
    tl.store(cache + slot * (NUM_HEADS * HEAD_SIZE) + index, row, mask)


@triton.jit
def _copy_kernel(
    keys: tl.tensor,
    values: tl.tensor,
    slot_copies: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    copy = slot_copies + 3 * tl.program_id(0)
    offset = tl.load(copy + 2)
    source = tl.load(copy).to(tl.int64) * BLOCK_SIZE + offset
    target = tl.load(copy + 1).to(tl.int64) * BLOCK_SIZE + offset
    _write_slot(keys, target, keys + source * KEY_SIZE, 0, 1, 1, KEY_SIZE, TILE)
    _write_slot(values, target, values + source * VALUE_SIZE, 0, 1, 1, VALUE_SIZE, TILE)
