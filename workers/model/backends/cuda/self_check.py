"""Tries each fast part against its reference implementation at load, and falls back where one fails."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from workers.model.backends.cuda.attention import SPLIT_KEYS
from workers.model.backends.plain import PagedAttention
from workers.model.cache import KVCache, KVCacheSpec, LayerCache
from workers.model.checkpoint.architecture import one_line
from workers.model.checks import relative_errors
from workers.model.decoder import Decoder, Inputs
from workers.model.forward_batch import ForwardBatch
from workers.model.recurrent import StateCache
from workers.model.step import Chunk

log = logging.getLogger(__name__)

Part = TypeVar("Part")

_FLOAT32_TOLERANCE = 1e-3
_ROUNDING_STEPS = 8  # the tolerance in half precision

Forward = Callable[[ForwardBatch, Inputs, KVCache], Tensor]


class SelfCheck:
    """Chooses between fast parts and plain ones, and keeps the reason for each slower path."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.slow_paths: list[str] = []
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator()
        self._tolerance = max(_FLOAT32_TOLERANCE, _ROUNDING_STEPS * torch.finfo(dtype).eps)

    def random(self, *shape: int) -> Tensor:
        """Make an input for a trial, in the model's dtype. Both runs of a trial get the same inputs."""
        return torch.randn(shape, generator=self._generator).to(self._device, self._dtype)

    @property
    def slow_path(self) -> str | None:
        return "; ".join(self.slow_paths) or None

    def choose(self, name: str, fast: Part, plain: Part, trial: Callable[[Part], Sequence[Tensor]]) -> Part:
        """Return `fast` if it `passes`, and else `plain`."""
        return fast if self.passes(name, fast, plain, trial) else plain

    def passes(self, name: str, fast: Part, plain: Part, trial: Callable[[Part], Sequence[Tensor]]) -> bool:
        """Whether `trial` gives the same tensors with `fast` as with `plain`. If not, `fast` falls back."""
        self._generator.manual_seed(0)
        expected = trial(plain)
        self._generator.manual_seed(0)
        try:
            for output, reference in zip(trial(fast), expected, strict=True):
                self._compare(output.float(), reference.float())
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler's, a driver's or ours
            self.fall_back(name, error)
            return False
        return True

    def fall_back(self, name: str, error: Exception) -> None:
        """Warn that a part is out of use, and note it for `status`."""
        reason = f"{name} failed ({one_line(error)}), so a slower path runs in its place"
        log.warning("%s", reason)
        self.slow_paths.append(reason)

    def _compare(self, output: Tensor, expected: Tensor) -> None:
        """Raise `ValueError` if any row lies too far from the expected one, relative to that row's size."""
        if output.shape != expected.shape:
            raise ValueError(f"it gives the shape {tuple(output.shape)}, not {tuple(expected.shape)}")
        error = float(relative_errors(output, expected).max())
        if not error <= self._tolerance:
            raise ValueError(
                f"it differs from the plain code by {error:.2g}, where {self._tolerance:.2g} is allowed"
            )


def try_attention(check: SelfCheck, decoder: Decoder, attention: PagedAttention) -> list[Tensor]:
    """Run each kind of layer on a step with a decode over two key splits, a prefill and a fork."""
    block_size = attention.block_size
    num_long = SPLIT_KEYS // block_size + 1
    chunks = [
        Chunk(list(range(3, 3 + num_long)), SPLIT_KEYS + 2, 1),
        Chunk([2, 0], 0, block_size + 3),
        Chunk([2, 1], block_size + 3, 2, copy_from=0),
    ]
    batch = ForwardBatch(chunks, block_size)
    num_tokens = len(batch.positions)
    kinds = {
        (spec, layer.num_heads, layer.window, layer.softcap, layer.sinks is None): (layer, spec)
        for layer, spec in zip(decoder.attention_layers.values(), decoder.cache_specs.values(), strict=True)
    }
    outputs = []
    for layer, spec in kinds.values():
        kv_cache = _random_cache(check, {layer.layer_index: spec}, 3 + num_long, block_size)
        query = check.random(num_tokens, layer.num_heads, spec.head_size).to(spec.device, spec.dtype)
        query /= layer.scale * spec.head_size**0.5  # scores of about 1, whatever the model's scale
        key, value = _random_heads(check, spec, num_tokens)
        outputs.append(attention(batch, kv_cache, layer, query, key, value))
    return outputs


def try_decode(check: SelfCheck, decoder: Decoder, block_size: int, forward: Forward) -> list[Tensor]:
    """Run two decode steps of one batch size that differ in every input, so that the second is a replay."""
    kv_cache = _random_cache(check, decoder.cache_specs, 4, block_size)
    steps = {
        (5, 6): [Chunk([0], 2, 1), Chunk([1], 7, 1)],
        (7, 3): [Chunk([3], 9, 1), Chunk([2], 0, 1)],
    }
    return [
        forward(ForwardBatch(chunks, block_size), decoder.dummy_inputs(list(token_ids)), kv_cache)
        for token_ids, chunks in steps.items()
    ]


def _random_cache(
    check: SelfCheck, specs: dict[int, KVCacheSpec], num_blocks: int, block_size: int
) -> KVCache:
    return KVCache(
        specs, num_blocks, lambda spec, n: _random_heads(check, spec, n, block_size), StateCache({}, 0)
    )


def _random_heads(check: SelfCheck, spec: KVCacheSpec, *shape: int) -> LayerCache:
    keys, values = (
        check.random(*shape, spec.num_kv_heads, size).to(spec.device, spec.dtype)
        for size in (spec.head_size, spec.value_head_size)
    )
    return LayerCache(keys, values)
