"""What route handlers share: their FastAPI dependencies, and cancellation when a client disconnects."""

import asyncio
import json
from collections.abc import Awaitable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, TypeVar

from fastapi import Depends, HTTPException, Request

from pipeline.gateway.encoding import ReplyEncoder
from pipeline.gateway.run_client import RunClient
from pipeline.protocol.errors import InvalidRequest
from pipeline.runtime.tasks import first_of

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class WeightUpdates:
    """Where `/update_weights` may read checkpoints, and where it publishes them, one at a time."""

    root: Path
    store: str = field(repr=False)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(frozen=True, kw_only=True)
class GatewayConfig:
    """The options of `rollstream serve` that concern HTTP."""

    max_body: int  # bytes
    tokenizer: str | None = None  # names the tokens in logprobs; by default, the workers' model does
    api_key: str | None = field(default=None, repr=False)
    weight_updates: WeightUpdates | None = None


# These are coroutines because FastAPI would run a plain function on a thread.
async def _client(request: Request) -> RunClient:
    return request.app.state.client


async def _config(request: Request) -> GatewayConfig:
    return request.app.state.config


async def _encoder(request: Request) -> ReplyEncoder:
    return request.app.state.encoder


Client = Annotated[RunClient, Depends(_client)]
Config = Annotated[GatewayConfig, Depends(_config)]
Encoder = Annotated[ReplyEncoder, Depends(_encoder)]


async def _raw_body(request: Request) -> bytes:
    length = int(request.headers.get("content-length", 0))
    return await request.app.state.bodies.read(request.stream(), length)


RawBody = Annotated[bytes, Depends(_raw_body)]


async def _json_body(body: RawBody) -> dict[str, object]:
    """Parse the body as a JSON object, whatever its content type."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("the body must be a JSON object")
    return fields


JsonBody = Annotated[dict[str, object], Depends(_json_body)]


def session_of(request: Request) -> str | None:
    """Return the name of the conversation that a request continues, if the client gave one."""
    return request.headers.get("x-session-id") or None


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, and cancel it if the client disconnects first."""

    async def raise_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        raise HTTPException(499, "the client hung up")

    return await first_of(work, raise_on_disconnect())
