"""Turns a PEFT model's weights into those of a plain model that computes the same, or refuses to.

The model gives the structure and the settings, and a state dict gives the values, so the model may be
sharded. Each adapted layer is rebuilt in float32 and merged by PEFT, and the trainer's own is never touched.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.protocol.errors import BadWeights
from pipeline.runtime.extras import require
from workers.model import internals
from workers.model.checkpoint.architecture import one_line

# The kinds that only change what single layers compute. The others add tokens, attention or networks.
MERGEABLE = frozenset({
    "ADALORA", "ADAMSS", "BEFT", "BOFT", "C3A", "DEFT", "DELORA", "FOURIERFT", "FROD", "GLORA", "GRALORA",
    "HIRA", "HRA", "IA3", "LN_TUNING", "LOHA", "LOKR", "LORA", "MISS", "OFT", "OSF", "PACA", "PEANUT",
    "PSOFT", "PVERA", "RANDLORA", "ROAD", "SHIRA", "SUPERTUNING", "TINYLORA", "TRAINABLE_TOKENS", "UNILORA",
    "VBLORA", "VERA", "WAVEFT",
})  # fmt: skip

# Parts of a weight's name that only PEFT uses.
_PEFT_NAMES = {"base_model", "base_layer", "modules_to_save", "prompt_embeddings", "lora_A", "adaption_gate"}

_PROBE_ROWS = 8
# How far a merged layer's output may lie from the adapted one's, as a share of its norm. GPUs may use TF32.
_CPU_TOLERANCE = 1e-4
_GPU_TOLERANCE = 3e-3


def _peft() -> Any:
    return require("peft", "trl")


def has_adapters(model: nn.Module) -> bool:
    """Whether PEFT has wrapped the model, or put adapters into it."""
    if "peft" not in sys.modules:
        return False
    peft = _peft()
    kinds = peft.PeftModel, peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.other.AuxiliaryTrainingWrapper
    return any(isinstance(module, kinds) for module in model.modules())


def refuse_adapter_tensors(names: Iterable[str]) -> None:
    """Raise `BadWeights` if a state dict that came without its PEFT model holds a part of an adapter."""
    for name in names:
        if _PEFT_NAMES.intersection(name.split(".")):
            raise BadWeights(
                f"{name} is from a PEFT model, and a state dict does not say how its adapters apply; "
                "call `publish(state_dict, model=peft_model)`, or publish the adapter's folder"
            )


def merged_weights(model: nn.Module, state: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights of the plain model that computes what `model` does with the tensors of `state`.

    The names in `state` are without those of wrappers. A tensor that the model has no place for is refused.
    """
    _refuse_unmergeable_kinds(model)
    tensors = _Tensors(state)
    yield from _plain_weights(model, tensors, path="", plain_path="")
    tensors.refuse_unused()


def _refuse_unmergeable_kinds(model: nn.Module) -> None:
    for module in model.modules():
        for name, config in getattr(module, "peft_config", {}).items():
            kind = getattr(config.peft_type, "value", config.peft_type)
            if kind not in MERGEABLE:
                raise BadWeights(
                    f"the adapter {name!r} is of PEFT's kind {kind}, which cannot be merged into the weights"
                )


class _Tensors:
    """A state dict, from which each module takes its own tensors. A module's path ends with a dot."""

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self._by_path: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in state.items():
            path, dot, own_name = name.rpartition(".")
            self._by_path[path + dot][own_name] = tensor

    def take(self, module: nn.Module, path: str) -> dict[str, Tensor]:
        """Remove and return the tensors of the module itself, without those of its children."""
        found = self._by_path[internals.strip_wrapper_names(path)]
        # FSDP1 turns a module's parameters into plain attributes.
        places = dict(internals.own_state(module)).keys() | vars(module).keys()
        return {name: found.pop(name) for name in list(found) if name in places}

    def drop(self, module: nn.Module, path: str) -> None:
        """Remove the tensors of the module and of all below it."""
        self.take(module, path)
        for name, child in internals.all_children(module).items():
            self.drop(child, f"{path}{name}.")

    def refuse_unused(self) -> None:
        if unused := [path + name for path, tensors in self._by_path.items() for name in tensors]:
            raise BadWeights(f"the state dict holds {min(unused)}, which the PEFT model does not have")


def _plain_weights(
    module: Any, tensors: _Tensors, path: str, plain_path: str
) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights at and below a module. It lies at `path`, and in a plain model at `plain_path`."""
    tuners = _peft().tuners.tuners_utils
    module = internals.unwrapped(module)
    prefix = internals.strip_wrapper_names(plain_path)
    children = internals.all_children(module)
    if isinstance(module, tuners.BaseTunerLayer):
        layer = _merge_and_check(_rebuild(module, tensors, path), prefix.removesuffix("."))
        yield from layer.state_dict(prefix=prefix).items()
    elif isinstance(module, _peft().utils.other.AuxiliaryTrainingWrapper):
        active = _active_submodule(module)
        yield from _plain_weights(module.get_submodule(active), tensors, f"{path}{active}.", plain_path)
        tensors.drop(module, path)  # the copies that the forward pass does not use
    elif isinstance(module, tuners.BaseTuner):
        yield from _plain_weights(children.pop("model"), tensors, f"{path}model.", f"{plain_path}model.")
        tensors.take(module, path)
        for name, shared in children.items():  # each layer that uses one also has it as a child
            tensors.drop(shared, f"{path}{name}.")
    else:
        for name, tensor in tensors.take(module, path).items():
            yield prefix + name, tensor
        for name, child in children.items():
            yield from _plain_weights(child, tensors, f"{path}{name}.", f"{plain_path}{name}.")


def _active_submodule(wrapper: Any) -> str:
    """Return the name of the submodule that a wrapper for `modules_to_save` or trainable tokens runs."""
    if internals.has_child(wrapper, "token_adapter"):
        return "token_adapter"
    active = wrapper.active_adapters
    if active and not wrapper.disable_adapters and all(name in wrapper.modules_to_save for name in active):
        return f"modules_to_save.{active[0]}"
    return "original_module"


def _rebuild(module: Any, tensors: _Tensors, path: str) -> nn.Module:
    """Return a copy of the module that holds float32 copies of its tensors from the state dict."""
    module = internals.unwrapped(module)
    state = tensors.take(module, path)
    for name, _ in internals.own_state(module):
        if name not in state and not internals.is_flat_parameter(name):
            raise BadWeights(f"the state dict lacks {internals.strip_wrapper_names(path + name)}")
    copies = {
        name: tensor.detach().to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
        for name, tensor in state.items()
    }
    children = {
        name: _rebuild(child, tensors, f"{path}{name}.")
        for name, child in internals.all_children(module).items()
    }
    return internals.rebuild(module, copies, children)


def _merge_and_check(layer: Any, name: str) -> nn.Module:
    """Merge a rebuilt layer. Where random inputs can be made for it, its outputs must stay the same."""
    base = layer.get_base_layer()
    device = next(base.parameters(), torch.empty(0)).device
    kind = type(layer).__module__.removeprefix("peft.tuners.").partition(".")[0]
    try:
        with torch.autocast(device.type, enabled=False):
            layer.to(device, torch.float32).eval()  # for the buffers that no state dict holds
            probe = _probe(base)
            expected = None if probe is None else layer(probe)
            merged = _merge(layer)
            actual = None if probe is None else merged(probe)
    except Exception as error:
        raise BadWeights(f"the {kind} adapter of {name} cannot be merged: {one_line(error)}") from error
    if expected is not None and actual is not None:
        tolerance = _CPU_TOLERANCE if device.type == "cpu" else _GPU_TOLERANCE
        if (deviation := float((actual - expected).norm() / expected.norm())) > tolerance:
            raise BadWeights(
                f"the {kind} adapter of {name} cannot be merged: that changes its output by {deviation:.2%}"
            )
    return merged


def _merge(layer: Any) -> nn.Module:
    """Return the plain layer that does what the forward pass of this one does. PEFT may nest several."""
    if isinstance(layer.base_layer, _peft().tuners.tuners_utils.BaseTunerLayer):
        layer.base_layer = _merge(layer.base_layer)
    if layer.disable_adapters:
        if layer.merged:
            layer.unmerge()
    elif not layer.merged:
        layer.merge()
    plain: nn.Module = layer.base_layer
    return plain


def _probe(layer: nn.Module) -> Tensor | None:
    """Return a random input for a linear layer or an embedding, and None for any other."""
    from transformers.pytorch_utils import Conv1D

    generator = torch.Generator().manual_seed(0)  # the trainer's random state stays as it is
    if isinstance(layer, nn.Embedding):
        ids = torch.randint(layer.num_embeddings, (1, _PROBE_ROWS), generator=generator)
        return ids.to(layer.weight.device)
    if isinstance(layer, nn.Linear | Conv1D):
        width = layer.in_features if isinstance(layer, nn.Linear) else layer.nx
        return torch.randn(1, _PROBE_ROWS, width, generator=generator).to(layer.weight.device)
    return None
