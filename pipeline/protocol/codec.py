"""Messages to bytes and back: a msgpack map with the format version under `v`."""

from typing import Any, TypeVar

import msgpack
from pydantic import ValidationError

from pipeline.protocol import limits
from pipeline.protocol.arrays import WIRE
from pipeline.protocol.errors import (
    BadMessage,
    InvalidRequest,
    PipelineError,
    TooLarge,
    UnknownFormat,
    explain,
)
from pipeline.protocol.messages import Failure, Group, Message

FORMAT = 1
_BIG_INTEGER = 1  # msgpack stops at 64 bits, and ground truths in `meta` do not

M = TypeVar("M", bound=Message)


def _extend(value: Any) -> Any:
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INTEGER, b"%d" % value)
    raise TypeError(f"a {type(value).__name__} cannot travel")


def _extension(code: int, data: bytes) -> int:
    if code != _BIG_INTEGER:
        raise ValueError(f"unknown extension type {code}")
    return int(data)


def pack(plain: Any) -> bytes:
    return msgpack.packb(plain, default=_extend)


def unpacker() -> Any:
    """Reads a stream of what `pack` wrote."""
    return msgpack.Unpacker(ext_hook=_extension, strict_map_key=False, max_buffer_size=0)


def encode(message: Message) -> bytes:
    try:
        return encode_fields(**message.model_dump(exclude_defaults=True, context=WIRE))
    except TooLarge:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"the message cannot be encoded: {error}") from None


def encode_fields(**fields: Any) -> bytes:
    """A message of plain values that only its reader checks, for a sender that a token waits for."""
    _check_size(body := pack({"v": FORMAT, **fields}))
    return body


def decode(body: bytes, kind: type[M]) -> M:
    _check_size(body)
    try:
        fields = msgpack.unpackb(body, ext_hook=_extension, strict_map_key=False)
    except (TypeError, ValueError, OverflowError, msgpack.UnpackException) as error:
        raise BadMessage(f"not a msgpack message: {error or type(error).__name__}") from None
    if not isinstance(fields, dict) or type(version := fields.pop("v", None)) is not int:
        raise BadMessage("the message has no format version")
    if version != FORMAT:
        raise UnknownFormat(f"the message has format {version}, and this release reads format {FORMAT}")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InvalidRequest(explain(error)) from None
    except TypeError:  # a nested map whose keys are not text
        raise BadMessage("the message's field names must be text") from None


def decode_outcome(id: str, body: bytes, code: str, message: str) -> Group | Failure:
    """A reply entry. A failed job comes back as it was last seen, beside the error's code."""
    try:
        group = decode(body, Group)
    except PipelineError as error:
        return Failure(id, code or error.code, message or str(error), {})
    return Failure(id, code, message, group.meta) if code else group


def _check_size(body: bytes) -> None:
    if len(body) > limits.MESSAGE_BYTES:
        raise TooLarge(f"the message has {len(body):,} bytes; the limit is {limits.MESSAGE_BYTES:,}")
