"""What the routes share: the types of their requests, and cancelling a job when its client hangs up."""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from starlette.requests import Request

from pipeline.gateway.replies import ReplyEncoder
from pipeline.gateway.run_client import RunClient
from pipeline.protocol import limits
from pipeline.protocol.errors import InvalidRequest, TooLarge, explain
from pipeline.runtime.http_server import BodyReader, json_object

_BASE64 = re.compile(rb"[\w+/=\\-]*")  # JSON may escape a slash or a line end
_BASE64_START = re.compile(rb'(?:"|base64,)[\w+/=\\-]{256}')


class JsonRequest(BaseModel):
    """A request's body. It declares the fields that shape the reply, and keeps all others in `parameters`.

    Prompts are declared without validation, because `Pipeline` checks them when it builds the job.
    """

    model_config = ConfigDict(extra="allow")

    @classmethod
    def parse(cls, body: Mapping[str, object]) -> Self:
        """Validate a body. The error names the first bad field."""
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise InvalidRequest(explain(error)) from None

    @property
    def parameters(self) -> Mapping[str, object]:
        """The undeclared fields: sampling parameters under any server's names, and unknown names."""
        return self.model_extra or {}


def check_count(value: object, maximum: int) -> int | None:
    """Validate a whole number from 0 to `maximum`, or null."""
    if value is None:
        return None
    if not isinstance(value, int) or not 0 <= value <= maximum:
        raise ValueError(f"expected a whole number from 0 to {maximum}")
    return int(value)


def _refuse_streaming(value: object) -> bool:
    if value:
        raise ValueError("not supported on this route; use /v1/completions")
    return False


def _refuse_top_logprobs(value: object) -> None:
    if value:
        raise ValueError("on this route, give the number as logprobs")


Flag = Annotated[bool, BeforeValidator(bool)]  # clients also send null, 0 and 1
NoStreaming = Annotated[bool, BeforeValidator(_refuse_streaming)]
NoTopLogprobs = Annotated[None, BeforeValidator(_refuse_top_logprobs)]
TopLogprobs = Annotated[int | None, BeforeValidator(partial(check_count, maximum=limits.TOP_LOGPROBS))]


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
    image_room: int = 0  # bytes of base64 that a body may have on top of those
    tokenizer: str | None = None  # names the tokens in logprobs; by default, the workers' model does
    api_key: str | None = field(default=None, repr=False)
    weight_updates: WeightUpdates | None = None


class Gateway:
    """The state of one gateway."""

    def __init__(self, client: RunClient, config: GatewayConfig) -> None:
        self.client = client
        self.config = config
        self.encoder = ReplyEncoder()
        self._bodies = BodyReader(config.max_body + config.image_room)

    async def read(self, request: Request) -> bytes:
        """Return a request's body. Only base64 may take it past `max_body`: other JSON is slow to parse."""
        body = await self._bodies.read(request)
        limit = self.config.max_body
        if not _fits_without_base64(body, limit):
            raise TooLarge(f"the body is larger than {limit:,} bytes, without its images")
        return body

    async def read_json(self, request: Request) -> dict[str, object]:
        return json_object(await self.read(request))


def _fits_without_base64(body: bytes, limit: int) -> bool:
    """Whether the rest of a body has at most `limit` bytes. It searches no more, since that is slow."""
    end = 0
    while len(body) - end > limit:
        start = _BASE64_START.search(body, end, end + limit)
        if not (start and (rest := _BASE64.match(body, start.end()))):
            return False
        limit -= start.start() - end
        end = rest.end()
    return True


def session_of(request: Request) -> str | None:
    """Return the name of the conversation that a request continues, if the client gave one."""
    return request.headers.get("x-session-id") or None
