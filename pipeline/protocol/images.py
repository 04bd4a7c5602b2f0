"""Images as jobs carry them: a file's bytes, named by their hash.

A message holds only hashes, so a file travels once, however many samples, turns and stages use it.
"""

import hashlib
import io
from typing import TYPE_CHECKING, Annotated, Any, TypeGuard

from pydantic import Field, NonNegativeInt

if TYPE_CHECKING:
    from PIL.Image import Image

ImageHash = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
ImageFiles = dict[str, bytes]  # by hash
ImagePosition = tuple[NonNegativeInt, NonNegativeInt]  # where an image's tokens start and end


def image_hash(file: bytes) -> str:
    """Return the name under which a file travels and is stored."""
    return hashlib.sha256(file).hexdigest()


def image_part(hash: str) -> dict[str, Any]:
    """Return the part that stands for an image in the content of a job's chat."""
    return {"type": "image", "sha256": hash}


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


def decode_image(file: bytes) -> "Image":
    """Return a file's picture upright and in RGB, as transformers loads it for a processor."""
    from PIL import Image, ImageOps

    return ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
