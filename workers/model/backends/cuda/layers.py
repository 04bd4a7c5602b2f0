"""Triton kernels for the work between a layer's matrix products. `plain_layers.py` has them in torch.

Each rounds where the model's own code does. Tile shapes depend only on the model, so a row has the same bits
in any batch. The number of rows is never specialised, so that no new batch size compiles a kernel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.model.backends.cuda.plain_layers import Norm, Rotary
from workers.model.cache import LayerCache

_TILE_VALUES = 2048  # what one program takes, unless a single row is wider


def add_rms_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """Add `x` to the residual stream, if there is one yet. Returns the sum's norm, and the sum."""
    num_rows, width = x.shape
    out = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    tile_width = triton.next_power_of_2(width)
    tile_rows = max(1, _TILE_VALUES // tile_width)
    _add_rms_norm_kernel[(triton.cdiv(num_rows, tile_rows),)](
        x,
        residual,
        norm.weight,
        out,
        total,
        num_rows,
        norm.epsilon,
        WIDTH=width,
        TILE_ROWS=tile_rows,
        TILE_WIDTH=tile_width,
        num_warps=8 if tile_width > _TILE_VALUES else 4,
    )
    return out, total


@triton.jit(do_not_specialize=["num_rows"])
def _add_rms_norm_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    total_ptr: tl.tensor,
    num_rows: int,
    epsilon: float,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    columns = tl.arange(0, TILE_WIDTH)[None, :]
    offsets = rows * WIDTH + columns
    mask = (rows < num_rows) & (columns < WIDTH)
    total = tl.load(x_ptr + offsets, mask, other=0.0)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + offsets, mask, other=0.0)
        total = (total.to(tl.float32) + residual.to(tl.float32)).to(total.dtype)
        tl.store(total_ptr + offsets, total, mask)
    wide = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide, 1) / WIDTH + epsilon)[:, None]
    weight = tl.load(weight_ptr + columns, columns < WIDTH)
    tl.store(out_ptr + offsets, _times(wide * scale, weight), mask)


@triton.jit
def _times(wide: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Round float32 values to the dtype of `factor`, and multiply them by it as torch does."""
    return (wide.to(factor.dtype).to(tl.float32) * factor.to(tl.float32)).to(factor.dtype)


def rotate_and_write(
    qkv: Tensor, positions: Tensor, slot_mapping: Tensor, rotary: Rotary, cache: LayerCache
) -> Tensor:
    """Rotate the joined queries and keys, store the keys and values, and return the queries.

    A row whose slot is negative is padding, and stores nothing. The cache must be contiguous.
    """
    num_kv_heads, head_size = cache.keys.shape[2:]
    num_rows = len(qkv)
    num_heads = qkv.shape[1] // head_size - 2 * num_kv_heads
    query = qkv.new_empty(num_rows, num_heads, head_size)
    q_norm, k_norm = rotary.norms or (None, None)
    tile_half = triton.next_power_of_2(head_size // 2)
    tile_rows = max(1, _TILE_VALUES // (2 * tile_half))
    _rotate_and_write_kernel[(triton.cdiv(num_rows, tile_rows), num_heads + num_kv_heads)](
        qkv,
        positions,
        slot_mapping,
        rotary.cos_sin,
        q_norm and q_norm.weight,
        k_norm and k_norm.weight,
        query,
        cache.keys,
        cache.values,
        num_rows,
        q_norm.epsilon if q_norm else 0.0,
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_SIZE=head_size,
        TILE_ROWS=tile_rows,
        TILE_HALF=tile_half,
    )
    return query


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["positions_ptr", "slots_ptr"])
def _rotate_and_write_kernel(
    qkv_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    num_rows: int,
    epsilon: float,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_HALF: tl.constexpr,
) -> None:
    """A program takes one query head or one key head of some rows. A key head brings its value head."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    head = tl.program_id(1)
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    columns = tl.arange(0, TILE_HALF)[None, :]
    mask = (rows < num_rows) & (columns < HALF)
    source = qkv_ptr + (rows * (NUM_HEADS + 2 * NUM_KV_HEADS) + head) * HEAD_SIZE + columns
    low = tl.load(source, mask, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, mask, other=0.0).to(tl.float32)

    if q_norm_ptr is not None:
        weight_ptr = q_norm_ptr
        if head >= NUM_HEADS:
            weight_ptr = k_norm_ptr
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / HEAD_SIZE + epsilon)[:, None]
        low = _times(low * scale, tl.load(weight_ptr + columns, columns < HALF)).to(tl.float32)
        high = _times(high * scale, tl.load(weight_ptr + HALF + columns, columns < HALF)).to(tl.float32)

    positions = tl.load(positions_ptr + rows, rows < num_rows, other=0).to(tl.int64)
    cos = tl.load(cos_sin_ptr + positions * HEAD_SIZE + columns, mask)
    sin = tl.load(cos_sin_ptr + positions * HEAD_SIZE + HALF + columns, mask)
    new_low = _times(low, cos).to(tl.float32) - _times(high, sin).to(tl.float32)
    new_high = _times(high, cos).to(tl.float32) + _times(low, sin).to(tl.float32)

    if head < NUM_HEADS:
        target = query_ptr + (rows * NUM_HEADS + head) * HEAD_SIZE + columns
        tl.store(target, new_low, mask)
        tl.store(target + HALF, new_high, mask)
    else:
        slots = tl.load(slots_ptr + rows, rows < num_rows, other=-1).to(tl.int64)
        stored = mask & (slots >= 0)
        offsets = (slots * NUM_KV_HEADS + head - NUM_HEADS) * HEAD_SIZE + columns
        tl.store(keys_ptr + offsets, new_low, stored)
        tl.store(keys_ptr + offsets + HALF, new_high, stored)
        value = source + NUM_KV_HEADS * HEAD_SIZE
        tl.store(values_ptr + offsets, tl.load(value, stored), stored)
        tl.store(values_ptr + offsets + HALF, tl.load(value + HALF, stored), stored)


def gated_silu(gate_up: Tensor) -> Tensor:
    """Multiply the SiLU of each row's first half by its second half."""
    num_rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(num_rows, width)
    tile_width = min(triton.next_power_of_2(width), _TILE_VALUES)
    tile_rows = _TILE_VALUES // tile_width
    _gated_silu_kernel[(triton.cdiv(num_rows, tile_rows), triton.cdiv(width, tile_width))](
        gate_up, out, num_rows, WIDTH=width, TILE_ROWS=tile_rows, TILE_WIDTH=tile_width
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _gated_silu_kernel(
    gate_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: int,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    columns = tl.program_id(1) * TILE_WIDTH + tl.arange(0, TILE_WIDTH)[None, :]
    mask = (rows < num_rows) & (columns < WIDTH)
    source = gate_up_ptr + rows * 2 * WIDTH + columns
    gate = tl.load(source, mask, other=0.0).to(tl.float32)
    up = tl.load(source + WIDTH, mask, other=0.0)
    tl.store(out_ptr + rows * WIDTH + columns, _times(gate / (1 + tl.exp(-gate)), up), mask)
