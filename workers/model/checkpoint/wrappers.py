"""Splits a multimodal wrapper into its language model and its towers.

Its towers are all that it has besides the text decoder and the head. Without either part the wrapper keeps
its class, and so its own code and its names for the weights.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

_PLACEHOLDER_SETTING = re.compile(r"(image|video|audio)_token_(id|index)")


class MissingTower(nn.Module):
    """Stands in for a dropped tower. It raises, so a model that runs text through a tower is refused."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *_: Any, **__: Any) -> Any:
        raise ValueError(f"it passes text through {self.name}, which is no part of its language model")


def wrapper_class(config: Any) -> Any:
    """Return the class of a checkpoint that wraps a causal language model, or None for any other."""
    if config.get_text_config() is config or config.is_encoder_decoder:
        return None
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    wrapper = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), None)
    saved_without_wrapper = causal and causal is not wrapper and config.architectures == [causal.__name__]
    return None if saved_without_wrapper else wrapper


def is_wrapper(model: Any) -> bool:
    """Whether a module is a multimodal wrapper, with or without its towers."""
    config = getattr(model, "config", None)
    wrapper = wrapper_class(config) if isinstance(config, transformers.PreTrainedConfig) else None
    return wrapper is not None and isinstance(model, wrapper)


def keep_language_model(model: Any) -> None:
    """Drop a wrapper's towers and its loose parameters, such as a separator, before or after it is read."""
    model.tower_names = tower_names(model)
    model.tower_shapes = tower_shapes(model)
    for name, part in list(_tower_parts(model)):
        if isinstance(part, nn.Module):
            model.set_submodule(name, MissingTower(name))
        else:
            path, _, attribute = name.rpartition(".")
            owner = model.get_submodule(path)
            delattr(owner, attribute)
            owner.register_buffer(attribute, part.detach(), persistent=False)  # loading may initialise it


def keep_towers(model: Any) -> None:
    """Drop the weights of a wrapper's text decoder and head."""
    model.tower_names = tower_names(model)
    model.set_output_embeddings(nn.Identity())
    for name, child in model.get_decoder().named_children():
        if child.state_dict():
            model.get_decoder().set_submodule(name, nn.Identity())


def attach_towers(model: Any, towers: Any) -> None:
    """Give a wrapper that has dropped its towers those of another instance."""
    for name in tower_names(model):
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, getattr(towers.get_submodule(path), attribute))


def has_towers(model: nn.Module) -> bool:
    """Whether a wrapper holds its towers."""
    return not any(isinstance(module, MissingTower) for module in model.modules())


def tower_shapes(model: Any) -> list[tuple[list[str], list[int]]]:
    """Return the `shapes` of a wrapper's towers, also once they are dropped. Another model has none."""
    if not is_wrapper(model):
        return []
    return getattr(model, "tower_shapes", None) or shapes(tower_weights(model))


def shapes(state: Mapping[str, Tensor]) -> list[tuple[list[str], list[int]]]:
    """Return each weight's names and shape. A tied weight has several names."""
    names_by_tensor = defaultdict(list)
    for name, tensor in state.items():
        names_by_tensor[id(tensor)].append(name)
    return [(names, list(state[names[0]].shape)) for names in names_by_tensor.values()]


def tower_weights(model: Any) -> dict[str, Tensor]:
    """Return the part of a wrapper's state dict that belongs to its towers."""
    prefixes = tuple(f"{name}." for name in tower_names(model))
    state = model.state_dict(keep_vars=True)
    return {name: weight for name, weight in state.items() if f"{name}.".startswith(prefixes)}


def replace_placeholders(model: Any) -> None:
    """Make the text decoder read a placeholder token as its wrapper does. Gemma 4 reads one as padding."""
    valid_ids = range(model.config.get_text_config().vocab_size)
    settings = model.config.to_dict().items()
    ids = [id for name, id in settings if _PLACEHOLDER_SETTING.fullmatch(name) and id in valid_ids]
    if not ids:
        return
    replacements = {
        id: other for id, other in zip(ids, _embedded_ids(model, ids), strict=True) if id != other
    }

    def replace(_decoder: nn.Module, args: Any, keywords: dict[str, Any]) -> Any:
        if (input_ids := keywords.get("input_ids")) is not None:
            for id, other in replacements.items():
                input_ids = input_ids.masked_fill(input_ids == id, other)
            keywords["input_ids"] = input_ids
        return args, keywords

    if replacements:
        model.get_decoder().register_forward_pre_hook(replace, with_kwargs=True)


def _embedded_ids(model: Any, ids: list[int]) -> list[int]:
    """Start a forward pass, and return the ids that reach the embedding."""

    class Reached(Exception):
        pass

    def stop(_embedding: nn.Module, args: tuple[Tensor, ...]) -> None:
        raise Reached(args[0].flatten().tolist())

    with model.get_input_embeddings().register_forward_pre_hook(stop), torch.no_grad():
        try:
            model.forward(input_ids=torch.tensor([ids]), use_cache=False)  # without FSDP's hooks
        except Reached as reached:
            return list(reached.args[0])
    return ids


def tower_names(model: Any) -> list[str]:
    """Return the names of a wrapper's towers and loose parameters."""
    return getattr(model, "tower_names", None) or [name for name, _ in _tower_parts(model)]


def stem(name: str) -> str:
    """Return what a tower weight's name in a model has in common with its name in the original files."""
    return name.removeprefix("model.").replace(".vision_model.", ".")


def name_of(model: nn.Module, part: nn.Module) -> str:
    """Return the name of a model's submodule."""
    return next(name for name, module in model.named_modules() if module is part)


def other_namings(model: Any) -> dict[str, str | None]:
    """Map the prefixes that a wrapper's weights have elsewhere to its own, and its towers' to None.

    They are named in one way in the wrapper, in another in its text model, and in a third in older files.
    """
    if not is_wrapper(model):
        return {}
    decoder = name_of(model, model.get_decoder())
    head = name_of(model, model.get_output_embeddings())
    prefixes: dict[str, str | None] = {
        **dict.fromkeys(["model", "language_model.model", decoder], decoder),
        **dict.fromkeys(["lm_head", "language_model.lm_head", head], head),
    }
    for name in tower_names(model):
        prefixes[name] = prefixes[name.removeprefix("model.")] = None
    return prefixes


def _tower_parts(model: Any) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
    """Yield the outermost modules and parameters that lie outside the text decoder and the head."""
    kept = {model.get_decoder(), model.get_output_embeddings()}

    def walk(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
        if module in kept:
            return
        yield from ((prefix + name, weight) for name, weight in module.named_parameters(recurse=False))
        for name, child in module.named_children():
            if kept.intersection(child.modules()):
                yield from walk(child, f"{prefix}{name}.")
            elif isinstance(child, MissingTower) or child.state_dict():
                yield prefix + name, child

    return walk(model, "")
