"""The paged KV cache, and how a memory budget is divided between it and a hybrid's state slots."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.protocol.errors import InvalidRequest
from workers.model.backends.hardware import hardware_of
from workers.model.recurrent import State, StateCache

_MAX_TOKENS = 1 << 24
_MAX_SLOTS = 4096
_MIN_SLOTS = 2  # one for a sequence, and one for the saved state that it starts from
_STATE_SHARE = 0.25  # of the budget. Long samples need far more for their keys and values.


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

    `states` has one sequence's state in each recurrent layer, and `late_bytes` the weights loaded later.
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
