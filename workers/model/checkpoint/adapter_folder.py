"""Reads a saved PEFT adapter, and attaches it to its base model."""

import copy
import hashlib
import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM
from transformers.utils import cached_file, find_adapter_config_file

from pipeline.protocol.errors import ModelRefused
from pipeline.runtime.extras import require
from workers.model import internals
from workers.model.checkpoint import adapters, wrappers
from workers.model.lora import Adapter, is_linear

_WEIGHTS_FILE = "adapter_model.safetensors"
_NOT_IDENTITY = {"base_model_name_or_path", "peft_version", "inference_mode", "auto_mapping"}
_UNMERGEABLE_SETTINGS = {
    "num_virtual_tokens": "it adds virtual tokens",
    "alora_invocation_tokens": "it acts only after its invocation tokens",
    "layer_replication": "it repeats layers",
}
# These ways to initialise LoRA change the base weights, by chance or by data that the folder does not hold.
_UNREPEATABLE_INITS = ("pissa_niter", "corda", "astra", "lora_ga")
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")


@dataclass(frozen=True)
class AdapterFolder:
    """A folder or hub repository with an `adapter_config.json`."""

    name: str
    settings: dict[str, Any]

    @classmethod
    def find(cls, name: str) -> Self | None:
        """Return the adapter of this name, or None if the name is no adapter's."""
        file = find_adapter_config_file(name)
        return cls(name, json.loads(Path(file).read_bytes())) if file else None

    @property
    def base(self) -> str:
        """The name of the model that it was trained on."""
        return str(self.settings["base_model_name_or_path"])

    def check(self) -> None:
        """Raise `ModelRefused` if the settings show that no plain model computes what the adapter does."""
        settings = self.settings
        if not settings.get("base_model_name_or_path"):
            raise self.refusal("its adapter_config.json has no base_model_name_or_path")
        if any(Path(self.name).glob("model*.safetensors")):
            raise self.refusal("its folder also holds a whole model, which may have it merged already")
        if settings.get("revision") not in (None, "main"):
            raise self.refusal(f"it needs the revision {settings['revision']} of {self.base}; name a folder")
        if settings.get("task_type") not in (None, "CAUSAL_LM"):
            raise self.refusal(f"it is for the task {settings['task_type']}, not for a causal language model")
        if (init := str(settings.get("init_lora_weights"))).startswith(_UNREPEATABLE_INITS):
            raise self.refusal(f"init_lora_weights={init!r} changed its base model; save the merged model")
        for setting, reason in _UNMERGEABLE_SETTINGS.items():
            if settings.get(setting):
                raise self.refusal(f"{reason}, so it cannot be merged into its base model")

    def refusal(self, reason: str) -> ModelRefused:
        """Make the error that names the adapter and its kind."""
        kind = self.settings.get("peft_type", "PEFT")
        return ModelRefused(f"cannot serve the {kind} adapter {self.name!r}: {reason}")

    def digest(self) -> str:
        """Hash the weights and the settings, which scale them."""
        settings = {
            key: sorted(value, key=str) if isinstance(value, list) else value  # PEFT saves sets in any order
            for key, value in self.settings.items()
            if key not in _NOT_IDENTITY
        }
        with self.weights_file().open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(json.dumps(settings, sort_keys=True).encode())
        return digest.hexdigest()

    def trained_on(self, model: Any) -> Any:
        """Return the model or, for an adapter of a wrapper's text model, that model on the same modules."""
        if not wrappers.is_wrapper(model):
            return model
        with safe_open(self.weights_file(), "pt") as weights:
            names = weights.keys()
        decoder = model.get_decoder()
        text_prefixes = tuple(f"base_model.model.model.{child}." for child, _ in decoder.named_children())
        if not any(name.startswith(text_prefixes) for name in names):
            return model
        with torch.device("meta"):
            text_model = AutoModelForCausalLM.from_config(model.config.get_text_config())
        text_model.model = decoder
        text_model.set_output_embeddings(model.get_output_embeddings())
        return text_model

    def attach(self, model: Any) -> Any:
        """Wrap a model in the adapter, unless a tensor would go unused or keep its initial value."""
        peft = require("peft", "lora")
        self.weights_file()  # PEFT would fall back to a pickle
        with warnings.catch_warnings(action="ignore"):  # of tied weights, and of the keys checked below
            config = peft.PeftConfig.from_pretrained(self.name)
            config.inference_mode = True
            adapted = peft.PeftModel(model, config)
            report = adapted.load_adapter(self.name, "default", torch_device="cpu")
        if report.unexpected_keys:
            raise self.refusal(f"{self.base} has no place for {min(report.unexpected_keys)}")
        if report.missing_keys:
            raise self.refusal(f"it lacks {min(report.missing_keys)}")
        return adapted

    def unmerged(self, model: Any) -> Adapter | None:
        """Return a plain LoRA of linear layers by their names in `model`, and None for any other adapter."""
        if self.settings.get("init_lora_weights", True) not in _INITS_THAT_KEEP_THE_BASE:
            return None
        with safe_open(self.weights_file(), "pt") as weights:
            keys = weights.keys()
        if not all(key.endswith((".lora_A.weight", ".lora_B.weight")) for key in keys):
            return None
        # PEFT wraps a copy, which shares the weights and the linear layers.
        names = {module: name for name, module in model.named_modules() if is_linear(module)}
        shared = {id(part): part for part in (*names, *model.parameters())}
        adapted = self.attach(copy.deepcopy(self.trained_on(model), shared))
        state = {internals.strip_wrapper_names(name): one for name, one in adapted.state_dict().items()}
        layers = adapters.plain_loras(adapted)
        loras = adapters.read_loras(layers, state)
        if 2 * len(loras) != len(keys):
            return None
        return {names[layers[name].base_layer]: lora for name, lora in loras.items()}

    def weights_file(self) -> Path:
        try:
            return Path(cached_file(self.name, _WEIGHTS_FILE))
        except (OSError, TypeError):
            raise self.refusal(f"it has no {_WEIGHTS_FILE}") from None
