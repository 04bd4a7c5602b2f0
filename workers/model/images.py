"""What images change in a forward pass: embeddings, rotary positions, hidden states and the mask.

Cache slots and masks go by a token's index in its sequence. Only the rotary embedding goes by its position,
which some families count differently within an image, and so shift for every later token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workers.model.step import Chunk


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """What a wrapper gives its language model for the tokens of one image, counted from the first.

    Markers among those tokens stay text, so none of this depends on the language model's weights.
    """

    is_image: Tensor  # `[tokens]`: whether the towers give its embedding
    embeddings: Tensor  # a row for each such token
    deepstack: list[Tensor]  # such rows again, which are added to the output of each of the first layers
    positions: Tensor | None  # `[axes, tokens]`, or None if they are the indices
    two_way: list[range]  # runs of tokens that all see each other

    def __len__(self) -> int:
        return len(self.is_image)

    @property
    def shift(self) -> int:
        """What the image adds to the position of every later token. It is never positive."""
        return 0 if self.positions is None else int(self.positions.max()) + 1 - len(self)

    @property
    def nbytes(self) -> int:
        return self.embeddings.nbytes * (1 + len(self.deepstack))

    def to(self, device: torch.device | str, dtype: torch.dtype) -> "EncodedImage":
        """Return it on another device, with its embeddings in `dtype`."""
        return EncodedImage(
            self.is_image.to(device),
            self.embeddings.to(device, dtype),
            [rows.to(device, dtype) for rows in self.deepstack],
            None if self.positions is None else self.positions.to(device),
            self.two_way,
        )


class ChunkImages(NamedTuple):
    """The images of a chunk's sequence, as far as they bear on the chunk."""

    shift: int = 0  # of those that end before it
    overlapping: Sequence[tuple[int, EncodedImage]] = ()  # each on the host, with its first token's index


class TwoWayRun(NamedTuple):
    """The tokens `start` to `end` of a chunk's sequence, which each see all tokens before `end`."""

    seq_index: int
    start: int
    end: int


class StepImages:
    """What images change in one step's packed tokens. A chunk may begin in a two-way run, but not end there.

    `positions` is `[tokens]` or, if an image of the step has several axes, `[axes, tokens]`.
    """

    def __init__(self, chunks: Sequence[Chunk], images: Sequence[ChunkImages], indices: np.ndarray) -> None:
        """`indices` has each token's index in its sequence."""
        self.positions = indices + np.repeat([one.shift for one in images], [one.size for one in chunks])
        self.two_way: list[TwoWayRun] = []
        self._rows: list[Tensor] = []  # that the towers fill
        self._values: list[list[Tensor]] = []  # for those rows: the embeddings, and then the deepstack
        first_row = 0
        for seq_index, (chunk, (shift, overlapping)) in enumerate(zip(chunks, images, strict=True)):
            for start, image in overlapping:
                self._place(seq_index, chunk, first_row, image, start, start + shift)
                shift += image.shift
            first_row += chunk.size

    @property
    def has_image_tokens(self) -> bool:
        """Whether any token lies in an image. If not, images only shift the positions."""
        return bool(self._rows)

    @property
    def deepstack_layers(self) -> int:
        """The number of first layers to whose output something is added."""
        return len(self._values[0]) - 1 if self._values else 0

    def replace_embeddings(self, embeddings: Tensor) -> None:
        """Put the towers' rows in `[..., tokens, hidden_size]`, in place."""
        if self._rows:
            embeddings.index_copy_(-2, *self._gather(0, embeddings))

    def add_deepstack(self, layer: int, hidden: Tensor) -> None:
        """Add the towers' rows to the output of a layer, in place."""
        if layer < self.deepstack_layers:
            hidden.index_add_(-2, *self._gather(1 + layer, hidden))

    def _gather(self, level: int, like: Tensor) -> tuple[Tensor, Tensor]:
        values = torch.cat([levels[level] for levels in self._values]).to(like)
        return torch.cat(self._rows).to(like.device), values.expand(*like.shape[:-2], -1, -1)

    def _place(
        self, seq_index: int, chunk: Chunk, first_row: int, image: EncodedImage, start: int, position: int
    ) -> None:
        """Add a chunk's part of an image whose first token has the index `start`, and `position`."""
        first, end = max(0, chunk.start - start), min(len(image), chunk.end - start)  # within the image
        row = first_row + start - chunk.start  # that its first token has, or would have
        rows = image.is_image[first:end].nonzero()[:, 0] + row + first
        before = int(image.is_image[:first].sum())
        self._rows.append(rows)
        self._values.append(
            [one[before : before + len(rows)] for one in (image.embeddings, *image.deepstack)]
        )
        for run in image.two_way:
            if first < run.stop and run.start < end:
                self.two_way.append(
                    TwoWayRun(seq_index, start + max(first, run.start), start + min(end, run.stop))
                )
        if image.positions is not None:
            if self.positions.ndim < image.positions.ndim and len(image.positions) > 1:
                self.positions = np.tile(self.positions, (len(image.positions), 1))
            self.positions[..., row + first : row + end] = position + image.positions[:, first:end].numpy()
            self.positions[..., row + end : first_row + chunk.size] += image.shift
