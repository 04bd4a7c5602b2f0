"""Builds the gateway's FastAPI app: its routes, and who may call them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pipeline.gateway import (
    atropos,
    health,
    metrics,
    openai,
    openai_chat,
    openai_completions,
    prime_rl,
    sglang,
    simple_grpo,
    vllm_tokens,
)
from pipeline.gateway.bodies import BodyReader
from pipeline.gateway.encoding import ReplyEncoder
from pipeline.gateway.error_replies import error_response
from pipeline.gateway.handlers import (
    Client,
    Config,
    Encoder,
    GatewayConfig,
    JsonBody,
    session_of,
    while_connected,
)
from pipeline.gateway.run_client import RunClient
from pipeline.protocol import errors
from pipeline.protocol.bearer import has_key
from pipeline.runtime.tasks import cancel

_generate_router = APIRouter()

OPEN_ROUTERS = (health.router,)
PROTECTED_ROUTERS = (
    _generate_router,
    openai.router,
    openai_chat.router,
    openai_completions.router,
    vllm_tokens.router,
    prime_rl.router,
    simple_grpo.router,
    metrics.router,
)


@_generate_router.post("/generate")
async def generate(request: Request, client: Client, encoder: Encoder, body: JsonBody) -> Response:
    """Serve the route that Atropos and SGLang share. Only Atropos sends `prompt`."""
    if "prompt" in body and "sampling_params" in body:
        raise errors.InvalidRequest("sampling_params: goes with input_ids or text, not with prompt")
    if "prompt" in body:
        reply = atropos.generate(client, atropos.AtroposRequest.parse(body), session_of(request))
    else:
        reply = sglang.generate(client, sglang.SGLangRequest.parse(body), session_of(request))
    return await encoder.response(await while_connected(request, reply))


async def _authorize(request: Request, config: Config) -> None:
    """Require the API key. Without one, refuse browsers, since any web page can call a loopback address."""
    if config.api_key:
        given = request.headers.get("authorization", "").encode("latin-1")
        if not has_key(given, config.api_key):
            raise HTTPException(401, "send the API key as `Authorization: Bearer KEY`")
    elif "origin" in request.headers or request.headers.get("sec-fetch-site") == "cross-site":
        raise HTTPException(403, "without an API key, web pages may not call the gateway")


def create(client: RunClient, config: GatewayConfig) -> FastAPI:
    """Build the app. It opens `client` when it starts, and closes it when it stops."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with client.connection, client.pipe:
            receiver = asyncio.create_task(client.receive_updates())
            yield
            await cancel(receiver)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.client = client
    app.state.config = config
    app.state.bodies = BodyReader(config.max_body)
    app.state.encoder = ReplyEncoder()
    for router in OPEN_ROUTERS:
        app.include_router(router)
    for router in PROTECTED_ROUTERS:
        app.include_router(router, dependencies=[Depends(_authorize)])
    for kind in (errors.PipelineError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, error_response)
    return app
