"""Linear layers in plain torch whose sums stay in float32, for logits and for an adapter's term."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_TILE_VALUES = 1 << 19  # of the weight, converted to float32 at once; they stay in the processor's cache


def float32_logits(model: Any, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Return a reusable context in which a model's head gives float32."""
    if dtype == torch.float32:
        return nullcontext()
    return _Float32Output(model.get_output_embeddings() or model.get_input_embeddings())


class _Float32Output(TorchFunctionMode):
    """Makes the product with a module's weight give float32, so that any later scale or cap works in that."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module  # not its weight, which a backend may replace

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.linear and len(args) > 1 and args[1] is self._module.weight:
            func = float32_linear
        return func(*args, **(kwargs or {}))


def float32_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a linear layer in half precision without rounding its sums, or copying its whole weight."""
    rows = hidden.reshape(-1, hidden.shape[-1])
    if weight.is_cuda:
        output = torch.mm(rows, weight.T, out_dtype=torch.float32)
    else:  # only CUDA has a product with a wider output
        rows = rows.float()
        tiles = weight.split(max(1, _TILE_VALUES // weight.shape[1]))
        output = torch.cat([rows @ tile.float().T for tile in tiles], dim=1)
    if bias is not None:
        output += bias
    return output.view(*hidden.shape[:-1], len(weight))


def plain_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Apply a linear layer with torch's own products. `out_dtype` may be float32."""
    widens = out_dtype not in (None, weight.dtype)
    return (float32_linear if widens else nn.functional.linear)(x, weight, bias)
