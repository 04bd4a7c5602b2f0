"""The limits on users' input, and their checks. docs/reference.md lists them."""

import re
from typing import Any

from pipeline.protocol.errors import InvalidRequest, TooLarge

MESSAGE_BYTES = 256 << 20  # half of what Redis takes in one value
PROGRESS_BYTES = 512 << 20  # of a job's saved progress, which is one value
META_BYTES = 1 << 20
NESTING = 32
SAMPLES = 1024
TOKENS = 1 << 24
TOP_LOGPROBS = 64
STOP_STRINGS = 64
STOP_LENGTH = 256
LOGIT_BIASES = 1 << 14
CONSTRAINT_BYTES = 1 << 20  # of a schema, a regex, a grammar, or all choices
IMAGES = 1024  # in one sequence
IMAGE_BYTES = 128 << 20  # of one file; a photo of 48 megapixels fits as PNG
IMAGE_PIXELS = 1 << 28  # of one image; the largest phone cameras have 200 million
IMAGE_ASPECT_RATIO = 200  # a processor that enlarges the shorter edge would need gigabytes beyond it
PROMPT_IMAGE_BYTES = 256 << 20  # of all files of a prompt
PROMPT_PIXELS = 1 << 30  # of all images of a prompt
ID_LENGTH = 256
MAX_FLOAT = 3e38  # of a reward or a logprob; a larger one would be infinite in float32
REMEMBERED_IDS = 10_000  # committed ids that are kept to detect duplicates


def check_run_name(name: str) -> str:
    """Return `name`, or raise `InvalidRequest` if it cannot name a run."""
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
        raise InvalidRequest(f"run name {name[:80]!r}: use 1 to 64 letters, digits, '_', '.' or '-'")
    return name


def check_plain(value: Any, max_bytes: int) -> None:
    """Raise `InvalidRequest` if `value` is too deep, too large, or has a type that msgpack cannot hold."""
    stack = [(value, 0)]
    size = 0
    while stack:
        item, depth = stack.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, dict | list | tuple):
            if depth >= NESTING:
                raise TooLarge(f"nested more than {NESTING} levels deep")
            size += len(item)
            if isinstance(item, dict) and not all(isinstance(key, str | int) for key in item):
                raise InvalidRequest("keys must be text or integers")
            if size <= max_bytes:
                children = [*item, *item.values()] if isinstance(item, dict) else item
                stack.extend((child, depth + 1) for child in children)
        elif item is None or isinstance(item, int | float):
            size += 8
        else:
            raise InvalidRequest(f"a {type(item).__name__} cannot travel; use text, numbers, lists and dicts")
        if size > max_bytes:
            raise TooLarge(f"larger than {max_bytes:,} bytes")
