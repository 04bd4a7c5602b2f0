"""Drives `layers.c`. Each class takes the place of a module's `forward`, which stays its plain twin."""

from collections.abc import Iterable, Set
from contextlib import suppress
from ctypes import Structure, addressof, c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workers.model.attention import Attention, Layer, Unsupported
from workers.model.cpu.kernels import Kernels

# By name, since layers with the same parts can differ in ways that a short probe would miss.
_LIKE_LLAMA = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def _rows(x: Tensor, size: int) -> int:
    """The kernels trust their arguments, so this stands between a wrong tensor and a wild read."""
    if x.shape[-1] != size or x.dtype is not torch.float32 or not x.is_contiguous():
        raise ValueError(f"a kernel for rows of {size} float32 values got {x.shape[-1]} of {x.dtype}")
    return x.numel() // size


def _padded(tensor: Tensor, multiple: int) -> Tensor:
    spare = -len(tensor) % multiple
    return torch.cat([tensor, tensor.new_zeros(spare, *tensor.shape[1:])]) if spare else tensor


class PackedLinear(Structure):
    """A copy of a weight, in panels of `width` outputs. If `gated`, half of each panel gates the other.

    A weight that bfloat16 holds exactly is stored at half width, which halves what a decode step reads.
    """

    _fields_ = _fields(c_void_p, "panels bias") + _fields(c_int64, "inputs outputs half gated")

    def __init__(self, kernels: Kernels, weight: Tensor, bias: Tensor | None, gated: bool = False) -> None:
        self._kernel, self._wanted, width = kernels.linear, len(weight), kernels.width
        weight, self._bias = _padded(weight, width), None if bias is None else _padded(bias, width)
        outputs, inputs = weight.shape
        if half := all(torch.equal(part.bfloat16().float(), part) for part in weight.split(256)):
            pairs = weight.reshape(-1, 2, width // 2, inputs).permute(0, 3, 2, 1)
            self._panels = pairs.to(torch.bfloat16, memory_format=torch.contiguous_format)
        else:
            self._panels = weight.reshape(-1, width, inputs).mT.contiguous()
        bias_address = None if self._bias is None else self._bias.data_ptr()
        super().__init__(self._panels.data_ptr(), bias_address, inputs, outputs, half, gated)

    def __call__(self, x: Tensor) -> Tensor:
        x, y = x.contiguous(), x.new_empty((*x.shape[:-1], self.outputs))
        self._kernel(addressof(self), x.data_ptr(), y.data_ptr(), _rows(x, self.inputs))
        return y[..., : self._wanted].contiguous() if self.outputs > self._wanted else y


class FusedNorm(Structure):
    """Only for a module that gives the same on a sample: some norms of that name add 1, or centre."""

    _fields_ = (("weight", c_void_p), ("size", c_int64), ("epsilon", c_double))

    def __init__(self, kernels: Kernels, module: Any) -> None:
        weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
        if weight is None or epsilon is None or weight.dtype is not torch.float32:
            raise Unsupported
        if weight.ndim != 1 or len(weight) % kernels.width:
            raise Unsupported
        super().__init__(weight.data_ptr(), len(weight), epsilon)
        self._kernel = kernels.rms_norm
        sample = torch.arange(len(weight)).sin()[None] + torch.tensor([[1.0], [-3.0]])
        if not self(sample).allclose(module(sample), atol=1e-6):
            raise Unsupported

    def __call__(self, x: Tensor) -> Tensor:
        y = torch.empty_like(x := x.contiguous())
        self._kernel(addressof(self), x.data_ptr(), y.data_ptr(), _rows(x, self.size))
        return y


class FusedLayer(Structure):
    """A whole decoder layer, as two calls around the attention. The model still makes the rotary angles."""

    _fields_ = _fields(c_void_p, "norm mlp_norm query_norm key_norm qkv out gate_up down") + _fields(
        c_int64, "heads key_heads dim"
    )

    def __init__(self, kernels: Kernels, module: Any) -> None:
        own, mlp, lanes = module.self_attn, module.mlp, kernels.width // 2
        if own.head_dim % kernels.width or own.config.hidden_act != "silu":
            raise Unsupported
        norms = [module.input_layernorm, module.post_attention_layernorm]
        norms += [getattr(own, name, None) for name in ("q_norm", "k_norm")]
        qkv, gate_up = (own.q_proj, own.k_proj, own.v_proj), (mlp.gate_proj, mlp.up_proj)

        def in_turns(parts: list[Tensor]) -> Tensor:
            return torch.stack([_padded(part, lanes).unflatten(0, (-1, lanes)) for part in parts], 1).flatten(
                0, 2
            )

        def joined(linears: Any, join: Any) -> tuple[Tensor, Tensor | None]:
            bias = None if linears[0].bias is None else join([linear.bias for linear in linears])
            return join([linear.weight for linear in linears]), bias

        self._parts = [
            *(norm and FusedNorm(kernels, norm) for norm in norms),
            PackedLinear(kernels, *joined(qkv, torch.cat)),
            PackedLinear(kernels, own.o_proj.weight, own.o_proj.bias),
            PackedLinear(kernels, *joined(gate_up, in_turns), gated=True),
            PackedLinear(kernels, _padded(mlp.down_proj.weight.T, lanes).T, mlp.down_proj.bias),
        ]
        heads = [linear.out_features // own.head_dim for linear in qkv]
        super().__init__(*(part and addressof(part) for part in self._parts), *heads[:2], own.head_dim)
        self._kernels, self._number, self._scale = kernels, own.layer_idx, own.scaling
        self._width, wide = (
            own.q_proj.in_features,
            max(sum(heads) * self.dim, mlp.up_proj.out_features + lanes),
        )
        self._buffer_shapes = (*((count, self.dim) for count in heads), (self._width,), (wide,))

    def __call__(
        self,
        x: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        step: tuple[Attention, list[int | None]],
        **_: Any,
    ) -> Tensor:
        (attention, windows), (cos, sin), shapes = step, position_embeddings, self._buffer_shapes
        count = _rows(x := x.contiguous(), self._width)
        if not count == _rows(cos, self.dim) == _rows(sin, self.dim):
            raise ValueError("the rotary angles do not fit the tokens")
        buffers = attention.once(shapes, lambda: [x.new_empty(count, *shape) for shape in shapes])
        self._kernels.before_attention(addressof(self), *map(Tensor.data_ptr, (x, cos, sin, *buffers)), count)
        attended = attention(
            Layer(self._number, self._scale, windows[self._number], None, None), *buffers[:3]
        )
        y = torch.empty_like(x)
        self._kernels.after_attention(
            addressof(self), *map(Tensor.data_ptr, (x, attended, y, *buffers[3:])), count
        )
        return y


def is_fused(layer: nn.Module) -> bool:
    return isinstance(vars(layer).get("forward"), FusedLayer)


def run_fused(decoder: Any, layers: Iterable[Any], hidden: Tensor, positions: Tensor, step: Any) -> Tensor:
    """The loop of a decoder whose `layers` are all fused. Its own adds only masks and bookkeeping."""
    angles = decoder.rotary_emb.forward(hidden, positions)
    for layer in layers:
        hidden = layer.forward(hidden, position_embeddings=angles, step=step)
    return hidden


def logsumexp(kernels: Kernels, x: Tensor) -> Tensor:
    """Over the last dimension, whose size is a multiple of the kernels' width."""
    x, y, size = x.contiguous(), x.new_empty(x.shape[:-1]), x.shape[-1]
    kernels.logsumexp(x.data_ptr(), y.data_ptr(), _rows(x, size), size)
    return y


def pack(module: Any, kernels: Kernels | None, changed: Set[int] | None = None) -> None:
    """Put a module on the kernels, with its weights as they are now; without, back on its own code.

    With `changed`, only the parts that have a weight with one of those ids.
    """
    if changed is not None and changed.isdisjoint(map(id, module.parameters())):
        return
    if isinstance(vars(module).get("forward"), Structure):
        del module.forward
    with suppress(Unsupported):
        if kernels:
            module.forward = _replacement(module, kernels)
            kernels = changed = None  # its parts need no packed copies of their own
    for child in module.children():
        pack(child, kernels, changed)


def _replacement(module: Any, kernels: Kernels) -> Structure:
    kind = type(module)
    if kind in (nn.Linear, Conv1D):
        return PackedLinear(kernels, module.weight.T if kind is Conv1D else module.weight, module.bias)
    if kind.__name__.endswith("RMSNorm"):
        return FusedNorm(kernels, module)
    if kind.__name__ in _LIKE_LLAMA:
        return FusedLayer(kernels, module)
    raise Unsupported
