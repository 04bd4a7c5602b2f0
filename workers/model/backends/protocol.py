"""What every backend offers. Code above this package never asks which backend it has."""

from collections.abc import Set
from typing import Protocol

from torch import Tensor

from workers.model.backends.hardware import Hardware
from workers.model.cache import KVCache, KVCacheSpec, LayerCache
from workers.model.decoder import Inputs
from workers.model.forward_batch import ForwardBatch
from workers.model.step import SamplingBatch


class Unsupported(Exception):
    """A backend, or one of its kernels, does not cover this model."""


class Backend(Protocol):
    """One way to run a `Decoder`'s layers. A backend is built for one decoder."""

    name: str
    slow_path: str | None  # why faster code is not in use
    hardware: Hardware
    block_size: int  # the tokens in one block of the KV cache

    @property
    def batch_invariant(self) -> bool:
        """Whether a token's logits have the same bits in any batch."""

    @property
    def runs_on_any_thread(self) -> bool:
        """Whether `forward` keeps the thread count that it was built with, whichever thread calls it."""

    def allocate(self, spec: KVCacheSpec, num_blocks: int) -> LayerCache:
        """Allocate one layer's part of the KV cache, in the layout that this backend reads."""

    def forward(self, batch: ForwardBatch, inputs: Inputs, kv_cache: KVCache) -> Tensor:
        """Run the layers, add the step's keys and values to the cache, and return the hidden states."""

    def sample_logits(self, logits: Tensor, batch: SamplingBatch, num_top: int) -> Tensor:
        """Sample or score one token for each row, as `plain_sampler.sample_logits` does."""

    def refresh_weights(self, changed: Set[int]) -> None:
        """Rebuild any copies of the weights whose `id`s are given, and of their layers' adapters."""

    def fall_back(self, failure: str) -> bool:
        """After a failed check, take a slower path of its own. Returns False if it has none."""

    def close(self) -> None:
        """Undo any change to the decoder's modules, so that another backend can take over."""
