"""Every use of torch's and transformers' private names, so that an upgrade can break only this file."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_WRAPPER_NAMES = re.compile(
    r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_model\.model)\."
)
_DATA_PARALLEL_NAMES = re.compile(r"^(module\.)+")


def has_child(module: nn.Module, name: str) -> bool:
    """Whether the module itself has this child. `hasattr` would also find what a wrapper passes through."""
    return name in module._modules


def own_state(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield a module's parameters and persistent buffers, without its children's and without any hook."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor


def strip_wrapper_names(name: str) -> str:
    """Remove what DDP, FSDP, DeepSpeed, PEFT, `torch.compile` and activation checkpointing add to a name."""
    return _DATA_PARALLEL_NAMES.sub("", _WRAPPER_NAMES.sub("", name))


def is_flat_parameter(name: str) -> bool:
    """Whether this is the name under which FSDP1 keeps a module's weights in one flat shard."""
    return name == "_flat_param"


def all_children(module: nn.Module) -> dict[str, nn.Module]:
    """Return a module's children. Unlike `named_children`, it lists a shared child under all its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside the wrappers of FSDP, `torch.compile` and activation checkpointing."""
    for name, child in all_children(module).items():
        if _WRAPPER_NAMES.fullmatch(f"{name}."):
            return unwrapped(child)
    return module


def rebuild(module: nn.Module, state: dict[str, Tensor], children: dict[str, nn.Module]) -> nn.Module:
    """Make a module with the settings of `module` and other tensors and children, without hooks or FSDP.

    `copy.deepcopy` cannot do that for a sharded module, whose hooks lead to the whole trainer.
    """
    from torch.distributed.fsdp import FSDPModule

    plain_class: Any = next(base for base in type(module).__mro__ if not issubclass(base, FSDPModule))
    built: nn.Module = object.__new__(plain_class)
    nn.Module.__init__(built)
    for name, value in vars(module).items():
        if name not in vars(built) and name not in (*state, "forward", "_compiled_call_impl"):
            vars(built)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    built._modules.update(children)
    built._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
    built._buffers.update(module._buffers)
    built._parameters.update({name: None for name, value in module._parameters.items() if value is None})
    for name, tensor in state.items():
        if name in module._buffers:
            built._buffers[name] = tensor
        else:
            built._parameters[name] = nn.Parameter(tensor, requires_grad=False)
    return built


def move_own_tensors(module: nn.Module, device: torch.device) -> None:
    """Move a module's parameters and buffers, but not its children's."""
    module._apply(lambda tensor: tensor.to(device), recurse=False)


def move_nested(values: Any, device: torch.device) -> Any:
    """Move every tensor in nested tuples, lists and dicts."""
    return map_nested(Tensor, lambda tensor: tensor.to(device), values)


def map_nested(kind: type, function: Callable[[Any], Any], values: Any) -> Any:
    """Apply a function to every value of one type in nested tuples, lists and dicts."""
    return tree_map_only(kind, function, values)


def attention_implementation(model: Any) -> str:
    """Return the name of the attention function that a model calls."""
    return str(model.config._attn_implementation)


@contextmanager
def using_attention(model: Any, implementation: str) -> Iterator[None]:
    """Give a model another attention implementation, inside the block."""
    before = attention_implementation(model)
    set_attention_implementation(model, implementation)
    try:
        yield
    finally:
        set_attention_implementation(model, before)


def set_attention_implementation(model: Any, name: str) -> None:
    """Make a loaded model call the attention function that is registered under `name`."""
    model.config._attn_implementation = name


def has_default_gate(experts: Any) -> bool:
    """Whether a mixture's experts multiply their activated gate by their up projection, and do no more."""
    return getattr(getattr(experts, "_apply_gate", None), "__name__", None) == "_default_apply_gate"


def forget_tied_weights(model: Any) -> None:
    """Stop a model that is being built from tying its head to its embedding."""
    model.all_tied_weights_keys = {}


def partial_model_class(parent: Any, init: Callable[..., None]) -> Any:
    """Subclass a model with another `__init__`, so that it loads from a checkpoint that has more weights."""
    # transformers finds a checkpoint's key conversions by the class's name and module.
    members = {
        "__init__": init,
        "__module__": parent.__module__,
        "_keys_to_ignore_on_load_unexpected": {".*"},
    }
    return type(parent.__name__, (parent,), members)


def keeps_float32(model: Any, dtype: torch.dtype) -> bool:
    """Whether some of a model's weights stay in float32 when it is loaded in `dtype`."""
    return bool(model._get_dtype_plan(dtype))


def to_checkpoint_format(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give a model's weights the names and shapes that they have in its checkpoint files."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, weights)
