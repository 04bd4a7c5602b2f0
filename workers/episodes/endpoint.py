"""The OpenAI-style server that agents call. A worker has one, and each episode has its own path and key."""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import uvicorn
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from pipeline.gateway.openai import finished_response, model_list
from pipeline.gateway.openai_chat import ChatFormatter, ChatRequest
from pipeline.gateway.replies import TokenNamer
from pipeline.inputs.vocabulary import Vocabulary
from pipeline.protocol import limits
from pipeline.protocol.errors import InvalidRequest, PipelineError
from pipeline.protocol.messages import Group
from pipeline.runtime.child import url_of
from pipeline.runtime.http_server import (
    BodyReader,
    create_app,
    error_response,
    json_object,
    require_key,
    while_connected,
)
from workers.text.protocol import TokenizerLike

_MAX_BODY = 64 << 20  # bytes
_BACKLOG = 4096  # connections: all the episodes of a worker may call at once
_KEEP_ALIVE_SECONDS = 3600  # longer than clients keep an idle connection, so that none closes under a request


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


class _Episode(NamedTuple):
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
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._url = url_of(self._socket, host)
        self._episodes: dict[str, _Episode] = {}
        self._bodies = BodyReader(_MAX_BODY)
        self.closed = False  # true before any agent can notice

    async def run(self) -> None:
        """Serve until cancelled. `uvicorn.Server` is not used, as it takes over the worker's signals."""
        app = create_app(
            [
                Route("/{episode}/v1/chat/completions", self._chat, methods=["POST"]),
                Route("/{episode}/v1/models", self._models),
            ]
        )
        app.add_exception_handler(404, _not_found)
        config = uvicorn.Config(
            app, ws="none", log_config=None, access_log=False, timeout_keep_alive=_KEEP_ALIVE_SECONDS
        )
        state = ServerState()
        server = await asyncio.get_running_loop().create_server(
            lambda: H11Protocol(config, state, app_state={}), sock=self._socket, backlog=_BACKLOG
        )
        try:
            await asyncio.Future()
        finally:
            self.closed = True
            server.close()
            for connection in list(state.connections):
                connection.transport.abort()  # which ends its request, as when a client hangs up
            await asyncio.gather(*state.tasks)

    @contextmanager
    def open(self, policy: Policy, chat: ChatHandler) -> Iterator[Access]:
        """Give an episode a URL and a key, which work until the block ends."""
        name = secrets.token_hex(8)
        episode = self._episodes[name] = _Episode(secrets.token_hex(24), policy, chat)
        try:
            yield Access(f"{self._url}/{name}/v1", episode.key)
        finally:
            del self._episodes[name]

    def _authorize(self, http: Request) -> _Episode:
        episode = self._episodes.get(http.path_params["episode"])
        if not episode:
            raise HTTPException(401, "the episode has ended")
        require_key(http, episode.key)
        return episode

    async def _models(self, http: Request) -> Response:
        policy = self._authorize(http).policy
        return JSONResponse(model_list({policy.name: policy.tokenizer.max_model_len}))

    async def _chat(self, http: Request) -> Response:
        policy = self._authorize(http).policy
        raw = await self._bodies.read(http)
        try:
            body = json_object(raw, from_json)  # unlike `json.loads`, it refuses half of a surrogate pair
            limits.check_plain({**body, "messages": None}, limits.MESSAGE_BYTES)  # `Turns` checks new ones
            request = ChatRequest.parse(body)
            turn = await while_connected(http, self._answer(http, request))
        except PipelineError as error:
            return error_response(error, 400)  # SDKs do not retry this status
        by_id = request.return_tokens_as_token_ids
        name_token = TokenNamer(policy.vocabulary, by_id=by_id) if request.logprobs else None
        return finished_response(ChatFormatter(request, policy.name, name_token), turn)

    async def _answer(self, http: Request, request: ChatRequest) -> Group:
        episode = self._authorize(http)  # it may have ended while the body came
        is_retry = http.headers.get("x-stainless-retry-count", "0") != "0"
        return await episode.chat(request, RetryHeaders(is_retry, http.headers.get("idempotency-key")))


async def _not_found(*_: object) -> Response:
    return error_response(HTTPException(404, "an episode serves only /chat/completions and /models"))
