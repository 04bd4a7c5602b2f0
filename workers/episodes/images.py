"""Images between an agent and its worker. The agent has data URLs, and the worker has hashes."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.image_sources import ImageReader, map_image_parts
from pipeline.protocol.images import ImageFiles, data_url_part, image_part, is_image_part, open_image
from pipeline.protocol.samples import Chat

_Loaded = dict[int, tuple[str, bytes, int]]  # what `ImageReader.load` gave, by a part's fingerprint


def with_data_urls(chat: Chat, files: Mapping[str, bytes]) -> Chat:
    """Return a copy of a job's chat in which the images that are among `files` are OpenAI's parts.

    A file is never converted, so it has the same hash when it comes back.
    """

    def inline(part: dict[str, Any]) -> dict[str, Any]:
        if (file := files.get(part["sha256"])) is None:
            return part
        kind = str(open_image(file).format).lower().replace("mpo", "jpeg")  # MPO is some phones' JPEG
        return data_url_part(f"image/{kind}", file)

    return map_image_parts(chat, inline)


class RequestImages:
    """Reads the images of one episode's requests. Each is decoded once, though later requests repeat it."""

    def __init__(self, job_files: ImageFiles) -> None:
        self.files = ChainMap[str, bytes]({}, job_files)
        self._loaded: _Loaded = {}

    def take(self, messages: Chat) -> Chat:
        """Return a request's messages with hashes for images. It opens no path and fetches no URL."""
        reader = _CachedReader(self._loaded, self.files)
        return map_image_parts(messages, lambda part: image_part(reader.add(part)))


class _CachedReader(ImageReader):
    """Loads only the parts that it has not seen. A part may also name a known file by its hash alone."""

    def __init__(self, loaded: _Loaded, known: ChainMap[str, bytes]) -> None:
        super().__init__(folder=None)
        self._loaded = loaded
        self._known = known

    def load(self, image: object) -> tuple[str, bytes, int]:
        key = _fingerprint(image)
        if key not in self._loaded:
            if is_image_part(image) and len(image) == 2:
                if image["sha256"] not in self._known:
                    raise InvalidRequest("sha256: the episode has had no such image; send it as a data URL")
                image = self._known[image["sha256"]]
            hash, file, pixels = super().load(image)
            self._loaded[key] = hash, self._known.setdefault(hash, file), pixels
        return self._loaded[key]


def _fingerprint(value: object) -> int:
    """Hash a JSON value to 64 bits, which is faster than decoding its base64 and keeps no copy of it."""
    if isinstance(value, dict):
        return hash(tuple((name, _fingerprint(item)) for name, item in value.items()))
    return hash(value if isinstance(value, str) else (repr(value),))
