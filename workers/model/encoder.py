"""Encodes an image with its wrapper's own code, by catching the wrapper's call of its language model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from workers.model import internals
from workers.model.images import EncodedImage
from workers.model.model import replace_forward

_TEXT = -12288.0  # fills the embedding of every token. It is exact in each dtype, and no tower gives it.
_KNOWN_KEYWORDS = {
    *("inputs_embeds", "position_ids", "cache_position", "attention_mask"),
    *("deepstack_visual_embeds", "visual_pos_masks"),
}


class _Caught(Exception):
    """Carries the keywords of the language model's call out of the wrapper's pass."""


def encode_image(wrapper: Any, token_ids: Sequence[int], inputs: Mapping[str, Tensor]) -> EncodedImage:
    """Run the towers on one image, given its tokens and the processor's other inputs for them.

    It reads no weight of the language model, and gradients reach the towers. Raises `ValueError` if the
    wrapper gives its language model something that an `EncodedImage` cannot hold.
    """
    hidden_size = wrapper.config.get_text_config().hidden_size
    keywords = decoder_keywords(
        wrapper,
        token_ids,
        inputs,
        lambda ids: torch.full((*ids.shape, hidden_size), _TEXT, device=ids.device),
    )
    given = [name for name, value in keywords.items() if not isinstance(value, bool | int | None)]
    if unknown := [name for name in given if name not in _KNOWN_KEYWORDS]:
        raise ValueError(f"its language model takes {', '.join(unknown)}")
    embeddings = keywords["inputs_embeds"][0]
    is_image = (embeddings != _TEXT).any(-1)
    return EncodedImage(
        is_image=is_image,
        embeddings=embeddings[is_image],
        deepstack=list(keywords.get("deepstack_visual_embeds") or ()),
        positions=_positions(keywords.get("position_ids")),
        two_way=_two_way_runs(keywords.get("attention_mask")),
    )


def decoder_keywords(
    wrapper: Any, token_ids: Sequence[int], inputs: Mapping[str, Tensor], embed: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """Start a wrapper's pass with `embed` as its embedding. Returns what it passes to its language model.

    Any mask is one for eager attention.
    """

    def catch(**keywords: Any) -> None:
        raise _Caught(keywords)

    decoder = wrapper.get_decoder()
    device, dtype = wrapper.device, wrapper.dtype
    inputs = internals.map_nested(
        Tensor, lambda one: one.to(device, dtype if one.is_floating_point() else one.dtype), dict(inputs)
    )
    try:
        with (
            internals.using_attention(decoder, "eager"),  # for others, a wrapper may make no mask
            replace_forward(decoder, catch),
            replace_forward(wrapper.get_input_embeddings(), lambda ids: embed(ids).to(device, dtype)),
        ):
            wrapper(input_ids=torch.tensor([token_ids], device=device), use_cache=False, **inputs)
    except _Caught as caught:
        return dict(caught.args[0])
    raise ValueError("it does not call its language model")


def _positions(position_ids: Tensor | None) -> Tensor | None:
    if position_ids is None:
        return None
    positions = position_ids.flatten(0, -2)
    if positions.is_floating_point() or positions.min() < 0 or positions.max() >= positions.shape[1]:
        raise ValueError("an image's positions reach past its tokens")
    return None if (positions == torch.arange(positions.shape[1]).to(positions)).all() else positions


def _two_way_runs(masks: Tensor | dict[str, Tensor | None] | None) -> list[range]:
    """Read from the masks, of which there may be one for each type of layer, which tokens see later ones."""
    found = []
    for mask in masks.values() if isinstance(masks, dict) else [masks]:
        if mask is not None and mask.ndim == 4:
            ends = mask.shape[-1] - (mask[0, 0] == 0).flip(-1).byte().argmax(-1)
            starts = {end: start for start, end in reversed(list(enumerate(ends.tolist())))}
            found.append([range(start, end) for end, start in sorted(starts.items()) if end > start + 1])
    if any(runs != found[0] for runs in found):
        raise ValueError("only some of its layers attend both ways within an image")
    return found[0] if found else []
