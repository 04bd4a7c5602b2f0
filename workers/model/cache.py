"""The paged KV cache, the state slots of a hybrid's recurrent layers, and their sizes.

A recurrent layer's module, its mixer, is a gated delta net, a short convolution or a Mamba block. It keeps a
state of a fixed size for each sequence, where attention keeps keys and values for each token.
"""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import Cache, LinearAttentionLayer

from pipeline.protocol.errors import InvalidRequest
from workers.model import internals
from workers.model.backends.hardware import hardware_of
from workers.model.forward_batch import ForwardBatch, to_device
from workers.model.step import Chunk

_NO_LIMIT = (0.0, math.inf)

_MAX_TOKENS = 1 << 24
_MAX_SLOTS = 4096
_MIN_SLOTS = 2  # one for a sequence, and one for the saved state that it starts from
_STATE_SHARE = 0.25  # of the budget. Long samples need far more for their keys and values.


class State(NamedTuple):
    """A mixer's state for several sequences, batch first. The keys number a layer's states of each kind."""

    conv: dict[int, Tensor]
    recurrent: dict[int, Tensor]

    def map(self, function: Callable[[Tensor], Tensor]) -> "State":
        return State(*({index: function(tensor) for index, tensor in kind.items()} for kind in self))

    def tensors(self) -> list[Tensor]:
        return [*self.conv.values(), *self.recurrent.values()]


class _CacheLayer(LinearAttentionLayer):  # type: ignore[misc]
    """Keeps a mixer's new recurrent state itself, where transformers would copy it over the old one."""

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


class Mixer:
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
        layer = _CacheLayer(number_of_states=self._num_states)
        if state:
            _resume(layer, state)
        cache = Cache(layers=[layer] * (self._layer_index + 1))
        with _Float32Convolutions() if hidden.is_cpu and hidden.itemsize == 2 else nullcontext():
            output = self._forward(hidden, cache=cache, **keywords)
        return output, State(_filled(layer.conv_states), _filled(layer.recurrent_states))


# Takes a mixer, a step's packed input `[1, tokens, hidden_size]` and the call's other keywords.
Mix = Callable[[Mixer, Tensor, dict[str, Any]], Tensor]


class MixerRecorder:
    """A `Mix` for one new sequence, which notes the state that each mixer keeps."""

    def __init__(self) -> None:
        self.states: dict[Mixer, State] = {}

    def __call__(self, mixer: Mixer, hidden: Tensor, keywords: dict[str, Any]) -> Tensor:
        if mixer in self.states:
            raise ValueError("one of its recurrent layers runs twice in a pass")
        output, self.states[mixer] = mixer(hidden, None, keywords)
        return output


def is_mixer(module: nn.Module) -> bool:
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
    """Chunks of one size, which go through a mixer as one batch."""

    rows: Tensor  # `[chunks, size]`, in the packed input
    read_slots: Tensor
    write_slots: Tensor


class StateCache:
    """The state slots, each with one sequence's state in every mixer. All are allocated before any step.

    `examples` has the state that each mixer keeps for one sequence.
    """

    def __init__(self, examples: Mapping[Mixer, State], num_slots: int) -> None:
        self.num_slots = num_slots
        self._zero_slot = num_slots  # the state of a new sequence, which is never written
        self._slots = {mixer.module: state.map(self._allocate) for mixer, state in examples.items()}
        self._largest_state = max(map(_state_bytes, examples.values()), default=0)

    def slots_of(self, module: nn.Module) -> State:
        return self._slots[module]

    def read_slot(self, chunk: Chunk) -> int:
        """Return the slot that has the state before a chunk."""
        if chunk.start == 0:
            return self._zero_slot
        return chunk.state_slot if chunk.state_from is None else chunk.state_from

    def mix(self, batch: ForwardBatch, mixer: Mixer, hidden: Tensor, keywords: dict[str, Any]) -> Tensor:
        """Run one mixer on a step's packed tokens, each chunk from its own state. Stores the new states."""
        device = hidden.device
        slots = self.slots_of(mixer.module)
        output = None
        for run in batch.cached(("mixer_runs", device), lambda: list(self._runs(batch, device))):
            state = slots.map(partial(torch.index_select, dim=0, index=run.read_slots))
            mixed, state = mixer(hidden[0, run.rows], state, keywords)
            for stored, new in zip(slots.tensors(), state.tensors(), strict=True):
                stored.index_copy_(0, run.write_slots, new)
            if output is None:
                output = mixed.new_empty(*hidden.shape[:2], mixed.shape[-1])
            output[0, run.rows] = mixed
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


class KVCacheSpec(NamedTuple):
    """What an attention layer keeps for each token."""

    num_kv_heads: int
    head_size: int
    value_head_size: int
    dtype: torch.dtype
    device: torch.device

    @property
    def bytes_per_token(self) -> int:
        return self.num_kv_heads * (self.head_size + self.value_head_size) * self.dtype.itemsize


class LayerCache(NamedTuple):
    """One layer's keys and values, each `[num_blocks, block_size, num_kv_heads, head_size]`.

    The backend that allocates them chooses the order of the values in memory.
    """

    keys: Tensor
    values: Tensor


class KVCache:
    """The keys and values of all attention layers, by layer index, and a hybrid's state slots.

    All of it is allocated before any step.
    """

    def __init__(
        self,
        specs: Mapping[int, KVCacheSpec],
        num_blocks: int,
        allocate: Callable[[KVCacheSpec, int], LayerCache],
        states: StateCache,
    ) -> None:
        self.states = states
        self.num_blocks = num_blocks
        self.layers = {index: allocate(spec, num_blocks) for index, spec in specs.items()}


class CacheSize(NamedTuple):
    num_blocks: int
    num_state_slots: int


def size_cache(
    specs: Iterable[KVCacheSpec],
    states: Iterable[State],
    block_size: int,
    *,
    gib: float | None,
    share: float,
    late_bytes: Counter[torch.device],
) -> CacheSize:
    """Divide `gib` on each device or, without it, a share of its spare memory.

    `states` has what each mixer keeps for one sequence, and `late_bytes` the weights that load later.
    """
    bytes_per_token: Counter[torch.device] = Counter()
    for spec in specs:
        bytes_per_token[spec.device] += spec.bytes_per_token
    bytes_per_slot: Counter[torch.device] = Counter()
    for tensor in (tensor for state in states for tensor in state.tensors()):
        bytes_per_slot[tensor.device] += tensor.nbytes
    budgets = {
        device: share * hardware_of(device).spare_bytes(device, late_bytes[device])
        if gib is None
        else gib * 2**30
        for device in bytes_per_token | bytes_per_slot
    }

    num_slots = 0
    if bytes_per_slot:
        num_fitting = _count_fitting(budgets, bytes_per_slot) - 1  # one more slot holds zeros
        if num_fitting < _MIN_SLOTS:
            raise InvalidRequest("the KV budget does not hold the model's recurrent state; raise --cache-gib")
        state_share = _STATE_SHARE if bytes_per_token else 1
        num_slots = min(max(int(state_share * num_fitting), _MIN_SLOTS), _MAX_SLOTS)
        for device, size in bytes_per_slot.items():
            budgets[device] -= (num_slots + 1) * size

    num_tokens = _count_fitting(budgets, bytes_per_token)
    if num_tokens < 2 * block_size:
        raise InvalidRequest(f"the KV budget holds only {num_tokens} tokens; raise --cache-gib")
    return CacheSize(min(num_tokens, _MAX_TOKENS) // block_size, num_slots)


def _count_fitting(budgets: dict[torch.device, float], sizes: Counter[torch.device]) -> int:
    return int(min((budgets[device] / size for device, size in sizes.items()), default=_MAX_TOKENS))
