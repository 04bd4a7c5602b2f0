"""The OpenAI-style server that agents call. A worker has one, and each episode has its own path and key."""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic_core import from_json

from pipeline.files.vocabulary import Vocabulary
from pipeline.gateway.bodies import BodyReader
from pipeline.gateway.error_replies import error_body, error_message, error_status
from pipeline.gateway.openai import finished_response, model_list
from pipeline.gateway.openai_chat import ChatFormatter, ChatRequest
from pipeline.gateway.token_names import TokenNamer
from pipeline.protocol import limits
from pipeline.protocol.bearer import has_key
from pipeline.protocol.errors import InvalidRequest, PipelineError
from pipeline.protocol.messages import Group
from pipeline.runtime.sockets import url_of
from workers.text.protocol import TokenizerLike

_MAX_BODY = 64 << 20  # bytes
_BACKLOG = 4096  # connections: all the episodes of a worker may call at once


class RetryHeaders(NamedTuple):
    """What a request's headers say about whether it repeats an earlier one."""

    is_retry: bool = False
    idempotency_key: str | None = None


ChatHandler = Callable[[ChatRequest, RetryHeaders], Awaitable[Group]]  # gives a turn as a group of one sample


@dataclass(frozen=True)
class Access:
    """How one episode reaches the endpoint."""

    base_url: str
    api_key: str


@dataclass(frozen=True)
class Policy:
    """The model that the episodes talk to."""

    name: str
    tokenizer: TokenizerLike
    vocabulary: Vocabulary | None  # names the tokens in logprobs


class _Route(NamedTuple):
    key: str
    policy: Policy
    chat: ChatHandler


class Endpoint:
    """Serves `/chat/completions` and `/models` to the episodes that are open, while `run` runs."""

    def __init__(self, host: str) -> None:
        """Listen on a free port of `host`, which is also the address that agents are given."""
        if host in ("", "0.0.0.0", "::"):
            raise InvalidRequest("--episode-host: name one address of this machine, as agents are given it")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, 0), family=family)
        except OSError as error:
            raise InvalidRequest(f"--episode-host: cannot listen on {host}: {error.strerror}") from None
        self._url = url_of(self._socket, host)
        self._routes: dict[str, _Route] = {}
        self._bodies = BodyReader(_MAX_BODY)
        self.closed = False  # true before any agent can notice

    async def run(self) -> None:
        app = web.Application(middlewares=[_errors_as_json])
        app.router.add_post("/{episode}/v1/chat/completions", self._chat)
        app.router.add_get("/{episode}/v1/models", self._models)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(runner, self._socket, backlog=_BACKLOG).start()
            await asyncio.Future()
        finally:
            self.closed = True
            await runner.cleanup()

    @contextmanager
    def open(self, policy: Policy, chat: ChatHandler) -> Iterator[Access]:
        """Give an episode a URL and a key, which work until the block ends."""
        name = secrets.token_hex(8)
        route = self._routes[name] = _Route(secrets.token_hex(24), policy, chat)
        try:
            yield Access(f"{self._url}/{name}/v1", route.key)
        finally:
            del self._routes[name]

    def _authorize(self, http: web.Request) -> _Route:
        route = self._routes.get(http.match_info["episode"])
        given = http.headers.get("Authorization", "").encode(errors="replace")
        if not route or not has_key(given, route.key):
            raise web.HTTPUnauthorized(text="the episode has ended, or the key is not its api_key")
        return route

    async def _models(self, http: web.Request) -> web.Response:
        policy = self._authorize(http).policy
        return web.json_response(model_list({policy.name: policy.tokenizer.max_model_len}))

    async def _chat(self, http: web.Request) -> web.Response:
        self._authorize(http)
        try:
            raw = await self._bodies.read(http.content.iter_any(), http.content_length or 0)
        except PipelineError as error:
            return web.json_response(error_body(error.code, str(error)), status=error_status(error))
        request = ChatRequest.parse(_parse_body(raw))
        route = self._authorize(http)  # the episode may have ended while the body came
        retries = http.headers.get("x-stainless-retry-count", "0")
        turn = await route.chat(request, RetryHeaders(retries != "0", http.headers.get("Idempotency-Key")))

        name_token = None
        if request.logprobs:
            vocabulary = route.policy.vocabulary
            name_token = TokenNamer(vocabulary, by_id=request.return_tokens_as_token_ids)
        formatter = ChatFormatter(request, route.policy.name, name_token)
        reply = finished_response(formatter, turn)
        return web.Response(body=bytes(reply.body), content_type=reply.media_type)


def _parse_body(raw: bytes) -> dict[str, object]:
    try:
        body = from_json(raw)  # unlike `json.loads`, it refuses half of a surrogate pair, which is no text
    except ValueError as error:
        raise InvalidRequest(f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object")
    limits.check_plain({**body, "messages": None}, limits.MESSAGE_BYTES)  # `Turns` checks the new messages
    return body


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Answer an error in OpenAI's shape. A refused request gets a 400, which SDKs do not retry."""
    try:
        return await handler(request)
    except PipelineError as error:
        status, code, message = 400, error.code, error_message(error)
    except web.HTTPNotFound:
        status, code, message = 404, "http_404", "an episode serves only /chat/completions and /models"
    except web.HTTPError as error:
        status, code, message = error.status, f"http_{error.status}", error.text or ""
    return web.json_response(error_body(code, message), status=status)
