"""What the gateway's route handlers share. Each is called with the `Gateway` and a request."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

from starlette.requests import Request

from pipeline.gateway.encoding import ReplyEncoder
from pipeline.gateway.run_client import RunClient
from pipeline.runtime.http_server import BodyReader, json_object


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


class Gateway:
    """The state of one gateway."""

    def __init__(self, client: RunClient, config: GatewayConfig) -> None:
        self.client = client
        self.config = config
        self.encoder = ReplyEncoder()
        self.bodies = BodyReader(config.max_body)

    async def read_json(self, request: Request) -> dict[str, object]:
        return json_object(await self.bodies.read(request))


def session_of(request: Request) -> str | None:
    """Return the name of the conversation that a request continues, if the client gave one."""
    return request.headers.get("x-session-id") or None
