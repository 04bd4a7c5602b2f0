"""`rollstream view`: the web page."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli import flags, terminal
from pipeline.cli.listening import listen
from pipeline.files.vocabulary import require_vocabulary
from pipeline.runtime.sockets import url_of
from pipeline.streams.connection import DEFAULT_URL, Connection


def view(
    path: Annotated[
        Path | None, typer.Argument(help="An output, or a training folder. Default: the live run at --redis.")
    ] = None,
    host: Annotated[str, typer.Option(help="Beyond loopback, it needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8800,
    api_key: flags.ApiKey = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(help="Gives tokens their text. Default: the model's, if this machine has it."),
    ] = None,
    redis: flags.Redis = DEFAULT_URL,
    run: flags.Run = "default",
) -> None:
    """Serve a web page to watch a run and read its rollouts."""
    # Imported here, so that the other commands start without the HTTP server.
    import uvicorn

    from pipeline.viewer.app import create
    from pipeline.viewer.sources.live import LiveSource
    from pipeline.viewer.sources.output import OutputSource
    from pipeline.viewer.sources.protocol import Source
    from pipeline.viewer.sources.training import TrainingSource

    source: Source
    if path is None:
        source = LiveSource(Connection(redis, run, outage_timeout=0))
    else:
        source = TrainingSource(path) if path.is_dir() else OutputSource(path)
    app = create(source, key=api_key, vocabulary=require_vocabulary(tokenizer) if tokenizer else None)
    with listen(host, port, refusal=None if api_key else "set ROLLSTREAM_API_KEY") as listener:
        terminal.say(f"rollstream: showing {source.about.title} on {url_of(listener, host)}")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)).run([listener])
