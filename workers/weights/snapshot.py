"""The weights to publish, from a trainer or from a saved folder, under the names that a plain model has."""

import hashlib
import logging
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from pipeline.protocol.errors import BadWeights, ModelRefused, PipelineError
from workers.model import internals
from workers.model.checkpoint import adapters, architecture, loading, wrappers
from workers.model.checkpoint.adapter_folder import AdapterFolder
from workers.model.checkpoint.architecture import one_line
from workers.model.lora import Adapter
from workers.weights import distributed
from workers.weights.layout import Layout
from workers.weights.spool import Spool, chunks

log = logging.getLogger(__name__)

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


def read_checkpoint(name: str, layout: Layout | None = None) -> nn.Module | dict[str, Tensor]:
    """Return what `Publisher.publish` takes. transformers converts a checkpoint's own key names.

    Files without a config are converted by that of the workers' model, if `layout` lacks some of their names.
    """
    path = Path(name)
    try:
        if path.is_file():
            return _converted(load_file(path), layout)
        if adapter := AdapterFolder.find(name):
            return _read_adapter(adapter)
        if path.is_dir() and not (path / "config.json").exists():
            return _converted(_read_tensors(sorted(path.glob("*.safetensors"))), layout)
        return _read_model(name)
    except ModelRefused as error:
        raise BadWeights(str(error)) from error
    except PipelineError:
        raise
    except Exception as error:
        raise BadWeights(f"cannot read the checkpoint {name!r}: {one_line(error)}") from error


def _converted(stored: dict[str, Tensor], layout: Layout | None) -> nn.Module | dict[str, Tensor]:
    """Return tensors as they are if the workers know their names, and else loaded into the workers' model."""
    tensors = plain_names(stored.items())
    adapters.refuse_adapter_tensors(tensors)
    if not (layout and layout.model and layout.unknown(tensors)):
        return stored
    model_class = loading.model_class(architecture.load_config(layout.model))
    base = architecture.base_name(layout.model)
    return _read_strictly(model_class, base, _stored_dtype(tensors), tensors)


def _read_strictly(
    model_class: Any, name: str, dtype: torch.dtype | str, state_dict: dict[str, Tensor] | None
) -> Any:
    """Load a model that has a place for every tensor. A wrapper may have been saved without its towers."""
    model = loading.read(model_class, name, dtype, strict=True, state_dict=state_dict)
    if missing := model.missing_weights:
        if len(missing) < len(wrappers.tower_shapes(model)):
            raise BadWeights(f"the checkpoint has only a part of the towers: it lacks {missing[0]}")
        wrappers.keep_language_model(model)
    return model


def _read_tensors(files: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in files:
        more = load_file(file)
        if twice := tensors.keys() & more.keys():
            raise BadWeights(f"{min(twice)} is in {file.name} and in another file of {file.parent}")
        tensors |= more
    return tensors


def _read_model(name: str, dtype: torch.dtype | None = None) -> Any:
    """Load a model, by default in the dtype of its files, and refuse it if a tensor is missing or left."""
    model_class = loading.model_class(architecture.load_config(name))
    stored = _read_tensors(sorted(Path(name).glob("model*.safetensors")))
    renamed = plain_names(stored.items())  # transformers would not know the names that DDP or compiling gave
    state_dict = None if renamed.keys() == stored.keys() else renamed
    return _read_strictly(model_class, name, dtype or _stored_dtype(stored), state_dict)


def _stored_dtype(tensors: dict[str, Tensor]) -> torch.dtype | str:
    """Return a dtype that holds the stored tensors exactly.

    `config.json` often still names the dtype that training began with, and would round the weights.
    """
    floats = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    if not floats:
        return "auto"
    return floats.pop() if len(floats) == 1 else torch.float32


def _read_adapter(adapter: AdapterFolder) -> nn.Module:
    """Load an adapter onto its base model, in float32 so that nothing that it saved is rounded."""
    adapter.check()
    if others := sorted(file.parent.name for file in Path(adapter.name).glob("*/adapter_config.json")):
        log.warning(
            "publishing the adapter in %s, and not those in its folders %s", adapter.name, ", ".join(others)
        )
    base = adapter.trained_on(_read_model(adapter.base, torch.float32))
    _resize_embeddings(base, load_file(adapter.weights_file()))
    return adapter.attach(base)


def _resize_embeddings(base: Any, saved: dict[str, Tensor]) -> None:
    """Give the base model the vocabulary size of the embeddings that an adapter saved, if it saved any."""
    embeddings = base.get_input_embeddings()
    path = wrappers.name_of(base, embeddings)
    for name, tensor in plain_names(saved.items()).items():
        is_whole_table = name.startswith(f"{path}.") and name.endswith(".weight")
        if is_whole_table and len(tensor) != len(embeddings.weight):
            base.resize_token_embeddings(len(tensor), mean_resizing=False)
