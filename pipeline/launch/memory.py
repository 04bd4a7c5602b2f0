"""Reads a model's size without loading it, and estimates the memory of a worker and of a trainer rank.

`python -m benchmarks planned_memory` holds the estimates against what processes take on a CPU.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_LOGITS_CHUNK_VALUES = 1 << 26  # what the trainer's head computes at once
_RUNTIME_BYTES = 150e6  # the code and the scratch space of kernels
_CACHE_PART = 0.8  # of the memory beside its weights, what a worker gives to its cache
_TOWER = re.compile("vision|visual|audio|projector|connector")  # in the name of a weight


@dataclass(frozen=True)
class ModelSize:
    """The numbers that decide how much memory a model takes."""

    parameters: int
    layers: int
    hidden: int
    mlp: int  # the width that a token passes, in all of its experts together
    queries: int  # the width of all attention heads
    keys: int  # the width of all key heads
    vocabulary: int
    context: int
    is_tied: bool = True  # whether the head is the embedding
    cached_layers: int | None = None  # those with full attention, if not all have it
    towers: int = 0  # of the parameters. They always count, since any job may bring an image.


def worker_bytes(size: ModelSize, *, width: int, sample_tokens: int, step_tokens: int) -> float:
    """Estimate the least that a worker needs: its weights, a step, and a cache that holds one sample.

    `width` is the bytes of its dtype.
    """
    cached_layers = size.layers if size.cached_layers is None else size.cached_layers
    cache = 2 * size.keys * cached_layers * min(sample_tokens, size.context) / _CACHE_PART
    step = step_tokens * (3 * size.mlp + 4 * size.hidden + 2 * size.queries)
    return _RUNTIME_BYTES + width * (size.parameters + cache + step)


def trainer_bytes(
    size: ModelSize,
    *,
    width: int,
    ranks: int,
    lora_rank: int,
    micro_batch_tokens: int,
    sample_tokens: int,
    published_width: int,
    train_towers: bool = False,
) -> float:
    """Estimate the peak of one of `ranks` trainer ranks.

    `width` is the bytes of the dtype that it computes in, and `published_width` those of the copy that it
    publishes. That copy is in the host's memory, so it is 0 for a GPU.
    """
    embedding = size.vocabulary * size.hidden
    root = embedding * (1 if size.is_tied else 2)
    sharded = size.parameters - size.towers
    layer = (sharded - root) / size.layers
    # A weight that trains has a gradient and two moments, all in float32.
    if lora_rank:
        adapter = (
            lora_rank * size.layers * (7 * size.hidden + 2 * size.queries + 2 * size.keys + 3 * size.mlp)
        )
        state = (width * sharded + 16 * adapter) / ranks
        gradients = 8.0 * adapter * (ranks > 1)
    else:
        state = 16 * sharded / ranks
        gradients = 4 * (2 * embedding + (2 * layer if ranks > 1 else 0))  # before they are added or reduced
    state += (16 if train_towers else width) * size.towers  # every rank holds them whole
    gathered = width * (root + 2 * layer) if ranks > 1 else 0

    # What a layer keeps of one token for the backward pass. A frozen matrix needs no input.
    kept = 16 * size.hidden + width * (2 * size.hidden + 3 * size.queries + 3 * size.keys + 4 * size.mlp)
    activations = size.layers * kept * micro_batch_tokens
    if width == 2 and ranks == 1 and not lora_rank:
        activations += 2 * size.parameters  # autocast's copies of the weights
    tokens = min(sample_tokens, size.context)
    if tokens > micro_batch_tokens:  # it keeps each layer's input, and runs one layer again at a time
        activations = max(activations, tokens * (4 * size.hidden * size.layers + 2 * kept))
    logits = 12 * min(_LOGITS_CHUNK_VALUES, size.vocabulary * max(tokens, micro_batch_tokens))
    published = published_width * size.parameters / ranks
    return _RUNTIME_BYTES + state + published + gathered + activations + logits + gradients


def read_size(model: str) -> ModelSize | None:
    """Read a model's size from its folder or the hub, and no weights. Returns None if it cannot be told."""
    try:
        if adapter := _read_json(model, "adapter_config.json"):
            model = adapter["base_model_name_or_path"]
        config = _read_json(model, "config.json")
        if "quantization_config" in config:  # what it takes depends on the engine
            return None
        return _size(config | config.get("text_config", {}), _shapes(model))
    except Exception:  # whoever loads the model says what is wrong with it
        return None


def _size(config: dict[str, Any], shapes: dict[str, list[int]]) -> ModelSize | None:
    is_tied = config.get("tie_word_embeddings", "lm_head.weight" not in shapes)
    counts = (
        math.prod(shape) for name, shape in shapes.items() if not (is_tied and name == "lm_head.weight")
    )
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head = config.get("head_dim") or hidden // heads
    mlp = config.get("moe_intermediate_size") or config.get("intermediate_size") or 4 * hidden
    keys = head * (config.get("num_key_value_heads") or heads)
    kinds = config.get("layer_types")
    size = ModelSize(
        parameters=sum(counts),
        layers=int(config["num_hidden_layers"]),
        hidden=int(hidden),
        mlp=int(mlp) * int(config.get("num_experts_per_tok") or 1),
        queries=int(head * heads),
        keys=int(min(keys, config.get("kv_lora_rank") or keys)),
        vocabulary=int(config["vocab_size"]),
        context=int(config["max_position_embeddings"]),
        is_tied=is_tied,
        cached_layers=kinds.count("full_attention") if kinds else None,
        towers=sum(math.prod(shape) for name, shape in shapes.items() if _TOWER.search(name)),
    )
    return size if min(size.parameters, size.layers, size.context) > 0 else None


def _read_json(model: str, name: str) -> dict[str, Any]:
    """Return one of a model's JSON files, which is empty if the model has no such file."""
    path = Path(model, name)
    if not Path(model).is_dir():
        from huggingface_hub import errors, hf_hub_download  # slow to import

        try:
            path = Path(hf_hub_download(model, name))
        except errors.EntryNotFoundError:
            return {}
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _shapes(model: str) -> dict[str, list[int]]:
    """Read each tensor's shape from the headers of the safetensors files: here if all are, or on the hub."""
    folder = Path(model)
    if not folder.is_dir():
        from huggingface_hub import try_to_load_from_cache

        folder = Path(str(try_to_load_from_cache(model, "config.json"))).parent
    index = _read_json(model, "model.safetensors.index.json").get("weight_map", {"": "model.safetensors"})
    files = [folder / name for name in set(index.values())]
    if not Path(model).is_dir() and not all(file.exists() for file in files):
        from huggingface_hub import get_safetensors_metadata

        headers = get_safetensors_metadata(model, timeout=30).files_metadata.values()
        return {name: tensor.shape for header in headers for name, tensor in header.tensors.items()}
    shapes: dict[str, list[int]] = {}
    for file in files:
        with file.open("rb") as stream:
            header = json.loads(stream.read(min(int.from_bytes(stream.read(8), "little"), 100 << 20)))
        shapes |= {name: tensor["shape"] for name, tensor in header.items() if name != "__metadata__"}
    return shapes
