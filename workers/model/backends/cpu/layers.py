"""Linear layers, experts and RMS norm on the C kernels.

Each class replaces a module's `forward`, and is tested against that.
"""

import inspect
import weakref
from collections.abc import Set
from contextlib import suppress
from ctypes import Structure, addressof, c_double, c_int64, c_void_p
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workers.model.backends.cpu.kernels import DTYPES, Format, Kernels, fields
from workers.model.backends.cpu.packed_weight import PackedWeight, Panels, pad_rows
from workers.model.backends.protocol import Unsupported
from workers.model.checkpoint.architecture import activation
from workers.model.lora import is_linear, lora_of


def count_rows(x: Tensor, size: int, dtype: torch.dtype = torch.float32) -> int:
    """Count the rows of `size` values in `x`. Refuses any other tensor, since the kernels check nothing."""
    if x.shape[-1] != size or x.dtype is not dtype or not x.is_contiguous():
        raise ValueError(f"a kernel for rows of {size} values of {dtype} got {x.shape[-1]} of {x.dtype}")
    return x.numel() // size


class PackedLinear(Structure):
    """A linear layer with a `PackedWeight`, and any adapter. Raises `Unsupported` for any other module.

    With `float32_output`, its sums are not rounded to the weight's dtype.
    """

    _fields_ = fields(c_void_p, "weight bias lora_a lora_b")

    def __init__(self, kernels: Kernels, module: Any, *, float32_output: bool = False) -> None:
        if not is_linear(module) or not isinstance(module.weight, PackedWeight):
            raise Unsupported
        self._kernel = kernels.linear
        self._panels = module.weight.panels
        self._input_dtype = Format(self._panels.format).input_dtype
        self._output_dtype = torch.float32 if float32_output else module.weight.dtype
        self._bias = None if module.bias is None else pad_rows(module.bias.float(), kernels.width)
        super().__init__(addressof(self._panels), None if self._bias is None else self._bias.data_ptr())
        self.rank = 0  # of the adapter, padded to whole panels
        if lora := lora_of(module):
            self._lora = Panels(kernels, lora.a), Panels(kernels, lora.b.float())  # b reads float32 sums
            self.lora_a, self.lora_b = map(addressof, self._lora)
            self.rank = self._lora[0].out_features

    def __call__(self, x: Tensor) -> Tensor:
        panels = self._panels
        x = x.to(self._input_dtype).contiguous()
        y = x.new_empty((*x.shape[:-1], panels.out_features), dtype=self._output_dtype)
        num_rows = count_rows(x, panels.in_features, self._input_dtype)
        low = x.new_empty(num_rows, self.rank, dtype=torch.float32) if self.rank else None
        pointers = x.data_ptr(), y.data_ptr(), None if low is None else low.data_ptr()
        self._kernel(addressof(self), *pointers, num_rows, y.dtype is torch.bfloat16)
        if panels.out_features > panels.num_rows:
            return y[..., : panels.num_rows].contiguous()
        return y


class PackedExperts(Structure):
    """A mixture's experts, whose weights are packed. Raises `Unsupported` for any other module."""

    _fields_ = (*fields(c_void_p, "gate_up down"), *fields(c_int64, "num_experts gelu"))

    def __init__(self, kernels: Kernels, module: Any) -> None:
        gate_up, down = getattr(module, "gate_up_proj", None), getattr(module, "down_proj", None)
        if not isinstance(gate_up, PackedWeight) or not isinstance(down, PackedWeight):
            raise Unsupported
        self._kernel = kernels.run_experts
        self._panels = gate_up.panels, down.panels
        super().__init__(*map(addressof, self._panels), len(down), activation(module) == "gelu_tanh")

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        panels = self._panels[0]
        x = hidden_states.to(Format(panels.format).input_dtype).contiguous()
        chosen, weights = top_k_index.long().contiguous(), top_k_weights.float().contiguous()
        shape = count_rows(x, panels.in_features, x.dtype), chosen.shape[-1]
        if not chosen.shape == weights.shape == shape or ((chosen < 0) | (chosen >= self.num_experts)).any():
            raise ValueError("the router's choices do not fit the tokens or the experts")
        y = torch.empty_like(x, dtype=torch.float32)
        pointers = map(Tensor.data_ptr, (x, chosen, weights, y))
        if self._kernel(addressof(self), *pointers, None, *shape, torch.get_num_threads()):
            raise MemoryError
        return y.to(hidden_states.dtype)


class FusedNorm(Structure):
    """An RMS norm in one kernel, which scales by its weight or by 1 + its weight.

    Raises `Unsupported` unless the module gives the same on a sample: some norms of that name subtract the
    mean, or work in groups.
    """

    _fields_ = (("weight", c_void_p), ("size", c_int64), ("epsilon", c_double))

    def __init__(self, kernels: Kernels, module: Any) -> None:
        weight = getattr(module, "weight", None)
        epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if weight is None or epsilon is None or weight.dtype not in DTYPES:
            raise Unsupported
        self._own_forward = partial(type(module).forward, weakref.proxy(module))
        takes_only_x = len(inspect.signature(self._own_forward).parameters) == 1
        if weight.ndim != 1 or len(weight) % kernels.width or not takes_only_x:
            raise Unsupported
        self._dtype = weight.dtype
        self._kernel = kernels.rms_norm
        sample = torch.arange(len(weight)).sin()[None] + torch.tensor([[1.0], [-3.0]])
        sample = (sample * torch.linspace(1, 2, len(weight))).to(weight.dtype)
        expected = self._own_forward(sample)
        if expected.dtype != weight.dtype:
            raise Unsupported
        normed = nn.functional.rms_norm(sample.float(), weight.shape, eps=epsilon)
        scales = weight.float(), 1 + weight.float()
        self._scale = min(scales, key=lambda scale: float(torch.dist(normed * scale, expected)))
        super().__init__(weight=self._scale.data_ptr(), size=len(weight), epsilon=epsilon)
        if not self(sample).allclose(
            expected, atol=1e-6, rtol=1e-5 if weight.dtype is torch.float32 else 2e-2
        ):
            raise Unsupported

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype is not self._dtype:  # some models keep a float32 residual in half precision
            return self._own_forward(x)
        x = x.contiguous()
        y = torch.empty_like(x)
        num_rows = count_rows(x, self.size, self._dtype)
        self._kernel(addressof(self), x.data_ptr(), y.data_ptr(), num_rows, x.dtype is torch.bfloat16)
        return y


def has_any_weight(module: nn.Module, weight_ids: Set[int]) -> bool:
    return not weight_ids.isdisjoint(map(id, module.parameters()))


def install_kernels(
    module: Any, kernels: Kernels, *, changed: Set[int] | None = None, head: nn.Module | None = None
) -> None:
    """Put a module and its descendants on the kernels, with their weights as they are now.

    With `changed`, only those that have a weight with one of these `id`s. `head` gives float32.
    """
    if changed is not None and not has_any_weight(module, changed):
        return
    remove_kernel(module)
    with suppress(Unsupported):
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = FusedNorm(kernels, module)
        elif is_linear(module):
            module.forward = PackedLinear(kernels, module, float32_output=module is head)
        else:
            module.forward = PackedExperts(kernels, module)
    for child in module.children():
        install_kernels(child, kernels, changed=changed, head=head)


def remove_kernel(module: Any) -> None:
    """Give a module its own `forward` back."""
    if isinstance(vars(module).get("forward"), Structure):
        del module.forward
