"""Builds the gateway's app: its routes, and who may call them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from pipeline.gateway import (
    anthropic_messages,
    dialects,
    metrics,
    openai,
    openai_chat,
    openai_completions,
    openai_responses,
    prime_rl,
    simple_grpo,
    translation,
    vllm_tokens,
)
from pipeline.gateway.handlers import Gateway, GatewayConfig, session_of
from pipeline.gateway.run_client import RunClient
from pipeline.protocol.errors import InvalidRequest
from pipeline.runtime.http_server import create_app, require_key, while_connected
from pipeline.runtime.tasks import cancel

Handler = Callable[[Gateway, Request], Awaitable[Response]]


async def _health(gateway: Gateway, _: Request, stages: tuple[str, ...] = ()) -> Response:
    """Answer 200 if a worker of one of `stages` takes jobs or, without any, while the gateway runs."""
    if stages:
        await gateway.client.workers(*stages, wait=False)
    return JSONResponse({"status": "ok"})


async def _generate(gateway: Gateway, http: Request) -> Response:
    """Serve the route that Atropos and SGLang share. Only Atropos sends `prompt`."""
    body = await gateway.read_json(http)
    if "prompt" in body and "sampling_params" in body:
        raise InvalidRequest("sampling_params: goes with input_ids or text, not with prompt")
    if "prompt" in body:
        reply = dialects.generate_atropos(
            gateway.client, dialects.AtroposRequest.parse(body), session_of(http)
        )
    else:
        reply = dialects.generate_sglang(gateway.client, dialects.SGLangRequest.parse(body), session_of(http))
    return await gateway.encoder.response(await while_connected(http, reply))


OPEN_ROUTES: dict[str, Handler] = {
    "GET /livez": _health,
    "GET /health": partial(_health, stages=("generate", "reference")),
    "GET /health_generate": partial(_health, stages=("generate",)),
}
PROTECTED_ROUTES: dict[str, Handler] = {
    "POST /generate": _generate,
    "GET /v1/models": openai.models,
    "POST /v1/chat/completions": openai_chat.chat_completions,
    "POST /v1/completions": openai_completions.completions,
    "POST /v1/responses": partial(translation.serve, openai_responses.OpenAIResponses),
    "POST /v1/messages": partial(translation.serve, anthropic_messages.AnthropicMessages),
    "POST /v1/messages/count_tokens": anthropic_messages.count_tokens,
    "POST /inference/v1/generate": vllm_tokens.generate,
    "POST /tokenize": vllm_tokens.tokenize,
    "POST /pause": prime_rl.pause,
    "POST /resume": prime_rl.resume,
    "POST /update_weights": prime_rl.update_weights,
    "POST /upload": simple_grpo.upload,
    "GET /get": simple_grpo.get,
    "GET /metrics": metrics.metrics,
}


def create(client: RunClient, config: GatewayConfig) -> Starlette:
    """Build the app. It opens `client` when it starts, and closes it when it stops."""
    gateway = Gateway(client, config)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with client.connection, client.pipe:
            receiver = asyncio.create_task(client.receive_updates())
            yield
            await cancel(receiver)

    def route(name: str, handler: Handler) -> Route:
        async def endpoint(http: Request) -> Response:
            if name not in OPEN_ROUTES:
                _authorize(http, config.api_key)
            return await handler(gateway, http)

        method, path = name.split()
        route = Route(path, endpoint)
        route.methods = {method}  # Starlette would add HEAD to GET, and `HEAD /get` would lose a batch
        return route

    routes = [route(*item) for item in (OPEN_ROUTES | PROTECTED_ROUTES).items()]
    return create_app(routes, lifespan, anthropic_messages.error_for)


def _authorize(http: Request, key: str | None) -> None:
    """Require the API key. Without one, refuse browsers, since any web page can call a loopback address."""
    if key:
        require_key(http, key)
    elif "origin" in http.headers or http.headers.get("sec-fetch-site") == "cross-site":
        raise HTTPException(403, "without an API key, web pages may not call the gateway")
