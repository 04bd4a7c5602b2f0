"""What the gateway, the viewer and the episode endpoint share: errors, API keys, bodies and disconnects."""

import asyncio
import hmac
import json
from collections.abc import Awaitable, Callable, Sequence
from tempfile import SpooledTemporaryFile
from typing import TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import Lifespan

from pipeline.protocol.codec import strict_json
from pipeline.protocol.errors import (
    InvalidRequest,
    NoWorkers,
    PipelineError,
    PromptTooLong,
    QueueFull,
    RedisUnavailable,
    TooLarge,
    VersionUnavailable,
)
from pipeline.runtime.tasks import first_of

T = TypeVar("T")

IDLE_SECONDS = 30.0
MIN_RATE = 500  # bytes a second, so that a body which only trickles also ends
MEMORY_BYTES = 32 << 20  # of all unfinished bodies; past it, those that grow move to temporary files
TOTAL_BYTES = 4 << 30  # the same with those files
_SMALL_BYTES = 1 << 16  # a body of this size is never moved or refused for the sake of others


class RequestTimeout(PipelineError):
    """A client stopped sending its request."""

    code = "request_timeout"


# The first class that matches gives the status, so a subclass comes before its base.
_STATUSES = {
    TooLarge: 413,
    InvalidRequest: 400,
    RequestTimeout: 408,
    QueueFull: 429,
    NoWorkers: 503,
    RedisUnavailable: 503,
    VersionUnavailable: 503,
}
_HEADERS = {408: {"Connection": "close"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}

# LangChain searches a message for the first word. LiteLLM searches for "is longer than ... context length".
_OVERFLOW = "context_length_exceeded: the prompt is longer than the model's context length allows"


def error_status(error: Exception) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def error_body(code: str, message: str) -> dict[str, object]:
    """Return the body of an error in OpenAI's shape."""
    return {"error": {"message": message, "type": code, "code": code}}


def error_response(
    error: Exception, status: int | None = None, shape: Callable[[int, str, str], object] | None = None
) -> Response:
    """Answer an error, with its own status unless one is given.

    The body is OpenAI's, or what `shape` builds from the status, the code and the message.
    """
    if isinstance(error, HTTPException):
        status, code, message = error.status_code, f"http_{error.status_code}", error.detail
    else:
        status, code = status or error_status(error), getattr(error, "code", "error")
        message = f"{_OVERFLOW}: {error}" if isinstance(error, PromptTooLong) else str(error)
    body = strict_json(shape(status, code, message) if shape else error_body(code, message), ascii=True)
    return Response(body, status, _HEADERS.get(status), media_type="application/json")


def create_app(
    routes: Sequence[BaseRoute],
    lifespan: Lifespan[Starlette] | None = None,
    on_error: Callable[[Request, Exception], Response] = lambda _, error: error_response(error),
) -> Starlette:
    """Build an app that answers the errors of its routes with `on_error`."""

    async def handle(http: Request, error: Exception) -> Response:  # a plain function would run on a thread
        return on_error(http, error)

    handlers = dict.fromkeys([PipelineError, HTTPException, ClientDisconnect], handle)
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)


def require_key(request: Request, key: str) -> None:
    """Refuse a request that lacks the API key. The time that this takes does not reveal the key."""
    for header, expected in {"authorization": f"Bearer {key}", "x-api-key": key}.items():
        if hmac.compare_digest(request.headers.get(header, "").encode("latin-1"), expected.encode()):
            return
    raise HTTPException(401, "send the API key as `Authorization: Bearer KEY`")


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, and cancel it if the client disconnects first."""

    async def raise_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        raise HTTPException(499, "the client hung up")

    return await first_of(work, raise_on_disconnect())


def json_object(body: bytes, parse: Callable[[bytes], object] = json.loads) -> dict[str, object]:
    """Parse a body as a JSON object, whatever its content type."""
    try:
        fields = parse(body)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("the body must be a JSON object")
    return fields


class BodyReader:
    """Reads all the bodies of one server, in bounded time and memory however slowly their clients send."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes  # of one body
        self._unfinished_bytes = 0

    async def read(self, request: Request) -> bytes:
        """Return a whole body. Raises `TooLarge`, `RequestTimeout`, or `QueueFull` if there is no room."""
        self._check_size(int(request.headers.get("content-length", 0)))
        clock = asyncio.get_running_loop().time
        deadline = clock() + IDLE_SECONDS
        size = 0
        try:
            with SpooledTemporaryFile() as body:
                async with asyncio.timeout_at(deadline) as timeout:
                    async for chunk in request.stream():
                        deadline = min(deadline + len(chunk) / MIN_RATE, clock() + IDLE_SECONDS)
                        timeout.reschedule(deadline)
                        size += len(chunk)
                        self._unfinished_bytes += len(chunk)
                        self._check_size(size)
                        if self._needs_file(size):
                            body.rollover()
                        body.write(chunk)
                body.seek(0)
                return body.read()
        except TimeoutError:
            raise RequestTimeout(f"the body stalled after {size:,} bytes") from None
        except OSError as error:
            raise QueueFull(f"the body could not be stored: {error.strerror}") from None
        finally:
            self._unfinished_bytes -= size

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise TooLarge(f"the body is larger than {self._max_bytes:,} bytes")

    def _needs_file(self, size: int) -> bool:
        """True if a body of this size cannot stay in memory. Raises if it cannot have a file either."""
        if size <= _SMALL_BYTES:
            return False
        if self._unfinished_bytes - size > TOTAL_BYTES:
            raise QueueFull(f"other unfinished requests hold more than {TOTAL_BYTES:,} bytes")
        return self._unfinished_bytes > MEMORY_BYTES
