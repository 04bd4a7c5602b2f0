"""`rollstream up`: this machine's workers, supervised."""

import asyncio
import os
import signal
import subprocess
from contextlib import suppress
from typing import Annotated, Any

import typer

from pipeline.cli import terminal
from pipeline.cli.crew import Crew, Post
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.tasks import first_of
from pipeline.streams.connection import DEFAULT_URL, check_reachable


def up(
    model: Annotated[str | None, typer.Option(help="The model of the generate workers.")] = None,
    reference: Annotated[str | None, typer.Option(help="The model of the reference workers.")] = None,
    reward: terminal.Reward = None,
    devices: Annotated[str | None, typer.Option(help="0,1,2 or cpu,cpu. Default: every GPU, or cpu.")] = None,
    reference_workers: Annotated[
        int | None, typer.Option(min=1, help="Default: a quarter of the devices.")
    ] = None,
    engine: terminal.Engine = "native",
    dtype: terminal.Dtype = None,
    redis: terminal.Redis = DEFAULT_URL,
    run: terminal.Run = "default",
) -> None:
    """Start one worker on each device, and restart those that die."""
    names = [name.strip() for name in devices.split(",")] if devices else gpus() or ["cpu"]
    posts = assign(
        [f"cuda:{name}" if name.isdigit() else name for name in names],
        model,
        reference,
        reference_workers,
        engine,
        dtype,
    )
    posts += [Post("reward", {"reward": reward, "model": model or reference})] if reward else []
    if not posts:
        raise InvalidRequest("give --model, --reference or --reward")

    async def announce(crew: Crew) -> None:
        await crew.ready()
        workers = ", ".join(f"{post.role} on {post.device or 'cpu'}" for post in posts)
        terminal.say(f"rollstream: run {run!r} is served by {workers}")
        await asyncio.Future()

    async def main() -> None:
        await check_reachable(redis, run)
        crew, ending = Crew(redis, run, posts, max_crashes=None), asyncio.Event()

        def end(how: signal.Signals) -> None:
            crew.farewell = how
            ending.set()

        for how in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(how, end, how)
        await crew.attend(first_of(announce(crew), ending.wait()))

    asyncio.run(main())


def assign(
    devices: list[str],
    model: str | None,
    reference: str | None,
    scorers: int | None,
    engine: str,
    dtype: str | None,
) -> list[Post]:
    """The last devices score, and the others generate. A single device does both."""
    generating = bool(model) or engine == "stub"
    scorers = (scorers or (max(1, len(devices) // 4) if generating else len(devices))) if reference else 0
    if scorers > len(devices):
        raise InvalidRequest(
            f"{scorers} reference workers need as many devices, and there are {len(devices)}"
        )
    split = len(devices) - scorers
    generator: dict[str, Any] = {"model": model, "engine": engine, "dtype": dtype}
    scorer = {"model": reference, "engine": "stub" if engine == "stub" else "native", "dtype": dtype}
    return [
        *(
            Post("generate", {**generator, "device": device})
            for device in devices[: split or 1]
            if generating
        ),
        *(Post("reference", {**scorer, "device": device}) for device in devices[split:]),
    ]


def gpus() -> list[str]:
    """Without torch, which would hold memory on each for as long as this process lives."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [f"cuda:{i}" for i, name in enumerate(visible.split(",")) if name.strip() not in ("", "-1")]
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True, timeout=30)
        return [f"cuda:{i}" for i in range(listing.stdout.count("(UUID: GPU-"))]
    return []
