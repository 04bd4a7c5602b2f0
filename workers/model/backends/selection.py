"""Chooses a model's backend."""

import logging
from collections.abc import Callable
from importlib.util import find_spec

import torch

from workers.model.backends.cpu.backend import CpuBackend
from workers.model.backends.cpu.kernels import DTYPES, load_kernels
from workers.model.backends.plain import PlainBackend
from workers.model.backends.protocol import Backend, Unsupported
from workers.model.checkpoint.architecture import one_line
from workers.model.decoder import Decoder

log = logging.getLogger(__name__)


def choose_backend(
    decoder: Decoder, check: Callable[[Backend], None], *, plain: bool, deterministic: bool = False
) -> Backend:
    """Return the hardware's fast backend if it passes `check`, or else the plain one, with the reason.

    If the fast backend has a slower path of its own, that is tried first. A fast backend that fails is
    reported with a warning. If the plain one fails too, its error is raised.
    """
    if plain:
        return _plain_backend(decoder, check, "plain torch was asked for")
    try:
        fast = _fast_backend(decoder, deterministic)
    except Unsupported as ruled_out:
        return _plain_backend(decoder, check, str(ruled_out))
    failure = _failure(check, fast)
    if failure and fast.fall_back(failure):
        failure = _failure(check, fast)
        if not failure:
            log.warning("%s", fast.slow_path)
    if not failure:
        return fast
    fast.close()
    backend = _plain_backend(decoder, check, f"the {fast.name} backend failed its check ({failure})")
    log.warning("the fast path failed its check (%s), so the model runs on plain torch code", failure)
    return backend


def _failure(check: Callable[[Backend], None], backend: Backend) -> str | None:
    """Return why a backend fails the check, if it does."""
    try:
        check(backend)
    except Exception as error:
        return one_line(error)
    return None


def _plain_backend(decoder: Decoder, check: Callable[[Backend], None], reason: str) -> Backend:
    backend = PlainBackend(decoder)
    check(backend)
    backend.slow_path = reason
    return backend


def _fast_backend(decoder: Decoder, deterministic: bool) -> Backend:
    """Build the backend for the decoder's devices and dtype. Raises `Unsupported`, with why there is none."""
    device_types = {device.type for device in decoder.devices}
    if device_types == {"cpu"}:
        if decoder.dtype not in DTYPES:
            raise Unsupported("the CPU kernels need float32 or bfloat16")
        if not (kernels := load_kernels()):
            raise Unsupported("the CPU kernels need a C compiler with OpenMP")
        return CpuBackend(decoder, kernels)
    if device_types == {"cuda"}:
        return _cuda_backend(decoder, deterministic)
    raise Unsupported(f"no fast backend runs on {' with '.join(sorted(device_types))}")


def _cuda_backend(decoder: Decoder, deterministic: bool) -> Backend:
    if decoder.dtype == torch.float32:
        raise Unsupported("the CUDA kernels need bfloat16 or float16")
    if find_spec("triton") is None:
        raise Unsupported("the CUDA kernels need the triton package")
    from workers.model.backends.cuda.backend import CudaBackend

    torch.cuda.set_device(decoder.device)  # for this thread, which also runs the steps
    return CudaBackend(decoder, deterministic=deterministic)
