"""`rollstream worker`. Heavy imports wait until they are needed, so that help and errors come at once."""

import asyncio
import logging
import os
import traceback
from typing import Annotated, Any, Literal

import typer

from pipeline.cli import terminal
from pipeline.cli.crew import cores
from pipeline.protocol.errors import InvalidRequest, PipelineError
from pipeline.serving.role import Role
from pipeline.serving.worker import Worker
from pipeline.streams.connection import DEFAULT_URL, Connection
from workers.engine.protocol import Scorer
from workers.engine.stub import StubEngine
from workers.roles.generate import Generate
from workers.roles.reference import Reference
from workers.roles.reward import Reward

app = terminal.new_app()


@app.command(no_args_is_help=True)
def worker(
    role: Literal["generate", "reference", "reward", "split"],
    model: Annotated[str | None, typer.Option(help="A model's name on the hub, or a folder.")] = None,
    engine: Annotated[Literal["native", "stub"], typer.Option(help="What computes.")] = "native",
    layers: Annotated[str | None, typer.Option(metavar="A:B", help="A split worker's layers.")] = None,
    reward: terminal.Reward = None,
    reward_timeout: Annotated[float, typer.Option(min=0.01, help="Seconds for one call of the reward.")] = 30,
    device: terminal.Device = None,
    dtype: terminal.Dtype = None,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads. Default: all cores.")] = None,
    cache_gib: Annotated[float | None, typer.Option(min=0, help="The KV budget on each device.")] = None,
    max_sequences: Annotated[int | None, typer.Option(min=1, help="The most samples at once.")] = None,
    step_tokens: Annotated[int | None, typer.Option(min=1, help="The most tokens in one step.")] = None,
    step_seconds: Annotated[float, typer.Option(min=0, help="The stub engine's time for a step.")] = 0.0,
    lease: Annotated[
        float | None,
        typer.Option(min=0.2, help="Seconds until a dead worker's jobs move: 30, or 5 for split."),
    ] = None,
    session_timeout: Annotated[
        float, typer.Option(min=0.1, help="Seconds until an idle session ends.")
    ] = 300,
    stall_timeout: Annotated[float, typer.Option(min=0.2, help="Seconds until a step counts as hung.")] = 300,
    quiet: Annotated[bool, typer.Option("--quiet", help="Log only warnings.")] = False,
    redis: terminal.Redis = DEFAULT_URL,
    run: terminal.Run = "default",
) -> None:
    """Serve one stage of a run. SIGTERM finishes the jobs held; Ctrl-C gives them back."""
    if quiet:
        for package in ("pipeline", "workers"):
            logging.getLogger(package).setLevel(logging.WARNING)

    if (role == "split") != bool(layers):
        raise InvalidRequest("a split worker needs --layers, and no other role takes it")
    if role == "split" and engine != "native":
        raise InvalidRequest("split decode runs on the native engine only")

    def load() -> Any:
        if not model:
            raise InvalidRequest(f"a {role} worker needs --model")
        span = terminal.layer_range(layers or ":")
        if layers and not span.start:
            raise InvalidRequest("layers: the client holds layer 0, so a split worker begins at 1 or later")
        from workers.engine.device import Device

        return Device(
            model, device, dtype, span, cache_gib=cache_gib, threads=threads, stall_timeout=stall_timeout
        )

    def make_engine() -> Scorer:
        if engine == "stub":
            return StubEngine(step_seconds, max_sequences)
        loaded = load()
        from workers.engine.native import NativeEngine

        return NativeEngine(loaded, max_sequences, step_tokens)

    async def check_redis() -> None:
        async with Connection(redis, run):
            pass

    asyncio.run(check_redis())
    connection = Connection(redis, run)
    served: Role[Any]
    if role == "reward":
        if not reward:
            raise InvalidRequest("a reward worker needs --reward")
        served = Reward(reward, reward_timeout, threads or cores(), model)
    elif role == "split":
        loaded = load()
        from workers.roles.split import Split

        served = Split(loaded, connection, max_sequences or 256, session_timeout)
    else:
        served = Generate(make_engine(), connection) if role == "generate" else Reference(make_engine())
    asyncio.run(_serve(connection, served, lease or (5 if role == "split" else 30)))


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
    terminal.launch(app, "rollstream worker")
