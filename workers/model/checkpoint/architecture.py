"""Reads a checkpoint's config: its attention, its maximum length, its stop tokens and its identity."""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import AutoConfig, GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from pipeline.protocol.errors import ModelRefused
from pipeline.protocol.limits import TOKENS
from workers.model import internals
from workers.model.checkpoint.adapter_folder import AdapterFolder

_SLIDING_LAYER_TYPES = {"sliding_attention", "hybrid_sliding"}
_ATTENTION_LAYER_TYPES = {"full_attention", "hybrid", *_SLIDING_LAYER_TYPES}
_RECURRENT_LAYER_TYPES = {"linear_attention", "conv"}
_MLP_LAYER_TYPES = {"mlp", "moe"}
_LENGTH_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# By name, since layers with the same parts can differ in ways that a short check would miss.
_LIKE_LLAMA = {
    f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen2_5_VL", "Qwen3VLText")
}
_KNOWN_LAYERS = _LIKE_LLAMA | {
    f"{family}DecoderLayer"
    for family in (
        *("Mixtral", "Qwen2Moe", "Qwen3Moe", "Qwen3Next", "Qwen3_5", "Qwen3_5Moe", "Qwen3VLMoeText"),
        *("Gemma", "Gemma2", "Gemma3", "Olmo2", "Olmo3", "Olmoe"),
    )
}
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}


def one_line(error: BaseException) -> str:
    """Shorten an error to its first line."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def refusal(config: Any, reason: str) -> ModelRefused:
    """Make the error for a model that the native engine cannot run, which names the engines that can."""
    return ModelRefused(
        f"the native engine refuses {config.name_or_path} ({config.model_type}): {reason}. "
        "Serve it with `--engine transformers`, which is slow and exact, "
        "or with `--engine vllm` or `--engine sglang`"
    )


def load_config(name: str) -> Any:
    """Read a config from a folder or the hub, without running any code that comes with it.

    An adapter has the config of its base model, under its own name.
    """
    source, what = name, f"the model {name!r}"
    try:
        if adapter := AdapterFolder.find(name):
            adapter.check()
            source, what = adapter.base, f"{adapter.base!r}, the base model of the adapter {name!r},"
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    except ModelRefused:
        raise
    except Exception as error:
        where = "from its folder" if Path(source).is_dir() else "from the hub (it is not a folder)"
        raise ModelRefused(f"cannot load {what} {where}: {one_line(error)}") from error
    config.name_or_path = name
    return config


def base_name(name: str) -> str:
    """Return the name of an adapter's base model. Any other model is its own base."""
    adapter = AdapterFolder.find(name)
    return adapter.base if adapter else name


def quantisation(config: Any) -> str | None:
    """Return the method by which a checkpoint is quantised, if it is."""
    for source in (config, config.get_text_config()):
        if settings := getattr(source, "quantization_config", None):
            return str(settings.get("quant_method") or "an unnamed method")
    return None


def num_layers(config: Any) -> int:
    """Return the number of decoder layers, or refuse a model that has several stacks of them."""
    count = getattr(config.get_text_config(), "num_hidden_layers", None)
    if count is None:
        raise refusal(config, "its layers are not one list")
    return int(count)


def sliding_windows(model: Any) -> list[int | None]:
    """Read each layer's sliding window from the config. Some models never pass it to their attention."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None) or None
    layer_types = getattr(config, "layer_types", None)
    if layer_types is None:
        modeling_code = sys.modules[type(model.get_decoder()).__module__]
        uses_window = hasattr(modeling_code, "create_sliding_window_causal_mask")
        return [window if uses_window else None] * int(config.num_hidden_layers)
    return [window if layer_type in _SLIDING_LAYER_TYPES else None for layer_type in layer_types]


def mlp_only_layers(config: Any) -> set[int]:
    """Return the indices of the layers in which tokens do not see each other."""
    layer_types = getattr(config.get_text_config(), "layer_types", None) or []
    return {index for index, layer_type in enumerate(layer_types) if layer_type in _MLP_LAYER_TYPES}


def check_layer_types(config: Any) -> None:
    """Refuse a model that has layers other than full and sliding attention, recurrent layers and MLPs."""
    layer_types = set(getattr(config.get_text_config(), "layer_types", None) or [])
    if others := layer_types - {*_ATTENTION_LAYER_TYPES, *_RECURRENT_LAYER_TYPES, *_MLP_LAYER_TYPES}:
        raise refusal(config, f"it has {', '.join(sorted(others))} layers")


def max_model_len(config: Any) -> int:
    """Return the length of the longest sequence that the model can run.

    Longrope is capped at its original length: past it, the keys that a cache holds would need other angles.
    """
    config = config.get_text_config()
    limits = [getattr(config, name, None) or 0 for name in _LENGTH_FIELDS]
    length = min((int(limit) for limit in limits if limit > 0), default=TOKENS)  # -1 also means no limit
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in (rope, *by_layer_type):
        if parameters.get("rope_type") == "longrope":
            length = min(length, parameters.get("original_max_position_embeddings") or length)
    return length


def stop_ids(config: Any) -> set[int]:
    """Collect a checkpoint's end-of-sequence ids. None of its other generation settings is used."""
    settings = [getattr(source, "eos_token_id", None) for source in (config, config.get_text_config())]
    for name in {config.name_or_path, base_name(config.name_or_path)}:
        try:
            settings.append(GenerationConfig.from_pretrained(name).eos_token_id)
        except OSError as error:  # a model need not have the file
            if Path(name, GENERATION_CONFIG_NAME).exists():
                raise ModelRefused(f"cannot read the stop tokens of {name!r}: {one_line(error)}") from error
    ids: set[int] = set()
    for setting in settings:
        if setting is not None:
            ids.update([setting] if isinstance(setting, int) else setting)
    return ids


def weight_files(name: str, download: bool = True) -> list[Path]:
    """Return the safetensors files of a model that is no adapter."""
    folder = Path(cached_file(name, "config.json")).parent
    if download and not any(folder.glob("*.safetensors")) and not Path(name).is_dir():
        folder = Path(snapshot_download(name, allow_patterns="model*.safetensors"))
    return list(folder.glob("model*.safetensors"))


def fingerprint(config: Any, download: bool = True) -> str | None:
    """Hash the first values of each weight, or return None if the weights are not at hand.

    The hash is the same for every copy of a model, wherever it lies and however it is sharded.
    An adapter's covers its base model and all of the adapter.
    """
    adapter = AdapterFolder.find(config.name_or_path)
    first_values = {}
    for file in weight_files(adapter.base if adapter else config.name_or_path, download):
        with safe_open(file, "pt") as weights:
            for name in weights.keys():  # noqa: SIM118
                weight = weights.get_slice(name)
                is_scalar = not weight.get_shape()
                first_values[name] = [] if is_scalar else weight[:1].flatten()[:64].bfloat16().tolist()
    if not first_values:
        return None
    rope = getattr(config.get_text_config(), "rope_parameters", None)
    identity = json.dumps([config.model_type, rope, first_values], sort_keys=True)
    if adapter:
        identity += adapter.digest()
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def is_like_llama(layer: Any) -> bool:
    """Whether a decoder layer computes what Llama's does, so that a backend may fuse it."""
    return type(layer).__name__ in _LIKE_LLAMA and layer.self_attn.config.hidden_act == "silu"


def is_sum_of_parts(layer: Any) -> bool:
    """Whether a decoder layer computes no more than its modules show, so that a backend may fuse those.

    Others do more, which may show only on long or rare inputs: they clip values, or scale by the position.
    """
    config = getattr(getattr(layer, "self_attn", None), "config", None)
    return type(layer).__name__ in _KNOWN_LAYERS and getattr(config, "clip_qkv", None) is None


def activation(mlp: Any) -> str | None:
    """Name the activation of an MLP or of experts, if it is "silu" or "gelu_tanh"."""
    return _ACTIVATIONS.get(type(getattr(mlp, "act_fn", None)).__name__)


def is_plain_experts(module: Any) -> bool:
    """Whether a module holds gated MLPs without biases, each weight as `[experts, outputs, inputs]`."""
    return (
        internals.has_default_gate(module)
        and activation(module) is not None
        and {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
        and module.is_concatenated
        and not (module.is_transposed or module.has_post_expert_norm)
    )
