"""Drives `layers.c`. Each class takes the place of a module's `forward`, which stays its plain twin."""

from collections.abc import Set
from contextlib import suppress
from ctypes import Structure, addressof, c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workers.model.attention import Unsupported
from workers.model.cpu.kernels import Kernels, fields


def count_rows(x: Tensor, size: int) -> int:
    """The kernels trust their arguments, so this stands between a wrong tensor and a wild read."""
    if x.shape[-1] != size or x.dtype is not torch.float32 or not x.is_contiguous():
        raise ValueError(f"a kernel for rows of {size} float32 values got {x.shape[-1]} of {x.dtype}")
    return x.numel() // size


def padded(tensor: Tensor, multiple: int) -> Tensor:
    spare = -len(tensor) % multiple
    return torch.cat([tensor, tensor.new_zeros(spare, *tensor.shape[1:])]) if spare else tensor


class PackedLinear(Structure):
    """A copy of a weight, in panels of `width` outputs. If `gated`, half of each panel gates the other.

    A weight that bfloat16 holds exactly is stored at half width, which halves what a decode step reads.
    """

    _fields_ = fields(c_void_p, "panels bias") + fields(c_int64, "inputs outputs half gated")

    def __init__(self, kernels: Kernels, weight: Tensor, bias: Tensor | None, gated: bool = False) -> None:
        self._kernel, self._wanted, width = kernels.linear, len(weight), kernels.width
        weight, self._bias = padded(weight, width), None if bias is None else padded(bias, width)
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
        self._kernel(addressof(self), x.data_ptr(), y.data_ptr(), count_rows(x, self.inputs))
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
        self._kernel(addressof(self), x.data_ptr(), y.data_ptr(), count_rows(x, self.size))
        return y


def logsumexp(kernels: Kernels, x: Tensor) -> Tensor:
    """Over the last dimension, whose size is a multiple of the kernels' width."""
    x, y, size = x.contiguous(), x.new_empty(x.shape[:-1]), x.shape[-1]
    kernels.logsumexp(x.data_ptr(), y.data_ptr(), count_rows(x, size), size)
    return y


def holds_any(module: Any, weights: Set[int] | None) -> bool:
    """`weights` are ids, and None is all."""
    return weights is None or not weights.isdisjoint(map(id, module.parameters()))


def pack(module: Any, kernels: Kernels | None, changed: Set[int] | None = None, but: Any = None) -> None:
    """Put a module on the kernels, with its weights as they are now; without, back on its own code.

    With `changed`, only the parts that have a weight with one of those ids. The part `but` is left alone.
    """
    if module is but or not holds_any(module, changed):
        return
    if isinstance(vars(module).get("forward"), Structure):
        del module.forward
    with suppress(Unsupported):
        if kernels:
            module.forward = _replacement(module, kernels)
    for child in module.children():
        pack(child, kernels, changed, but)


def _replacement(module: Any, kernels: Kernels) -> Structure:
    kind = type(module)
    if kind in (nn.Linear, Conv1D):
        return PackedLinear(kernels, module.weight.T if kind is Conv1D else module.weight, module.bias)
    if kind.__name__.endswith("RMSNorm"):
        return FusedNorm(kernels, module)
    raise Unsupported
