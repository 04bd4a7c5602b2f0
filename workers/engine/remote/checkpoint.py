"""Writes published weights as a checkpoint folder, which is how inference servers take them."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM

from pipeline.protocol.errors import ModelRefused
from workers.model import architecture, loading, wrappers
from workers.model.transformers_internals import to_checkpoint_format


def skeleton(config: Any) -> nn.Module:
    """Build the model without its data, and a wrapper without its towers, which the server keeps.

    If the model is quantised or transformers cannot build it, every update is refused.
    """
    loading.refuse_classifier(config)
    if architecture.quantisation(config):
        return nn.Module()
    try:
        with torch.device("meta"):
            if not wrappers.wrapper_class(config):
                return AutoModelForCausalLM.from_config(config)
            model = AutoModelForMultimodalLM.from_config(config)
    except Exception:
        return nn.Module()
    wrappers.keep_language_model(model)
    return model


def write_adapter(folder: Path, model: Any, config: Any) -> None:
    """Merge an adapter into its base model, and save the result as an update for a server of that base."""
    merged = loading.load(config, torch.float32)
    if loading.is_tied(model) and not loading.is_tied(merged):
        raise ModelRefused(
            f"the adapter {config.name_or_path!r} unties its base model's head, which a server cannot do. "
            "Use the native engine, or merge it and save the model"
        )
    write(folder, model, merged.state_dict())


def write(folder: Path, model: Any, weights: dict[str, Tensor]) -> None:
    """Save the weights under a checkpoint's names.

    A tied head is written out too: vLLM would keep its old one, and still answer 200.
    """
    state = model.state_dict(keep_vars=True)
    given = {id(state[name]): name for name in weights}  # one name for each weight
    whole = {}
    for name, placeholder in state.items():
        source = given[id(placeholder)]
        whole[name] = weights[name] if name == source else weights[source].clone()
    folder.mkdir(parents=True, exist_ok=True)
    model.config.save_pretrained(folder)
    stored = {name: weight.contiguous() for name, weight in to_checkpoint_format(model, whole).items()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "model.safetensors").chmod(0o644)
