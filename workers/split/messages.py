"""What a split client and its workers say. `Open` is a job; the rest are letters."""

import math
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor

from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.limits import TOKENS
from pipeline.protocol.messages import Message, Sampling
from workers.engine.draws import Pick

STEP_TOKENS = 256

Name = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
Position = Annotated[int, Field(ge=0, le=TOKENS)]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_hidden(hidden: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    if hidden.dtype != dtype:
        raise InvalidRequest(
            f"hidden states are {dtype_name(hidden.dtype)}; the session's are {dtype_name(dtype)}"
        )
    if hidden.ndim != 2 or hidden.shape[1] != width or not len(hidden):
        raise InvalidRequest(f"hidden states have the shape {list(hidden.shape)}, and not [tokens, {width}]")
    if not hidden.isfinite().all():
        raise InvalidRequest("hidden states hold NaN or infinity")
    return hidden


class Hidden(Message):
    dtype: str
    shape: list[Position] = Field(max_length=8)
    data: bytes

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        data = tensor.cpu().contiguous().view(torch.uint8).numpy().tobytes()
        return cls(dtype=dtype_name(tensor.dtype), shape=list(tensor.shape), data=data)

    def tensor(self) -> Tensor:
        kind = vars(torch).get(self.dtype)
        if (
            not isinstance(kind, torch.dtype)
            or not 0 < len(self.data) == math.prod(self.shape) * kind.itemsize
        ):
            raise InvalidRequest("hidden states need a known dtype, and a shape that fits their data")
        return torch.frombuffer(bytearray(self.data), dtype=kind).view(self.shape)


class Open(Message):
    session: Name
    inbox: Name
    fingerprint: str
    dtype: str
    length: Position
    sampling: Sampling
    stream: int = Field(ge=0, lt=2**64)


class Step(Message):
    """Hidden states from `position` on. With `draw`, the next token is that one of the sample.

    Without hidden states, it ends the session.
    """

    session: Name
    inbox: Name
    position: Position = 0
    hidden: Hidden | None = None
    draw: Position | None = None


class Answer(Message):
    """To the step at `position` or, with the worker's `inbox`, to `Open`."""

    session: Name
    position: int | None = None
    inbox: Name | None = None
    hidden: Hidden | None = None
    pick: Pick | None = None
    code: str = ""
    message: str = ""
