"""The fast path for float32 on a CPU: `kernels.c`, compiled on first use. Without a compiler it is off."""

import ctypes
import logging
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from ctypes import c_double, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workers.model.attention import Attention, Layer, Unsupported

log = logging.getLogger(__name__)


class Kernels:
    def __init__(self, *flags: str) -> None:
        # Built anew by each process, in about a second: a kept build could be for another processor.
        with tempfile.TemporaryDirectory(prefix="rollstream-") as folder:
            source, built = Path(__file__).with_name("kernels.c"), f"{folder}/kernels.so"
            options = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC", *flags]
            command = [os.environ.get("CC", "cc"), *options, str(source), "-o", built, "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=60)
            library = ctypes.CDLL(built)
        self.width = c_int.in_dll(library, "width").value
        self.tile_rows = c_int.in_dll(library, "tile_rows").value
        self.linear, self.write_pages, self.attend = library.linear, library.write_pages, library.attend
        self.rms_norm = library.rms_norm
        self.rms_norm.argtypes = [c_void_p] * 3 + [c_int64] * 2 + [c_double]
        self.linear.argtypes = [c_void_p] * 3 + [c_int64] * 4
        self.write_pages.argtypes = [c_void_p] * 5 + [c_int64] * 3
        self.attend.argtypes = [c_void_p] * 7 + [c_int64] * 6 + [c_double]


@cache
def kernels() -> Kernels | None:
    try:
        return Kernels()
    except (OSError, subprocess.SubprocessError):
        log.warning("no C compiler with OpenMP was found, so the model runs on slower, plain torch code")
        return None


class PackedLinear:
    """Takes the place of a linear layer's `forward`, with a copy of its weight in panels of `width` outputs.

    A weight that bfloat16 holds exactly is stored at half width, which halves what a decode step reads.
    """

    def __init__(self, module: Any, kernels: Kernels) -> None:
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        self._kernel, self._bias, width = kernels.linear, module.bias, kernels.width
        self._outputs, self._inputs = weight.shape
        self._padded = self._outputs + -self._outputs % width
        if self._padded > self._outputs:
            weight = nn.functional.pad(weight, (0, 0, 0, self._padded - self._outputs))
        self._half = all(torch.equal(part.bfloat16().float(), part) for part in weight.split(256))
        if self._half:
            pairs = weight.reshape(-1, 2, width // 2, self._inputs).permute(0, 3, 2, 1)
            self._panels = pairs.to(torch.bfloat16, memory_format=torch.contiguous_format)
        else:
            self._panels = weight.reshape(-1, width, self._inputs).mT.contiguous()
        self._address = self._panels.data_ptr()

    def __call__(self, x: Tensor) -> Tensor:
        *shape, inputs = x.shape
        if inputs != self._inputs or x.dtype is not torch.float32:
            raise ValueError(f"a linear layer for {self._inputs} float32 inputs got {inputs} of {x.dtype}")
        x, y = x.contiguous(), x.new_empty((*shape, self._padded))
        rows = x.numel() // inputs
        self._kernel(x.data_ptr(), self._address, y.data_ptr(), rows, inputs, self._padded, self._half)
        if self._padded > self._outputs:
            y = y[..., : self._outputs].contiguous()
        return y if self._bias is None else y.add_(self._bias)


def _fused_norm(module: Any, kernels: Kernels) -> Callable[[Tensor], Tensor] | None:
    """Only for a module that gives the same on a sample: some norms of that name add 1, or centre."""
    weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
    if weight is None or epsilon is None or weight.dtype is not torch.float32:
        return None
    if weight.ndim != 1 or len(weight) % kernels.width:
        return None
    size = len(weight)

    def forward(x: Tensor) -> Tensor:
        if x.shape[-1] != size or x.dtype is not torch.float32:
            raise ValueError(f"a norm for {size} float32 inputs got {x.shape[-1]} of {x.dtype}")
        y = torch.empty_like(x := x.contiguous())
        kernels.rms_norm(x.data_ptr(), weight.data_ptr(), y.data_ptr(), x.numel() // size, size, epsilon)
        return y

    sample = torch.arange(size).sin()[None] + torch.tensor([[1.0], [-3.0]])
    return forward if forward(sample).allclose(module(sample), atol=1e-6) else None


def pack(modules: Iterable[nn.Module], kernels: Kernels | None) -> None:
    """Put modules on the kernels, with their weights as they are now; without, back on their own code."""
    for module in modules:
        if type(module) in (nn.Linear, Conv1D):
            vars(module).pop("forward", None)
            if kernels:
                module.forward = PackedLinear(module, kernels)
        elif type(module).__name__.endswith("RMSNorm"):
            vars(module).pop("forward", None)
            if kernels and (fused := _fused_norm(module, kernels)):
                module.forward = fused


def attention_on(kernels: Kernels) -> type[Attention]:
    class CpuAttention(Attention):
        """Keys lie as `[pages, heads, dim, page_size]`, and values as `[pages, heads, page_size, dim]`."""

        page_size = kernels.width

        def allocate(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            (_, heads, dim), pages, size = key.shape, self.store.pages, self.page_size
            if dim % size or value.shape != key.shape or {key.dtype, value.dtype} != {torch.float32}:
                raise Unsupported
            keys, values = key.new_empty(pages, heads, dim, size), key.new_empty(pages, heads, size, dim)
            return keys.permute(0, 3, 1, 2), values.transpose(1, 2)

        def write(self, keys: Tensor, values: Tensor, key: Tensor, value: Tensor) -> None:
            slots = self.once("slots", lambda: torch.from_numpy(self.slots(self.owners, self.positions)))
            kernels.write_pages(*map(Tensor.data_ptr, (key, value, keys, values, slots)), *key.shape)

        def read(self, layer: Layer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            if layer.softcap is not None or layer.sinks is not None:
                raise Unsupported
            _, size, heads, dim = keys.shape
            group, longest = query.shape[1] // heads, self.table.shape[1] * size
            plan = self.once(group, lambda: self._plan(group))
            out = torch.empty_like(query)
            sizes = len(plan[-1]), heads, group, dim, layer.window or longest, longest
            if kernels.attend(*map(Tensor.data_ptr, (query, keys, values, out, *plan)), *sizes, layer.scale):
                raise MemoryError
            return out

        def _plan(self, group: int) -> list[Tensor]:
            bounds, most = (self.first_rows * group).tolist(), kernels.tile_rows
            tiles = [
                (row, min(most, bounds[owner + 1] - row), owner * self.table.shape[1])
                for owner in range(len(self.chunks))
                for row in range(bounds[owner], bounds[owner + 1], most)
            ]
            return [torch.from_numpy(part) for part in (self.positions, self.table, np.array(tiles))]

    return CpuAttention
