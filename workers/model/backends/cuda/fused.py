"""Runs a range of layers like Llama's as a few launches each, with joined weights and checked kernels.

The modules' own weights become views of the joined ones. So each is held once, an update through
`state_dict` lands where a captured graph reads it, and the model's own code still runs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workers.model.attention import AttentionLayer
from workers.model.backends.cuda import layers, matmul, plain_layers
from workers.model.backends.cuda.plain_layers import Norm, Rotary
from workers.model.backends.cuda.self_check import SelfCheck
from workers.model.backends.protocol import Unsupported
from workers.model.cache import KVCache, KVCacheSpec, LayerCache
from workers.model.checkpoint.architecture import is_like_llama
from workers.model.decoder import Decoder
from workers.model.images import StepImages
from workers.model.linear import plain_linear
from workers.model.lora import Linear, Lora, adapted_linear, lora_of

AddRmsNorm = Callable[[Tensor, Tensor | None, Norm], tuple[Tensor, Tensor]]
RotateAndWrite = Callable[[Tensor, Tensor, Tensor, Rotary, LayerCache], Tensor]
GatedSilu = Callable[[Tensor], Tensor]

_TRIAL_ROWS = 19  # more than a tile of most kernels, and no multiple of one

# Attends with a layer's queries, once the step's keys and values are in its cache.
Read = Callable[[LayerCache, AttentionLayer, Tensor], Tensor]


class Projection:
    """Linear layers that take the same input, joined into one."""

    def __init__(self, *linears: nn.Linear) -> None:
        self._linears = linears
        self._lora: Lora | None = None
        self.weight = _share([linear.weight for linear in linears])
        self.bias = None if linears[0].bias is None else _share([linear.bias for linear in linears])

    def __call__(self, linear: Linear, x: Tensor) -> Tensor:
        return adapted_linear(linear, x, self.weight, self.bias, self._lora)

    def refresh_adapter(self) -> bool:
        """Join the layers' adapters into one, in place if its rank is the same. Returns whether it moved."""
        old, new = self._lora, _join_adapters(self._linears)
        if old and new and old.a.shape == new.a.shape:
            old.a.copy_(new.a)
            old.b.copy_(new.b)
            return False
        self._lora = new
        return old is not new


class JoinedLayer:
    """One layer's parameters, as the kernels take them."""

    def __init__(self, module: Any, cos_sin: Tensor) -> None:
        attention = module.self_attn
        mlp = module.mlp
        head_norms = None
        if hasattr(attention, "q_norm"):
            head_norms = norm_of(attention.q_norm), norm_of(attention.k_norm)
        self.input_norm = norm_of(module.input_layernorm)
        self.qkv_proj = Projection(attention.q_proj, attention.k_proj, attention.v_proj)
        self.rotary = Rotary(cos_sin, head_norms)
        self.o_proj = Projection(attention.o_proj)
        self.mlp_norm = norm_of(module.post_attention_layernorm)
        self.gate_up_proj = Projection(mlp.gate_proj, mlp.up_proj)
        self.down_proj = Projection(mlp.down_proj)
        self.projections = self.qkv_proj, self.o_proj, self.gate_up_proj, self.down_proj


def can_join(module: Any) -> bool:
    """Whether a layer is like Llama's, with linear layers that are not quantised."""
    if not is_like_llama(module):
        return False
    return all(type(child) is nn.Linear for name, child in module.named_modules() if name.endswith("_proj"))


def norm_of(module: Any) -> Norm:
    return Norm(module.weight.detach(), module.variance_epsilon)


def _join_adapters(linears: Sequence[nn.Linear]) -> Lora | None:
    """Join the adapters of layers that take the same input. A layer without one has a rank of 0."""
    if not any(map(lora_of, linears)):
        return None
    parts = [lora_of(linear) or Lora(linear.weight[:0], linear.weight[:, :0]) for linear in linears]
    return Lora(torch.cat([part.a for part in parts]), torch.block_diag(*(part.b for part in parts)))


@torch.inference_mode(False)  # a parameter that is made outside inference mode cannot take its tensors
def _share(parameters: Sequence[Tensor]) -> Tensor:
    """Concatenate parameters into one contiguous tensor, and make each a view of it."""
    joined = torch.cat([parameter.detach() for parameter in parameters])
    for parameter, view in zip(parameters, joined.split(list(map(len, parameters))), strict=True):
        parameter.data = view
    return joined


class LayerKernels(NamedTuple):
    add_rms_norm: AddRmsNorm
    rotate_and_write: RotateAndWrite
    gated_silu: GatedSilu
    linear: Linear


def choose_kernels(
    check: SelfCheck, layer: JoinedLayer, spec: KVCacheSpec, *, batch_invariant: bool
) -> LayerKernels:
    """Try the kernels at a layer's shapes. Unless `batch_invariant`, the products are cuBLAS's."""

    def try_norm(add_rms_norm: AddRmsNorm) -> list[Tensor]:
        x, residual = (check.random(_TRIAL_ROWS, len(layer.input_norm.weight)) for _ in range(2))
        return [*add_rms_norm(x, None, layer.input_norm), *add_rms_norm(x, residual, layer.mlp_norm)]

    def try_rotary(rotate_and_write: RotateAndWrite) -> list[Tensor]:
        qkv = check.random(_TRIAL_ROWS, len(layer.qkv_proj.weight))
        rows = torch.arange(_TRIAL_ROWS, dtype=torch.int32, device=spec.device)
        positions = 7919 * rows % len(layer.rotary.cos_sin)
        slot_mapping = rows.flip(0) - 1  # the last row is padding
        cache = LayerCache(*qkv.new_zeros(2, 1, _TRIAL_ROWS, spec.num_kv_heads, spec.head_size))
        return [rotate_and_write(qkv, positions, slot_mapping, layer.rotary, cache), *cache]

    def try_gate(gated_silu: GatedSilu) -> list[Tensor]:
        return [gated_silu(check.random(_TRIAL_ROWS, len(layer.gate_up_proj.weight)))]

    def try_linear(linear: Linear) -> list[Tensor]:
        return [one(linear, check.random(_TRIAL_ROWS, one.weight.shape[1])) for one in layer.projections]

    linear: Linear = plain_linear
    if batch_invariant:
        linear = check.choose("the batch-invariant product", matmul.linear, linear, try_linear)
    return LayerKernels(
        check.choose("the norm kernel", layers.add_rms_norm, plain_layers.add_rms_norm, try_norm),
        check.choose("the rotary kernel", layers.rotate_and_write, plain_layers.rotate_and_write, try_rotary),
        check.choose("the activation kernel", layers.gated_silu, plain_layers.gated_silu, try_gate),
        linear,
    )


class FusedDecoder:
    """A decoder's layers on joined weights. Raises `Unsupported`, with why, if they cannot be fused."""

    def __init__(self, decoder: Decoder, check: SelfCheck, *, batch_invariant: bool) -> None:
        modules = {index: decoder.layer_list[index] for index in decoder.layers}
        if not all(map(can_join, modules.values())):
            raise Unsupported("its layers cannot be fused")
        if len(set(decoder.devices)) > 1:
            raise Unsupported("its layers are spread over several devices")
        self._decoder = decoder
        # It has every position, so that it never moves.
        cos_sin = _rotary_table(decoder, torch.arange(decoder.max_model_len, device=decoder.device))
        self._layers = {index: JoinedLayer(module, cos_sin) for index, module in modules.items()}
        first = decoder.layers.start
        self.kernels = choose_kernels(
            check, self._layers[first], decoder.cache_specs[first], batch_invariant=batch_invariant
        )

    def refresh_adapter(self) -> bool:
        """Follow the modules' adapter. Returns whether it moved, so that a captured graph would miss it."""
        moved = [one.refresh_adapter() for layer in self._layers.values() for one in layer.projections]
        return any(moved)

    def forward(
        self,
        inputs: Tensor,
        positions: Tensor,
        slot_mapping: Tensor,
        kv_cache: KVCache,
        read: Read,
        images: StepImages | None = None,
    ) -> Tensor:
        """Run the layers on ids or hidden states and, if they are the model's last, its final norm.

        Without `images` it uploads nothing and reads nothing back, so a CUDA graph can capture it if it can
        capture `read`.
        """
        decoder = self._decoder
        add_rms_norm, rotate_and_write, gated_silu, linear = self.kernels
        x = decoder.base_model.embed_tokens(inputs) if decoder.layers.start == 0 else inputs
        if images:
            images.replace_embeddings(x)
        cos_sin = None
        if positions.ndim > 1:  # the step gets a table of its own, with a row for each token
            cos_sin = _rotary_table(decoder, positions)
            positions = torch.arange(len(x), dtype=positions.dtype, device=positions.device)
        residual = None
        for index, layer in self._layers.items():
            cache = kv_cache.layers[index]
            x, residual = add_rms_norm(x, residual, layer.input_norm)
            rotary = layer.rotary if cos_sin is None else layer.rotary._replace(cos_sin=cos_sin)
            query = rotate_and_write(layer.qkv_proj(linear, x), positions, slot_mapping, rotary, cache)
            attended = read(cache, decoder.attention_layers[index], query)
            x, residual = add_rms_norm(layer.o_proj(linear, attended.flatten(1)), residual, layer.mlp_norm)
            x = layer.down_proj(linear, gated_silu(layer.gate_up_proj(linear, x)))
            if images:
                images.add_deepstack(index, x)
        assert residual is not None
        if not decoder.has_head:
            return x + residual
        return add_rms_norm(x, residual, norm_of(decoder.base_model.norm))[0]


def _rotary_table(decoder: Decoder, positions: Tensor) -> Tensor:
    """Compute `Rotary.cos_sin` with the model's own code, for positions that may have several axes."""
    like = torch.empty(0, dtype=decoder.dtype, device=decoder.device)
    cos, sin = decoder.base_model.rotary_emb(like, positions.unsqueeze(-2))
    half = cos.shape[-1] // 2
    return torch.cat([cos[0, :, :half], sin[0, :, :half]], -1)
