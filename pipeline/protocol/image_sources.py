"""Reads images in the forms that users give them, and puts them in their places in a chat.

Each form gives the pixels that transformers gives for it. A file is turned upright and loses its alpha
channel. A PIL image is taken as it lies, on white. A `datasets` image is turned upright, and lies on white.
"""

import base64
import io
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsBytes, TypeGuard
from urllib.parse import unquote

from pipeline.protocol import limits
from pipeline.protocol.errors import InvalidRequest, TooLarge
from pipeline.protocol.images import (
    ImageFiles,
    check_image,
    check_image_bytes,
    check_image_size,
    decoding,
    image_hash,
    image_part,
    open_image,
)
from pipeline.protocol.samples import Chat, is_text_part

if TYPE_CHECKING:
    from PIL.Image import Image

PLACEHOLDER = "<image>"
TEXT_KEYS = ("bytes", "base64", "data")  # under these, a text is base64 and never a path

_PART_TYPES = ("image", "image_url", "input_image", "image_pil")
# The keys under which a part or a dict may hold its image. The first that is filled is read.
_SOURCE_KEYS = ("bytes", "image", "image_url", "image_pil", "source", "url", "base64", "data", "path")
_LABEL_KEYS = ("type", "media_type", "mime_type", "cache_control", "uuid", "index", "sha256")
_FULL_DETAIL = ("auto", "high")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_BARE_BASE64 = re.compile(r"iVBORw0KGg|/9j/|R0lGOD|UklGR.{6}XRUJQ")  # how PNG, JPEG, GIF and WebP start
_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]{1,20}://|data:", re.IGNORECASE)


class ImageReader:
    """Reads the images of one prompt into `files`, and holds them to the limits.

    A relative path is looked for in `folder`. Without a folder, every path is refused.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.files: ImageFiles = {}
        self._count = 0
        self._bytes = 0
        self._pixels = 0

    def add(self, image: object) -> str:
        """Read one more image, and return its hash."""
        self._count += 1
        if self._count > limits.IMAGES:
            raise TooLarge(f"the prompt has more than {limits.IMAGES:,} images")
        try:
            hash, file, pixels = self.load(image)
        except InvalidRequest as error:
            raise type(error)(f"image {self._count}: {error}") from None
        except RecursionError:
            raise InvalidRequest(f"image {self._count}: it is nested too deeply") from None
        self._pixels += pixels
        self._bytes += 0 if hash in self.files else len(file)
        if self._bytes > limits.PROMPT_IMAGE_BYTES or self._pixels > limits.PROMPT_PIXELS:
            raise TooLarge(
                f"the prompt's images have more than {limits.PROMPT_IMAGE_BYTES >> 20} MiB "
                f"or {limits.PROMPT_PIXELS:,} pixels in all"
            )
        self.files[hash] = file
        return hash

    def load(self, image: object) -> tuple[str, bytes, int]:
        """Return an image's hash, its file and its number of pixels."""
        file = self._read(image)
        width, height = check_image(file)
        return image_hash(file), file, width * height

    def _read(self, image: object) -> bytes:
        from PIL.Image import Image

        match image:
            case str() if is_inline(image):
                return _from_base64(image)
            case str() | os.PathLike():
                return self._read_path(os.fspath(image))
            case SupportsBytes() | bytearray() | memoryview():
                return bytes(image)
            case io.BytesIO():
                return image.getvalue()
            case Image():
                check_image_size(*image.size)
                return _encode(image)
            case Mapping():
                return self._read_dict(image)
        raise InvalidRequest(f"expected a path, a data URL, bytes or a PIL image, not {type(image).__name__}")

    def _read_dict(self, image: Mapping[str, Any]) -> bytes:
        _refuse_options(image)
        key = source_key(image)
        if key is None:
            raise InvalidRequest(f"it is empty; expected one of the keys {', '.join(_SOURCE_KEYS)}")
        source = image[key]
        file = _from_base64(source) if key in TEXT_KEYS and isinstance(source, str) else self._read(source)
        return _as_datasets_reads(file) if key in ("bytes", "path") and "type" not in image else file

    def _read_path(self, name: str) -> bytes:
        if self._folder is None:
            raise InvalidRequest("no URL is fetched and no path is opened here; send a base64 data URL")
        path = find_image(name, self._folder)
        file_size(path)
        with _naming(path):
            file = path.read_bytes()
            check_image(file)
        return file


def take_images(chat: Chat, images: object = (), *, folder: Path | None) -> tuple[Chat, ImageFiles]:
    """Return a copy of a chat whose images are `image_part`s, and their files.

    A part may hold its image, in OpenAI's, Anthropic's or transformers' form. `images` go to the parts that
    hold none, or else to the `<image>` placeholders, or else before the first user's message.
    A relative path is looked for in `folder`. Without a folder, every path is refused.
    """
    given = image_list(images)
    if not given and not has_image_parts(chat):
        return chat, {}
    if given and not has_image_parts(chat):
        chat = _with_empty_parts(chat, len(given))
    num_places = sum(map(_is_empty, image_parts(chat)))
    if num_places != len(given):
        raise InvalidRequest(_mismatch(num_places, len(given)))
    reader = ImageReader(folder)
    remaining = enumerate(given)

    def take(part: dict[str, Any]) -> dict[str, Any]:
        if not _is_empty(part):
            return image_part(reader.add(part))
        index, image = next(remaining)
        _refuse_options(part)
        if part.get("index") not in (None, index):
            raise InvalidRequest("index: list the images in the order of their parts")
        return image_part(reader.add(image))

    return map_image_parts(chat, take), reader.files


def read_images(prompt: Any, images: object, *, folder: Path | None) -> tuple[list[str], ImageFiles]:
    """Return the hashes and the files of the images that go with a text or with token ids."""
    given = image_list(images)
    num_places = prompt.count(PLACEHOLDER) if given and isinstance(prompt, str) else 0
    if num_places not in (0, len(given)):  # with none, the text may have the model's own placeholders
        raise InvalidRequest(_mismatch(num_places, len(given)))
    reader = ImageReader(folder)
    return [reader.add(image) for image in given], reader.files


def image_list(images: object) -> list[Any]:
    """Return one image, several or None as a list."""
    if isinstance(images, list | tuple):
        return list(images)
    return [] if images is None else [images]


def image_parts(chat: Chat) -> Iterator[dict[str, Any]]:
    """Yield a chat's image parts, in any form. The chat need not be valid."""
    return (part for message in chat for part in _parts(message) if is_image(part))


def has_image_parts(chat: Chat) -> bool:
    """True if a chat has an image part, in any form."""
    return any(image_parts(chat))


def map_image_parts(chat: Chat, change: Callable[[dict[str, Any]], object]) -> Chat:
    """Return a copy of a chat with what `change` makes of each image part."""
    return [
        {**message, "content": [change(part) if is_image(part) else part for part in _parts(message)]}
        if has_image_parts([message])
        else message
        for message in chat
    ]


def is_inline(text: str) -> bool:
    """True if a text holds an image, as a data URL or as bare base64, and does not name one."""
    return bool(_DATA_URL.match(text) or _BARE_BASE64.match(text))


def source_key(image: Mapping[str, Any]) -> str | None:
    """Return the key under which a part or a dict holds its image, if it holds one."""
    return next((key for key in _SOURCE_KEYS if _is_filled(image.get(key))), None)


def find_image(name: str, folder: Path) -> Path:
    """Return the file that a path or a `file://` URL names: in `folder`, or else in the working directory."""
    if _URL.match(name):
        raise InvalidRequest("a URL is never fetched; give a path, or the image itself as a base64 data URL")
    path = Path(unquote(name[7:]) if name.startswith("file://") else name)
    with suppress(OSError, RuntimeError):  # reading it will say what is wrong
        path = path.expanduser()
        if not (folder / path).exists() and path.exists():
            return path
    return folder / path


def file_size(path: Path) -> int:
    """Return the size of an image's file. Raises `InvalidRequest` if it is missing, special or too large."""
    with _naming(path):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InvalidRequest("it is not a file")
        check_image_bytes(status.st_size)
    return status.st_size


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (InvalidRequest, OSError, ValueError) as error:
        kind = type(error) if isinstance(error, InvalidRequest) else InvalidRequest
        raise kind(f"cannot read {str(path)!r:.300}: {getattr(error, 'strerror', error)}") from None


def _parts(message: object) -> list[Any]:
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, list) else [content] if is_image(content) else []


def is_image(part: object) -> TypeGuard[dict[str, Any]]:
    """True for an image part of a message's content, in any form."""
    return isinstance(part, dict) and part.get("type") in _PART_TYPES


def _is_empty(part: dict[str, Any]) -> bool:
    return source_key(part) is None and not part.get("file_id")


def _is_filled(value: object) -> bool:
    return bool(value) if isinstance(value, str | bytes | dict) else value is not None


def _refuse_options(image: Mapping[str, Any]) -> None:
    """Refuse a key of a part or a dict that asks for more than its image."""
    for key, value in image.items():
        is_default = key == "detail" and value in _FULL_DETAIL
        if _is_filled(value) and key not in (*_SOURCE_KEYS, *_LABEL_KEYS) and not is_default:
            advice = "give the image itself" if key == "file_id" else "processor_kwargs sets an image's size"
            raise InvalidRequest(f"{key!s:.80} is not supported; {advice}")


def _mismatch(num_places: int, num_images: int) -> str:
    return (
        f"images: {num_images} given, but the prompt has {num_places} "
        f"{PLACEHOLDER} placeholders or image parts without an image"
    )


def _with_empty_parts(chat: Chat, count: int) -> Chat:
    """Return a chat with an empty image part for each placeholder, or `count` before the first question."""
    if not all(isinstance(message, dict) for message in chat):
        raise InvalidRequest("prompt: expected a list of messages")
    split = [{**message, "content": _split(message.get("content"))} for message in chat]
    if has_image_parts(split):
        return [new if has_image_parts([new]) else old for new, old in zip(split, chat, strict=True)]
    for index, message in enumerate(split):
        if message.get("role") == "user":
            content = [{"type": "image"}] * count + message["content"]
            return [*chat[:index], {**message, "content": content}, *chat[index + 1 :]]
    return chat


def _split(content: object) -> list[Any]:
    """Return a message's content as parts, with an empty image part in place of each placeholder."""
    if not isinstance(content, str | list):
        return [] if content is None else [content]
    parts: list[Any] = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if not is_text_part(part):
            parts.append(part)
            continue
        pieces = filter(None, re.split(f"({PLACEHOLDER})", part["text"]))
        parts += [{"type": "image"} if piece == PLACEHOLDER else {**part, "text": piece} for piece in pieces]
    return parts


def _from_base64(text: str) -> bytes:
    text = text[prefix.end() :] if (prefix := _DATA_URL.match(text)) else text
    check_image_bytes(len(text) * 3 // 4)
    try:
        return base64.b64decode(unquote(text) + "==", altchars=b"-_")
    except ValueError:
        raise InvalidRequest("its base64 is not valid") from None


def _as_datasets_reads(file: bytes) -> bytes:
    """Return a file, or if it has transparent pixels, one with its upright picture on white."""
    from PIL import ImageOps

    picture = open_image(file)
    with decoding():
        if picture.has_transparency_data and picture.convert("RGBA").getchannel("A").getextrema()[0] != 255:
            return _encode(ImageOps.exif_transpose(picture))
    return file


def _encode(picture: "Image") -> bytes:
    """Return a PNG file of a picture on white, without the tags that would turn it."""
    from PIL import Image

    with decoding():
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        picture = picture.convert("RGB")
    picture.info = {}
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()
