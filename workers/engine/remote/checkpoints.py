"""Writes a version as the files that vLLM and SGLang load: a checkpoint, and a PEFT adapter."""

import json
import re
import secrets
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from pipeline.protocol.errors import BadWeights
from workers.model import lora
from workers.model.checkpoint import adapters, loading
from workers.model.internals import to_checkpoint_format

_INDEX = "model.safetensors.index.json"
_LAYER = re.compile(r".*?\.\d+\.|")  # a name up to its first number, if it has one
_FROZEN_SECONDS = 60.0  # after which a file that another worker has begun is written again


def write_checkpoint(folder: Path, model: Any, weights: Mapping[str, Tensor]) -> None:
    """Save the weights under a checkpoint's names, with a file for each layer and one for the rest.

    Several workers may fill one folder at once, and each file is written by the first.
    A tied head is written out too: vLLM would keep its old one, and still answer 200.
    """
    if (folder / _INDEX).exists():
        return
    state = model.state_dict(keep_vars=True)
    given = {id(state[name]): name for name in weights}  # one name for each weight
    layers = defaultdict(list)
    for name in state:
        layers[_LAYER.findall(name)[0]].append(name)

    def weight_of(name: str) -> Tensor:
        return weights[name] if given[id(state[name])] == name else weights[given[id(state[name])]].clone()

    weight_map: dict[str, str] = {}
    for number, names in enumerate(layers.values(), 1):
        path = folder / f"model-{number:05d}-of-{len(layers):05d}.safetensors"
        with ExitStack() as turn:
            with suppress(Timeout):
                turn.enter_context(FileLock(path.with_suffix(".lock"), _FROZEN_SECONDS))
            if not path.exists():
                save(path, to_checkpoint_format(model, {name: weight_of(name) for name in names}))
        with safe_open(path, "pt") as file:
            weight_map |= dict.fromkeys(file.keys(), path.name)
    _save_text(folder / "config.json", model.config.to_json_string())
    _save_text(folder / _INDEX, json.dumps({"metadata": {}, "weight_map": weight_map}))


def files_of(checkpoint: Path) -> dict[str, Path]:
    """Return the file of each of a checkpoint's weights."""
    weight_map = json.loads((checkpoint / _INDEX).read_bytes())["weight_map"]
    return {name: checkpoint / file for name, file in weight_map.items()}


def rank_of(adapter: lora.Adapter) -> int:
    """Return the highest rank of an adapter's layers, or 0."""
    return max((len(one.a) for one in adapter.values()), default=0)


def write_adapter(folder: Path, adapter: lora.Adapter) -> None:
    """Save a LoRA as PEFT does, with one rank and a scale of 1, which is all that every server reads."""
    rank = rank_of(adapter)
    tensors = {}
    for name, (a, b, scale) in adapter.items():
        missing = rank - len(a)
        tensors[f"base_model.model.{name}.lora_A.weight"] = nn.functional.pad(a.float(), (0, 0, 0, missing))
        tensors[f"base_model.model.{name}.lora_B.weight"] = nn.functional.pad(scale * b.float(), (0, missing))
    targets = sorted({name.rpartition(".")[2] for name in adapter})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets, "bias": "none"}
    save(folder / "adapter_model.safetensors", tensors)
    _save_text(folder / "adapter_config.json", json.dumps(config))


def merge(
    model: Any, weights: Mapping[str, Tensor], adapter: lora.Adapter, dtype: torch.dtype | None
) -> dict[str, Tensor]:
    """Return the weights with a LoRA merged in, or raise `BadWeights` if the server would lose its update.

    `dtype` is the server's. If that is not known, it may be as coarse as bfloat16.
    """
    merged = dict(weights)
    rounding = adapters.Rounding(dtype or torch.bfloat16)
    for name, (a, b, scale) in adapter.items():
        layer = model.get_submodule(name)
        if layer is model.get_output_embeddings() and loading.is_tied(model):
            raise BadWeights(f"the adapter changes {name}, which a server cannot untie from the embedding")
        base = weights[f"{name}.weight"]
        update = scale * (b @ a)
        weight = base.float() + (update if isinstance(layer, nn.Linear) else update.T)
        rounding.add(base.float(), weight)
        merged[f"{name}.weight"] = weight.to(dtype or base.dtype)
    rounding.check()
    return merged


def save(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file, which appears whole."""
    temporary = _temporary_for(path)
    try:
        save_file({name: one.contiguous() for name, one in tensors.items()}, temporary, {"format": "pt"})
    except SafetensorError as error:  # such as a full disk
        raise OSError(f"cannot write to {path.parent}: {error}") from error
    _move_into_place(temporary, path)


def _save_text(path: Path, text: str) -> None:
    temporary = _temporary_for(path)
    temporary.write_text(text)
    _move_into_place(temporary, path)


def _temporary_for(path: Path) -> Path:
    path.parent.mkdir(exist_ok=True)
    return path.with_name(f".{secrets.token_hex(8)}")


def _move_into_place(temporary: Path, path: Path) -> None:
    temporary.chmod(0o644)  # the folder decides whether a server of another user can read it
    temporary.rename(path)
