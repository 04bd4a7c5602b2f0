"""Runs a range of whole decoder layers as one call of `layers.c`, which has the same structures.

A step evicts everything from the processor's caches, so any Python between two layers would run slowly.
A layer is described by its parts. Each raises `Unsupported` for a module that the kernels do not cover.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from contextlib import ExitStack
from ctypes import Structure, addressof, byref, c_int64, c_void_p, sizeof
from typing import Any

import torch
from torch import Tensor

from workers.model.backends.cpu.attention import BatchMetadata, PagedLayer
from workers.model.backends.cpu.delta_net import DeltaNet, StateBatch
from workers.model.backends.cpu.kernels import Kernels, fields
from workers.model.backends.cpu.layers import (
    FusedNorm,
    PackedExperts,
    PackedLinear,
    count_rows,
    has_any_weight,
)
from workers.model.backends.cpu.packed_weight import Panels
from workers.model.backends.protocol import Unsupported
from workers.model.cache import KVCache
from workers.model.checkpoint.architecture import activation, is_sum_of_parts
from workers.model.decoder import Decoder, Inputs
from workers.model.forward_batch import ForwardBatch, to_device
from workers.model.images import StepImages


class Composite(Structure):
    """A structure that points to others, and keeps them alive. `rank` is the largest of their adapters'."""

    def __init__(self, **values: Any) -> None:
        self.parts: dict[str, Any] = {name: one for name, one in values.items() if isinstance(one, Structure)}
        super().__init__(**values | {name: addressof(part) for name, part in self.parts.items()})
        self.rank: int = max(getattr(part, "rank", 0) for part in self.parts.values())


def _linears(kernels: Kernels, module: Any, names: str) -> dict[str, PackedLinear]:
    return {name: PackedLinear(kernels, getattr(module, name)) for name in names.split()}


def _norm(kernels: Kernels, module: Any, name: str) -> FusedNorm | None:
    return FusedNorm(kernels, getattr(module, name)) if hasattr(module, name) else None


class RotaryTable(Structure):
    """The cosines and sines of a rotary embedding, with a row of `size` for each position."""

    _fields_ = (*fields(c_void_p, "cos sin"), ("size", c_int64))

    angles: Sequence[Tensor] = ()

    def fill(self, rotary: Any, layer_type: str | None, positions: Tensor) -> None:
        """Compute its rows in float32. `layer_type` is for an embedding that has several."""
        positions = positions.unsqueeze(-2)
        angles = rotary.forward(positions.float(), positions, *([layer_type] if layer_type else []))
        self.point_at([one.contiguous() for one in angles])

    def point_at(self, angles: Sequence[Tensor]) -> None:
        self.angles = angles
        self.cos, self.sin = map(Tensor.data_ptr, angles)
        self.size = angles[0].shape[-1]


class Attention(Composite):
    """An attention block. The norms may be missing. `FusedDecoder` sets the last two fields."""

    _fields_ = fields(c_void_p, "q_proj k_proj v_proj o_proj q_norm k_norm rotary paged")

    def __init__(self, kernels: Kernels, module: Any) -> None:
        norms = {name: _norm(kernels, module, name) for name in ("q_norm", "k_norm")}
        super().__init__(**_linears(kernels, module, "q_proj k_proj v_proj o_proj"), **norms)


class Mlp(Composite):
    """A gated MLP."""

    _fields_ = (*fields(c_void_p, "gate_proj up_proj down_proj"), ("gelu", c_int64))

    def __init__(self, kernels: Kernels, module: Any) -> None:
        if not (name := activation(module)):
            raise Unsupported
        super().__init__(**_linears(kernels, module, "gate_proj up_proj down_proj"), gelu=name == "gelu_tanh")


class Mixture(Composite):
    """Experts behind a softmax router, and any shared expert, whose output a sigmoid gate scales."""

    _fields_ = (
        *fields(c_void_p, "router experts shared_expert shared_gate"),
        *fields(c_int64, "top_k normalise"),
    )

    def __init__(self, kernels: Kernels, module: Any) -> None:
        has_shared = hasattr(module, "shared_expert")
        super().__init__(
            experts=PackedExperts(kernels, module.experts),
            router=Panels(kernels, module.gate.weight),
            shared_expert=Mlp(kernels, module.shared_expert) if has_shared else None,
            shared_gate=PackedLinear(kernels, module.shared_expert_gate) if has_shared else None,
            top_k=module.gate.top_k,
            normalise=getattr(module.gate, "norm_topk_prob", True),
        )


class FusedLayer(Composite):
    """Attention or a delta net, and then an MLP or a mixture. Each may have a norm before it and after it."""

    _fields_ = (
        *fields(c_void_p, "before_attention after_attention before_mlp after_mlp"),
        *fields(c_void_p, "attention recurrent mlp mixture"),
    )

    def __init__(self, kernels: Kernels, module: Any) -> None:
        if not is_sum_of_parts(module):
            raise Unsupported
        # This name means the norm before the MLP, unless the layer has norms after its blocks.
        middle_norm = _norm(kernels, module, "post_attention_layernorm")
        after_mlp = _norm(kernels, module, "post_feedforward_layernorm")
        is_recurrent = hasattr(module, "linear_attn")
        has_experts = hasattr(module.mlp, "experts")
        super().__init__(
            before_attention=_norm(kernels, module, "input_layernorm"),
            after_attention=middle_norm if after_mlp else None,
            before_mlp=_norm(kernels, module, "pre_feedforward_layernorm") if after_mlp else middle_norm,
            after_mlp=after_mlp,
            attention=None if is_recurrent else Attention(kernels, module.self_attn),
            recurrent=DeltaNet(kernels, module.linear_attn) if is_recurrent else None,
            mlp=None if has_experts else Mlp(kernels, module.mlp),
            mixture=Mixture(kernels, module.mlp) if has_experts else None,
        )


class FusedDecoder:
    """A decoder's layers as one call, on `threads` threads. Its KV cache must come from `CpuAttention`.

    It computes the same on any calling thread: torch only looks up embeddings, makes rotary angles, and
    allocates. Between its layers, the hidden states are float32 in either dtype.
    """

    def __init__(self, decoder: Decoder, kernels: Kernels, threads: int) -> None:
        self._decoder = decoder
        self._kernels = kernels
        self._threads = threads
        self._format = kernels.format_for(decoder.dtype)
        self._layers = {index: FusedLayer(kernels, decoder.layer_list[index]) for index in decoder.layers}
        self._rotary_tables: dict[str | None, RotaryTable] = defaultdict(RotaryTable)  # by type of layer
        self._rotary_len = 0  # the positions that they cover
        self._bound_cache: KVCache | None = None  # the cache that the layers point into

    def refresh_weights(self, changed: Set[int]) -> None:
        """Build again the layers that have a weight with one of these `id`s."""
        self._bound_cache = None
        for index in self._layers:
            module = self._decoder.layer_list[index]
            if has_any_weight(module, changed):
                self._layers[index] = FusedLayer(self._kernels, module)

    def forward(self, batch: ForwardBatch, inputs: Inputs, kv_cache: KVCache) -> Tensor:
        """Run the layers and, if they are the model's last, its final norm."""
        decoder = self._decoder
        if not isinstance(inputs, Tensor):
            inputs = decoder.base_model.embed_tokens(to_device(inputs, decoder.device))
        hidden = inputs.to(torch.float32, copy=True).contiguous()
        num_tokens = count_rows(hidden, decoder.hidden_size)
        if num_tokens != batch.cu_seqlens_q[-1]:
            raise ValueError("the inputs do not fit the step")
        if kv_cache is not self._bound_cache:
            self._bind(kv_cache)
        if (seq_len := max(batch.seq_lens)) > self._rotary_len:
            self._extend_rotary(seq_len)
        metadata = BatchMetadata(batch, self._threads) if self._paged else None
        states = StateBatch(batch, kv_cache.states, self._threads) if decoder.recurrent_states else None
        pointers = metadata and byref(metadata), states and byref(states), hidden.data_ptr()
        sizes = num_tokens, decoder.hidden_size, self._max_rank, self._format, self._threads

        def run_layers(first: int, end: int) -> None:
            if self._kernels.run_layers(
                byref(self._array, first * sizeof(FusedLayer)), *pointers, end - first, *sizes
            ):
                raise MemoryError

        if batch.images:
            self._run_with_images(run_layers, batch.images, hidden)
        else:
            run_layers(0, len(self._layers))
        hidden = hidden.to(decoder.dtype)
        return decoder.base_model.norm(hidden) if decoder.has_head else hidden

    def _run_with_images(
        self, run_layers: Callable[[int, int], None], images: StepImages, hidden: Tensor
    ) -> None:
        """Run the layers, with a pause after each whose output the towers add to."""
        images.replace_embeddings(hidden)
        with ExitStack() as restore:
            if images.positions.ndim > 1:
                for table in self._rotary_tables.values():
                    restore.callback(table.point_at, table.angles)
                self._fill_rotary(torch.from_numpy(images.positions))
            num_paused = min(images.deepstack_layers, len(self._layers))
            for index in range(num_paused):
                run_layers(index, index + 1)
                images.add_deepstack(index, hidden)
            run_layers(num_paused, len(self._layers))

    def _bind(self, kv_cache: KVCache) -> None:
        """Point the layers at their caches and rotary tables, and build the kernel's array of them."""
        decoder = self._decoder
        self._paged = [
            PagedLayer(self._kernels, layer, kv_cache.layers[index])
            for index, layer in decoder.attention_layers.items()
        ]
        paged = iter(self._paged)
        by_type = "layer_type" in inspect.signature(decoder.base_model.rotary_emb.forward).parameters
        for index, layer in self._layers.items():
            if recurrent := layer.parts.get("recurrent"):
                recurrent.bind(kv_cache.states)
                continue
            attention = layer.parts["attention"]
            layer_type = decoder.config.get_text_config().layer_types[index] if by_type else None
            attention.rotary = addressof(self._rotary_tables[layer_type])
            attention.paged = addressof(next(paged))
        self._array = (FusedLayer * len(self._layers))(*self._layers.values())
        self._max_rank = max(layer.rank for layer in self._layers.values())
        self._bound_cache = kv_cache

    def _extend_rotary(self, seq_len: int) -> None:
        """Fill the rotary tables for twice `seq_len` positions."""
        # Some rotary embeddings change their frequencies once they see a position past `max_model_len`.
        length = max(seq_len, min(2 * seq_len, self._decoder.max_model_len))
        self._fill_rotary(torch.arange(length, device="cpu"))
        self._rotary_len = length

    def _fill_rotary(self, positions: Tensor) -> None:
        for layer_type, table in self._rotary_tables.items():
            table.fill(self._decoder.base_model.rotary_emb, layer_type, positions)
