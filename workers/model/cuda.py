"""The fast path for half precision on CUDA: torch's variable-length flash attention, on pages in place."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from workers.model.attention import Attention, Layer, Unsupported, upload


class CudaAttention(Attention):
    page_size = 256  # flash attention takes multiples of 256

    def read(self, layer: Layer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if layer.softcap is not None or layer.sinks is not None or keys.shape != values.shape:
            raise Unsupported
        starts, key_starts, lengths, table, most_queries, most_keys = self.once(
            query.device, lambda: self._plan(query.device)
        )
        out = varlen.varlen_attn(
            query,
            keys,
            values,
            starts,
            key_starts,
            most_queries,
            most_keys,
            scale=layer.scale,
            window_size=(layer.window - 1 if layer.window else -1, 0),
            enable_gqa=query.shape[1] != keys.shape[2],
            seqused_k=lengths,
            block_table=table,
            num_splits=1,  # so that a sequence's result does not depend on its batch mates
        )
        assert isinstance(out, Tensor)
        return out

    def _plan(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int]:
        lengths = [chunk.end for chunk in self.chunks]
        return (
            upload(self.first_rows, device, np.int32),
            upload(np.cumsum([0, *lengths]), device, np.int32),
            upload(lengths, device, np.int32),
            upload(self.table, device, np.int32),
            max(chunk.size for chunk in self.chunks),
            max(lengths),
        )
