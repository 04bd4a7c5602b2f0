"""The messages between a split client and its workers, and the hidden states that they carry.

`Open` is a job on the queue of a layer range. `StepRequest` and `Answer` travel over channels, which may
lose a message or deliver it twice. An `inbox` field is the name of the sender's channel.
"""

from collections.abc import Sequence
from ctypes import string_at
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor

from pipeline.protocol.arrays import Message
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.limits import TOKENS
from pipeline.protocol.samples import Sampling
from workers.engine.samples import SampledToken
from workers.model.devices import DTYPES, dtype_name

# The values that the most significant byte of a NaN or an infinity can have.
_NON_FINITE_BYTES = {
    "float32": b"\x7f\xff",
    "bfloat16": b"\x7f\xff",
    "float16": b"\x7c\x7d\x7e\x7f\xfc\xfd\xfe\xff",
}

MAX_STEP_TOKENS = 256  # longer inputs are sent in chunks

HexId = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
Position = Annotated[int, Field(ge=0, le=TOKENS)]


@dataclass
class HiddenStates:
    """A `[tokens, hidden_size]` tensor as raw bytes. The field names are part of the wire format.

    It is sliced, joined and checked as bytes, since tensor operations would add latency to every token.
    """

    dtype: str
    shape: Annotated[list[Annotated[int, Field(ge=0, le=TOKENS)]], Field(max_length=8)]
    data: bytes

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Self:
        """Copy a tensor from any device."""
        tensor = tensor.cpu().contiguous()
        data = string_at(tensor.data_ptr(), tensor.nbytes)
        return cls(dtype=dtype_name(tensor.dtype), shape=list(tensor.shape), data=data)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Concatenate along the token dimension."""
        if len(parts) == 1:
            return parts[0]
        shape = [sum(part.num_tokens for part in parts), parts[0].shape[1]]
        return cls(dtype=parts[0].dtype, shape=shape, data=b"".join(part.data for part in parts))

    @property
    def num_tokens(self) -> int:
        return self.shape[0]

    def rows(self, start: int, count: int) -> Self:
        """Return up to `count` tokens, from `start` on."""
        count = min(count, self.num_tokens - start)
        if count == self.num_tokens:
            return self
        row_bytes = len(self.data) // self.num_tokens
        data = self.data[start * row_bytes : (start + count) * row_bytes]
        return type(self)(dtype=self.dtype, shape=[count, self.shape[1]], data=data)

    def is_finite(self) -> bool:
        """Whether there is no NaN and no infinity.

        It reads only the most significant byte of each value, so values above 1.7e38 count as infinite too.
        """
        itemsize = DTYPES[self.dtype].itemsize
        high_bytes = self.data[itemsize - 1 :: itemsize]
        return not any(byte in high_bytes for byte in _NON_FINITE_BYTES[self.dtype])

    def validate(self, hidden_size: int, dtype: torch.dtype) -> None:
        """Raise `InvalidRequest` unless a model of this size and dtype can take these as its input."""
        if DTYPES.get(self.dtype) != dtype:
            raise InvalidRequest(
                f"hidden states are {self.dtype[:20]}; the session's are {dtype_name(dtype)}"
            )
        if self.shape[1:] != [hidden_size] or not self.num_tokens:
            raise InvalidRequest(
                f"hidden states have the shape {self.shape}, and not [tokens, {hidden_size}]"
            )
        if len(self.data) != self.num_tokens * hidden_size * dtype.itemsize:
            raise InvalidRequest(f"hidden states have the shape {self.shape}, which does not fit their data")
        if not self.is_finite():
            raise InvalidRequest("hidden states hold NaN or infinity")

    def to_tensor(self) -> Tensor:
        """Copy into a CPU tensor."""
        return torch.frombuffer(bytearray(self.data), dtype=DTYPES[self.dtype]).view(self.shape)


class Open(Message):
    """Asks a worker to start a session. The worker holds this job until the session ends."""

    session: HexId
    inbox: HexId
    fingerprint: str  # of the client's model
    dtype: str
    length: Position  # the tokens of KV cache to reserve
    sampling: Sampling
    stream: int = Field(ge=0, lt=2**64)  # the sample's RNG key


class StepRequest(Message):
    """Carries the hidden states of the tokens from `position` on. Without any, it ends the session."""

    session: HexId
    inbox: HexId
    position: Position = 0
    hidden: HiddenStates | None = None
    draw: Position | None = None  # if set, sample the token that has this index in the completion


class Answer(Message):
    """A worker's reply to the step at `position` or, if `inbox` is set, to `Open`."""

    session: HexId
    position: int | None = None
    inbox: HexId | None = None
    hidden: HiddenStates | None = None  # from a worker whose layers end before the head
    pick: SampledToken | None = None  # from the worker with the head, if the step set `draw`
    code: str = ""  # an error's code, if the step failed
    message: str = ""
