"""The backend in plain torch, for any device and dtype. The faster ones build on it."""

from collections import defaultdict
from collections.abc import Iterator, Set
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workers.model.attention import AttentionLayer
from workers.model.backends import plain_sampler
from workers.model.backends.hardware import hardware_of
from workers.model.cache import KVCache, KVCacheSpec, LayerCache
from workers.model.decoder import Decoder, Inputs
from workers.model.forward_batch import ForwardBatch, to_device
from workers.model.recurrent import RecurrentLayer
from workers.model.step import SamplingBatch

_TILE_QUERIES = 128


class _Tile(NamedTuple):
    """Runs of queries that attend in one call. Each field has a row for each run."""

    rows: Tensor  # of the queries in the packed input
    query_positions: Tensor
    key_slots: Tensor
    key_positions: Tensor


class PagedAttention:
    """Writes a step's keys and values to the cache, and attends to the cache."""

    def __init__(self, block_size: int = 16) -> None:
        self.block_size = block_size

    def allocate(self, spec: KVCacheSpec, num_blocks: int) -> LayerCache:
        """Allocate one layer's keys and values, contiguous."""
        shape = num_blocks, self.block_size, spec.num_kv_heads
        return LayerCache(
            keys=torch.empty(*shape, spec.head_size, dtype=spec.dtype, device=spec.device),
            values=torch.empty(*shape, spec.value_head_size, dtype=spec.dtype, device=spec.device),
        )

    def __call__(
        self,
        batch: ForwardBatch,
        kv_cache: KVCache,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        """Run one layer's attention. Writing comes first, so that a chunk may read what another adds."""
        cache = kv_cache.layers[layer.layer_index]
        _write(batch, cache, key, value)
        self.fill_forks(batch, cache)
        return self.read(batch, cache, layer, query)

    def fill_forks(self, batch: ForwardBatch, cache: LayerCache) -> None:
        """Copy the slots that forked sequences inherit, once the step's keys and values are stored."""
        if len(batch.slot_copies):
            device = cache.keys.device
            source, target, offset = batch.cached(
                ("slot_copies", device), lambda: to_device(np.transpose(batch.slot_copies), device)
            )
            cache.keys[target, offset] = cache.keys[source, offset]
            cache.values[target, offset] = cache.values[source, offset]

    def read(self, batch: ForwardBatch, cache: LayerCache, layer: AttentionLayer, query: Tensor) -> Tensor:
        """Attend to a cache that already holds the step's keys and values."""
        device = query.device
        tiles = batch.cached(
            ("tiles", layer.window, device), lambda: list(_tiles(batch, layer.window, device))
        )
        out = query.new_empty(*query.shape[:2], cache.values.shape[-1])
        for tile in tiles:
            distance = tile.query_positions[:, :, None] - tile.key_positions[:, None, :]
            mask = distance < 0
            if layer.window is not None:
                mask |= distance >= layer.window
            key = _gather(cache.keys, tile.key_slots)
            value = _gather(cache.values, tile.key_slots)
            out[tile.rows] = _attend(layer, query[tile.rows], key, value, mask)
        return self.read_two_way(batch, cache, layer, query, out)

    def read_two_way(
        self, batch: ForwardBatch, cache: LayerCache, layer: AttentionLayer, query: Tensor, out: Tensor
    ) -> Tensor:
        """Compute again the rows of a causal output that also see later tokens of their image."""
        for seq_index, start, end in batch.images.two_way if batch.images else ():
            row_offset = batch.cu_seqlens_q[seq_index] - batch.chunks[seq_index].start
            rows = slice(row_offset + start, row_offset + end)
            window = layer.window or end
            key_positions = np.arange(max(0, start + 1 - window), end)
            slots = to_device(batch.slots_at(np.array([seq_index]), key_positions)[None], query.device)
            mask = to_device(np.arange(start, end)[:, None] - key_positions >= window, query.device, bool)
            key, value = _gather(cache.keys, slots), _gather(cache.values, slots)
            out[rows] = _attend(layer, query[None, rows], key, value, mask[None])[0]
        return out


def _write(batch: ForwardBatch, cache: LayerCache, key: Tensor, value: Tensor) -> None:
    """Store the step's keys and values."""
    device = key.device
    slot_mapping = batch.cached(("slot_mapping", device), lambda: to_device(batch.slot_mapping, device))
    cache.keys.flatten(0, 1).index_copy_(0, slot_mapping, key)
    cache.values.flatten(0, 1).index_copy_(0, slot_mapping, value)


def _gather(blocks: Tensor, slots: Tensor) -> Tensor:
    return blocks.flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, slots.shape)


def _tiles(batch: ForwardBatch, window: int | None, device: torch.device) -> Iterator[_Tile]:
    """Cut the chunks into runs of queries, and batch runs of a similar shape.

    A short run is padded by repeating its last query and its last key.
    """
    runs_by_shape = defaultdict(list)
    for seq_index, chunk in enumerate(batch.chunks):
        row_offset = batch.cu_seqlens_q[seq_index] - chunk.start
        for start in range(chunk.start, chunk.end, _TILE_QUERIES):
            end = min(start + _TILE_QUERIES, chunk.end)
            first_key = max(0, start + 1 - window) if window else 0
            shape = (end - start - 1).bit_length(), (end - first_key - 1).bit_length()
            runs_by_shape[shape].append((seq_index, row_offset, start, end, first_key))
    for (query_bits, key_bits), runs in runs_by_shape.items():
        max_runs = max(1, hardware_of(device).tile_keys >> (key_bits + query_bits // 2))
        for first in range(0, len(runs), max_runs):
            columns = np.array(runs[first : first + max_runs]).T[:, :, None]
            seq_indices, row_offsets, starts, ends, first_keys = columns
            query_positions = np.minimum(starts + np.arange((ends - starts).max()), ends - 1)
            key_positions = first_keys + np.arange((ends - first_keys).max())
            key_slots = batch.slots_at(seq_indices, np.minimum(key_positions, ends - 1))
            yield _Tile(
                rows=to_device(query_positions + row_offsets, device),
                query_positions=to_device(query_positions, device),
                key_slots=to_device(key_slots, device),
                key_positions=to_device(key_positions, device),
            )


def _attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Attend within each run. The tensors are `[runs, tokens, heads, head_size]`; `mask` is True to hide.

    The query heads that share a key head are treated as more queries, so that no key is repeated.
    """
    num_runs, num_queries, num_heads, head_size = query.shape
    num_kv_heads = key.shape[2]
    query = query.transpose(1, 2).reshape(num_runs, num_kv_heads, -1, head_size)
    key = key.transpose(1, 2)
    value = value.transpose(1, 2)
    mask = mask.repeat(1, num_heads // num_kv_heads, 1)[:, None]
    if layer.softcap is None and layer.sinks is None:
        out = torch.nn.functional.scaled_dot_product_attention(query, key, value, ~mask, scale=layer.scale)
    else:
        scores = query.float() @ key.float().mT * layer.scale
        if layer.softcap is not None:
            scores = (scores / layer.softcap).tanh() * layer.softcap
        log_total = scores.masked_fill_(mask, -torch.inf).logsumexp(-1, keepdim=True)
        if layer.sinks is not None:
            sinks = layer.sinks.float().repeat_interleave(num_queries).view(num_kv_heads, -1, 1)
            log_total = log_total.logaddexp(sinks)
        out = (scores - log_total).exp().to(value.dtype) @ value
    return out.reshape(num_runs, num_heads, num_queries, -1).transpose(1, 2)


class PlainBackend:
    """Runs the model's own modules around paged attention. The other backends replace parts of this."""

    name = "plain"
    slow_path: str | None = None

    def __init__(self, decoder: Decoder, attention: PagedAttention | None = None) -> None:
        self._decoder = decoder
        self._attention = attention or PagedAttention()
        self.block_size = self._attention.block_size
        self.hardware = hardware_of(decoder.device)

    @property
    def batch_invariant(self) -> bool:
        return False

    @property
    def runs_on_any_thread(self) -> bool:
        return False

    def allocate(self, spec: KVCacheSpec, num_blocks: int) -> LayerCache:
        return self._attention.allocate(spec, num_blocks)

    def forward(self, batch: ForwardBatch, inputs: Inputs, kv_cache: KVCache) -> Tensor:
        attend = partial(self._attention, batch, kv_cache)
        recur = partial(self._recur, batch, kv_cache)
        with self._decoder.showing(batch.images) if batch.images else nullcontext():
            return self._decoder.forward(inputs, batch.rotary_positions, attend, recur)

    def _recur(
        self,
        batch: ForwardBatch,
        kv_cache: KVCache,
        layer: RecurrentLayer,
        hidden: Tensor,
        keywords: dict[str, Any],
    ) -> Tensor:
        return kv_cache.states.run(batch, layer, hidden, keywords)

    def sample_logits(self, logits: Tensor, batch: SamplingBatch, num_top: int) -> Tensor:
        return plain_sampler.sample_logits(
            logits, batch, num_top, top_p_candidates=self.hardware.top_p_candidates
        )

    def refresh_weights(self, changed: Set[int]) -> None:
        """Do nothing: the modules read their weights in place."""

    def fall_back(self, failure: str) -> bool:
        return False

    def close(self) -> None:
        """Do nothing: no module was changed."""
