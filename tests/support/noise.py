"""Pictures of any weight, for processes that load no torch."""

import io
import random

from PIL import Image


def noise(seed, side=16):
    """Return a PNG file of about 3 bytes a pixel."""
    file = io.BytesIO()
    Image.frombytes("RGB", (side, side), random.Random(seed).randbytes(3 * side * side)).save(file, "PNG")
    return file.getvalue()
