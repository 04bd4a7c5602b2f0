"""The CUDA backend."""

from collections.abc import Callable, Set
from functools import partial

import numpy as np
import torch
from torch import Tensor

from workers.model import lora
from workers.model.attention import AttentionLayer
from workers.model.backends.cuda import graphs, matmul, sampler
from workers.model.backends.cuda.attention import MAX_HEAD_SIZE, TritonAttention, kernel_covers
from workers.model.backends.cuda.fused import FusedDecoder
from workers.model.backends.cuda.graphs import GraphPool
from workers.model.backends.cuda.self_check import SelfCheck, try_attention, try_decode
from workers.model.backends.plain import PagedAttention, PlainBackend
from workers.model.backends.protocol import Unsupported
from workers.model.cache import KVCache, LayerCache
from workers.model.decoder import Decoder, Inputs
from workers.model.forward_batch import ForwardBatch, to_device
from workers.model.linear import plain_linear
from workers.model.step import SamplingBatch


class CudaBackend(PlainBackend):
    """Runs as much of the model on the Triton kernels as they cover. A part that fails falls back alone.

    Layers like Llama's are fused, and their decode steps are CUDA graphs. Other models keep their own loop
    around the attention kernel.
    """

    name = "cuda"

    def __init__(
        self,
        decoder: Decoder,
        *,
        deterministic: bool = False,
        new_pool: Callable[[torch.device], GraphPool] = GraphPool,
    ) -> None:
        self._check = SelfCheck(decoder.device, decoder.dtype)
        super().__init__(decoder, _choose_attention(self._check, decoder))
        specs = decoder.cache_specs.values()
        if uncovered := sum(not kernel_covers(spec.head_size, spec.value_head_size) for spec in specs):
            self._check.slow_paths.append(
                f"attention is plain torch in {uncovered} of {len(specs)} layers, "
                f"whose heads are larger than {MAX_HEAD_SIZE}"
            )
        self._use_sampler_kernels = decoder.has_head and _sampler_passes(self._check, decoder)
        self._new_pool = new_pool
        self._graphs: graphs.DecodeGraphs | None = None
        self._fused: FusedDecoder | None = None
        self._use_graphs = False
        self._batch_invariant = False
        self._head_forward: Callable[[Tensor], Tensor] | None = None
        try:
            self._fused = FusedDecoder(decoder, self._check, batch_invariant=deterministic)
        except Unsupported as reason:
            self._check.slow_paths.append(f"{reason}, so the model's own code runs, without CUDA graphs")
        if self._fused and deterministic:
            if decoder.has_head:
                self._use_invariant_head()
            self._batch_invariant = not self._check.slow_paths
        if self._fused and isinstance(self._attention, TritonAttention) and not uncovered:
            trial = partial(try_decode, self._check, decoder, self.block_size)
            self._use_graphs = self._check.passes("a CUDA graph", self._replay, self._launch, trial)
        self.slow_path = self._check.slow_path

    @property
    def batch_invariant(self) -> bool:
        return self._batch_invariant

    @torch.inference_mode()
    def forward(self, batch: ForwardBatch, inputs: Inputs, kv_cache: KVCache) -> Tensor:
        if not self._fused:
            return super().forward(batch, inputs, kv_cache)
        with _made_current(self._decoder.device):
            if self._use_graphs and graphs.can_replay(batch):
                try:
                    return self._replay(batch, inputs, kv_cache)
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError as error:  # a batch size is captured when it first occurs
                    self._use_graphs = False
                    self._check.fall_back("a CUDA graph", error)
                    self.slow_path = self._check.slow_path
            return self._launch(batch, inputs, kv_cache)

    def sample_logits(self, logits: Tensor, batch: SamplingBatch, num_top: int) -> Tensor:
        if self._use_sampler_kernels:
            return sampler.sample_logits(logits, batch, num_top)
        return super().sample_logits(logits, batch, num_top)

    def refresh_weights(self, changed: Set[int]) -> None:
        """Follow a new adapter. The graphs are captured again only if its ranks differ."""
        if self._fused and self._fused.refresh_adapter():
            self._graphs = None
        if self._head_forward:
            self._decoder.module.get_output_embeddings().forward = self._head_forward

    def close(self) -> None:
        self._graphs = None
        if self._fused and self._decoder.has_head:
            vars(self._decoder.module.get_output_embeddings()).pop("forward", None)

    def _launch(self, batch: ForwardBatch, inputs: Inputs, kv_cache: KVCache) -> Tensor:
        """Run the fused layers one launch at a time."""
        assert self._fused
        device = self._decoder.device
        inputs = inputs.to(device).contiguous() if isinstance(inputs, Tensor) else to_device(inputs, device)
        columns = np.vstack([batch.rotary_positions, batch.slot_mapping])
        *axes, slot_mapping = to_device(columns, device, np.int32)
        positions = torch.stack(axes) if len(axes) > 1 else axes[0]

        def read(cache: LayerCache, layer: AttentionLayer, query: Tensor) -> Tensor:
            self._attention.fill_forks(batch, cache)
            return self._attention.read(batch, cache, layer, query)

        return self._fused.forward(inputs, positions, slot_mapping, kv_cache, read, batch.images)

    def _replay(self, batch: ForwardBatch, inputs: Inputs, kv_cache: KVCache) -> Tensor:
        """Run a decode step as a graph."""
        assert self._fused
        if not self._graphs or self._graphs.kv_cache is not kv_cache:
            pool = self._new_pool(self._decoder.device)
            self._graphs = graphs.DecodeGraphs(self._decoder, self._fused, kv_cache, pool)
        return self._graphs.forward(batch, inputs)

    def _use_invariant_head(self) -> None:
        head = self._decoder.module.get_output_embeddings()
        head.forward = self._head_forward = self._check.choose(
            "the head's batch-invariant product",
            partial(lora.forward, head, matmul.linear, torch.float32),
            partial(lora.forward, head, plain_linear, torch.float32),
            lambda forward: [forward(self._check.random(3, head.in_features))],
        )


def _choose_attention(check: SelfCheck, decoder: Decoder) -> PagedAttention:
    trial = partial(try_attention, check, decoder)
    return check.choose("the attention kernel", TritonAttention(), PagedAttention(), trial)


def _sampler_passes(check: SelfCheck, decoder: Decoder) -> bool:
    try:
        sampler.check(decoder.vocab_size, decoder.device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler's, a driver's or ours
        check.fall_back("the device sampler", error)
        return False
    return True


def _made_current(device: torch.device) -> torch.cuda.device:
    """Make a GPU current on the calling thread, since Triton launches there. An index of -1 does nothing."""
    return torch.cuda.device(device if device.type == "cuda" else -1)
