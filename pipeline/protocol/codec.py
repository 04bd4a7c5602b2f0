"""Encodes and decodes messages, as msgpack maps with the format's version, and writes strict JSON."""

import asyncio
import base64
import json
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import msgpack
from pydantic import ValidationError

from pipeline.protocol import limits
from pipeline.protocol.arrays import WIRE, Message
from pipeline.protocol.errors import (
    BadMessage,
    InvalidRequest,
    PipelineError,
    TooLarge,
    UnknownFormat,
    explain,
)
from pipeline.protocol.messages import GENERATE_FIELDS, Failure, GenerateJob, Group

FORMAT = 1
_BIG_INTEGER = 1  # a msgpack extension type, as an answer in `meta` may be an integer over 64 bits
# Up to this many token ids or characters, work costs less than handing it to a thread.
_INLINE_ITEMS = 1 << 14
_BYTES_PER_ITEM = 16  # decoding this many bytes of a message costs about as much as one of those

M = TypeVar("M", bound=Message)
T = TypeVar("T")


def _pack_extension(value: Any) -> Any:
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INTEGER, b"%d" % value)
    raise TypeError(f"a {type(value).__name__} cannot travel")


def _unpack_extension(code: int, data: bytes) -> int:
    if code != _BIG_INTEGER:
        raise ValueError(f"unknown extension type {code}")
    return int(data)


def pack(plain: Any) -> bytes:
    """Serialise plain data as msgpack, with support for integers of any size."""
    return msgpack.packb(plain, default=_pack_extension)


def unpacker() -> Any:
    """Return a streaming decoder for what `pack` wrote."""
    return msgpack.Unpacker(ext_hook=_unpack_extension, strict_map_key=False, max_buffer_size=0)


def encode(message: Message) -> bytes:
    """Encode a message, leaving out the fields that have their default."""
    try:
        body = _pack_in_pieces({"v": FORMAT, **message.model_dump(exclude_defaults=True, context=WIRE)})
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"the message cannot be encoded: {error}") from None
    _check_size(body)
    return body


def _pack_in_pieces(fields: dict[str, Any]) -> bytes:
    """Return what `pack` would, packing one sample at a time: msgpack holds the GIL, and `join` does not."""
    packer = msgpack.Packer(default=_pack_extension)
    pieces = [packer.pack_map_header(len(fields))]
    for name, value in fields.items():
        pieces.append(packer.pack(name))
        if name == "samples":
            pieces.append(packer.pack_array_header(len(value)))
            pieces += [packer.pack(sample) for sample in value]
        else:
            pieces.append(packer.pack(value))
    return b"".join(pieces)


def encode_fields(**fields: Any) -> bytes:
    """Encode plain values without validation, for the split-decode hot path. The reader validates them."""
    body = pack({"v": FORMAT, **fields})
    _check_size(body)
    return body


def decode(body: bytes, kind: type[M]) -> M:
    """Decode and validate a message of type `kind`. Any bad input raises a `PipelineError`.

    A `Group` that has any of the fields of a `GenerateJob` is decoded as one.
    """
    _check_size(body)
    try:
        fields = msgpack.unpackb(body, ext_hook=_unpack_extension, strict_map_key=False)
    except (TypeError, ValueError, OverflowError, msgpack.UnpackException) as error:
        raise BadMessage(f"not a msgpack message: {error or type(error).__name__}") from None
    version = fields.pop("v", None) if isinstance(fields, dict) else None
    if type(version) is not int:
        raise BadMessage("the message has no format version")
    if version != FORMAT:
        raise UnknownFormat(f"the message has format {version}, and this release reads format {FORMAT}")
    if kind is Group and not GENERATE_FIELDS.isdisjoint(fields):
        kind = cast("type[M]", GenerateJob)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InvalidRequest(explain(error)) from None
    except TypeError:  # a nested map whose keys are not text
        raise BadMessage("the message's field names must be text") from None


def decode_log(log: bytes, kind: type[M]) -> Iterator[M]:
    """Decode the messages of type `kind` that lie end to end in `log`."""
    reader = unpacker()
    reader.feed(log)
    start = 0
    while start < len(log):
        reader.skip()
        yield decode(log[start : reader.tell()], kind)
        start = reader.tell()


async def run_by_size(function: Callable[..., T], *args: Any, num_items: int = 0, num_bytes: int = 0) -> T:
    """Call `function`, on a thread if its input is large enough to hold up the event loop.

    The input is `num_items` token ids or characters, or `num_bytes` of encoded messages.
    """
    if num_items + num_bytes // _BYTES_PER_ITEM > _INLINE_ITEMS:
        return await asyncio.to_thread(function, *args)
    return function(*args)


def encode_async(message: Message) -> Awaitable[bytes]:
    """Like `encode`, but a large message does not hold up the event loop. It must not change meanwhile."""
    return run_by_size(encode, message, num_items=count_ids(message) if isinstance(message, Group) else 0)


def decode_async(body: bytes, kind: type[M]) -> Awaitable[M]:
    """Like `decode`, but a large message does not hold up the event loop."""
    return run_by_size(decode, body, kind, num_bytes=len(body))


def decode_outcome(
    id: str, body: bytes, code: str, message: str, image_files: Mapping[str, bytes] | None = None
) -> Group | Failure:
    """Decode an entry of a reply stream.

    A `code` that is not empty marks a failure. `body` is then the job as it was last seen. A group gets
    those of `image_files` that it names.
    """
    try:
        group = decode(body, Group)
    except PipelineError as error:
        return Failure(id, code or error.code, message or str(error), {})
    if image_files:
        group.image_files = {
            hash: image_files[hash] for hash in group.all_image_hashes if hash in image_files
        }
    return Failure(id, code, message, group.meta, group.prompt_columns()) if code else group


def count_ids(group: Group) -> int:
    """Return about how many token ids a group holds, with those of its top logprobs."""
    sampled = sum(sequence.num_tokens for sequence in group.sequences) * (1 + group.top_logprobs_per_token)
    prompt_width = 1 + (group.score_prompt or 0) if isinstance(group, GenerateJob) else 1
    return sampled + group.num_prompt_tokens * prompt_width


def _check_size(body: bytes) -> None:
    if len(body) > limits.MESSAGE_BYTES:
        raise TooLarge(f"the message has {len(body):,} bytes; the limit is {limits.MESSAGE_BYTES:,}")


def strict_json(value: Any, ascii: bool = False) -> str:
    """Serialise `value` as JSON. NaN and infinity, which JSON lacks, become null. Bytes become base64."""
    try:
        return json.dumps(value, ensure_ascii=ascii, allow_nan=False, default=_as_text)
    except ValueError:
        return json.dumps(_finite(value), ensure_ascii=ascii, default=_as_text)


def encodable(text: str) -> str:
    """Escape lone surrogates, which JSON can hold and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


def _as_text(value: object) -> str:
    return base64.urlsafe_b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _finite(value: Any) -> Any:
    """Return a copy of `value` with None in place of each NaN and infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
