"""Holds the weights of linear layers and experts once, in the layout that the kernels read.

A packed weight takes the place of the model's own parameter, under the same names, shape and dtype.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from ctypes import Structure, c_int64, c_void_p
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workers.model import internals
from workers.model.backends.cpu.kernels import (
    DTYPES,
    Format,
    Kernels,
    MappedCheckpoints,
    allocate_words,
    fields,
)
from workers.model.checkpoint.architecture import is_plain_experts
from workers.model.lora import is_linear

_PANELS_AT_ONCE = 8  # are converted and packed, which bounds the temporaries
# What torch may ask of a packed weight without its values.
_METADATA = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "nbytes", "element_size", "is_floating_point"),
    *("dtype", "device", "is_cpu", "is_cuda", "is_meta"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn"),
}


def pad_rows(tensor: Tensor, multiple: int) -> Tensor:
    """Add rows of zeros until their number is a multiple of `multiple`."""
    padding = -len(tensor) % multiple
    return torch.cat([tensor, tensor.new_zeros(padding, *tensor.shape[1:])]) if padding else tensor


class Panels(Structure):
    """A matrix `[outputs, inputs]` as 32-bit words `[panels, depth, width]`. A panel has `width` outputs.

    A word is one float32, or the bfloat16 values of two neighbouring inputs. A float32 matrix that bfloat16
    holds exactly is stored in bfloat16, which halves what a decode step reads and changes no result.
    """

    _fields_ = (("words", c_void_p), *fields(c_int64, "in_features out_features format"))

    def __init__(self, kernels: Kernels, matrix: Tensor) -> None:
        self.num_rows, in_features = matrix.shape
        self._width = kernels.width
        self._dtype = matrix.dtype
        self._dtype_format = kernels.format_for(matrix.dtype)
        self._words = torch.empty(0)
        super().__init__(in_features=in_features, out_features=self.num_rows + -self.num_rows % self._width)
        self.write(matrix)

    @torch.inference_mode()
    def write(self, matrix: Tensor) -> None:
        """Store new values, in the same memory unless they need another format."""
        pieces = matrix.split(_PANELS_AT_ONCE * self._width)
        new_format = self._dtype_format
        if new_format is Format.FLOAT32 and self.in_features % 2 == 0 and all(map(_fits_bfloat16, pieces)):
            new_format = Format.WIDEN
        depth = self.in_features if new_format is Format.FLOAT32 else self.in_features // 2
        shape = self.out_features // self._width, depth, self._width
        if self._words.shape != shape:
            self._words = allocate_words(self.out_features * depth).view(shape)
        self.words = self._words.data_ptr()
        self.format = new_format
        for piece, panels in zip(pieces, self._words.split(_PANELS_AT_ONCE), strict=True):
            rows = pad_rows(piece.to(self._stored_dtype), self._width).contiguous()
            panels.copy_(rows.view(torch.int32).view(-1, self._width, depth).mT)

    def read(self) -> Tensor:
        """Return a copy of the matrix."""
        return self.read_rows(range(self.num_rows))

    def read_rows(self, indices: ArrayLike) -> Tensor:
        """Return some rows of the matrix, as an embedding does."""
        rows = np.asarray(indices)
        if rows.size and not 0 <= rows.min() <= rows.max() < self.num_rows:
            raise IndexError(f"an index lies outside the {self.num_rows} rows of the embedding")
        words = np.ascontiguousarray(self._words.numpy()[rows // self._width, :, rows % self._width])
        return torch.from_numpy(words).view(self._stored_dtype).to(self._dtype)

    @property
    def _stored_dtype(self) -> torch.dtype:
        return torch.float32 if self.format == Format.FLOAT32 else torch.bfloat16


def _fits_bfloat16(values: Tensor) -> bool:
    return values.dtype is torch.bfloat16 or torch.equal(values.bfloat16().to(values.dtype), values)


class PackedWeight(nn.Parameter):
    """A parameter whose values lie in `panels`. Its own storage is a single NaN.

    The matrices of experts are stacked into one.
    `copy_` and embedding lookups work on the panels. Any other use of its values gets an unpacked copy.
    """

    panels: Panels
    transposed: bool  # whether the parameter is `[inputs, outputs]`

    @classmethod
    def pack(cls, kernels: Kernels, weight: Tensor, *, transposed: bool) -> Self:
        packed = cls(weight.new_full((), torch.nan).expand(weight.shape), requires_grad=False)
        packed.panels = Panels(kernels, weight.T if transposed else weight.flatten(0, -2))
        packed.transposed = transposed
        return packed

    def unpack(self) -> Tensor:
        matrix = self.panels.read()
        return matrix.T.contiguous() if self.transposed else matrix.view(self.shape)

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Self:
        other = other.expand(self.shape)
        self.panels.write(other.T if self.transposed else other.flatten(0, -2))
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        if name in ("__get__", "__set__"):
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if name in _METADATA:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if func is nn.functional.embedding:
            indices, weight = args[:2]
            return weight.panels.read_rows(indices.numpy())
        in_place = name in ("__setitem__", "data") or (name.endswith("_") and not name.endswith("__"))
        if in_place and isinstance(args[0], cls) and func.__name__ != "__get__":
            raise TypeError(f"a packed weight is changed by `copy_`, not by `{name}`")
        args, kwargs = internals.map_nested(cls, cls.unpack, (args, kwargs))
        return func(*args, **kwargs)


@torch.inference_mode(False)
def pack_weights(model: nn.Module, kernels: Kernels) -> None:
    """Pack a model's linear layers and experts, and move its other weights out of the mapped checkpoint.

    Each weight is freed before the next is copied. Tied weights stay tied.
    """
    checkpoints = MappedCheckpoints()
    experts = {module for module in model.modules() if _can_pack_experts(module, kernels)}
    for weight, owners in _parameters(model):
        linears = [module for module, name in owners if name == "weight" and is_linear(module)]
        transposed = any(isinstance(module, Conv1D) for module in linears)
        if owners[0][0] in experts or (linears and _can_pack(weight, transposed)):
            _replace(owners, PackedWeight.pack(kernels, weight, transposed=transposed))
        elif weight in checkpoints:
            _replace(owners, nn.Parameter(weight.clone(), requires_grad=False))
        checkpoints.release(weight)


@torch.inference_mode(False)
def unpack_weights(model: nn.Module) -> None:
    """Give a model plain parameters again."""
    for weight, owners in _parameters(model):
        if isinstance(weight, PackedWeight):
            _replace(owners, nn.Parameter(weight.unpack(), requires_grad=False))


def _can_pack(weight: Tensor, transposed: bool) -> bool:
    in_bytes = weight.shape[0 if transposed else 1] * weight.element_size()
    return weight.dtype in DTYPES and weight.numel() > 0 and in_bytes % 4 == 0


def _can_pack_experts(module: Any, kernels: Kernels) -> bool:
    """Whether a module holds experts that the kernel computes, each of whose matrices fills whole panels."""
    if not is_plain_experts(module) or module.down_proj.dtype not in DTYPES:
        return False
    return all(size and size % kernels.width == 0 for size in module.down_proj.shape[1:])


def _parameters(model: nn.Module) -> Iterator[tuple[nn.Parameter, list[tuple[nn.Module, str]]]]:
    """Yield each parameter once, with the modules that have it and its name in each. It keeps none alive."""
    owners_by_id = defaultdict(list)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            owners_by_id[id(weight)].append((module, name))
    for owners in owners_by_id.values():
        yield getattr(*owners[0]), owners


def _replace(owners: list[tuple[nn.Module, str]], weight: nn.Parameter) -> None:
    for module, name in owners:
        setattr(module, name, weight)
