"""The forward pass and the logits of a loaded model. `builder.build_model` makes one."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from workers.model import lora
from workers.model.backends.protocol import Backend
from workers.model.cache import KVCache
from workers.model.decoder import Decoder, Inputs
from workers.model.forward_batch import ForwardBatch
from workers.model.linear import float32_logits
from workers.model.recurrent import StateCache

_MIN_LOGIT_ROWS = 48


class Head:
    """Runs a model while its base model only returns the given hidden states."""

    def __init__(self, model: Any, output_type: type, dtype: torch.dtype) -> None:
        """`output_type` is the type of the base model's own output, and `dtype` is that of the weights."""
        self._model = model
        self._base_model = model.get_decoder()
        self._output_type = output_type
        self._float32_logits = float32_logits(model, dtype)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Return float32 logits, with a row for each row of `hidden`."""
        output = self._output_type(last_hidden_state=hidden[None])
        unused_ids = hidden.new_zeros(1, len(hidden), dtype=torch.long)
        with replace_forward(self._base_model, lambda *_, **__: output), self._float32_logits:
            return self._model(input_ids=unused_ids, use_cache=False).logits[0].float()


@contextmanager
def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Make `module` run `forward` in place of its own, inside the block."""
    before = vars(module).get("forward")  # tensor parallelism sets one
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if before:
            module.forward = before


@torch.inference_mode()
def update_module(module: nn.Module, weights: dict[str, Tensor], adapter: lora.Adapter | None) -> set[int]:
    """Replace the adapter, and copy new weights in place, so that tied weights stay tied.

    Returns the `id`s of the weights that changed, or whose adapter did.
    """
    adapted = lora.install(module, adapter or {})  # first, since it may refuse
    state = module.state_dict(keep_vars=True)
    for name, weight in weights.items():
        state[name].copy_(weight)
    return {*map(id, adapted), *(id(state[name]) for name in weights)}


class Model:
    """A range of a model's layers on a backend, with its KV cache and state slots."""

    def __init__(
        self, decoder: Decoder, head: Head | None, backend: Backend, num_blocks: int, num_state_slots: int
    ) -> None:
        self.name: str = decoder.config.name_or_path
        self.config = decoder.config
        self.module = decoder.module
        self.layers = decoder.layers
        self.has_head = decoder.has_head
        self.devices = decoder.devices
        self.device = decoder.device
        self.dtype = decoder.dtype
        self.hidden_size = decoder.hidden_size
        self.vocab_size = decoder.vocab_size
        self.max_model_len = decoder.max_model_len
        self.decoder = decoder
        self.backend = backend
        self.towers = decoder.towers
        states = StateCache(decoder.recurrent_states, num_state_slots)
        self.kv_cache = KVCache(decoder.cache_specs, num_blocks, backend.allocate, states)
        self._head = head

    def forward(self, batch: ForwardBatch, inputs: Inputs) -> Tensor:
        """Run one step, and return its hidden states `[tokens, hidden_size]`."""
        return self.backend.forward(batch, inputs, self.kv_cache)

    def logits(self, hidden: Tensor) -> Iterator[Tensor]:
        """Yield float32 logits a few rows at a time, which bounds their memory."""
        assert self._head, "these layers end before the head"
        max_rows = max(_MIN_LOGIT_ROWS, self.backend.hardware.logit_bytes // (4 * self.vocab_size))
        for rows in hidden.tensor_split(math.ceil(len(hidden) / max_rows) or 1):
            yield self._head(rows)

    @torch.inference_mode()
    def update_weights(self, weights: dict[str, Tensor], adapter: lora.Adapter | None = None) -> bool:
        """Load new weights, and `adapter` in place of any other. Returns whether anything changed."""
        changed = update_module(self.module, weights, adapter)
        self.backend.refresh_weights(changed)
        return bool(changed)
