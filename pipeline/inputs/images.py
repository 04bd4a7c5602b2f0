"""Finds the images of an input's rows without reading them, and keeps those of many rows out of memory."""

import hashlib
import os
import re
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.image_sources import (
    TEXT_KEYS,
    file_size,
    find_image,
    image_list,
    image_parts,
    is_inline,
    map_image_parts,
    source_key,
)
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import is_chat
from pipeline.rows import Fields, json_cell, tidy

IMAGE_COLUMNS = ("image", "images")

_ANY_PLACEHOLDER = re.compile(r"[<\[][\w|]{0,40}(image|img)", re.IGNORECASE)  # ours, or a model's own


def pop_images(fields: Fields, folder: Path) -> list[Any]:
    """Take a row's images out of its columns. Each path is found from `folder`, or the row fails."""
    cells = {name: fields.pop(name) for name in list(fields) if tidy(name) in IMAGE_COLUMNS}
    images: list[Any] = []
    for name, cell in cells.items():
        cell = cell.strip() if isinstance(cell, str) else cell
        given = json_cell(cell, name, list) if isinstance(cell, str) and cell.startswith("[") else cell
        try:
            found = [_located(image, folder) for image in image_list(given) if not _is_blank(image)]
        except InvalidRequest as error:
            raise InvalidRequest(
                f"{name}: {error}; if the model need not see this column, rename it"
            ) from None
        if images and found and images != found:
            raise InvalidRequest(f"{' and '.join(cells)} hold different images; rename one")
        images = images or found
    return images


def with_images(job: dict[str, Any], images: list[Any], folder: Path) -> dict[str, Any]:
    """Return the keywords of a job with a row's images, and the paths in its chat found from `folder`."""
    prompt = job["prompt"]
    if is_chat(prompt):
        job = job | {"prompt": map_image_parts(prompt, lambda part: _located(part, folder))}
    elif images and isinstance(prompt, str) and not _ANY_PLACEHOLDER.search(prompt):
        raise InvalidRequest("a prompt with images needs --chat, or an <image> placeholder for each")
    return job | {"images": images} if images else job


def image_sources(job: Mapping[str, Any]) -> list[Path | bytes | str]:
    """Return the path or the content of each image in the keywords of a row's job."""
    parts = image_parts(job["prompt"]) if is_chat(job["prompt"]) else ()
    sources = map(_source, [*parts, *job.get("images", ())])
    return [source for source in sources if isinstance(source, Path | bytes | str)]


def _source(image: object) -> object:
    return _source(image.get(source_key(image))) if isinstance(image, dict) else image


def _is_blank(image: object) -> bool:
    """True for an empty cell, also as a table stores an image that a row lacks."""
    return image in (None, "") or (isinstance(image, dict) and not any(image.values()))


def _located(image: object, folder: Path) -> Any:
    """Return an image as it was given, but with the `Path` of its file in place of a name."""
    if isinstance(image, dict):
        key = source_key(image)
        return image if key is None or key in TEXT_KEYS else image | {key: _located(image[key], folder)}
    if isinstance(image, str) and not is_inline(image):
        path = find_image(image, folder).absolute()
        file_size(path)
        return path
    if not isinstance(image, str | bytes):
        raise InvalidRequest(f"expected a path, a data URL or bytes, not {type(image).__name__}")
    return image


@dataclass(frozen=True, slots=True)
class _Spooled:
    spool: "ImageSpool"
    offset: int
    size: int

    def __bytes__(self) -> bytes:
        return os.pread(self.spool.descriptor, self.size, self.offset)


class ImageSpool:
    """Moves the images that rows hold to a temporary file, for a caller that keeps all of an input's jobs."""

    def __init__(self) -> None:
        self._files: dict[str, _Spooled] = {}  # by hash
        self._size = 0
        self._hashes: list[str] = []

    @cached_property
    def descriptor(self) -> int:
        """The file, which has no name, and so goes with the process."""
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def keep(self, job: dict[str, Any], built: Group) -> dict[str, Any]:
        """Return keywords that build the same job as `job` did, and hold no image's content."""
        self._hashes += built.image_hashes
        if all(isinstance(source, Path) for source in image_sources(job)):
            return job
        for hash, file in built.image_files.items():
            if hash not in self._files:
                self._files[hash] = self._append(file)
        images = [self._files[hash] for hash in built.image_hashes]
        return job | {"prompt": built.prompt or job["prompt"], "images": images}

    def fingerprint(self, of_input: str) -> str:
        """Return an input's fingerprint, changed by any images of the jobs that were kept."""
        if not self._hashes:
            return of_input
        return hashlib.sha256(" ".join([of_input, *self._hashes]).encode()).hexdigest()

    def _append(self, file: bytes) -> _Spooled:
        try:
            with open(self.descriptor, "ab", closefd=False) as spool:
                spool.write(file)
        except OSError as error:
            raise InvalidRequest(
                f"cannot keep the input's images in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR"
            ) from None
        self._size += len(file)
        return _Spooled(self, self._size - len(file), len(file))
