"""Lays sequences out for one forward pass: in one row that holds each shared prefix once, or in padded rows.

Most of a model treats each token alone, and runs on the packed row as it is. Only attention and recurrent
layers see other tokens, so they run once for each sequence, on its pieces of the row.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from pipeline import InvalidRequest
from workers.model import internals
from workers.model.attention import IMPLEMENTATION, AttentionContext, AttentionLayer
from workers.model.images import ChunkImages, EncodedImage, StepImages
from workers.model.model import replace_forward
from workers.model.recurrent import is_recurrent
from workers.model.step import Chunk
from workers.text.protocol import ImageSpan

QUERY_BLOCK = 512  # the most queries that attend under one mask
MAX_KEPT_COPIES = 8192  # tokens of shared prefixes whose copies a layer keeps for the backward pass

Encode = Callable[[ImageSpan], EncodedImage]


class Context(NamedTuple):
    """The tokens of a sequence that the model reads, and the images among them."""

    ids: Tensor
    images: Sequence[ImageSpan] = ()


def prefix_keys(contexts: Sequence[Context]) -> list[Tensor]:
    """Return ids to compare prefixes by: a number for each image replaces its tokens, which others have too.

    So a shared prefix never ends inside an image.
    """
    numbers: dict[bytes, int] = {}
    sequences = [ids.clone() if images else ids for ids, images in contexts]
    for keys, context in zip(sequences, contexts, strict=True):
        for span in context.images:
            keys[span.start : span.end] = numbers.setdefault(span.key, -1 - len(numbers))
    return sequences


def prefix_order(sequences: Sequence[Tensor]) -> list[int]:
    """Return an order in which each sequence shares its longest prefix with the one just before it."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].numpy().tobytes())


def common_prefix(first: Tensor, second: Tensor) -> int:
    """Count the tokens with which both sequences begin."""
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).cumprod(0).sum())


def _place_images(parts: Sequence[tuple[Context, int, int]], encode: Encode | None) -> StepImages | None:
    """Lay out the images of a pass that runs each context's tokens from a start to an end, in this order."""
    if not any(context.images for context, _, _ in parts):
        return None
    assert encode, "images need towers"
    chunks, images = [], []
    for context, start, end in parts:
        encoded = [(span.start, encode(span)) for span in context.images]
        shift = sum(image.shift for first, image in encoded if first < start)
        images.append(ChunkImages(shift, [(first, image) for first, image in encoded if first >= start]))
        chunks.append(Chunk([], start, end - start))
    return StepImages(chunks, images, np.concatenate([np.arange(start, end) for _, start, end in parts]))


class Padding:
    """A right-padded row for each sequence, which any causal model runs correctly without a mask."""

    def __init__(self, contexts: Sequence[Context], encode: Encode | None = None) -> None:
        input_ids = pad_sequence([context.ids for context in contexts], batch_first=True)
        width = input_ids.shape[1]
        self.inputs = {"input_ids": input_ids}
        self.places = [row * width + torch.arange(len(one.ids)) for row, one in enumerate(contexts)]
        self.images = _place_images([(context, 0, width) for context in contexts], encode)
        if self.images and self.images.two_way:
            raise InvalidRequest(
                "cannot train on images that attend both ways, as this model cannot be packed"
            )


class _Branch(NamedTuple):
    """A sequence that adds tokens to the row."""

    pieces: list[int]  # the numbers of the row's pieces that make up the whole sequence
    shared: int  # how many of its tokens earlier branches have added
    added: int
    two_way: list[range]  # the runs among those, counted from its start, whose tokens all see each other


class Packing:
    """One row for all sequences. `places[i]` says where each token of sequence i lies in it."""

    def __init__(self, contexts: Sequence[Context], encode: Encode | None = None) -> None:
        sequences = prefix_keys(contexts)
        self.places = [torch.arange(0)] * len(sequences)
        ids, positions, branches, parts = [], [], [], []
        size, before, places = 0, sequences[0][:0], torch.arange(0)
        for index in prefix_order(sequences):
            sequence = sequences[index]
            shared = common_prefix(before, sequence)
            added = len(sequence) - shared
            places = self.places[index] = torch.cat([places[:shared], torch.arange(size, size + added)])
            if added:
                ids.append(contexts[index].ids[shared:])
                positions.append(torch.arange(shared, len(sequence)))
                branches.append((places, shared, added))
                parts.append((contexts[index], shared, len(sequence)))
            size, before = size + added, sequence
        self.inputs = {"input_ids": torch.cat(ids)[None], "position_ids": torch.cat(positions)[None]}
        self.images = _place_images(parts, encode)

        # Cut the row wherever a branch forks off or ends, so that every sequence consists of whole pieces.
        cuts = {int(places[shared - 1]) + 1 for places, shared, _ in branches if shared}
        bounds = sorted({0, *cuts, *accumulate(added for _, _, added in branches)})
        self._piece_sizes = [stop - start for start, stop in pairwise(bounds)]
        piece_of = torch.arange(len(self._piece_sizes)).repeat_interleave(torch.tensor(self._piece_sizes))
        self._branches = [
            _Branch(piece_of[places].unique_consecutive().tolist(), shared, added, [])
            for places, shared, added in branches
        ]
        for number, start, end in self.images.two_way if self.images else ():
            self._branches[number].two_way.append(range(start, end))
        self._recomputes = sum(branch.shared for branch in self._branches) > MAX_KEPT_COPIES

    @contextmanager
    def applied(self, model: Any, layer: nn.Module, window: int | None) -> Iterator[None]:
        """Make one of the model's layers keep the sequences apart, inside the block."""
        AttentionContext({0: layer}, [window]).begin_pass(self._attend, validate=True)
        with ExitStack() as stack:
            stack.enter_context(our_attention(model))
            for module in layer.modules():
                stack.callback(delattr, module, "attention_context")
                if is_recurrent(module):
                    stack.enter_context(replace_forward(module, partial(self._recur, module.forward)))
            yield

    def _attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key = query.to(value.dtype), key.to(value.dtype)  # autocast leaves rotated ones in float32
        keys, values = key.split(self._piece_sizes), value.split(self._piece_sizes)

        def attend(branch: _Branch, queries: Tensor) -> Tensor:
            return causal_attention(
                layer, queries, _whole(keys, branch), _whole(values, branch), branch.two_way
            )

        return self._each_branch(attend, query)

    def _recur(self, forward: Callable[..., Tensor], hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        """Run a recurrent layer. It repeats the prefixes, since its saved states pass on no gradient."""
        pieces = hidden_states[0].split(self._piece_sizes)

        def recur(branch: _Branch, _: Tensor) -> Tensor:
            return forward(_whole(pieces, branch)[None])[0, branch.shared :].clone()  # frees the prefix

        return self._each_branch(recur, hidden_states[0])[None]

    def _each_branch(self, function: Callable[[_Branch, Tensor], Tensor], row: Tensor) -> Tensor:
        """Call a function with each branch and the part of `row` that it added, and join the results."""
        parts = row.split([branch.added for branch in self._branches])
        return torch.cat(
            [
                recomputed(function, self._recomputes and branch.shared > 0)(branch, part)
                for branch, part in zip(self._branches, parts, strict=True)
            ]
        )


def _whole(pieces: Sequence[Tensor], branch: _Branch) -> Tensor:
    return torch.cat([pieces[number] for number in branch.pieces])


def recomputed(function: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    """If `enabled`, make a function keep nothing for the backward pass, and run again there."""
    return partial(checkpoint, function, use_reentrant=False) if enabled else function


def our_attention(model: Any) -> AbstractContextManager[None]:
    """Make a model call its `AttentionContext` and build no masks, inside the block."""
    return internals.using_attention(model, IMPLEMENTATION)


def causal_attention(
    layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, two_way: Sequence[range] = ()
) -> Tensor:
    """Attend from a sequence's last tokens to all of it, in linear memory. Tokens are the first axis.

    A token in a run of `two_way` also sees the rest of that run.
    """
    length, prefix = len(key), len(key) - len(query)
    window = layer.window or length
    is_fused = layer.softcap is None and layer.sinks is None
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    if query.is_cuda or not is_fused:  # of CUDA's kernels, only flash attention takes grouped heads
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    fused = partial(scaled_dot_product_attention, scale=layer.scale, enable_gqa=key.shape[1] < query.shape[1])

    def attend_block(start: int, queries: Tensor) -> Tensor:
        first, end = max(0, start - window + 1), start + queries.shape[2]
        runs = [run for run in two_way if run.start < end and start < run.stop]
        stop = max([end, *(run.stop for run in runs)])
        keys, values = key[:, :, first:stop], value[:, :, first:stop]
        visible = queries.new_ones(end - start, stop - first, dtype=torch.bool).tril(start - first)
        for run in runs:
            visible[max(0, run.start - start) : run.stop - start, : run.stop - first] = True
        visible = visible.triu(start - first - window + 1)
        if is_fused:
            return fused(queries, keys, values, attn_mask=visible)
        scores = (queries @ keys.mT).float() * layer.scale
        if layer.softcap:
            scores = (scores / layer.softcap).tanh() * layer.softcap
        scores = scores.masked_fill(~visible, -torch.inf)
        if layer.sinks is not None:
            scores = torch.cat([scores, layer.sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
        return scores.softmax(3)[..., : stop - first].to(values.dtype) @ values

    if is_fused and window >= length and 2 * prefix <= length and not two_way:
        # Flash attention takes no mask. Queries of zeros for a short prefix cost less than a slower kernel.
        output = fused(pad(query, (0, 0, prefix, 0)), key, value, is_causal=True)[:, :, prefix:]
    else:
        blocks = zip(range(prefix, length, QUERY_BLOCK), query.split(QUERY_BLOCK, 2), strict=True)
        attend = recomputed(attend_block, length > QUERY_BLOCK)
        output = torch.cat([attend(start, queries) for start, queries in blocks], 2)
    return output[0].transpose(0, 1)
