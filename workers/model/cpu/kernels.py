"""Compiles the C files of this folder for the machine at hand, and declares their functions."""

import ctypes
import logging
import os
import subprocess
import tempfile
from ctypes import c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)


class Kernels:
    def __init__(self, *flags: str) -> None:
        # Built anew by each process, in about a second: a kept build could be for another processor.
        with tempfile.TemporaryDirectory(prefix="rollstream-") as folder:
            sources, built = map(str, Path(__file__).parent.glob("*.c")), f"{folder}/kernels.so"
            options = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC", *flags]
            command = [os.environ.get("CC", "cc"), *options, *sources, "-o", built, "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=60)
            library = ctypes.CDLL(built)

        def declare(name: str, pointers: int, integers: int = 0) -> Any:
            function = library[name]
            function.argtypes = [c_void_p] * pointers + [c_int64] * integers
            return function

        self.width = c_int.in_dll(library, "width").value
        self.linear, self.rms_norm = declare("linear", 3, 1), declare("rms_norm", 3, 1)
        self.attend, self.run_layers = declare("attend", 6), declare("run_layers", 7, 1)
        self.logsumexp = declare("logsumexp", 2, 2)


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    """For the twin of a C structure."""
    return [(name, kind) for name in names.split()]


@cache
def kernels() -> Kernels | None:
    try:
        return Kernels()
    except (OSError, subprocess.SubprocessError):
        log.warning("no C compiler with OpenMP was found, so the model runs on slower, plain torch code")
        return None
