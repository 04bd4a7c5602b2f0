"""Compiles the C files of this folder for the machine at hand, and declares their functions."""

import ctypes
import logging
import os
import subprocess
import tempfile
from ctypes import c_double, c_int, c_int64, c_void_p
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

        def declare(name: str, pointers: int, integers: int, doubles: int = 0) -> Any:
            function = library[name]
            function.argtypes = [c_void_p] * pointers + [c_int64] * integers + [c_double] * doubles
            return function

        self.width = c_int.in_dll(library, "width").value
        self.linear, self.rms_norm = declare("linear", 3, 1), declare("rms_norm", 3, 1)
        self.before_attention = declare("before_attention", 9, 1)
        self.after_attention = declare("after_attention", 6, 1)
        self.write_pages, self.attend = declare("write_pages", 5, 3), declare("attend", 8, 7, 1)
        self.logsumexp = declare("logsumexp", 2, 2)


@cache
def kernels() -> Kernels | None:
    try:
        return Kernels()
    except (OSError, subprocess.SubprocessError):
        log.warning("no C compiler with OpenMP was found, so the model runs on slower, plain torch code")
        return None
