"""Turns a PEFT model's weights into those of a plain model that computes the same, or refuses to.

The layers of a plain LoRA can be left unmerged, for an engine to apply.

The model gives the structure and the settings, and a state dict gives the values, so the model may be
sharded. Each adapted layer is rebuilt in float32 and merged by PEFT, and the trainer's own is never touched.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.protocol.errors import BadWeights
from pipeline.runtime.extras import require
from workers.model import internals
from workers.model.lora import Lora, is_linear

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

_MIN_KEPT_SHARE = 0.95  # of an update, once the merged weights are rounded

Gather = Callable[[Tensor], Tensor]
"""Returns all of a tensor that may be sharded."""


class Rounding:
    """Measures how much of an update is left once the weights that it was merged into are in `dtype`."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype or torch.float32
        self._kept = self._whole = 0.0

    def add(self, base: Tensor, merged: Tensor) -> None:
        """Count one weight, which is given in float32 before and after the merge."""
        update = (merged - base).flatten()
        served = (merged.to(self._dtype).float() - base.to(self._dtype).float()).flatten()
        self._kept += float((served * update).sum())
        self._whole += float(update.square().sum())

    def check(self) -> None:
        """Raise `BadWeights` if too little is left."""
        if self._kept < _MIN_KEPT_SHARE * self._whole:
            dtype = str(self._dtype).removeprefix("torch.")
            raise BadWeights(
                f"merged into {dtype} weights, only {self._kept / self._whole:.0%} of the adapter's update "
                "would be served. Use float32 workers, or a plain LoRA of linear layers, which is not merged"
            )


def _peft() -> Any:
    return require("peft", "lora")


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


def plain_loras(model: nn.Module) -> dict[str, Any]:
    """Return the layers that only add LoRA's product to a linear layer, by their names in a plain model."""
    # Replicated layers share their base weights, and only a merge sets them apart.
    if not has_adapters(model) or any(getattr(one, "layer_replication", None) for _, one in _configs(model)):
        return {}
    tuners = _peft().tuners
    layers: dict[str, Any] = {
        internals.strip_wrapper_names(f"{path}.").removesuffix("."): module
        for path, module in model.named_modules()
        if isinstance(module, tuners.tuners_utils.BaseTunerLayer)
    }
    # A head that may be tied to a merged embedding must be merged too, or the two would differ.
    vocabularies = {getattr(layer.get_base_layer(), "num_embeddings", None) for layer in layers.values()}
    return {
        name: layer
        for name, layer in layers.items()
        if isinstance(layer, tuners.lora.Linear)
        and is_linear(internals.unwrapped(layer.base_layer))
        and not (layer.merged or layer.disable_adapters or _PEFT_NAMES.intersection(name.split(".")))
        and not any(one in layer.lora_variant or layer.lora_bias[one] for one in _active_loras(layer))
        and layer.out_features not in vocabularies
    }


def read_loras(
    layers: Mapping[str, Any], state: Mapping[str, Tensor], gather: Gather = Tensor.detach
) -> dict[str, Lora]:
    """Copy the matrices of `plain_loras` from a state dict, in float32. Several active ones become one."""

    def read(key: str) -> Tensor:
        if key not in state:
            raise BadWeights(f"the state dict lacks {key}")
        return gather(state[key]).to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)

    adapter = {}
    for name, layer in layers.items():
        loras = [
            Lora(
                read(f"{name}.lora_A.{one}.weight"),
                read(f"{name}.lora_B.{one}.weight"),
                float(layer.scaling[one]),
            )
            for one in _active_loras(layer)
        ]
        if len(loras) > 1:
            a, b = torch.cat([one.a for one in loras]), torch.cat([one.scale * one.b for one in loras], dim=1)
            adapter[name] = Lora(a, b, 1.0)
        elif loras:
            adapter[name] = loras[0]
    return adapter


def _active_loras(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def merged_weights(
    model: nn.Module,
    state: Mapping[str, Tensor],
    unmerged: Container[str] = (),
    gather: Gather = Tensor.detach,
    rounding: Rounding | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights of the plain model that computes what `model` does with the tensors of `state`.

    The names in `state` are without those of wrappers. A tensor that the model has no place for is refused.
    The layers named in `unmerged` give their base weights. Only the tensors that are merged are gathered.
    """
    _refuse_unmergeable_kinds(model)
    tuners = _peft().tuners.tuners_utils
    tensors = _Tensors(state)

    def walk(module: Any, path: str, plain_path: str) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights at and below a module, which lies at `plain_path` in a plain model."""
        module = internals.unwrapped(module)
        prefix = internals.strip_wrapper_names(plain_path)
        children = internals.all_children(module)
        if isinstance(module, tuners.BaseTunerLayer) and prefix.removesuffix(".") in unmerged:
            yield from walk(module.base_layer, f"{path}base_layer.", plain_path)
            tensors.drop(module, path)
        elif isinstance(module, tuners.BaseTunerLayer):
            layer = _merge_and_check(
                _rebuild(module, tensors, path, gather), prefix.removesuffix("."), rounding
            )
            yield from layer.state_dict(prefix=prefix).items()
        elif isinstance(module, _peft().utils.other.AuxiliaryTrainingWrapper):
            active = _active_submodule(module)
            yield from walk(module.get_submodule(active), f"{path}{active}.", plain_path)
            tensors.drop(module, path)  # the copies that the forward pass does not use
        elif isinstance(module, tuners.BaseTuner):
            yield from walk(children.pop("model"), f"{path}model.", f"{plain_path}model.")
            tensors.take(module, path)
            for name, shared in children.items():  # each layer that uses one also has it as a child
                tensors.drop(shared, f"{path}{name}.")
        else:
            for name, tensor in tensors.take(module, path).items():
                yield prefix + name, tensor
            for name, child in children.items():
                yield from walk(child, f"{path}{name}.", f"{plain_path}{name}.")

    yield from walk(model, "", "")
    tensors.refuse_unused()


def _configs(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield each adapter's name and settings."""
    for module in model.modules():
        yield from getattr(module, "peft_config", {}).items()


def _refuse_unmergeable_kinds(model: nn.Module) -> None:
    for name, config in _configs(model):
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


def _active_submodule(wrapper: Any) -> str:
    """Return the name of the submodule that a wrapper for `modules_to_save` or trainable tokens runs."""
    if internals.has_child(wrapper, "token_adapter"):
        return "token_adapter"
    active = wrapper.active_adapters
    if active and not wrapper.disable_adapters and all(name in wrapper.modules_to_save for name in active):
        return f"modules_to_save.{active[0]}"
    return "original_module"


def _rebuild(module: Any, tensors: _Tensors, path: str, gather: Gather) -> nn.Module:
    """Return a copy of the module that holds float32 copies of its tensors from the state dict."""
    module = internals.unwrapped(module)
    state = tensors.take(module, path)
    for name, _ in internals.own_state(module):
        if name not in state and not internals.is_flat_parameter(name):
            raise BadWeights(f"the state dict lacks {internals.strip_wrapper_names(path + name)}")
    copies = {
        name: gather(tensor).to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
        for name, tensor in state.items()
    }
    children = {
        name: _rebuild(child, tensors, f"{path}{name}.", gather)
        for name, child in internals.all_children(module).items()
    }
    return internals.rebuild(module, copies, children)


def _merge_and_check(layer: Any, name: str, rounding: Rounding | None) -> nn.Module:
    """Merge a rebuilt layer. Where random inputs can be made for it, its outputs must stay the same."""
    base = layer.get_base_layer()
    device = next(base.parameters(), torch.empty(0)).device
    kind = type(layer).__module__.removeprefix("peft.tuners.").partition(".")[0]
    before = {key: weight.clone() for key, weight in base.named_parameters()} if rounding else {}
    try:
        with torch.autocast(device.type, enabled=False):
            layer.to(device, torch.float32).eval()  # for the buffers that no state dict holds
            probe = _probe(base)
            expected = None if probe is None else layer(probe)
            merged = _merge(layer)
            actual = None if probe is None else merged(probe)
    except Exception as error:
        raise BadWeights(f"the {kind} adapter of {name} cannot be merged: {error!r:.300}") from error
    if expected is not None and actual is not None:
        tolerance = _CPU_TOLERANCE if device.type == "cpu" else _GPU_TOLERANCE
        if (deviation := float((actual - expected).norm() / expected.norm())) > tolerance:
            raise BadWeights(
                f"the {kind} adapter of {name} cannot be merged: that changes its output by {deviation:.2%}"
            )
    for key, weight in merged.named_parameters():
        if rounding and key in before:
            rounding.add(before[key], weight.detach())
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
