"""`rollstream serve`: the HTTP gateway."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli import flags, terminal
from pipeline.cli.chat_flags import PromptFlags
from pipeline.cli.listening import listen
from pipeline.files.vocabulary import require_vocabulary
from pipeline.protocol.errors import InvalidRequest
from pipeline.runtime.sockets import url_of
from pipeline.streams.connection import DEFAULT_URL, check_reachable

_DEFAULT_MAX_BODY = 16 << 20


@flags.from_models
def serve(
    prompts: Annotated[PromptFlags, flags.Fields(["chat_template", "chat_template_kwargs"])],
    host: Annotated[
        str, typer.Option(help="Beyond loopback, it needs --api-key or --no-auth.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    tokenizer: Annotated[
        str | None, typer.Option(help="Names tokens in logprobs. Default: the workers'.")
    ] = None,
    api_key: flags.ApiKey = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Let in anyone who can reach the port.")] = False,
    max_jobs: Annotated[int, typer.Option(min=1, help="Jobs in flight before it answers 429.")] = 4096,
    max_body: Annotated[
        int, typer.Option(min=1, help="Bytes in a request before it answers 413.")
    ] = _DEFAULT_MAX_BODY,
    weight_store: Annotated[
        str | None, typer.Option(metavar="DIR_OR_URL", help="Where /update_weights publishes checkpoints.")
    ] = None,
    weights_from: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder under which /update_weights may read checkpoints."),
    ] = None,
    redis: flags.Redis = DEFAULT_URL,
    run: flags.Run = "default",
) -> None:
    """Serve the OpenAI, vLLM, SGLang, Atropos and simple_GRPO dialects, and Prometheus metrics."""
    # Imported here, so that the other commands start without the HTTP server.
    import uvicorn

    from pipeline.gateway.app import create
    from pipeline.gateway.handlers import GatewayConfig, WeightUpdates
    from pipeline.gateway.run_client import RunClient

    refusal = None if api_key or no_auth else "set ROLLSTREAM_API_KEY, or pass --no-auth"
    listener = listen(host, port, refusal=refusal)
    if tokenizer:
        require_vocabulary(tokenizer)
    if bool(weight_store) != bool(weights_from):
        raise InvalidRequest("--weight-store and --weights-from go together")
    updates = WeightUpdates(root=weights_from, store=weight_store) if weights_from and weight_store else None
    chat_options = prompts.chat_options
    asyncio.run(check_reachable(redis, run))
    terminal.say(f"rollstream: serving run {run!r} on {url_of(listener, host)}")
    config = GatewayConfig(max_body=max_body, tokenizer=tokenizer, api_key=api_key, weight_updates=updates)
    app = create(RunClient(redis, run, max_jobs=max_jobs, chat_options=chat_options), config)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=20)).run([listener])
