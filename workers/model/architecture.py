"""What a checkpoint says about its attention, its context, its stop tokens and its identity."""

import hashlib
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import AutoConfig, GenerationConfig
from transformers.utils import cached_file

from pipeline.protocol.errors import ModelRefused
from pipeline.protocol.limits import TOKENS


def one_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def refusal(config: Any, reason: str) -> ModelRefused:
    return ModelRefused(
        f"the native engine refuses {config.name_or_path} ({config.model_type}): {reason}. "
        "Serve it with `--engine vllm` or `--engine sglang`"
    )


def load_config(name: str) -> Any:
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        where = "from its folder" if Path(name).is_dir() else "from the hub (it is not a folder)"
        raise ModelRefused(f"cannot load the model {name!r} {where}: {one_line(error)}") from error


def windows(model: Any) -> list[int | None]:
    """Each layer's sliding window. Some models never pass it to their attention function."""
    config = model.config.get_text_config()
    size = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        slides = hasattr(
            sys.modules[type(model.get_decoder()).__module__], "create_sliding_window_causal_mask"
        )
        return [size if slides else None] * int(config.num_hidden_layers)
    return [size if kind == "sliding_attention" else None for kind in kinds]


def check_layer_types(config: Any) -> None:
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or [])
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise refusal(config, f"it has {', '.join(sorted(others))} layers")


def context(config: Any) -> int:
    """Past its original length, longrope changes the rotation of keys that a cache already holds."""
    config = config.get_text_config()
    length = int(getattr(config, "max_position_embeddings", None) or TOKENS)
    rope = getattr(config, "rope_parameters", None) or {}
    for part in (rope, *(part for part in rope.values() if isinstance(part, dict))):
        if part.get("rope_type") == "longrope":
            length = min(length, part.get("original_max_position_embeddings") or length)
    return length


def stop_ids(config: Any) -> set[int]:
    """All that a checkpoint's generation settings contribute."""
    found = [getattr(source, "eos_token_id", None) for source in (config, config.get_text_config())]
    with suppress(OSError):
        found.append(GenerationConfig.from_pretrained(config.name_or_path).eos_token_id)
    return {id for ids in found if ids is not None for id in ([ids] if isinstance(ids, int) else ids)}


def fingerprint(config: Any, download: bool = True) -> str | None:
    """The same for every copy of a model, wherever it lies and however it is sharded."""
    folder, firsts = Path(cached_file(config.name_or_path, "config.json")).parent, {}
    if download and not any(folder.glob("*.safetensors")) and not Path(config.name_or_path).is_dir():
        folder = Path(snapshot_download(config.name_or_path, allow_patterns="model*.safetensors"))
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as weights:
            for name in weights.keys():  # noqa: SIM118
                part = weights.get_slice(name)
                firsts[name] = part[:1].flatten()[:64].bfloat16().tolist() if part.get_shape() else []
    if not firsts:
        return None
    rope = getattr(config.get_text_config(), "rope_parameters", None)
    return hashlib.sha256(json.dumps([config.model_type, rope, firsts], sort_keys=True).encode()).hexdigest()[
        :12
    ]
