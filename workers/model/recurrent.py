"""A hybrid's recurrent layers, and the slots that hold their states.

A recurrent layer is a gated delta net, a short convolution or a Mamba block. It keeps a state of a fixed size
for each sequence, where attention keeps keys and values for each token.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import Cache, LinearAttentionLayer

from workers.model import internals
from workers.model.backends.hardware import hardware_of
from workers.model.forward_batch import ForwardBatch, to_device
from workers.model.step import Chunk

_NO_LIMIT = (0.0, math.inf)


class State(NamedTuple):
    """A layer's convolution and recurrent states, batch first. A key is a state's index in the layer."""

    conv: dict[int, Tensor]
    recurrent: dict[int, Tensor]

    def map(self, function: Callable[[Tensor], Tensor]) -> "State":
        return State(*({index: function(tensor) for index, tensor in kind.items()} for kind in self))

    def tensors(self) -> list[Tensor]:
        return [*self.conv.values(), *self.recurrent.values()]


class _CacheLayer(LinearAttentionLayer):  # type: ignore[misc]
    """Keeps a layer's new recurrent state itself, where transformers would copy it over the old one."""

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Tensor:
        old = self.recurrent_states[state_idx]
        new: Tensor = recurrent_states if old is None else recurrent_states.to(old.dtype)
        self.recurrent_states[state_idx] = new
        self.is_recurrent_states_initialized[state_idx] = True
        return new


class _Float32Convolutions(TorchFunctionMode):
    """Runs convolutions in float32. In half precision, torch runs them a channel at a time on many CPUs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.conv1d:
            return func(*args, **kwargs or {})
        wide_args, wide_kwargs = internals.map_nested(Tensor, Tensor.float, (args, kwargs or {}))
        return func(*wide_args, **wide_kwargs).to(args[0].dtype)


class RecurrentLayer:
    """A module's own `forward`, as a function from a state and tokens to the output and the next state."""

    def __init__(self, module: Any, num_states: int) -> None:
        if tuple(getattr(module, "time_step_limit", _NO_LIMIT)) != _NO_LIMIT:
            # The difference shows only on inputs that reach the limit, so the load-time check may miss it.
            raise ValueError("it limits the time step, which transformers' code for single tokens ignores")
        self.module = module
        self._forward = module.forward
        self._layer_index: int = module.layer_idx
        self._num_states = num_states

    def __call__(self, hidden: Tensor, state: State | None, keywords: dict[str, Any]) -> tuple[Tensor, State]:
        """Run `hidden`, which is `[sequences, tokens, hidden_size]`. It may change `state` in place."""
        cache_layer = _CacheLayer(number_of_states=self._num_states)
        if state:
            _resume(cache_layer, state)
        cache = Cache(layers=[cache_layer] * (self._layer_index + 1))
        with _Float32Convolutions() if hidden.is_cpu and hidden.itemsize == 2 else nullcontext():
            output = self._forward(hidden, cache=cache, **keywords)
        return output, State(_filled(cache_layer.conv_states), _filled(cache_layer.recurrent_states))


# Takes a layer, a step's packed input `[1, tokens, hidden_size]` and the call's other keywords.
Recur = Callable[[RecurrentLayer, Tensor, dict[str, Any]], Tensor]


class StateRecorder:
    """A `Recur` for one new sequence, which notes the state that each layer keeps."""

    def __init__(self) -> None:
        self.states: dict[RecurrentLayer, State] = {}

    def __call__(self, layer: RecurrentLayer, hidden: Tensor, keywords: dict[str, Any]) -> Tensor:
        if layer in self.states:
            raise ValueError("one of its recurrent layers runs twice in a pass")
        output, self.states[layer] = layer(hidden, None, keywords)
        return output


def is_recurrent(module: nn.Module) -> bool:
    """Whether a module has a causal convolution, and keeps a state for it in transformers' cache."""
    return (
        hasattr(module, "layer_idx")
        and any(isinstance(child, nn.Conv1d) for child in module.children())
        and list(inspect.signature(module.forward).parameters)[1:2] == ["cache"]
    )


def _resume(layer: Any, state: State) -> None:
    """Make an empty cache layer hold these very tensors. `lazy_initialization` would allocate them again."""
    for index, tensor in state.conv.items():
        layer.conv_states[index] = tensor
        layer.conv_kernel_size[index] = tensor.shape[-1]
        layer.is_conv_states_initialized[index] = True
        layer.has_previous_state[index] = True
    for index, tensor in state.recurrent.items():
        layer.recurrent_states[index] = tensor
        layer.is_recurrent_states_initialized[index] = True


def _filled(states: dict[int, Tensor | None]) -> dict[int, Tensor]:
    return {index: tensor for index, tensor in states.items() if tensor is not None}


class _Run(NamedTuple):
    """Chunks of one size, which go through a layer as one batch."""

    rows: Tensor  # `[chunks, size]`, in the packed input
    read_slots: Tensor
    write_slots: Tensor


class StateCache:
    """The state slots, each with one sequence's state in every layer. All are allocated before any step.

    `examples` has the state that each layer keeps for one sequence.
    """

    def __init__(self, examples: Mapping[RecurrentLayer, State], num_slots: int) -> None:
        self.num_slots = num_slots
        self._zero_slot = num_slots  # the state of a new sequence, which is never written
        self._slots = {layer.module: state.map(self._allocate) for layer, state in examples.items()}
        self._largest_state = max(map(_state_bytes, examples.values()), default=0)

    def slots_of(self, module: nn.Module) -> State:
        return self._slots[module]

    def read_slot(self, chunk: Chunk) -> int:
        """Return the slot that has the state before a chunk."""
        if chunk.start == 0:
            return self._zero_slot
        return chunk.state_slot if chunk.state_from is None else chunk.state_from

    def run(
        self, batch: ForwardBatch, layer: RecurrentLayer, hidden: Tensor, keywords: dict[str, Any]
    ) -> Tensor:
        """Run one layer on a step's packed tokens, each chunk from its own state. Stores the new states."""
        device = hidden.device
        slots = self.slots_of(layer.module)
        output = None
        for run in batch.cached(("recurrent_runs", device), lambda: list(self._runs(batch, device))):
            state = slots.map(partial(torch.index_select, dim=0, index=run.read_slots))
            result, state = layer(hidden[0, run.rows], state, keywords)
            for stored, new in zip(slots.tensors(), state.tensors(), strict=True):
                stored.index_copy_(0, run.write_slots, new)
            if output is None:
                output = result.new_empty(*hidden.shape[:2], result.shape[-1])
            output[0, run.rows] = result
        for chunk in batch.cached("saving_chunks", lambda: _saving_chunks(batch)):
            for stored in slots.tensors():
                stored[chunk.save_state_to] = stored[chunk.state_slot]
        assert output is not None, "a step has a chunk"
        return output

    def _allocate(self, example: Tensor) -> Tensor:
        slots = example.new_empty(self.num_slots + 1, *example.shape[1:])
        slots[self._zero_slot] = 0
        return slots

    def _runs(self, batch: ForwardBatch, device: torch.device) -> Iterator[_Run]:
        """Batch the chunks of equal size. Padding would enter the state, so the others run alone."""
        by_size: dict[int, list[tuple[int, Chunk]]] = {}
        for first_row, chunk in zip(batch.cu_seqlens_q, batch.chunks, strict=False):
            by_size.setdefault(chunk.size, []).append((first_row, chunk))
        max_chunks = max(1, hardware_of(device).state_bytes // self._largest_state)
        for size, chunks in by_size.items():
            for first in range(0, len(chunks), max_chunks):
                run = chunks[first : first + max_chunks]
                yield _Run(
                    rows=to_device([range(row, row + size) for row, _ in run], device),
                    read_slots=to_device([self.read_slot(chunk) for _, chunk in run], device),
                    write_slots=to_device([chunk.state_slot for _, chunk in run], device),
                )


def _saving_chunks(batch: ForwardBatch) -> list[Chunk]:
    return [chunk for chunk in batch.chunks if chunk.save_state_to is not None]


def _state_bytes(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.tensors())
