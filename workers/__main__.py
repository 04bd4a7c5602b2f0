"""`rollstream worker`. Heavy imports wait until they are needed, so that help and errors come at once."""

import asyncio
import logging
import os
import traceback
from typing import Annotated, Any, Literal

import typer

from pipeline.cli import terminal
from pipeline.protocol.errors import InvalidRequest, PipelineError
from pipeline.serving.worker import Role, Worker
from pipeline.streams.connection import DEFAULT_URL, Connection
from workers.engine.protocol import Scorer
from workers.engine.stub import StubEngine
from workers.roles.generate import Generate
from workers.roles.reference import Reference

app = terminal.new_app()


@app.command(no_args_is_help=True)
def worker(
    role: Literal["generate", "reference"],
    model: Annotated[str | None, typer.Option(help="A model's name on the hub, or a folder.")] = None,
    engine: Annotated[Literal["native", "stub"], typer.Option(help="What computes.")] = "native",
    device: terminal.Device = None,
    dtype: terminal.Dtype = None,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads. Default: all cores.")] = None,
    cache_gib: Annotated[float | None, typer.Option(min=0, help="The KV budget on each device.")] = None,
    max_sequences: Annotated[int | None, typer.Option(min=1, help="The most samples at once.")] = None,
    step_tokens: Annotated[int | None, typer.Option(min=1, help="The most tokens in one step.")] = None,
    step_seconds: Annotated[float, typer.Option(min=0, help="The stub engine's time for a step.")] = 0.0,
    lease: Annotated[float, typer.Option(min=0.2, help="Seconds until a dead worker's jobs move.")] = 30.0,
    stall_timeout: Annotated[float, typer.Option(min=0.2, help="Seconds until a step counts as hung.")] = 300,
    quiet: Annotated[bool, typer.Option("--quiet", help="Log only warnings.")] = False,
    redis: terminal.Redis = DEFAULT_URL,
    run: terminal.Run = "default",
) -> None:
    """Serve one stage of a run. SIGTERM finishes the jobs held; Ctrl-C gives them back."""
    if quiet:
        for package in ("pipeline", "workers"):
            logging.getLogger(package).setLevel(logging.WARNING)

    def make_engine() -> Scorer:
        if engine == "stub":
            return StubEngine(step_seconds, max_sequences)
        if not model:
            raise InvalidRequest(f"a {role} worker needs --model")
        from workers.engine.device import Device
        from workers.engine.native import NativeEngine

        loaded = Device(
            model, device, dtype, cache_gib=cache_gib, threads=threads, stall_timeout=stall_timeout
        )
        return NativeEngine(loaded, max_sequences, step_tokens)

    async def check_redis() -> None:
        async with Connection(redis, run):
            pass

    asyncio.run(check_redis())
    served: Role[Any] = Generate(make_engine()) if role == "generate" else Reference(make_engine())
    asyncio.run(_serve(Connection(redis, run), served, lease))


async def _serve(connection: Connection, role: Role[Any], lease: float) -> None:
    worker, status = Worker(connection, role, lease), 0
    worker.obey_signals()
    try:
        await worker.run()
    except PipelineError as error:
        terminal.say(f"rollstream: {error}")
        status = 2 if isinstance(error, InvalidRequest) else 1
    except Exception:
        terminal.say(traceback.format_exc())
        status = 1
    os._exit(status)  # an orderly exit would wait for the model's thread, which may hang


if __name__ == "__main__":
    for name, value in {"TRANSFORMERS_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false"}.items():
        os.environ.setdefault(name, value)
    terminal.launch(app, "rollstream worker")
