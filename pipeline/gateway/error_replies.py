"""The status and the body with which each error is answered."""

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from pipeline.gateway.bodies import RequestTimeout
from pipeline.protocol import errors
from pipeline.protocol.strict_json import strict_json

# The first class that matches gives the status, so a subclass comes before its base.
_STATUSES = {
    errors.TooLarge: 413,
    errors.InvalidRequest: 400,
    RequestTimeout: 408,
    errors.QueueFull: 429,
    errors.NoWorkers: 503,
    errors.RedisUnavailable: 503,
    errors.VersionUnavailable: 503,
}
_HEADERS = {408: {"Connection": "close"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}

# LangChain searches a message for the first word. LiteLLM searches for "is longer than ... context length".
_OVERFLOW = "context_length_exceeded: the prompt is longer than the model's context length allows"


def error_status(error: Exception) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def error_message(error: Exception) -> str:
    """Return an error's message. That of an overlong prompt starts with the words that clients know."""
    return f"{_OVERFLOW}: {error}" if isinstance(error, errors.PromptTooLong) else str(error)


def error_body(code: str, message: str) -> dict[str, object]:
    """Return the body of an error in OpenAI's shape."""
    return {"error": {"message": message, "type": code, "code": code}}


async def error_response(_: Request, error: Exception) -> Response:
    """Answer an error with its status, and a body in OpenAI's shape."""
    if isinstance(error, HTTPException):
        status = error.status_code
        code = f"http_{status}"
        message = error.detail
    else:
        status = error_status(error)
        code = getattr(error, "code", "error")
        message = error_message(error)
    return Response(
        strict_json(error_body(code, message), ascii=True),
        status_code=status,
        headers=_HEADERS.get(status),
        media_type="application/json",
    )
