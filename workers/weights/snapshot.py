"""Copies the weights to publish, under the names that a plain model has."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipeline.protocol.errors import BadWeights
from workers.model import internals
from workers.model.checkpoint import adapters
from workers.model.lora import Adapter
from workers.weights import distributed
from workers.weights.spool import Spool, chunks

_CHECKSUM_WORDS = 8 << 20  # summed at once


class Snapshot(NamedTuple):
    """A copy of a policy: the weights of a plain model, and the LoRA that is served unmerged on them."""

    tensors: dict[str, Tensor]
    adapter: Adapter
    fingerprint: str | None  # of this rank's part of the adapter's base, as the trainer holds it


@torch.no_grad()
def snapshot(
    source: nn.Module | Mapping[str, Tensor],
    dtype: torch.dtype | None,
    *,
    model: nn.Module | None = None,
    sharded: bool = False,
    last: Snapshot | None = None,
) -> Snapshot:
    """Copy a model's weights or a state dict. PEFT's layers are merged, except those of a plain LoRA.

    Args:
        model: the model that a state dict is from.
        sharded: every rank calls this, inside `distributed.together`. Rank 0 gets the tensors, spooled.
        last: an earlier snapshot, whose tensors are used again if the adapter's base has not changed.
    """
    if isinstance(source, nn.Module):
        model = source
    state = plain_names(_tensors(source) if isinstance(source, nn.Module) else source.items(), sharded)
    layers = adapters.plain_loras(model) if model is not None else {}
    adapter = adapters.read_loras(layers, state, distributed.whole)
    fingerprint = _fingerprint(_plain_weights(model, state, layers), state, dtype) if adapter else None
    unchanged = bool(last and fingerprint and fingerprint == last.fingerprint)
    if (all(distributed.agree(unchanged)) if sharded else unchanged) and last:
        return last._replace(adapter=adapter)

    copies = {}
    rounding = adapters.Rounding(dtype)
    spool = Spool() if sharded and distributed.rank() == 0 else None
    for name, tensor in _plain_weights(model, state, layers, rounding):
        if sharded:
            tensor = distributed.whole(tensor, dtype)
            copies[name] = spool.add(tensor) if spool else torch.empty_like(tensor, device="meta")
        else:
            kind = dtype if dtype and tensor.is_floating_point() else tensor.dtype
            copies[name] = tensor.detach().to("cpu", kind, copy=True, memory_format=torch.contiguous_format)
    if not copies:
        raise BadWeights("there are no weights to publish")
    rounding.check()
    return Snapshot(copies, adapter, fingerprint)


def _plain_weights(
    model: nn.Module | None,
    state: dict[str, Tensor],
    unmerged: Mapping[str, nn.Module],
    rounding: adapters.Rounding | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Yield a plain model's weights, which may be sharded. A tied weight comes once, under its first name."""
    weights: Iterable[tuple[str, Tensor]] = state.items()
    if model is not None and adapters.has_adapters(model):
        weights = adapters.merged_weights(model, state, unmerged, distributed.whole, rounding)
    else:
        adapters.refuse_adapter_tensors(state)

    seen = set()
    in_source = {id(tensor) for tensor in state.values()}
    for name, tensor in weights:
        if id(tensor) in in_source:  # a merged weight is freed at once, and the next may get its address
            address = id(tensor) if distributed.is_dtensor(tensor) else tensor.data_ptr()
            place = tensor.device, address, tensor.shape, tensor.stride()
            if place in seen and name.removesuffix(".weight") not in unmerged:  # workers may untie that
                continue
            seen.add(place)
        yield name, tensor


def _fingerprint(
    weights: Iterable[tuple[str, Any]], state: dict[str, Tensor], dtype: torch.dtype | None
) -> str | None:
    """Hash this rank's part of the weights on their own devices, or return None if some had to be merged.

    That is far quicker than to gather and copy them. Torch's version counters would miss writes to `.data`.
    """
    in_source = {id(tensor) for tensor in state.values()}
    digest = hashlib.sha256(str(dtype).encode())
    for name, tensor in weights:
        if id(tensor) not in in_source:
            return None
        local = tensor.to_local() if distributed.is_dtensor(tensor) else tensor
        data = local.detach().contiguous().view(-1).view(torch.uint8)
        checksum = _host_checksum(data) if data.is_cpu else _device_checksum(data)
        digest.update(f"{name} {tensor.dtype} {tensor.shape} {checksum}".encode())
    return digest.hexdigest()


def _host_checksum(data: Tensor) -> int:
    return zlib.crc32(data.numpy().data)


def _device_checksum(data: Tensor) -> int:
    """Return a sum of the bytes, four at a time, in which each place has a random factor."""
    generator = torch.Generator(data.device).manual_seed(0)
    if len(data) and len(data) % 4 == data.storage_offset() % 4 == 0:
        data = data.view(torch.int32)
    total = data.new_zeros((), dtype=torch.int64)
    for part in chunks(data, _CHECKSUM_WORDS):
        total += torch.empty_like(part, dtype=torch.int64).random_(generator=generator).mul_(part).sum()
    return int(total)


def plain_names(tensors: Iterable[tuple[str, Tensor]], sharded: bool = False) -> dict[str, Tensor]:
    """Return tensors by their names without wrappers, or raise `BadWeights`. `sharded` allows DTensors."""
    state: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if not (_is_whole(name, tensor) or (sharded and distributed.is_dtensor(tensor))):
            raise BadWeights(
                f"{name} is sharded, quantised or not a tensor; publish a full state dict, "
                "or for a sharded model call `publish_collective` on every rank"
            )
        plain_name = internals.strip_wrapper_names(name)
        if state.setdefault(plain_name, tensor) is not tensor:
            raise BadWeights(f"two weights are named {plain_name} once their wrappers' names are removed")
    return state


def _is_whole(name: str, tensor: object) -> bool:
    if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta:
        return False
    if internals.is_flat_parameter(name.rpartition(".")[2]):
        return False
    return bool(getattr(tensor, "ds_numel", tensor.numel()) == tensor.numel())  # ZeRO-3 leaves it empty


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield what `state_dict` would hold. Its hooks are not run, since they may wait for other ranks."""
    for path, part in module.named_modules(remove_duplicate=False):
        for name, tensor in internals.own_state(part):
            yield f"{path}.{name}".removeprefix("."), tensor
