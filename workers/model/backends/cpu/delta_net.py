"""The gated delta net of Qwen3.5 and Qwen3-Next, with the kernel in `delta_net.c`.

Its reference implementation is the module's own `forward`, as `StateCache.mix` runs it.
"""

from array import array
from ctypes import Structure, addressof, c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from workers.model.backends.cpu.kernels import Kernels, fields
from workers.model.backends.cpu.layers import PackedLinear, count_rows
from workers.model.backends.protocol import Unsupported
from workers.model.forward_batch import ForwardBatch
from workers.model.recurrent import StateCache

_NUM_PARTS = 6  # of the projected input: the query, key, value, gate, beta and decay
_SEPARATE = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
_INTERLEAVED = ("in_proj_qkvz", "in_proj_ba")  # these give all of one key head's parts, and then the next's


class StateBatch(Structure):
    """A step's chunks, as the kernel takes them. One that saves no state saves it to its own slot."""

    _fields_ = (("chunks", c_void_p), *fields(c_int64, "num_chunks num_tokens num_threads"))

    def __init__(self, batch: ForwardBatch, states: StateCache, threads: int) -> None:
        self._chunks = array("q")  # kept alive for the kernel
        for first_row, chunk in zip(batch.cu_seqlens_q, batch.chunks, strict=False):
            save_slot = chunk.state_slot if chunk.save_state_to is None else chunk.save_state_to
            self._chunks.extend(
                (first_row, chunk.start, chunk.size, states.read_slot(chunk), chunk.state_slot, save_slot)
            )
        super().__init__(self._chunks.buffer_info()[0], len(batch.chunks), batch.cu_seqlens_q[-1], threads)


class DeltaNet(Structure):
    """A gated delta net, with its weights as they are now. Raises `Unsupported` for any other module.

    Only the kernel may read its state slots, since it orders their values in its own way. The convolution's
    window is `[key_heads, conv_size, channels]`, where a token has the row of its position modulo
    `conv_size`. A value head's matrix lies in strips of a few columns.
    """

    _fields_ = (
        ("in_proj", c_void_p * _NUM_PARTS),
        ("out_proj", c_void_p),
        ("parts", c_int64 * 3 * _NUM_PARTS),
        *fields(c_void_p, "conv_weight norm_weight decay_rate dt_bias windows matrices"),
        *fields(c_int64, "num_projections num_key_heads values_per_key key_size value_size"),
        *fields(c_int64, "conv_size bf16 max_rank"),
        ("epsilon", c_double),
    )

    def __init__(self, kernels: Kernels, module: Any) -> None:
        projections = _input_projections(module)
        lanes = kernels.width // 2
        if module.head_k_dim % lanes or module.head_v_dim % lanes or module.hidden_size % kernels.width:
            raise Unsupported
        self._module = module
        self._kernel = kernels.delta_net
        self._dtype = module.out_proj.weight.dtype
        self._input_dtype = kernels.format_for(self._dtype).input_dtype
        # The linear layers and the weights are kept alive for the kernel.
        self._linears = [PackedLinear(kernels, getattr(module, name)) for name in (*projections, "out_proj")]
        self._weights = [
            weight.float().contiguous()
            for weight in (
                _conv_weight(module),
                module.norm.weight,
                module.A_log.float().exp(),
                module.dt_bias,
            )
        ]
        super().__init__(
            tuple(map(addressof, self._linears[:-1])),
            addressof(self._linears[-1]),
            _locate_parts(module, interleaved=projections is _INTERLEAVED),
            *map(Tensor.data_ptr, self._weights),
            num_projections=len(projections),
            num_key_heads=module.num_k_heads,
            values_per_key=module.num_v_heads // module.num_k_heads,
            key_size=module.head_k_dim,
            value_size=module.head_v_dim,
            conv_size=module.conv_kernel_size,
            bf16=self._dtype is torch.bfloat16,
            max_rank=max(linear.rank for linear in self._linears),
            epsilon=module.norm.variance_epsilon,
        )

    def bind(self, states: StateCache) -> None:
        """Point the kernel at the module's state slots."""
        windows, matrices = states.slots_of(self._module).tensors()
        count_rows(windows, self.conv_size, self._dtype)
        count_rows(matrices, self.value_size)
        self.windows, self.matrices = windows.data_ptr(), matrices.data_ptr()

    def __call__(self, batch: ForwardBatch, states: StateCache, hidden: Tensor, threads: int) -> Tensor:
        """Do what `StateCache.mix` does."""
        self.bind(states)
        chunks = batch.cached("state_batch", lambda: StateBatch(batch, states, threads))
        x = hidden.to(self._input_dtype).contiguous()
        if count_rows(x, self._module.hidden_size, self._input_dtype) != chunks.num_tokens:
            raise ValueError("the inputs do not fit the step")
        y = torch.empty_like(x, dtype=torch.float32)
        if self._kernel(addressof(self), addressof(chunks), x.data_ptr(), y.data_ptr(), None):
            raise MemoryError
        return y.to(hidden.dtype)


def _input_projections(module: Any) -> tuple[str, ...]:
    """Name a gated delta net's input projections. Raises `Unsupported` if it has any other part."""
    parts = {name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))}
    for projections in (_SEPARATE, _INTERLEAVED):
        if parts == {*projections, "conv1d", "A_log", "dt_bias", "norm", "out_proj"}:
            activations = {getattr(part, "activation", None) for part in (module, module.norm)}
            if activations == {"silu"} and module.conv1d.bias is None:
                return projections
    raise Unsupported


def _locate_parts(module: Any, *, interleaved: bool) -> tuple[tuple[int, int, int], ...]:
    """Return each part's projection, its first column there, and its stride from one key head to the next."""
    heads = module.num_v_heads // module.num_k_heads
    key, values = module.head_k_dim, heads * module.head_v_dim
    if interleaved:
        qkvz = [(0, column, 2 * key + 2 * values) for column in (0, key, 2 * key, 2 * key + values)]
        return *qkvz, (1, 0, 2 * heads), (1, heads, 2 * heads)
    qkv = (0, 0, key), (0, module.key_dim, key), (0, 2 * module.key_dim, values)
    return *qkv, (1, 0, values), (2, 0, heads), (3, 0, heads)


def _conv_weight(module: Any) -> Tensor:
    """Order the convolution's weight as its window: a key head's channels are its query, key and values."""
    parts = module.conv1d.weight[:, 0].split([module.key_dim, module.key_dim, module.value_dim])
    return torch.cat([part.unflatten(0, (module.num_k_heads, -1)) for part in parts], 1).mT
