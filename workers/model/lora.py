"""Serves a LoRA adapter unmerged: an adapted linear layer adds a low-rank term to its output.

An early update is far smaller than a step of half precision. Added to a weight, or to an output that is
already rounded, it would be rounded away. So the term is added to the float32 sums, which are rounded once.

A layer holds its part of the adapter outside the state dict. Backends read it with `lora_of`.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pipeline.protocol.errors import BadWeights
from workers.model.linear import plain_linear


class Lora(NamedTuple):
    """One layer's part of an adapter. It adds `scale * x @ a.T @ b.T` to the layer's output."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float = 1.0


Adapter = Mapping[str, Lora]  # by the name of the layer in its model
Linear = Callable[..., Tensor]  # takes `x, weight, bias=None, *, out_dtype=None`, and rounds its sums once


def is_linear(module: nn.Module) -> bool:
    """Whether the module is a plain linear layer. A subclass may compute something else."""
    return type(module) in (nn.Linear, Conv1D)


def lora_of(module: nn.Module) -> Lora | None:
    """Return what `install` gave a layer: tensors in its dtype and on its device, with a scale of 1."""
    return vars(module).get("lora")


def installed(model: nn.Module) -> Adapter:
    """Return the adapter that a model serves."""
    return {name: lora for name, module in model.named_modules() if (lora := lora_of(module))}


def check(model: nn.Module, adapter: Adapter) -> dict[nn.Module, Lora]:
    """Raise `BadWeights` unless an adapter fits. Returns a copy for each layer, in its dtype and scaled."""
    modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    copies = {}
    for name, (a, b, scale) in adapter.items():
        if name not in modules or not is_linear(module := modules[name]):
            raise BadWeights(f"the adapter changes {name}, but the model has no linear layer of that name")
        outputs, inputs = (module.nf, module.nx) if isinstance(module, Conv1D) else module.weight.shape
        if a.ndim != 2 or not len(a) or (a.shape[1], *b.shape) != (inputs, outputs, len(a)):
            raise BadWeights(
                f"the adapter of {name} has the shapes {list(a.shape)} and {list(b.shape)}, "
                f"and the layer needs [rank, {inputs}] and [{outputs}, rank]"
            )
        dtype = module.weight.dtype
        a, b = a.detach().to(dtype, copy=True), (b.detach().float() * scale).to(dtype)
        if not (a.isfinite().all() and b.isfinite().all()):
            raise BadWeights(f"the adapter of {name} holds NaN or infinity in {dtype}")
        copies[module] = Lora(a.contiguous(), b.contiguous())
    return copies


def install(model: Any, adapter: Adapter) -> list[nn.Parameter]:
    """Replace a model's adapter, or raise `BadWeights` and change nothing. An adapted head gives float32.

    Returns the weights of the layers that had or have an adapter. Their `forward` is replaced or removed.
    """
    new: dict[Any, Lora] = check(model, adapter)
    old = [module for module in model.modules() if lora_of(module)]
    for module in old:
        del module.lora, module.forward
    head = model.get_output_embeddings()
    for module, (a, b, _) in new.items():
        module.lora = Lora(a.to(module.weight.device), b.to(module.weight.device))
        module.forward = partial(forward, module, plain_linear, torch.float32 if module is head else None)
    return [module.weight for module in (*old, *new)]


def forward(module: Any, linear: Linear, out_dtype: torch.dtype | None, x: Tensor) -> Tensor:
    """Run a linear layer, with its part of the adapter if it has one."""
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    return adapted_linear(linear, x, weight, module.bias, lora_of(module), out_dtype=out_dtype)


def adapted_linear(
    linear: Linear,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora: Lora | None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Apply a linear layer and any low-rank term. It is batch-invariant if `linear` is."""
    if not lora:
        return linear(x, weight, bias, out_dtype=out_dtype)
    sums = linear(x, weight, bias, out_dtype=torch.float32)
    output = torch.empty_like(sums, dtype=out_dtype or x.dtype)
    return torch.add(sums, linear(linear(x, lora.a), lora.b), alpha=lora.scale, out=output)
