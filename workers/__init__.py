"""The part of Rollstream that needs torch: workers, weight publishing and the helpers for trainers.

The public names are imported on first use, so that a stub worker starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workers.sandbox import Sandbox, SandboxError
    from workers.split.client import SplitClient
    from workers.training.logprobs import completion_logprobs
    from workers.training.loss import policy_loss, reverse_kl
    from workers.training.options import Recipe
    from workers.training.tensors import Tensors, advantages, to_tensors
    from workers.training.trl import TrlRollouts
    from workers.weights.publisher import Publisher

_MODULES = {
    "Publisher": "weights.publisher",
    "Recipe": "training.options",
    "Sandbox": "sandbox",
    "SandboxError": "sandbox",
    "SplitClient": "split.client",
    "Tensors": "training.tensors",
    "TrlRollouts": "training.trl",
    "advantages": "training.tensors",
    "completion_logprobs": "training.logprobs",
    "policy_loss": "training.loss",
    "reverse_kl": "training.loss",
    "to_tensors": "training.tensors",
}
__all__ = [
    "Publisher",
    "Recipe",
    "Sandbox",
    "SandboxError",
    "SplitClient",
    "Tensors",
    "TrlRollouts",
    "advantages",
    "completion_logprobs",
    "policy_loss",
    "reverse_kl",
    "to_tensors",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'workers' has no attribute {name!r}")
    return getattr(import_module(f"workers.{_MODULES[name]}"), name)
