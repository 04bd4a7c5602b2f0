"""Images as jobs carry them: a file's bytes, named by their hash.

A message holds only hashes, so a file travels once, however many samples, turns and stages use it.
"""

import base64
import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, TypeGuard

from pydantic import Field, NonNegativeInt

from pipeline.protocol import limits
from pipeline.protocol.errors import InvalidRequest, TooLarge

if TYPE_CHECKING:
    from PIL.Image import Image

ImageHash = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
ImageFiles = dict[str, bytes]  # by hash
ImagePosition = tuple[NonNegativeInt, NonNegativeInt]  # where an image's tokens start and end

# PIL reads some other formats by running a program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_WEB_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "MPO": "image/jpeg", "WEBP": "image/webp"}


def image_hash(file: bytes) -> str:
    """Return the name under which a file travels and is stored."""
    return hashlib.sha256(file).hexdigest()


def image_part(hash: str) -> dict[str, Any]:
    """Return the part that stands for an image in the content of a job's chat."""
    return {"type": "image", "sha256": hash}


def data_url_part(media_type: str, file: bytes) -> dict[str, Any]:
    """Return a part in OpenAI's form that holds the file itself, for a user's code."""
    url = f"data:{media_type};base64,{base64.b64encode(file).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def is_image_part(part: object) -> TypeGuard[dict[str, Any]]:
    """True for a part as `image_part` makes it."""
    return isinstance(part, dict) and part.get("type") == "image" and isinstance(part.get("sha256"), str)


def chat_image_hashes(chat: list[dict[str, Any]]) -> list[str]:
    """Return the hashes of a chat's image parts, in order."""
    contents = (message.get("content") for message in chat)
    return [
        part["sha256"]
        for parts in contents
        if isinstance(parts, list)
        for part in parts
        if is_image_part(part)
    ]


def check_image(file: bytes) -> tuple[int, int]:
    """Return a file's width and height, from its header. Raises `InvalidRequest` if it cannot be used."""
    return open_image(file).size


def decode_image(file: bytes) -> "Image":
    """Return a file's picture upright and in RGB, as transformers loads it. May raise `InvalidRequest`."""
    from PIL import ImageOps

    picture = open_image(file)
    with decoding():
        ImageOps.exif_transpose(picture, in_place=True)
        return picture.convert("RGB")


def web_image(file: bytes) -> tuple[str, bytes]:
    """Return a media type and a file that browsers and chat APIs read. A rarer format becomes PNG."""
    picture = open_image(file)
    if media_type := _WEB_TYPES.get(picture.format or ""):
        return media_type, file
    converted = io.BytesIO()
    decode_image(file).save(converted, "PNG", compress_level=1)
    return "image/png", converted.getvalue()


def open_image(file: bytes) -> "Image":
    """Return a file's picture, not yet decoded, or raise `InvalidRequest` for its format or its size."""
    from PIL import Image

    check_image_bytes(len(file))
    Image.init()
    # `Image.open` would warn at 89 megapixels and refuse 179, by a setting of the whole process.
    for factory, accepts in (Image.OPEN[name] for name in _FORMATS):
        if accepts and accepts(file[:16]) is True:
            with decoding():
                picture = factory(io.BytesIO(file), "")
            check_image_size(*picture.size)
            return picture
    raise InvalidRequest(f"it is not an image in one of the formats {', '.join(_FORMATS)}")


def is_image_file(data: bytes) -> bool:
    """True if `check_image` takes these bytes."""
    try:
        return b"\0" in data and bool(check_image(data))  # every format has a zero, and text has none
    except InvalidRequest:
        return False


def check_image_bytes(count: int) -> None:
    """Raise `TooLarge` if a file of this length is over the limit."""
    if count > limits.IMAGE_BYTES:
        raise TooLarge(f"it has {count:,} bytes; the limit is {limits.IMAGE_BYTES >> 20} MiB")


def check_image_size(width: int, height: int) -> None:
    """Raise `InvalidRequest` if an image of this size is empty or over the limit."""
    if width * height > limits.IMAGE_PIXELS:
        raise TooLarge(f"it has {width:,} x {height:,} pixels; the limit is {limits.IMAGE_PIXELS:,}")
    if not width * height:
        raise InvalidRequest("it has no pixels")


@contextmanager
def decoding() -> Iterator[None]:
    """Turn whatever PIL raises for a damaged file into `InvalidRequest`."""
    try:
        yield
    except (InvalidRequest, MemoryError):
        raise
    except Exception as error:
        raise InvalidRequest(f"the image cannot be decoded: {error!s:.200}") from None
