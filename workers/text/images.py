"""Turns images into ids and tensors, with the model's own processor. Imports no transformers.

A rendered chat has a mark for each image, which `expand` replaces by the processor's tokens. From then on
only positions say where images are: elsewhere, a placeholder's id is a token like any other.
"""

import hashlib
import json
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.protocol import limits
from pipeline.protocol.errors import InvalidRequest, PromptTooLong
from pipeline.protocol.images import ImagePosition, check_image, decode_image, image_hash
from pipeline.runtime.lru import LruCache
from workers.text.protocol import ImageSpan, check_text_size

ProcessorKwargs = dict[str, Any] | None

_MARK = re.compile("\ufdd0([0-9a-f]{64})\ufdd1")  # between two code points that are no characters
_LAYOUT_TOKENS = 1 << 21  # of the layouts that are remembered
_TENSOR_BYTES = 256 << 20  # of the processed images that are remembered
_THREADS = 4  # that process small images at once
_LARGE_PIXELS = 1 << 25  # above this, images wait for a thread of their own, since each may take gigabytes
_MAX_EDGE, _MAX_AREA, _MAX_TILES = 1 << 12, 1 << 24, 64
_SWITCHES = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")
_NUMBERS = {  # and the largest value of each
    "min_patches": _MAX_TILES,
    "max_patches": _MAX_TILES,
    "pan_and_scan_max_num_crops": _MAX_TILES,
    "pan_and_scan_min_crop_size": _MAX_EDGE,
    "pan_and_scan_min_ratio_to_activate": limits.IMAGE_ASPECT_RATIO,
}
_AREAS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # and their keys in `size`
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_TEXT_OUTPUTS = ("input_ids", "attention_mask", "text_replacement_offsets", *_TOKEN_TYPES)


def image_mark(hash: str) -> str:
    """Return what stands for an image in a rendered chat."""
    return f"\ufdd0{hash}\ufdd1"


def marked_hashes(text: str) -> list[str]:
    """Return the hashes of the images in a rendered chat, in order."""
    return _MARK.findall(text)


def files_of(hashes: list[str], files: Mapping[str, bytes]) -> list[bytes]:
    """Return the files of these images, or refuse an image that has none."""
    if missing := set(hashes) - files.keys():
        raise InvalidRequest(f"the file of the image {min(missing)} was not given")
    return [files[hash] for hash in hashes]


@dataclass(frozen=True)
class Layout:
    """The tokens of one image."""

    text: str  # what the processor writes for it
    ids: list[int]  # from its first placeholder to its last
    token_types: dict[str, list[int]] = field(default_factory=dict)  # of `ids`, by the model's keyword


class Images:
    """A model's processor, which `load` gives at the first image. Methods block, and any thread may call.

    `name` is the model's, for errors. All that is wrong with an image or its options is an `InvalidRequest`.
    """

    def __init__(self, load: Callable[[], Any], name: str, max_model_len: int = limits.TOKENS) -> None:
        self._load = load
        self._name = name
        self._max_model_len = max_model_len
        self._processor: Any = None
        self._loading = threading.Lock()
        self._processing = [threading.Lock() for _ in range(_THREADS)]  # an image always takes the same one
        self._processing_large = threading.Lock()
        self._layouts = LruCache[bytes, Layout](_LAYOUT_TOKENS, lambda layout: len(layout.ids))
        self._outputs = LruCache[bytes, dict[str, Any]](_TENSOR_BYTES, _tensor_bytes)

    @property
    def processor(self) -> Any:
        """The transformers processor."""
        with self._loading:
            self._processor = self._processor or self._load()
        return self._processor

    @property
    def placeholder_ids(self) -> frozenset[int]:
        """The ids whose embeddings the model replaces by an image's."""
        return frozenset(self.processor.image_token_ids[:1])  # any others mark rows and ends

    @property
    def image_token(self) -> str:
        """The text that stands for an image until the processor expands it."""
        if not (token := getattr(self.processor, "image_token", None)):
            raise InvalidRequest(f"{self._name} takes no images, as its processor has no token for one")
        return str(token)

    def mark(self, text: str, hashes: list[str]) -> str:
        """Return text with the mark of an image in place of each `image_token`."""
        first, *rest = text.split(self.image_token)
        if len(rest) != len(hashes):
            raise InvalidRequest(
                f"a text for {self._name} needs {self.image_token} once for each image, and has it "
                f"{len(rest)} times for {len(hashes)}"
            )
        return first + "".join(image_mark(hash) + after for hash, after in zip(hashes, rest, strict=True))

    def expand(
        self, text: str, files: Mapping[str, bytes], processor_kwargs: ProcessorKwargs, *, whole: bool = True
    ) -> tuple[list[int], list[ImagePosition]]:
        """Return the ids of a rendered chat, and where its images lie. A later piece is not `whole`."""
        check_text_size(self._tokenize, _MARK.sub("", text), self._max_model_len)
        pieces = _MARK.split(text)
        hashes = pieces[1::2]
        layouts = [layout for _, layout in self._lay_out(files_of(hashes, files), processor_kwargs, hashes)]
        pieces[1::2] = [layout.text for layout in layouts]
        ids = self._tokenize("".join(pieces), whole)
        placeholders = self._find_placeholders(ids)
        positions, seen = [], 0
        for before, layout in zip(pieces[::2], layouts, strict=False):
            seen += len(self._find_placeholders(self._tokenize(before)))  # those that the text spells
            positions.append((placeholders[seen], placeholders[seen] + len(layout.ids)))
            seen += len(self._find_placeholders(layout.ids))
        return ids, positions

    def ids_of(self, file: bytes, processor_kwargs: ProcessorKwargs = None) -> list[int]:
        """Return the ids of one image's span."""
        [(_, layout)] = self._lay_out([file], processor_kwargs)
        return list(layout.ids)

    def spans(
        self,
        ids: list[int],
        files: Sequence[bytes],
        processor_kwargs: ProcessorKwargs,
        positions: Sequence[ImagePosition] | None = None,
        hashes: Sequence[str] = (),
    ) -> tuple[ImageSpan, ...]:
        """Return the spans of a sequence's images, or refuse ids that are not the processor's for them.

        Without `positions`, each placeholder in `ids` must belong to an image. Without `hashes`, each file
        is hashed, which a long episode cannot afford at every turn.
        """
        if not files:
            return ()
        layouts = self._lay_out(files, processor_kwargs, hashes)
        positions = positions or self._locate(ids, [layout for _, layout in layouts])
        if len(positions) != len(files):
            raise InvalidRequest(f"there are {len(files)} images and {len(positions)} image_positions")
        spans: list[ImageSpan] = []
        for file, (key, layout), (start, end) in zip(files, layouts, positions, strict=True):
            if ids[start:end] != layout.ids or end > len(ids) or (spans and start < spans[-1].end):
                raise InvalidRequest(
                    f"the processor of {self._name} gives other tokens for image {len(spans) + 1} than the "
                    f"ids have: {len(layout.ids)} tokens, against {end - start} at position {start}"
                )
            spans.append(ImageSpan(key, start, end, file, processor_kwargs))
        return tuple(spans)

    def model_inputs(
        self,
        ids: list[int],
        files: Sequence[bytes],
        processor_kwargs: ProcessorKwargs,
        positions: Sequence[ImagePosition] | None = None,
    ) -> dict[str, Any]:
        """Return the other keywords of the model's pass over one sequence. Do not change them in place."""
        import torch

        spans = self.spans(ids, files, processor_kwargs, positions)
        if not spans:
            return {}
        outputs = self._process([span.key for span in spans], files, processor_kwargs)
        inputs = {name: value for name, value in outputs.items() if name not in _TEXT_OUTPUTS}
        for span in spans:
            for name, types in self._layout(span.key, span.file, processor_kwargs).token_types.items():
                if name not in inputs:
                    inputs[name] = torch.zeros(1, len(ids), dtype=torch.long)
                inputs[name][0, span.start : span.end] = torch.tensor(types)
        return inputs

    def _locate(self, ids: list[int], layouts: list[Layout]) -> list[ImagePosition]:
        placeholders = self._find_placeholders(ids)
        positions, seen = [], 0
        for layout in layouts:
            positions += [(start, start + len(layout.ids)) for start in placeholders[seen : seen + 1]]
            seen += len(self._find_placeholders(layout.ids))
        if seen != len(placeholders):
            raise InvalidRequest(
                f"the processor of {self._name} gives {seen} placeholder tokens for the images, "
                f"and the ids have {len(placeholders)}"
            )
        return positions

    def _find_placeholders(self, ids: list[int]) -> list[int]:
        placeholder_ids = self.placeholder_ids
        return [position for position, id in enumerate(ids) if id in placeholder_ids]

    def _lay_out(
        self, files: Sequence[bytes], kwargs: ProcessorKwargs, hashes: Sequence[str] = ()
    ) -> list[tuple[bytes, Layout]]:
        """Return each image's key and layout. It stops at the first image that passes the context."""
        options = hashlib.sha256(json.dumps(kwargs or {}, sort_keys=True, default=repr).encode()).digest()
        layouts, num_tokens = [], 0
        for file, hash in zip(files, hashes or map(image_hash, files), strict=True):
            key = hashlib.sha256(hash.encode() + options).digest()
            layouts.append((key, layout := self._layout(key, file, kwargs)))
            if (num_tokens := num_tokens + len(layout.ids)) > self._max_model_len:
                raise PromptTooLong(
                    f"{num_tokens} tokens for {len(layouts)} of {len(files)} images; "
                    f"the model's context is {self._max_model_len}"
                )
        return layouts

    def _layout(self, key: bytes, file: bytes, kwargs: ProcessorKwargs) -> Layout:
        return self._layouts.get(key) or self._layouts.put(key, self._new_layout(key, file, kwargs))

    def _new_layout(self, key: bytes, file: bytes, kwargs: ProcessorKwargs) -> Layout:
        outputs = self._process([key], [file], kwargs)
        ids = outputs["input_ids"][0].tolist()
        placeholders = self._find_placeholders(ids)
        if not placeholders or not outputs.get("text_replacement_offsets"):
            raise InvalidRequest(f"the processor of {self._name} does not say which tokens an image has")
        [[replaced]] = outputs["text_replacement_offsets"]
        span = slice(placeholders[0], placeholders[-1] + 1)
        types = {name: outputs[name][0, span].tolist() for name in _TOKEN_TYPES if name in outputs}
        return Layout(replaced["replacement"], ids[span], {k: v for k, v in types.items() if any(v)})

    def _process(self, keys: list[bytes], files: Sequence[bytes], kwargs: ProcessorKwargs) -> dict[str, Any]:
        """Run the processor on these images with no text around them."""
        processor, text, key = self.processor, self.image_token * len(files), b"".join(keys)
        sizing = _sizing(processor.image_processor, kwargs or {}, self._name)
        is_large = sum(width * height for width, height in map(check_image, files)) > _LARGE_PIXELS
        with self._processing_large if is_large else self._processing[key[0] % _THREADS]:
            if known := self._outputs.get(key):
                return known
            pictures = [read_picture(file) for file in files]
            try:
                outputs = processor(
                    text=[text],
                    images=[pictures],
                    add_special_tokens=False,
                    return_tensors="pt",
                    return_text_replacement_offsets=True,
                    **sizing,
                )
            except MemoryError:
                raise
            except Exception as error:
                reason = " ".join(str(error).split())[:300]
                raise InvalidRequest(f"the processor of {self._name} refuses an image: {reason}") from None
            return self._outputs.put(key, dict(outputs))

    def _tokenize(self, text: str, whole: bool = False) -> list[int]:
        """Encode as `apply_chat_template` does, which adds special tokens unless the text opens with BOS."""
        tokenizer = self.processor.tokenizer
        adds = whole and not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
        return list(tokenizer.encode(text, add_special_tokens=adds, verbose=False))


def read_picture(file: bytes) -> Any:
    """Decode a job's image, or refuse it."""
    width, height = size = check_image(file)
    if max(size) > limits.IMAGE_ASPECT_RATIO * min(size):
        raise InvalidRequest(
            f"an image has {width:,} x {height:,} pixels; "
            f"one edge may be at most {limits.IMAGE_ASPECT_RATIO} times the other"
        )
    return decode_image(file)


def _sizing(image_processor: Any, given: dict[str, Any], name: str) -> dict[str, Any]:
    """Check a job's `processor_kwargs`, and return them as the processor takes them.

    Other options would give the towers pixels that they cannot take, or were not trained on.
    """
    if not given:
        return {}
    size = {key: value for key, value in dict(image_processor.size or {}).items() if value}
    allowed = image_processor.valid_kwargs.__annotations__.keys() & {*_SWITCHES, *_NUMBERS, *_AREAS}
    if "longest_edge" in size:  # without it, the towers take one size alone
        allowed.add("size")
    if unknown := given.keys() - allowed:
        raise InvalidRequest(
            f"processor_kwargs: the processor of {name} has no sizing option {min(unknown)!r:.80}; "
            f"it has {', '.join(sorted(allowed)) or 'none'}"
        )
    sizing = {key: value for key, value in given.items() if key not in ("size", *_AREAS)}
    for key, value in sizing.items():
        if key in _NUMBERS:
            _check_number(key, value, _NUMBERS[key])
        elif not isinstance(value, bool):
            raise InvalidRequest(f"processor_kwargs: {key} must be true or false")
    if len(sizing) == len(given):
        return sizing
    if not isinstance(changes := given.get("size", {}), dict) or changes.keys() - size.keys():
        raise InvalidRequest(f"processor_kwargs: size must be an object with {' or '.join(sorted(size))}")
    # Towers that take neither any area nor tiles have no positions beyond the processor's own size.
    limit = _MAX_AREA if "max_pixels" in allowed else _MAX_EDGE if "do_image_splitting" in allowed else 0
    largest = max(*size.values(), limit)
    for key, value in (changes | {key: given[key] for key in _AREAS if key in given}).items():
        _check_number(key, value, largest)
        size[_AREAS.get(key, key)] = value
    return {**sizing, "size": size}


def _check_number(name: str, value: Any, largest: int) -> None:
    if type(value) not in (int, float) or not 1 <= value <= largest:
        raise InvalidRequest(f"processor_kwargs: {name} must be a number from 1 to {largest}")


def _tensor_bytes(outputs: dict[str, Any]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in outputs.values())
