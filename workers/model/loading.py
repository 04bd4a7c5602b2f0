"""Reads a range of layers from an ordinary checkpoint, and spreads them over devices."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pipeline.protocol.errors import InvalidRequest, ModelRefused
from workers.model.architecture import one_line, refusal

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Leave(Exception):
    """Carries the hidden states out of the model's own loop, at the end of the range."""


class Foreign(nn.Module):
    """Stands for a layer that another process holds. Before the range, it answers with `received`."""

    def __init__(self, layer: nn.Module, after: bool) -> None:
        super().__init__()
        vars(self).update((name, value) for name, value in vars(layer).items() if type(value) in (str, int))
        self.after = after
        self.received: Tensor | None = None

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        if self.after:
            raise Leave(hidden_states)
        return hidden_states if self.received is None else self.received

    __call__ = forward


def choose_devices(names: str | None) -> list[torch.device]:
    devices = []
    for name in (names or ("cuda" if torch.cuda.is_available() else "cpu")).split(","):
        try:
            devices.append(torch.zeros(1, device=name.strip()).device)
        except Exception as error:
            raise InvalidRequest(f"cannot use the device {name!r}: {one_line(error)}") from None
    return devices


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    return named_dtype(name or ("bfloat16" if device.type == "cuda" else "float32"))


def named_dtype(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise InvalidRequest(f"dtype {name!r}: use one of {', '.join(DTYPES)}")
    return DTYPES[name]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def quiet() -> None:
    """No bars for reading and writing weights. The hub's bars for downloads stay."""
    transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))


def layer_list(model: Any) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise refusal(model.config, "its layers are not one list")


def load(config: Any, dtype: torch.dtype, layers: range) -> Any:
    """Only `layers`, with the embedding if they are the first, and the head if they are the last."""
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelRefused(f"{config.name_or_path} ({config.model_type}) is not a causal language model")
    quiet()
    kind = transformers.AutoModelForCausalLM
    if len(layers) < config.get_text_config().num_hidden_layers:
        kind = _pruned(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], layers)
    try:
        model, report = kind.from_pretrained(
            config.name_or_path,
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=True,
            output_loading_info=True,
        )
    except ModelRefused:
        raise
    except Exception as error:
        raise ModelRefused(f"cannot load the model {config.name_or_path!r}: {one_line(error)}") from error
    if missing := sorted(report["missing_keys"]):
        raise ModelRefused(
            f"the checkpoint {config.name_or_path!r} lacks {len(missing)} weights: {missing[0]}"
        )
    if layers.start > 0:
        # NaN, so that the probe catches a model whose later layers look at the embeddings.
        width, embedding = config.get_text_config().hidden_size, model.get_input_embeddings()
        embedding.forward = lambda ids: torch.full(
            (*ids.shape, width), torch.nan, dtype=dtype, device=ids.device
        )
    return model.eval().requires_grad_(False)


def _pruned(parent: Any, layers: range) -> Any:
    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        parent.__init__(self, config, *args, **kwargs)
        stack = layer_list(self)
        for number, layer in enumerate(stack):
            if number not in layers:
                stack[number] = Foreign(layer, after=number >= layers.stop)
        last, tied = layers.stop == len(stack), getattr(config, "tie_word_embeddings", False)
        if layers.start > 0 and not (last and tied):
            self.set_input_embeddings(nn.Identity())
        if not last:
            self.set_output_embeddings(nn.Identity())
            config.tie_word_embeddings, self.all_tied_weights_keys = False, {}

    # transformers finds a checkpoint's key conversions by the class's name and module.
    members = {
        "__init__": __init__,
        "__module__": parent.__module__,
        "_keys_to_ignore_on_load_unexpected": {".*"},
    }
    return type(parent.__name__, (parent,), members)


def spread(model: Any, layers: range, devices: Sequence[torch.device]) -> None:
    """Equal shares of the layers in order, and the head on the last device unless it is the embedding."""
    stack, head = layer_list(model), model.get_output_embeddings()
    places = {stack[number]: devices[i * len(devices) // len(layers)] for i, number in enumerate(layers)}
    tied = getattr(head, "weight", None) is getattr(model.get_input_embeddings(), "weight", None)
    places[head] = devices[0 if tied else -1]

    def place(module: nn.Module) -> None:
        if module in places:
            module.to(places[module])
            return
        module._apply(lambda tensor: tensor.to(devices[0]), recurse=False)
        for child in module.children():
            place(child)

    place(model)
    if len(devices) > 1:
        for module, device in places.items():
            module.register_forward_pre_hook(partial(_arrive, device), with_kwargs=True)
        stack[layers[-1]].register_forward_hook(lambda _, __, output: _move(devices[0], output))


def _move(device: torch.device, values: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), values)


def _arrive(device: torch.device, _: nn.Module, args: Any, kwargs: Any) -> Any:
    return _move(device, (args, kwargs))
