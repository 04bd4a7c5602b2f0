"""Captures and runs decode steps as CUDA graphs, one for each padded batch size.

A graph repeats its launches on the addresses that it captured. So a step's inputs are copied into buffers
that never move, and the graphs belong to one KV cache.
"""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from workers.model.backends.cuda.attention import paged_attention, plan_attention
from workers.model.backends.cuda.fused import FusedDecoder
from workers.model.cache import KVCache
from workers.model.decoder import Decoder, Inputs
from workers.model.forward_batch import ForwardBatch, to_device

MAX_BATCH_SIZE = 1024  # a larger step takes the device longer than its launches take the host
_TOKEN_IDS, _POSITIONS, _SLOTS, _SEQ_LENS = range(4)


class GraphPool:
    """Graphs that share their scratch memory, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # the default stream cannot capture

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Return a function that repeats the launches of `step`, which must be safe to run twice.

        `torch.cuda.graph` would also wait for the device and empty the allocator, in the midst of serving.
        """
        graph = torch.cuda.CUDAGraph()
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream), _no_garbage_collection():
                step()  # compiles the kernels, and gives cuBLAS its workspace for this stream
                # Other threads may use the GPU meanwhile, as one that fetches weights does.
                graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(self._stream)
        return graph.replay


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Keep the collector from destroying an old graph, which would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def can_replay(batch: ForwardBatch) -> bool:
    """Whether a step has one token for each sequence, none in an image, starts no fork, and is small."""
    if batch.images and batch.images.has_image_tokens:
        return False
    num_seqs = len(batch.seq_lens)
    return batch.cu_seqlens_q[-1] == num_seqs <= MAX_BATCH_SIZE and not len(batch.slot_copies)


def padded_size(num_seqs: int) -> int:
    """Round a batch size up to 1, 2, 4, or a multiple of 8 that from 64 on is at most an eighth larger."""
    power_of_two = 1 << (num_seqs - 1).bit_length()
    step = min(power_of_two, max(8, power_of_two // 16))
    return math.ceil(num_seqs / step) * step


class DecodeGraphs:
    """The graphs of a fused decoder on one KV cache. Each is captured when a step first needs it."""

    def __init__(self, decoder: Decoder, fused: FusedDecoder, kv_cache: KVCache, pool: GraphPool) -> None:
        self.kv_cache = kv_cache
        self._fused = fused
        self._pool = pool
        self._replays: dict[int, Callable[[], None]] = {}
        self._device = device = decoder.device
        block_size = kv_cache.layers[decoder.layers.start].keys.shape[1]
        max_blocks = min(math.ceil(decoder.max_model_len / block_size), kv_cache.num_blocks)
        self._columns = torch.zeros(4, MAX_BATCH_SIZE, dtype=torch.int32, device=device)
        self._block_table = self._columns.new_zeros(MAX_BATCH_SIZE, max_blocks)
        self._cu_seqlens_q = torch.arange(MAX_BATCH_SIZE + 1, dtype=torch.int32, device=device)
        self._output = torch.zeros(MAX_BATCH_SIZE, decoder.hidden_size, dtype=decoder.dtype, device=device)
        takes_ids = decoder.layers.start == 0
        self._inputs = self._columns[_TOKEN_IDS] if takes_ids else torch.zeros_like(self._output)

    def forward(self, batch: ForwardBatch, inputs: Inputs) -> Tensor:
        """Run a step that `can_replay`, without waiting for the device."""
        size = padded_size(len(inputs))
        self._fill(batch, inputs)
        if size not in self._replays:
            self._replays[size] = self._pool.capture(lambda: self._step(size))
        self._replays[size]()
        return self._output[: len(inputs)].clone()  # the next step overwrites the buffer

    def _fill(self, batch: ForwardBatch, inputs: Inputs) -> None:
        """Copy a step into the buffers. The rows after it attend to nothing, and store nothing."""
        num_seqs = len(inputs)
        columns = np.zeros(self._columns.shape, np.int32)
        columns[_SLOTS] = -1
        columns[_POSITIONS:, :num_seqs] = batch.rotary_positions, batch.slot_mapping, batch.seq_lens
        if not isinstance(inputs, Tensor):
            columns[_TOKEN_IDS, :num_seqs] = inputs
        self._columns.copy_(to_device(columns, self._device, np.int32))
        if isinstance(inputs, Tensor):
            self._inputs[:num_seqs].copy_(inputs, non_blocking=True)
        width = math.ceil(columns[_SEQ_LENS].max() / batch.block_size)
        self._block_table[:num_seqs, :width] = to_device(batch.block_table[:, :width], self._device, np.int32)

    def _step(self, size: int) -> None:
        _, positions, slot_mapping, seq_lens = self._columns[:, :size]
        plan = plan_attention(self._block_table[:size], seq_lens, self._cu_seqlens_q[: size + 1])
        self._output[:size] = self._fused.forward(
            self._inputs[:size], positions, slot_mapping, self.kv_cache, partial(paged_attention, plan)
        )
