"""A trainer's weights, copied to the host under the names that a plain model gives them."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from pipeline.protocol.errors import BadWeights
from workers.model import adapters, torch_internals


@torch.no_grad()
def snapshot(
    source: nn.Module | Mapping[str, Tensor], dtype: torch.dtype | None, *, model: nn.Module | None = None
) -> dict[str, Tensor]:
    """Copy a model's weights or a full state dict, with PEFT's adapters merged. `source` is not changed.

    A tied weight is kept once, under its first name. `model` is the model that a state dict is from.
    """
    if isinstance(source, nn.Module):
        model = source
    state = plain_names(_tensors(source) if isinstance(source, nn.Module) else source.items())
    weights: Iterable[tuple[str, Tensor]] = state.items()
    if model is not None and adapters.has_adapters(model):
        weights = adapters.merged_weights(model, state)
    else:
        adapters.refuse_adapter_tensors(state)

    copies = {}
    seen = set()
    in_source = {id(tensor) for tensor in state.values()}
    for name, tensor in weights:
        if id(tensor) in in_source:  # a merged weight is freed at once, and the next may get its address
            place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
            if place in seen:
                continue
            seen.add(place)
        kind = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        copies[name] = tensor.detach().to("cpu", kind, copy=True, memory_format=torch.contiguous_format)
    if not copies:
        raise BadWeights("there are no weights to publish")
    return copies


def plain_names(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Return whole tensors by their names without wrappers, or raise `BadWeights`."""
    state: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if not _is_whole(name, tensor):
            raise BadWeights(
                f"{name} is sharded, quantised or not a tensor; publish a full state dict, "
                "or under FSDP call `publish_collective` on every rank"
            )
        plain_name = torch_internals.strip_wrapper_names(name)
        if state.setdefault(plain_name, tensor) is not tensor:
            raise BadWeights(f"two weights are named {plain_name} once their wrappers' names are removed")
    return state


def _is_whole(name: str, tensor: object) -> bool:
    if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta:
        return False
    if torch_internals.is_flat_parameter(name.rpartition(".")[2]):
        return False
    return bool(getattr(tensor, "ds_numel", tensor.numel()) == tensor.numel())  # ZeRO-3 leaves it empty


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield what `state_dict` would hold. Its hooks are not run, since they may wait for other ranks."""
    for path, part in module.named_modules(remove_duplicate=False):
        for name, tensor in torch_internals.own_state(part):
            yield f"{path}.{name}".removeprefix("."), tensor
