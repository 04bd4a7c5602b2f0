"""`rollstream worker`: serves one stage of a run."""

import asyncio
import logging
import os
import traceback
from contextlib import suppress
from typing import Annotated, Any, NoReturn

import typer

from pipeline.cli import flags, terminal
from pipeline.config import OPTIONS, REMOTE_ENGINES, RoleName, WorkerConfig
from pipeline.launch.launcher import local_host
from pipeline.launch.placement import place_server
from pipeline.protocol.errors import PipelineError, RedisUnavailable
from pipeline.serving.role import Role
from pipeline.serving.worker import Worker
from pipeline.streams.status import report_loading
from pipeline.streams.transport.connection import DEFAULT_URL, Connection
from workers.cli.build import build_role, check_config

app = terminal.new_app()


@app.command(cls=terminal.GroupedHelp, no_args_is_help=True)
@flags.from_models
def worker(
    config: Annotated[WorkerConfig, flags.Fields(OPTIONS)],
    command_line: flags.CommandLine,
    role: Annotated[RoleName, typer.Argument(help="The stage to serve.")],
    quiet: Annotated[bool, typer.Option("--quiet", help="Log only warnings.")] = False,
    redis: flags.Redis = DEFAULT_URL,
    run: flags.Run = "default",
) -> None:
    """Serve one stage of a run. SIGTERM finishes the jobs held; Ctrl-C gives them back."""
    if quiet:
        terminal.set_log_level(logging.WARNING)
    config = config.replace(role=role)
    check_config(config)
    command_line.refuse_unused(OPTIONS, [config])
    if config.engine in REMOTE_ENGINES and config.uses("engine") and not config.engine_url:
        config = place_server(local_host(), config)
    connection = Connection(redis, run)
    # This also checks that Redis answers, before a model is loaded, which can take minutes.
    asyncio.run(report_loading(redis, run, config.stage, is_loading=True))
    try:
        built = build_role(config, connection)
    except BaseException:
        with suppress(RedisUnavailable):
            asyncio.run(report_loading(redis, run, config.stage, is_loading=False))
        raise
    asyncio.run(_serve(connection, built, config))


async def _serve(connection: Connection, role: Role[Any], config: WorkerConfig) -> NoReturn:
    """Run the worker loop, print the error that ends it if there is one, and exit the process."""
    worker = Worker(connection, role, config)
    worker.install_signal_handlers()
    status = 0
    try:
        await worker.run()
    except PipelineError as error:
        terminal.say(f"rollstream: {error}")
        status = terminal.exit_status(error)
    except Exception:
        terminal.say(traceback.format_exc())
        status = 1
    os._exit(status)  # an orderly exit would wait for the model's thread, which may hang
