"""Rollstream's heavy half: what needs torch. Names load on first use, so a stub worker starts without it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workers.split.client import SplitClient
    from workers.training.tensors import Tensors, advantages, to_tensors
    from workers.training.trl import TrlRollouts
    from workers.weights.publisher import Publisher

_HOMES = {
    "Publisher": "weights.publisher",
    "SplitClient": "split.client",
    "Tensors": "training.tensors",
    "TrlRollouts": "training.trl",
    "advantages": "training.tensors",
    "to_tensors": "training.tensors",
}
__all__ = ["Publisher", "SplitClient", "Tensors", "TrlRollouts", "advantages", "to_tensors"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'workers' has no attribute {name!r}")
    return getattr(import_module(f"workers.{_HOMES[name]}"), name)
