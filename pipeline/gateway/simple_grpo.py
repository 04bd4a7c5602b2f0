"""simple_GRPO's reference server. This is the only place where `torch.save` bytes are read.

A body is a count of parts, then each part after its length; both numbers take four big-endian bytes.
The first part is a JSON header, and the others are tensors.
"""

import asyncio
import io
import json
import logging
import uuid
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from pipeline.gateway.handlers import Gateway
from pipeline.protocol.codec import decode_outcome
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import Failure, Group
from pipeline.runtime.http_server import error_body, error_status
from pipeline.streams.job_queue import JobQueue

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

_ID_PREFIX = "simple-grpo/"
_MAX_TENSOR_VALUES = 1 << 22


@dataclass(frozen=True, kw_only=True)
class _Upload:
    """An uploaded batch, as a job. Its prompt is the start that all rows share."""

    prompt: list[int]
    completion_ids: list[list[int]]
    rewards: list[float]
    logprobs: list[list[float]] | None
    meta: dict[str, object]  # what `_encode_result` needs to give the batch back as it came


async def upload(gateway: Gateway, http: Request) -> Response:
    """Queue a batch of rollouts for the reference model."""
    parts = _split_parts(await gateway.read(http))
    batch = await asyncio.to_thread(_decode_upload, parts, gateway.config.max_body)
    await gateway.client.workers("reference")
    await gateway.client.pipe.submit(
        batch.prompt,
        id=_ID_PREFIX + uuid.uuid4().hex,
        completion_ids=batch.completion_ids,
        rewards=batch.rewards,
        logprobs=batch.logprobs,
        meta=batch.meta,
    )
    return Response(b"tensor")


async def get(gateway: Gateway, _: Request) -> Response:
    """Take one scored batch, or its error. The newest goes first, because it is the least stale."""
    reply = await JobQueue(gateway.client.connection).pop_newest(_ID_PREFIX)
    if not reply:
        return Response(b"empty")
    outcome = await asyncio.to_thread(decode_outcome, *reply)
    if isinstance(outcome, Failure):
        # simple_GRPO reads no status, and reads the start of plain JSON as a count of two billion parts.
        # A header with no tensors stops it at once, though without the message.
        log.error("an uploaded batch failed: %s", outcome.message)
        header = json.dumps(error_body(outcome.code, outcome.message)).encode()
        return Response(_join_parts([header]), status_code=error_status(outcome.error))
    return Response(_join_parts(await asyncio.to_thread(_encode_result, outcome)))


def _split_parts(body: bytes) -> list[bytes]:
    count = int.from_bytes(body[:4])
    offset = 4
    parts = []
    if count in (3, 4):
        for _ in range(count):
            size = int.from_bytes(body[offset : offset + 4])
            offset += 4
            parts.append(body[offset : offset + size])
            offset += size
    if not parts or offset != len(body):
        raise InvalidRequest("the body must frame 3 or 4 parts: JSON, ids, rewards and optionally logprobs")
    return parts


def _join_parts(parts: list[bytes]) -> bytes:
    return len(parts).to_bytes(4) + b"".join(len(part).to_bytes(4) + part for part in parts)


def _load_tensor(name: str, part: bytes, *, ndim: int, max_bytes: int) -> "Tensor":
    """Load a dense tensor. Its size is checked unzipped and in values, since a small file can hide a lot."""
    import torch

    try:
        with zipfile.ZipFile(io.BytesIO(part)) as archive:
            fits = sum(member.file_size for member in archive.infolist()) <= max_bytes
        tensor = torch.load(io.BytesIO(part), map_location="cpu", weights_only=True) if fits else None
    except Exception:
        raise InvalidRequest(f"{name}: not a tensor saved by torch.save") from None
    if not fits or (isinstance(tensor, torch.Tensor) and tensor.numel() > _MAX_TENSOR_VALUES):
        raise HTTPException(
            413, f"{name}: the limits are {max_bytes:,} bytes and {_MAX_TENSOR_VALUES:,} values"
        )
    if (
        not isinstance(tensor, torch.Tensor)
        or tensor.layout != torch.strided
        or tensor.is_meta
        or tensor.ndim != ndim
        or not tensor.numel()
    ):
        raise InvalidRequest(f"{name}: expected a tensor of {ndim} dimensions that is not empty")
    return tensor


def _prompt_length(header: bytes, row_length: int) -> int:
    try:
        length = json.loads(header)["plen"]
    except (ValueError, LookupError, TypeError, RecursionError):
        length = None
    if type(length) is not int or not 0 < length < row_length:
        raise InvalidRequest(f"plen: the first part must be JSON with a plen from 1 to {row_length - 1}")
    return length


def _decode_upload(parts: list[bytes], max_bytes: int) -> _Upload:
    header = parts[0]
    ids = _load_tensor("ids", parts[1], ndim=2, max_bytes=max_bytes)
    rewards = _load_tensor("rewards", parts[2], ndim=1, max_bytes=max_bytes)
    logprobs = _load_tensor("logprobs", parts[3], ndim=2, max_bytes=max_bytes) if len(parts) == 4 else None

    count, row_length = ids.shape
    prompt_length = _prompt_length(header, row_length)
    completion_length = row_length - prompt_length
    if len(rewards) != count or (logprobs is not None and logprobs.shape != (count, completion_length)):
        raise InvalidRequest(f"rewards need the shape [{count}], and logprobs [{count}, {completion_length}]")

    rows = [row.tolist() for row in ids]  # one call for all rows would hold the GIL for long
    shared = 0
    while shared < prompt_length and all(row[shared] == rows[0][shared] for row in rows):
        shared += 1
    if not shared:
        raise InvalidRequest("ids: the rows of one upload must begin with the same token")
    # Prompt tokens that the rows do not share travel as completion tokens, and the result skips them.
    skip = prompt_length - shared
    dtypes = [str(tensor.dtype) for tensor in (ids, rewards, logprobs) if tensor is not None]
    return _Upload(
        prompt=rows[0][:shared],
        completion_ids=[row[shared:] for row in rows],
        rewards=rewards.tolist(),
        logprobs=None if logprobs is None else [[0.0] * skip + row.tolist() for row in logprobs],
        meta={"header": header, "skip": skip, "dtypes": dtypes},
    )


def _encode_result(group: Group) -> list[bytes]:
    """Return the parts of a scored batch: header, ids, rewards, reference logprobs, and any own logprobs."""
    import torch

    def save(rows: Iterable[object], dtype: str) -> bytes:
        """Convert row by row, because one call for all rows would hold the GIL for long."""
        tensors = [torch.tensor(row, dtype=getattr(torch, dtype.removeprefix("torch."))) for row in rows]
        file = io.BytesIO()
        torch.save(torch.stack(tensors), file)
        return file.getvalue()

    samples = group.samples
    skip = group.meta["skip"]
    dtypes = group.meta["dtypes"]  # of the ids, the rewards and the logprobs, if those were uploaded
    parts = [
        group.meta["header"],
        save((group.prompt_ids + sample.token_ids for sample in samples), dtypes[0]),
        save([torch.nan if sample.reward is None else sample.reward for sample in samples], dtypes[1]),
        save(((sample.ref_logprobs or [])[skip:] for sample in samples), "float32"),
    ]
    if len(dtypes) == 3:
        parts.append(save(((sample.logprobs or [])[skip:] for sample in samples), dtypes[2]))
    return parts
