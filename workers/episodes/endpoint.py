"""The server that agents call. A worker has one, and each episode has its own path and key."""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import uvicorn
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from pipeline.gateway.anthropic_messages import AnthropicMessages, error_for
from pipeline.gateway.openai import finished_response, model_list
from pipeline.gateway.openai_chat import ChatFormatter, ChatRequest
from pipeline.gateway.openai_responses import OpenAIResponses
from pipeline.gateway.replies import TokenNamer
from pipeline.gateway.translation import Translation
from pipeline.inputs.vocabulary import Vocabulary
from pipeline.protocol import limits
from pipeline.protocol.errors import InvalidRequest, PipelineError
from pipeline.protocol.messages import Group
from pipeline.runtime.child import url_of
from pipeline.runtime.http_server import (
    BodyReader,
    create_app,
    json_object,
    require_key,
    while_connected,
)
from workers.episodes.turns import MAX_TEXT_BYTES
from workers.text.protocol import TokenizerLike

_MAX_BODY = MAX_TEXT_BYTES + limits.PROMPT_IMAGE_BYTES * 4 // 3  # images come in base64
_BACKLOG = 4096  # connections: all the episodes of a worker may call at once
_KEEP_ALIVE_SECONDS = 3600  # longer than clients keep an idle connection, so that none closes under a request


class RetryHeaders(NamedTuple):
    """What a request's headers say about whether it repeats an earlier one."""

    is_retry: bool = False
    idempotency_key: str | None = None


ChatHandler = Callable[[ChatRequest, RetryHeaders], Awaitable[Group]]  # gives a turn as a group of one sample
TokenCounter = Callable[[ChatRequest], Awaitable[int]]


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
    count_tokens: TokenCounter


_Handler = Callable[[Request, _Episode, dict[str, object]], Awaitable[Response]]


class Endpoint:
    """Serves the chat APIs to the episodes that are open, while `run` runs."""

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
        handlers: dict[str, _Handler] = {
            "chat/completions": self._chat,
            "responses": partial(self._translate, OpenAIResponses),
            "messages": partial(self._translate, AnthropicMessages),
            "messages/count_tokens": self._count_tokens,
        }
        routes = [
            Route(f"/{{episode}}/v1/{path}", partial(self._post, handler), methods=["POST"])
            for path, handler in handlers.items()
        ]
        app = create_app([*routes, Route("/{episode}/v1/models", self._models)], on_error=error_for)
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
    def open(self, policy: Policy, chat: ChatHandler, count_tokens: TokenCounter) -> Iterator[Access]:
        """Give an episode a URL and a key, which work until the block ends."""
        name = secrets.token_hex(8)
        episode = self._episodes[name] = _Episode(secrets.token_hex(24), policy, chat, count_tokens)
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

    async def _post(self, handler: _Handler, http: Request) -> Response:
        episode = self._authorize(http)
        raw = await self._bodies.read(http)
        try:
            body = json_object(raw, from_json)  # unlike `json.loads`, it refuses half of a surrogate pair
            # `Turns` checks the messages that are new.
            limits.check_plain({**body, "messages": None, "input": None}, MAX_TEXT_BYTES)
            return await while_connected(http, handler(http, episode, body))
        except PipelineError as error:
            return error_for(http, error, 400)  # SDKs do not retry this status

    async def _chat(self, http: Request, episode: _Episode, body: dict[str, object]) -> Response:
        request = ChatRequest.parse(body)
        turn = await self._answer(http, request)
        by_id = request.return_tokens_as_token_ids
        name_token = TokenNamer(episode.policy.vocabulary, by_id=by_id) if request.logprobs else None
        return finished_response(ChatFormatter(request, episode.policy.name, name_token), turn)

    async def _translate(
        self, api: type[Translation], http: Request, episode: _Episode, body: dict[str, object]
    ) -> Response:
        translation = api(body)
        translation.model = episode.policy.name
        return translation.finished_response(await self._answer(http, translation.chat))

    async def _count_tokens(self, _: Request, episode: _Episode, body: dict[str, object]) -> Response:
        return JSONResponse({"input_tokens": await episode.count_tokens(AnthropicMessages(body).chat)})

    async def _answer(self, http: Request, request: ChatRequest) -> Group:
        episode = self._authorize(http)  # it may have ended while the body came
        is_retry = http.headers.get("x-stainless-retry-count", "0") != "0"
        return await episode.chat(request, RetryHeaders(is_retry, http.headers.get("idempotency-key")))


async def _not_found(http: Request, _: Exception) -> Response:
    served = "/chat/completions, /responses, /messages and /models"
    return error_for(http, HTTPException(404, f"an episode serves only {served}"))
