"""Compiles and declares the C kernels for the machine at hand, and sets up its memory."""

import ctypes
import logging
import mmap
import os
import platform
import subprocess
import tempfile
from contextlib import suppress
from ctypes import c_int, c_int64, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)

DTYPES = (torch.float32, torch.bfloat16)
_FLAGS = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_HUGE_PAGE = 2 << 20


class Format(IntEnum):
    """How a product holds its inputs and its operand, a weight or the KV cache. Sums are float32."""

    FLOAT32 = 0
    WIDEN = 1  # float32 inputs, and a bfloat16 operand that is widened as it is loaded
    DOT = 2  # both in bfloat16, for the processor's dot-product instruction

    @property
    def input_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self is Format.DOT else torch.float32


class Kernels:
    """The compiled C functions. `width` is the floats in two vectors: a panel's width and a block's size."""

    def __init__(self, *extra_flags: str) -> None:
        # Built anew by each process, in a few seconds: a kept build could be for another processor.
        with tempfile.TemporaryDirectory(prefix="rollstream-") as folder:
            sources = map(str, Path(__file__).parent.glob("*.c"))
            output = f"{folder}/kernels.so"
            command = [os.environ.get("CC", "cc"), *_FLAGS, *extra_flags, *sources, "-o", output, "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=60)
            library = ctypes.CDLL(output)

        def declare(name: str, *, pointers: int, integers: int) -> Any:
            function = library[name]
            function.argtypes = [c_void_p] * pointers + [c_int64] * integers
            return function

        self.width = c_int.in_dll(library, "width").value
        self.has_dot = bool(c_int.in_dll(library, "has_dot").value)
        self.linear = declare("linear", pointers=4, integers=2)
        self.rms_norm = declare("rms_norm", pointers=3, integers=2)
        self.sample_tokens = declare("sample_tokens", pointers=6, integers=2)
        self.attend = declare("attend", pointers=6, integers=0)
        self.delta_net = declare("delta_net", pointers=5, integers=0)
        self.run_experts = declare("run_experts", pointers=6, integers=3)
        self.run_layers = declare("run_layers", pointers=4, integers=6)

    def format_for(self, dtype: torch.dtype) -> Format:
        """Choose the format for computing in float32 or in bfloat16."""
        if dtype == torch.float32:
            return Format.FLOAT32
        return Format.DOT if self.has_dot else Format.WIDEN


def fields(c_type: Any, names: str) -> list[tuple[str, Any]]:
    """Declare several fields of one type for a `ctypes.Structure`."""
    return [(name, c_type) for name in names.split()]


@cache
def load_kernels() -> Kernels | None:
    """Compile the kernels once for this process. Without a compiler, warn and return None."""
    try:
        return Kernels()
    except (OSError, subprocess.SubprocessError):
        log.warning("no C compiler with OpenMP was found, so the model runs on slower, plain torch code")
        return None


def allocate_words(count: int) -> Tensor:
    """Allocate 32-bit words, on huge pages where Linux grants them. Streaming from those is faster."""
    size = 4 * count
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(count, dtype=torch.int32, device="cpu")
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    words = torch.frombuffer(memory, dtype=torch.int32)
    offset = -words.data_ptr() % _HUGE_PAGE
    with suppress(OSError):  # the system has no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE, offset, size)
    return words[offset // 4 :][:count]


def keep_freed_memory(largest: int = 32 << 20) -> None:
    """Make glibc reuse freed tensors of up to `largest` bytes, for the whole process.

    By default it returns them to the system, and each step then pays page faults for its logits and, in a
    hybrid, for its recurrent layers' temporaries.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, largest)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_TOP_PAD, 64 << 20)


def return_freed_memory() -> None:
    """Make glibc give back the gaps in its heap, such as those that weights leave when they are packed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class MappedCheckpoints:
    """The safetensors files that this process has mapped, as Linux lists them. Elsewhere it finds none.

    transformers leaves weights in such a mapping, whose pages stay resident until its last tensor is freed.
    """

    def __init__(self) -> None:
        maps = Path("/proc/self/maps")
        lines = maps.read_bytes().splitlines() if maps.exists() else []
        # The hub's cache links each file to a blob that is named by its hash.
        spans = [
            line.split()[0].split(b"-") for line in lines if b".safetensors" in line or b"/blobs/" in line
        ]
        self._ranges = [range(int(start, 16), int(end, 16)) for start, end in spans]

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous() and any(tensor.data_ptr() in span for span in self._ranges)

    def release(self, tensor: Tensor) -> None:
        """Drop the pages of a tensor that has been copied, if it is mapped. The file is not changed."""
        if tensor in self:
            start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
            size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
            if size > 0:
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
