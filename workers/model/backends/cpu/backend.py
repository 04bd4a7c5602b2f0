"""The CPU backend, which runs a model on the C kernels."""

from collections.abc import Set
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from workers.model.backends.cpu import layers, sampler
from workers.model.backends.cpu.attention import CpuAttention
from workers.model.backends.cpu.delta_net import DeltaNet
from workers.model.backends.cpu.fused import FusedDecoder
from workers.model.backends.cpu.kernels import Kernels, keep_freed_memory, return_freed_memory
from workers.model.backends.cpu.packed_weight import pack_weights, unpack_weights
from workers.model.backends.plain import PlainBackend
from workers.model.backends.protocol import Unsupported
from workers.model.cache import KVCache
from workers.model.decoder import Decoder, Inputs
from workers.model.forward_batch import ForwardBatch
from workers.model.recurrent import RecurrentLayer
from workers.model.step import SamplingBatch


class CpuBackend(PlainBackend):
    """Runs as much of the model on the C kernels as they cover.

    Layers whose parts `fused.py` knows run as one call. Other models keep their own loop, in which the linear
    layers, the experts, the norms and the attention each use a kernel if there is one for them.
    """

    name = "cpu"

    def __init__(self, decoder: Decoder, kernels: Kernels) -> None:
        self._kernels = kernels
        self._fused: FusedDecoder | None = None
        self._delta_nets: dict[RecurrentLayer, DeltaNet] = {}
        pack_weights(decoder.module, kernels)
        self._threads = threads = torch.get_num_threads()
        attention = CpuAttention(kernels, threads)
        if decoder.all_layers_satisfy(attention.supports):
            super().__init__(decoder, attention)
            try:
                self._fused = FusedDecoder(decoder, kernels, threads)
            except Unsupported:
                self.unfuse("its layers cannot be fused")
        else:
            super().__init__(decoder)
            self.slow_path = "the attention kernel does not cover this model, so attention is plain torch"
        self._install_kernels()
        return_freed_memory()
        keep_freed_memory()

    @property
    def batch_invariant(self) -> bool:
        return self._fused is not None

    @property
    def runs_on_any_thread(self) -> bool:
        return self._fused is not None

    def forward(self, batch: ForwardBatch, inputs: Inputs, kv_cache: KVCache) -> Tensor:
        if self._fused:
            return self._fused.forward(batch, inputs, kv_cache)
        return super().forward(batch, inputs, kv_cache)

    def _recur(
        self,
        batch: ForwardBatch,
        kv_cache: KVCache,
        layer: RecurrentLayer,
        hidden: Tensor,
        keywords: dict[str, Any],
    ) -> Tensor:
        if net := self._delta_nets.get(layer):
            return net(batch, kv_cache.states, hidden, self._threads)
        return super()._recur(batch, kv_cache, layer, hidden, keywords)

    def sample_logits(self, logits: Tensor, batch: SamplingBatch, num_top: int) -> Tensor:
        return sampler.sample_logits(self._kernels, logits, batch, num_top)

    def refresh_weights(self, changed: Set[int]) -> None:
        """Follow changed biases, norms and adapters. Layers that no longer fuse run in the model's loop."""
        try:
            if self._fused:
                self._fused.refresh_weights(changed)
        except Unsupported:
            self.unfuse("since a weight update, its layers cannot be fused")
        self._install_kernels(changed)

    def fall_back(self, failure: str) -> bool:
        if not self._fused:
            return False
        self.unfuse(f"its fused layers failed their check ({failure})")
        return True

    def unfuse(self, reason: str) -> None:
        """Run the model's own loop from now on."""
        self._fused = None
        self.slow_path = f"{reason}, so the model's own code runs between the kernels"

    def close(self) -> None:
        self._fused = None
        self._delta_nets = {}
        for module in self._decoder.module.modules():
            layers.remove_kernel(module)
        unpack_weights(self._decoder.module)

    def _install_kernels(self, changed: Set[int] | None = None) -> None:
        model = self._decoder.module
        layers.install_kernels(model, self._kernels, changed=changed, head=model.get_output_embeddings())
        for layer in self._decoder.recurrent_states:
            if changed is None or layers.has_any_weight(layer.module, changed):
                with suppress(Unsupported):
                    self._delta_nets[layer] = DeltaNet(self._kernels, layer.module)
