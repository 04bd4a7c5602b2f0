"""Writes JSON that every parser accepts."""

import base64
import json
import math
from typing import Any


def strict_json(value: Any, ascii: bool = False) -> str:
    """Serialise `value` as JSON. NaN and infinity, which JSON lacks, become null. Bytes become base64."""
    try:
        return json.dumps(value, ensure_ascii=ascii, allow_nan=False, default=_as_text)
    except ValueError:
        return json.dumps(_finite(value), ensure_ascii=ascii, default=_as_text)


def encodable(text: str) -> str:
    """Escape lone surrogates, which JSON can hold and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


def _as_text(value: object) -> str:
    return base64.urlsafe_b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _finite(value: Any) -> Any:
    """Return a copy of `value` with None in place of each NaN and infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
