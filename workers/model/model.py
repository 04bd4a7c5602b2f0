"""The forward pass and the logits of a loaded model. `builder.build_model` makes one."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workers.model import lora
from workers.model.backends.protocol import Backend
from workers.model.cache import KVCache
from workers.model.decoder import Decoder, Inputs
from workers.model.forward_batch import ForwardBatch
from workers.model.recurrent import StateCache

_TILE_VALUES = 1 << 19  # of the weight, converted to float32 at once; they stay in the processor's cache

_MIN_LOGIT_ROWS = 48


class Head:
    """Runs a model while its base model only returns the given hidden states. Engines and trainers use it."""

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


def float32_logits(model: Any, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Return a reusable context in which a model's head gives float32."""
    if dtype == torch.float32:
        return nullcontext()
    return _Float32Output(model.get_output_embeddings() or model.get_input_embeddings())


class _Float32Output(TorchFunctionMode):
    """Makes the product with a module's weight give float32, so that any later scale or cap works in that."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module  # not its weight, which a backend may replace

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.linear and len(args) > 1 and args[1] is self._module.weight:
            func = float32_linear
        return func(*args, **(kwargs or {}))


def float32_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a linear layer in half precision without rounding its sums, or copying its whole weight."""
    rows = hidden.reshape(-1, hidden.shape[-1])
    if weight.is_cuda:
        output = torch.mm(rows, weight.T, out_dtype=torch.float32)
    else:  # only CUDA has a product with a wider output
        rows = rows.float()
        tiles = weight.split(max(1, _TILE_VALUES // weight.shape[1]))
        output = torch.cat([rows @ tile.float().T for tile in tiles], dim=1)
    if bias is not None:
        output += bias
    return output.view(*hidden.shape[:-1], len(weight))


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Apply a linear layer with torch's own products. `out_dtype` may be float32."""
    widens = out_dtype not in (None, weight.dtype)
    return (float32_linear if widens else nn.functional.linear)(x, weight, bias)


@torch.inference_mode()
def update_module(module: nn.Module, weights: dict[str, Tensor], adapter: lora.Adapter | None) -> set[int]:
    """Replace the adapter, and copy new weights in place, so that tied weights stay tied.

    Returns the `id`s of the weights that changed, or whose adapter did.
    """
    adapted = lora.install(module, adapter or {}, linear)  # first, since it may refuse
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
