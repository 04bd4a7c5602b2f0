"""Imports optional dependencies."""

from importlib import import_module
from typing import Any

from pipeline.protocol.errors import InvalidRequest


def require(module: str, extra: str) -> Any:
    """Import `module`, or raise an error that names the extra that installs it."""
    try:
        return import_module(module)
    except ImportError:
        raise InvalidRequest(
            f"this needs {module}. In a clone of Rollstream, run: pip install '.[{extra}]'. "
            f"Without one: pip install 'rollstream[{extra}] @ git+ADDRESS'"
        ) from None
