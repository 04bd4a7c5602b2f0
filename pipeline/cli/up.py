"""`rollstream up`: this machine's workers, supervised."""

import asyncio
from typing import Annotated

import typer

from pipeline.cli import flags, terminal
from pipeline.launch.config import WorkerConfig
from pipeline.launch.placement import assign_devices, parse_devices, stage_workers
from pipeline.launch.supervisor import Supervisor
from pipeline.launch.teachers import parse_teachers
from pipeline.protocol.errors import InvalidRequest
from pipeline.streams.connection import DEFAULT_URL, check_reachable


@flags.from_models
def up(
    # --devices replaces --device. An attached server takes one worker, so `rollstream worker` attaches to it.
    config: Annotated[WorkerConfig, flags.stage_fields(without=["device", "engine_url", "engine_model"])],
    command_line: flags.CommandLine,
    model: Annotated[str | None, typer.Option(help="The model of the generate workers.")] = None,
    reference: Annotated[str | None, typer.Option(help="The model of the reference workers.")] = None,
    teacher: flags.Teacher = None,
    devices: Annotated[str | None, typer.Option(help="0,1,2 or cpu,cpu. Default: every GPU, or cpu.")] = None,
    reference_workers: Annotated[
        int | None,
        typer.Option(min=1, help="For each reference or teacher. Default: a quarter of the devices in all."),
    ] = None,
    redis: flags.Redis = DEFAULT_URL,
    run: flags.Run = "default",
) -> None:
    """Start one worker on each device, and restart those that die."""
    stages = stage_workers(config, model=model, reference=reference, teachers=parse_teachers(teacher))
    workers = assign_devices(stages, parse_devices(devices), reference_workers)
    if not workers:
        raise InvalidRequest("give --model, --agent, --reference, --teacher or --reward")
    command_line.refuse_unused(config.model_fields_set, workers)
    if not reference and not teacher:
        command_line.refuse(["reference_workers"], "there is no --reference or --teacher")

    def announce() -> None:
        placed = ", ".join(f"{worker.stage} on {worker.device or 'cpu'}" for worker in workers)
        terminal.say(f"rollstream: run {run!r} is served by {placed}")

    async def main() -> None:
        await check_reachable(redis, run)
        await Supervisor(redis, run, workers, max_crashes=None).run_until_signal(on_ready=announce)

    asyncio.run(main())
