"""A range of whole decoder layers as one call of `layers.c`. The decoder's own loop stays its plain twin.

A step sweeps the processor's caches, so any Python between two layers would run cold.
"""

from collections.abc import Sequence, Set
from ctypes import Structure, addressof, c_void_p
from typing import Any

import torch
from torch import Tensor

from workers.model.attention import Layer, Store, Unsupported, upload
from workers.model.cpu.attention import Cache, CpuAttention
from workers.model.cpu.kernels import Kernels, fields
from workers.model.cpu.layers import FusedNorm, PackedLinear, count_rows, holds_any, padded

# By name, since layers with the same parts can differ in ways that a short probe would miss.
_LIKE_LLAMA = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}


class FusedLayer(Structure):
    _fields_ = fields(c_void_p, "norm mlp_norm query_norm key_norm qkv out gate_up down")

    def __init__(self, kernels: Kernels, module: Any) -> None:
        if type(module).__name__ not in _LIKE_LLAMA:
            raise Unsupported
        own, mlp, lanes = module.self_attn, module.mlp, kernels.width // 2
        if own.head_dim % kernels.width or own.config.hidden_act != "silu":
            raise Unsupported
        norms = [module.input_layernorm, module.post_attention_layernorm]
        norms += [getattr(own, name, None) for name in ("q_norm", "k_norm")]
        qkv, gate_up = (own.q_proj, own.k_proj, own.v_proj), (mlp.gate_proj, mlp.up_proj)

        def in_turns(parts: list[Tensor]) -> Tensor:
            runs = [padded(part, lanes).unflatten(0, (-1, lanes)) for part in parts]
            return torch.stack(runs, 1).flatten(0, 2)

        def joined(linears: Any, join: Any) -> tuple[Tensor, Tensor | None]:
            bias = None if linears[0].bias is None else join([linear.bias for linear in linears])
            return join([linear.weight for linear in linears]), bias

        self._parts = [
            *(norm and FusedNorm(kernels, norm) for norm in norms),
            PackedLinear(kernels, *joined(qkv, torch.cat)),
            PackedLinear(kernels, own.o_proj.weight, own.o_proj.bias),
            PackedLinear(kernels, *joined(gate_up, in_turns), gated=True),
            PackedLinear(kernels, padded(mlp.down_proj.weight.T, lanes).T, mlp.down_proj.bias),
        ]
        super().__init__(*(part and addressof(part) for part in self._parts))


class FusedStack:
    """It computes the same on any thread: torch only makes its rotary angles, and allocates."""

    def __init__(
        self, kernels: Kernels, decoder: Any, modules: list[Any], windows: list[int | None], context: int
    ) -> None:
        self._kernels, self._decoder, self._modules = kernels, decoder, modules
        self._windows, self._context = windows, context
        self._layers = [FusedLayer(kernels, module) for module in modules]
        self._width = decoder.config.hidden_size
        if modules[0].self_attn.layer_idx == 0:
            self._embedding = decoder.embed_tokens.weight.numpy()
        self._reach = 0  # the rotary angles cover so many positions
        self._store: Store | None = None  # which the arrays for the kernel point into

    def refresh(self, changed: Set[int]) -> None:
        self._store = None
        for index, module in enumerate(self._modules):
            if holds_any(module, changed):
                self._layers[index] = FusedLayer(self._kernels, module)

    def __call__(self, attention: CpuAttention, inputs: Sequence[int] | Tensor) -> Tensor:
        if isinstance(inputs, Tensor):
            y = torch.empty_like(x := inputs.contiguous())
            count = count_rows(x, self._width)
        else:
            x = y = torch.from_numpy(self._embedding.take(inputs, 0))
            count = len(inputs)
        if attention.store is not self._store:
            self._bind(attention)
        if (end := max(chunk.end for chunk in attention.chunks)) > self._reach:
            # Some rotary embeddings change their frequencies once they see a position past the context.
            reach = max(end, min(2 * end, self._context))
            self._angles = self._decoder.rotary_emb.forward(x, upload(range(reach), x.device)[None])
            self._reach = count_rows(self._angles[0], self._cache.dim)
        if (plan := attention.plan(self._cache)).tokens != count:
            raise ValueError("the inputs do not fit the step")
        tensors = map(Tensor.data_ptr, (x, *self._angles, y))
        if self._kernels.run_layers(*self._arrays, addressof(plan), *tensors, len(self._layers)):
            raise MemoryError
        return y

    def _bind(self, attention: CpuAttention) -> None:
        caches = []
        for own in (module.self_attn for module in self._modules):
            layer = Layer(own.layer_idx, own.scaling, self._windows[own.layer_idx], None, None)
            queries, keys = (linear.out_features // own.head_dim for linear in (own.q_proj, own.k_proj))
            caches.append(attention.cache(layer, queries, keys, own.head_dim))
        self._arrays = (FusedLayer * len(caches))(*self._layers), (Cache * len(caches))(*caches)
        self._cache, self._store = caches[0], attention.store
