"""Reference implementations in plain torch of the kernels in `layers.py`.

Each is its kernel's oracle, and takes its place if it fails. None reads a value on the host, so a CUDA
graph can capture any of them.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from workers.model.cache import LayerCache


class Norm(NamedTuple):
    """An RMS norm's parameters."""

    weight: Tensor
    epsilon: float


class Rotary(NamedTuple):
    """What turns a layer's projections into its queries and keys."""

    cos_sin: Tensor  # for each position, half a head of cosines and then half a head of sines
    norms: tuple[Norm, Norm] | None  # of each query head and each key head, with one epsilon


def add_rms_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    return _rms_norm(total, norm), total


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    return norm.weight * (wide * (wide.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()).to(x.dtype)


def rotate_and_write(
    qkv: Tensor, positions: Tensor, slot_mapping: Tensor, rotary: Rotary, cache: LayerCache
) -> Tensor:
    num_kv_heads, head_size = cache.keys.shape[2:]
    heads = qkv.unflatten(1, (-1, head_size))
    query, key, value = heads.tensor_split([-2 * num_kv_heads, -num_kv_heads], dim=1)
    if rotary.norms:
        query, key = map(_rms_norm, (query, key), rotary.norms)
    cos, sin = rotary.cos_sin[positions, None].chunk(2, -1)
    # Padding stores the first row again, since leaving rows out would make a shape depend on the values.
    rows = torch.arange(len(qkv), device=qkv.device) * (slot_mapping >= 0)
    slots = slot_mapping[rows].long()
    cache.keys.flatten(0, 1).index_copy_(0, slots, _rotate(key, cos, sin)[rows])
    cache.values.flatten(0, 1).index_copy_(0, slots, value[rows])
    return _rotate(query, cos, sin)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = heads.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def gated_silu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return nn.functional.silu(gate) * up
