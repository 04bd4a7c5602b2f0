"""Reads a saved model, adapter or file of tensors for `rollstream publish`, without rounding it."""

import logging
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from pipeline.protocol.errors import BadWeights, ModelRefused, PipelineError
from workers.model.checkpoint import adapters, architecture, loading, wrappers
from workers.model.checkpoint.adapter_folder import AdapterFolder
from workers.model.checkpoint.architecture import one_line
from workers.weights.layout import Layout
from workers.weights.snapshot import plain_names

log = logging.getLogger(__name__)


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
