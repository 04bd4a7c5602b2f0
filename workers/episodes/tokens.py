"""The tokens of an episode's sequence or of a piece of it, with their images."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.protocol.images import ImageHash, ImagePosition
from pipeline.protocol.messages import common_length
from pipeline.protocol.samples import ChatOptions
from workers.text.images import marked_hashes
from workers.text.protocol import TokenizerLike, check_text_size


class PlacedImage(NamedTuple):
    """An image whose tokens are `start` to `end` of some ids."""

    hash: ImageHash
    start: int
    end: int


@dataclass
class Tokens:
    """Ids with the images that lie in them. Two pictures have the same ids, so ids alone are no history."""

    ids: list[int] = field(default_factory=list)
    images: list[PlacedImage] = field(default_factory=list)

    @staticmethod
    def of(ids: list[int], hashes: list[str], positions: list[ImagePosition]) -> "Tokens":
        return Tokens(ids, [PlacedImage(hash, *where) for hash, where in zip(hashes, positions, strict=True)])

    @property
    def image_hashes(self) -> list[str]:
        return [image.hash for image in self.images]

    @property
    def image_positions(self) -> list[ImagePosition]:
        return [(image.start, image.end) for image in self.images]

    def cut(self, start: int = 0, end: int | None = None) -> "Tokens":
        """Return a copy of a part. Neither of its ends may lie inside an image."""
        ids = self.ids[start:end]
        return Tokens(ids, _moved([one for one in self.images if 0 <= one.start - start < len(ids)], -start))

    def extend(self, more: "Tokens") -> None:
        self.images += _moved(more.images, len(self.ids))
        self.ids += more.ids

    def common_length(self, other: "Tokens") -> int:
        """Count the tokens that both start with. They end before the first image that differs."""
        same = common_length(self.images, other.images)
        differing = (image.start for image in self.images[same:] + other.images[same:])
        return min([common_length(self.ids, other.ids), *differing])


def _moved(images: list[PlacedImage], offset: int) -> list[PlacedImage]:
    return [PlacedImage(hash, start + offset, end + offset) for hash, start, end in images]


def encode_chat(
    tokenizer: TokenizerLike, text: str, options: ChatOptions, files: Mapping[str, bytes], *, whole: bool
) -> Tokens:
    """Encode a rendered chat with its images. Unless `whole`, the text is a later piece of one."""
    if hashes := marked_hashes(text):
        ids, positions = tokenizer.images.expand(text, files, options.processor_kwargs, whole=whole)
        return Tokens.of(ids, hashes, positions)
    check_text_size(tokenizer.encode, text, tokenizer.max_model_len)
    return Tokens(tokenizer.encode(text))
