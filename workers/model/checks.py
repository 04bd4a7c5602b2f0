"""The load-time check, which compares our forward pass with the model's own.

In half precision, eager attention rounds its scores, which makes it less exact than the code under test. So
the oracle, the model's own pass, runs its eager attention in float32. The weights stay as they are, and are
never copied.
"""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.masking_utils import eager_mask

from workers.model import internals
from workers.model.backends.hardware import hardware_of
from workers.model.backends.protocol import Backend
from workers.model.decoder import Decoder
from workers.model.encoder import decoder_keywords, encode_image
from workers.model.forward_batch import ForwardBatch
from workers.model.images import ChunkImages
from workers.model.model import Head, Model
from workers.model.step import Chunk

_FLOAT32_EAGER = "rollstream_float32_eager"

_FLOAT32_TOLERANCE = 1e-3
_NOISE_FACTOR = 4  # in half precision, the tolerance is so many times the oracle's own noise
_MAX_TOLERANCE = 0.75  # however noisy the oracle is. Unrelated outputs lie 1.4 apart.
# A token that rounding sends to another expert can move all later ones. A fault shows on every sequence.
_HALF_PRECISION_ATTEMPTS = 3
# A trained model can magnify float32's rounding a thousandfold at a single token, in its own pass too.
_FLOAT32_ATTEMPTS = 2
_WINDOW = 10  # what a sliding window is shrunk to, so that a short sequence reaches past it
_FORKED_TOKENS = 5  # in the chunk that follows the fork
_DECODED_TOKENS = 5
_OTHER_PROMPT_LEN = 3
_TOKENS_BEFORE_IMAGE = 7  # more than the other sequence has, which so never reaches the image
_TOKENS_AFTER_IMAGE = 14
_OTHER_SLOT, _PARENT_SLOT, _SAVED_SLOT, _CHILD_SLOT = range(4)


def arbitrary_ids(length: int, vocab_size: int, variant: int = 0) -> list[int]:
    """Return ids that are spread over the vocabulary, and are the same in every call."""
    return [(7919 * position + 101 * variant + 13) % vocab_size for position in range(length)]


def relative_errors(output: Tensor, expected: Tensor) -> Tensor:
    """Return each row's distance from the expected one, relative to that one's size."""
    return (output - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)


def own_output(decoder: Decoder, token_ids: list[int]) -> Tensor:
    """Return the logits or, if the range ends before the head, the hidden states.

    Call this while the model still has its own attention.
    """
    with _float32_attention(decoder):
        if not decoder.has_head:
            return decoder.run(decoder.dummy_inputs(token_ids)).float()
        input_ids = decoder.feed(decoder.dummy_inputs(token_ids))
        return decoder.module(input_ids=input_ids, use_cache=False).logits[0].float()


@contextmanager
def other_rounding(decoder: Decoder) -> Iterator[None]:
    """Round the output of each layer at random, as another exact implementation might.

    How far this moves `own_output` is the oracle's noise, which depends on the weights and the inputs.
    """
    generator = torch.Generator().manual_seed(0)
    step = torch.finfo(decoder.dtype).eps

    def jitter(_layer: nn.Module, _args: Any, output: Any) -> Any:
        hidden = output if isinstance(output, Tensor) else output[0]
        factors = 1 + step * (torch.rand(hidden.shape, generator=generator) - 0.5)
        hidden = (hidden * factors.to(hidden.device)).to(hidden.dtype)
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])

    with ExitStack() as hooks:
        for index in decoder.layers:
            hooks.enter_context(decoder.layer_list[index].register_forward_hook(jitter))
        yield


@contextmanager
def _float32_attention(decoder: Decoder) -> Iterator[None]:
    if decoder.dtype != torch.float32:
        internals.set_attention_implementation(decoder.module, _FLOAT32_EAGER)
    try:
        yield
    finally:
        internals.set_attention_implementation(decoder.module, "eager")


def _float32_eager(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **keywords: Any
) -> Any:
    """Call the eager attention that is defined beside the module, on float32 inputs."""
    eager = sys.modules[type(module).__module__].eager_attention_forward
    output, _ = eager(module, query.float(), key.float(), value.float(), *args, **keywords)
    return output.to(value.dtype), None


transformers.AttentionInterface.register(_FLOAT32_EAGER, _float32_eager)
transformers.AttentionMaskInterface.register(_FLOAT32_EAGER, eager_mask)


class LoadCheck:
    """Holds the model's own output for short sequences, and tests backends against it."""

    @torch.inference_mode()
    def __init__(self, decoder: Decoder, head: Head | None) -> None:
        """Compute the expected outputs. Call this while the model still has its own attention."""
        self._decoder = decoder
        length = min(hardware_of(decoder.device).check_tokens, decoder.max_model_len)
        self._trial = _Trial(decoder, head, length)
        self._sequences = [arbitrary_ids(length, decoder.vocab_size, one) for one in self._trial.attempts]
        with _shrunk_windows(decoder):
            self._expected = [own_output(decoder, token_ids).cpu() for token_ids in self._sequences]
            self._tolerance = self._trial.tolerance(
                lambda: own_output(decoder, self._sequences[0]), self._expected[0]
            )

    @torch.inference_mode()
    def __call__(self, backend: Backend) -> None:
        """Raise `ValueError` if the backend's output differs from the model's own on every sequence."""
        with _shrunk_windows(self._decoder):
            for token_ids, expected in zip(self._sequences, self._expected, strict=True):
                error = self._trial.error(self._trial.run(backend, token_ids), expected)
                if error <= self._tolerance:
                    return
                if not math.isfinite(error):
                    break
        raise _differs(error, self._tolerance)


@torch.inference_mode()
def check_image_pass(
    model: Model,
    image_ids: list[int],
    placeholder_ids: Set[int],
    inputs_for: Callable[[list[int]], Mapping[str, Tensor]],
) -> None:
    """Raise `ValueError` unless an image that is encoded alone gives the wrapper's own pass, amid text.

    `inputs_for` gives the processor's other inputs for a sequence that has `image_ids` in it.
    """
    decoder, wrapper = model.decoder, model.towers.load()
    if max(image_ids) >= decoder.vocab_size:
        raise ValueError("its placeholder lies outside its vocabulary")
    image = encode_image(wrapper, image_ids, inputs_for(image_ids)).to("cpu", decoder.dtype)
    if image.two_way and decoder.recurrent_states:
        raise ValueError("it has recurrent layers, and attends both ways within an image")
    start, end = _TOKENS_BEFORE_IMAGE, _TOKENS_BEFORE_IMAGE + len(image)
    length = end + _TOKENS_AFTER_IMAGE
    trial = _Trial(decoder, None, length, resume=end + 1 if image.two_way else (start + end) // 2)

    def images_of(chunk: Chunk) -> ChunkImages:
        if chunk.start >= end:
            return ChunkImages(image.shift)
        return ChunkImages(0, [(start, image)] if chunk.end > start else [])

    def own_hidden(keywords: dict[str, Any]) -> Tensor:
        with decoder.without_our_caches(), _float32_attention(decoder):
            return decoder.base_model(**keywords).last_hidden_state[0].float().cpu()

    for attempt in trial.attempts:
        text = arbitrary_ids(length + _TOKENS_AFTER_IMAGE, decoder.vocab_size, attempt)
        text = [id for id in text if id not in placeholder_ids]
        token_ids = [*text[:start], *image_ids, *text[-_TOKENS_AFTER_IMAGE:]]
        embed = decoder.module.get_input_embeddings()
        keywords = decoder_keywords(wrapper, token_ids, inputs_for(token_ids), embed)
        keywords["inputs_embeds"] = keywords["inputs_embeds"].to(decoder.dtype)
        expected = own_hidden(keywords)
        tolerance = trial.tolerance(partial(own_hidden, keywords), expected)
        error = trial.error(trial.run(model.backend, token_ids, images_of), expected)
        if error <= tolerance:
            return
    raise _differs(error, tolerance)


def _differs(error: float, tolerance: float) -> ValueError:
    return ValueError(
        f"it differs from its own forward pass by {error:.2g}, where {tolerance:.2g} is allowed"
    )


class _Trial:
    """Runs a sequence in four phases: a first chunk, a resumed chunk, a chunk after a fork, and decode."""

    def __init__(self, decoder: Decoder, head: Head | None, length: int, resume: int | None = None) -> None:
        self._decoder = decoder
        self._head = head
        self._is_exact = decoder.dtype == torch.float32
        fork = length - _DECODED_TOKENS - _FORKED_TOKENS
        self._phase_starts = [resume or fork // 2, fork, fork + _FORKED_TOKENS]  # of all but the first
        self.attempts = range(_FLOAT32_ATTEMPTS if self._is_exact else _HALF_PRECISION_ATTEMPTS)

    def tolerance(self, own_pass: Callable[[], Tensor], expected: Tensor) -> float:
        """Return the largest error that rounding explains. `own_pass` computes `expected` again."""
        if self._is_exact:
            return _FLOAT32_TOLERANCE
        with other_rounding(self._decoder):
            noise = max(self.error(own_pass(), expected), torch.finfo(self._decoder.dtype).eps)
        return min(_NOISE_FACTOR * noise, _MAX_TOLERANCE)

    def error(self, output: Tensor, expected: Tensor) -> float:
        """Measure the distance from the expected output, relative to that output's size."""
        errors = relative_errors(output.cpu(), expected)
        if self._is_exact:
            return float(errors.max())
        # Rounding can send a token to another expert, so the median row of each phase counts.
        return float(torch.stack([phase.median() for phase in errors.tensor_split(self._phase_starts)]).max())

    def run(
        self, backend: Backend, token_ids: list[int], images_of: Callable[[Chunk], ChunkImages] | None = None
    ) -> Tensor:
        """Run a sequence in batches with others, so that any mixing shows, and its last token alone.

        A parent computes it up to the fork, and then goes on with other tokens. A child computes the rest.
        """
        resume, fork, decode = self._phase_starts
        num_blocks = math.ceil(len(token_ids) / backend.block_size)
        num_shared, offset = divmod(fork, backend.block_size)
        parent_blocks = list(range(num_blocks, 0, -1))
        child_blocks = parent_blocks[:num_shared] + list(
            range(num_blocks + 1, 2 * num_blocks + 1 - num_shared)
        )
        model = Model(self._decoder, self._head, backend, max(child_blocks) + 1, num_state_slots=4)
        outputs = []

        def step(checked: Chunk, before: list[Chunk], after: list[Chunk]) -> None:
            first_row = sum(chunk.size for chunk in before)
            ids = [token_ids[-1 - row] for row in range(first_row)]
            ids += token_ids[checked.start : checked.end]
            ids += token_ids[: sum(chunk.size for chunk in after)]
            chunks = [*before, checked, *after]
            batch = ForwardBatch(
                chunks, backend.block_size, images=list(map(images_of, chunks)) if images_of else ()
            )
            hidden = model.forward(batch, self._decoder.dummy_inputs(ids))
            outputs.append(hidden[first_row : first_row + checked.size])

        other = Chunk([0], 0, _OTHER_PROMPT_LEN, state_slot=_OTHER_SLOT)
        other_decode = other._replace(start=other.end, size=1)
        parent = Chunk(parent_blocks, 0, resume, state_slot=_PARENT_SLOT)
        child = Chunk(child_blocks, fork, decode - fork, state_slot=_CHILD_SLOT)
        copy_from = parent_blocks[num_shared] if offset else None

        step(parent, [other], [])
        step(parent._replace(start=resume, size=fork - resume, save_state_to=_SAVED_SLOT), [], [other_decode])
        forked = child._replace(copy_from=copy_from, state_from=_SAVED_SLOT)
        step(forked, [parent._replace(start=fork, size=1)], [other])
        for index in range(_DECODED_TOKENS - 1):
            parent_decode = parent._replace(start=fork + 1 + index, size=1)
            step(child._replace(start=decode + index, size=1), [other, parent_decode], [])
        step(child._replace(start=len(token_ids) - 1, size=1), [], [])
        hidden = torch.cat(outputs)
        return torch.cat(list(model.logits(hidden))) if self._head else hidden


@contextmanager
def _shrunk_windows(decoder: Decoder) -> Iterator[None]:
    """Shorten the model's sliding window and ours by the same amount, so that any difference stays."""
    config = decoder.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    if not isinstance(window, int) or not _WINDOW < window < decoder.max_model_len:
        yield
        return

    def shrink(ours: int | None) -> int | None:
        return ours and max(1, ours - (window - _WINDOW))

    modules = list(decoder.module.modules())
    candidates = [config, *modules, *(getattr(module, "config", None) for module in modules)]
    holders: list[Any] = [
        holder for holder in candidates if getattr(holder, "sliding_window", None) == window
    ]
    windows = decoder.attention.windows
    layers = decoder.attention_layers
    try:
        for holder in holders:
            holder.sliding_window = _WINDOW
        decoder.attention.windows = [shrink(ours) for ours in windows]
        decoder.attention_layers = {
            index: layer._replace(window=shrink(layer.window)) for index, layer in layers.items()
        }
        yield
    finally:
        for holder in holders:
            holder.sliding_window = window
        decoder.attention.windows = windows
        decoder.attention_layers = layers
