"""A whole model that runs as transformers wrote it, one sequence at a time, and its load-time check."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workers.model.checkpoint import architecture
from workers.model.checkpoint.architecture import one_line
from workers.model.checks import arbitrary_ids, relative_errors
from workers.model.decoder import load_unmerged
from workers.model.devices import choose_devices, choose_dtype, spread
from workers.model.forward_batch import to_device
from workers.model.linear import float32_logits
from workers.model.lora import Adapter
from workers.model.model import update_module

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")

_FLOAT32_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 0.1
_LENGTH = 40
_MAX_WINDOW = 1024  # the check goes past a window up to this size
_DECODE_STEPS = 4


class TransformersModel:
    """Calls the model's own `forward`. `transformers_check` finds out how far its cache can be trusted."""

    towers = None  # it takes no images

    def __init__(self, name: str, device: str | None = None, dtype: str | None = None) -> None:
        self.config = architecture.load_config(name)
        self.name = name
        self.devices = choose_devices(device)
        self.device = self.devices[0]
        self.dtype = choose_dtype(dtype, self.device)
        text_config = self.config.get_text_config()
        self.vocab_size: int = text_config.vocab_size

        self.module, adapter = load_unmerged(self.config, self.dtype)
        self.max_model_len = min([architecture.max_model_len(self.config), *_position_limits(self.module)])
        if len(self.devices) > 1:
            spread(self.module, range(architecture.num_layers(self.config)), self.devices)
        else:
            self.module.to(self.device)
        self.update_weights({}, adapter)
        if hasattr(self.module.config, "rescale_every"):
            # RWKV would divide some weights in place, and would not divide those of an update.
            self.module.config.rescale_every = 0

        self._keywords = inspect.signature(self.module.forward).parameters.keys()
        self.cache_keyword = next((word for word in _CACHE_KEYWORDS if word in self._keywords), None)

    def forward(self, token_ids: Sequence[int], num_rows: int) -> Tensor:
        """Run a whole sequence with no cache. Returns the logits of its last `num_rows` positions."""
        logits, _ = self._call(token_ids, num_rows, use_cache=False)
        return logits

    def extend(self, cache: Any, token_ids: Sequence[int], num_rows: int) -> tuple[Tensor, Any]:
        """Run the tokens that follow those in `cache`, which is None at the start and may be changed.

        Returns the logits of the last `num_rows` positions, and the cache to pass next.
        """
        assert self.cache_keyword, "the model takes no cache"
        logits, output = self._call(token_ids, num_rows, use_cache=True, **{self.cache_keyword: cache})
        return logits, output.get(self.cache_keyword)

    def update_weights(self, weights: dict[str, Tensor], adapter: Adapter | None = None) -> bool:
        """Load new weights, and `adapter` in place of any other. Returns whether anything changed."""
        return bool(update_module(self.module, weights, adapter))

    @torch.inference_mode()
    def _call(self, token_ids: Sequence[int], num_rows: int, **keywords: Any) -> tuple[Tensor, Any]:
        if "logits_to_keep" in self._keywords:
            keywords["logits_to_keep"] = max(1, num_rows)  # 0 would keep all
        with float32_logits(self.module, self.dtype):
            output = self.module(input_ids=to_device(token_ids, self.device)[None], **keywords)
        logits = output.logits[0]
        return logits[len(logits) - num_rows :], output


def _position_limits(model: Any) -> Iterator[int]:
    """Yield the limits on a sequence's length that the config does not give."""
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            yield table.num_embeddings - table.padding_idx - 1  # RoBERTa's positions start after that row


class CacheSupport(NamedTuple):
    """What a model's cache can continue with, and why it cannot do more."""

    single_tokens: bool
    chunks: bool
    reason: str | None = None


def check_model(model: TransformersModel) -> CacheSupport:
    """Return how far the cache can be used. Raises `ValueError` if the model cannot be served at all."""
    length = _check_length(model)
    token_ids = arbitrary_ids(length, model.vocab_size)
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
    if pad_id is not None and 0 <= pad_id < model.vocab_size:
        token_ids[2] = pad_id  # it can be sampled, and some models give it no position in a plain pass
    expected = model.forward(token_ids, length)
    if not expected.isfinite().any(-1).all() or expected.isnan().any():
        raise ValueError("its logits hold NaN or infinity")
    _check_causal(model, token_ids, expected)

    if not model.cache_keyword:
        return CacheSupport(single_tokens=False, chunks=False, reason="the model takes no cache")
    decode = range(length - _DECODE_STEPS, length + 1)
    if problem := _cache_problem(model, token_ids, expected, [0, *decode]):
        return CacheSupport(single_tokens=False, chunks=False, reason=f"the model's cache {problem}")
    if problem := _cache_problem(model, token_ids, expected, [0, 1, length // 2, *decode]):
        reason = f"on a chunk of several tokens, the model's cache {problem}"
        return CacheSupport(single_tokens=True, chunks=False, reason=reason)
    return CacheSupport(single_tokens=True, chunks=True)


def _check_causal(model: TransformersModel, token_ids: list[int], expected: Tensor) -> None:
    """Raise `ValueError` if the first half's logits change when the second half is replaced or left out."""
    half = len(token_ids) // 2
    replaced = model.forward(token_ids[:half] + token_ids[half:][::-1], len(token_ids))[:half]
    # A pass of the same shape rounds in the same way in any dtype, unless it groups its tokens by expert.
    has_experts = any("expert" in name or "moe" in name for name, _ in model.module.named_parameters())
    difference = _difference(replaced, expected, model.dtype if has_experts else torch.float32)
    difference = difference or _difference(model.forward(token_ids[:half], half), expected, model.dtype)
    if difference:
        raise ValueError(f"it is not causal: later tokens change its logits by {difference:.2g}")


def _check_length(model: TransformersModel) -> int:
    config = model.config.get_text_config()
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    past_windows = [
        window + 2 * _DECODE_STEPS for window in windows if isinstance(window, int) and window <= _MAX_WINDOW
    ]
    return min(max([_LENGTH, *past_windows]), model.max_model_len)


def _cache_problem(
    model: TransformersModel, token_ids: list[int], expected: Tensor, bounds: list[int]
) -> str | None:
    """Run the tokens in steps that lie between `bounds`, and say what is wrong with the result.

    Another sequence runs after each step, since some models keep state in their modules.
    """
    cache = None
    steps = []
    try:
        for start, end in pairwise(bounds):
            logits, cache = model.extend(cache, token_ids[start:end], end - start)
            if cache is None:
                return "is not returned"
            steps.append(logits)
            model.extend(None, token_ids[-3:], 1)
    except Exception as error:
        return f"fails: {one_line(error)}"
    # The decode steps are compared as one phase, and each longer step as another.
    phases = [*steps[:-_DECODE_STEPS], torch.cat(steps[-_DECODE_STEPS:])]
    for start, phase in zip(bounds, phases, strict=False):
        if difference := _difference(phase, expected[start:], model.dtype):
            return f"differs from a plain pass by {difference:.2g}"
    return None


def _difference(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> float | None:
    """Return the relative difference from the first rows of `expected`, or None if rounding explains it."""
    exact = dtype == torch.float32
    logits, expected = logits.float(), expected[: len(logits)].float()
    allowed = expected > torch.finfo(torch.float16).min  # some models rule tokens out
    logits, expected = logits.where(allowed, 0), expected.where(allowed, 0)
    errors = relative_errors(logits, expected)
    # In half precision, rounding can send a token to another expert, so the median row counts.
    error = float(errors.max() if exact else errors.median())
    return None if error <= (_FLOAT32_TOLERANCE if exact else _HALF_PRECISION_TOLERANCE) else error
