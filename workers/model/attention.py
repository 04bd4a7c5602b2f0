"""The attention function that transformers calls, which hands each layer's attention to a backend."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn

from workers.model.cache import KVCacheSpec

IMPLEMENTATION = "rollstream"
_HARMLESS_KEYWORDS = {
    "position_ids",
    "use_cache",
    "cache_position",
    "output_attentions",
    "output_router_logits",
}


class AttentionLayer(NamedTuple):
    """How one layer attends."""

    layer_index: int  # counts a pass's calls from the range's first layer, so each has a cache of its own
    num_heads: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


# Takes the query, key and value, and returns the output. All are `[tokens, heads, head_size]`.
Attend = Callable[[AttentionLayer, Tensor, Tensor, Tensor], Tensor]


class AttentionContext:
    """What the pass that is running wants of a decoder's attention.

    The decoder's modules hold it, since some models pass no keyword on to their attention.
    """

    def __init__(self, layers: Mapping[int, nn.Module], windows: Sequence[int | None]) -> None:
        self.windows = windows
        self._first_layer = min(layers)
        self._layer_of = {module: index for index, layer in layers.items() for module in layer.modules()}
        for module in self._layer_of:
            vars(module)["attention_context"] = self

    def begin_pass(self, attend: Attend, *, validate: bool) -> None:
        """Start a pass with `attend`. `validate` refuses arguments that no backend would honour."""
        self.attend = attend
        self.validate = validate
        self.called_layers: list[int] = []

    def record_call(self, module: nn.Module) -> tuple[int, int | None]:
        """Note that a module attends. Returns the index of its KV cache, and its window."""
        layer = self._layer_of[module]
        self.called_layers.append(layer)
        return self._first_layer + len(self.called_layers) - 1, self.windows[layer]


class AttentionRecorder:
    """An `Attend` that computes nothing, and notes how each layer attends and what it must keep."""

    def __init__(self) -> None:
        self.layers: dict[int, AttentionLayer] = {}
        self.cache_specs: dict[int, KVCacheSpec] = {}

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.layers[layer.layer_index] = layer
        self.cache_specs[layer.layer_index] = KVCacheSpec(
            num_kv_heads=key.shape[1],
            head_size=key.shape[2],
            value_head_size=value.shape[2],
            dtype=key.dtype,
            device=key.device,
        )
        return query.new_zeros(*query.shape[:2], value.shape[2])


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    dropout: float = 0.0,
    **others: Any,
) -> tuple[Tensor, None]:
    """Adapt transformers' call, with `[1, heads, tokens, head_size]` tensors, to an `Attend`."""
    context: AttentionContext = module.attention_context
    layer_index, window = context.record_call(module)
    layer = AttentionLayer(
        layer_index=layer_index,
        num_heads=query.shape[1],
        scale=scaling or query.shape[-1] ** -0.5,
        window=window,
        softcap=softcap,
        sinks=s_aux,
    )
    if context.validate:
        given = [name for name, argument in others.items() if argument is not None]
        unknown = [name for name in given if name not in _HARMLESS_KEYWORDS]
        if unknown or attention_mask is not None or (sliding_window or layer.window) != layer.window:
            raise ValueError(f"its attention takes {', '.join(unknown) or 'a mask of its own'}")
    query, key, value = (part[0].transpose(0, 1).contiguous() for part in (query, key, value))
    return context.attend(layer, query, key, value)[None], None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
