"""The commands that run until they are stopped: `rollstream serve`, `view` and `up`."""

import asyncio
import ipaddress
import socket
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli import flags, terminal
from pipeline.cli.flags import PromptFlags
from pipeline.config import WorkerConfig, parse_teachers
from pipeline.inputs.vocabulary import require_vocabulary
from pipeline.launch.launcher import open_launcher, read_sizes
from pipeline.launch.placement import plan_beside_trainer
from pipeline.launch.plan import Job, Plan, named_devices, stage_workers
from pipeline.launch.supervisor import Supervisor
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.limits import PROMPT_IMAGE_BYTES
from pipeline.runtime.child import url_of
from pipeline.streams.transport.connection import DEFAULT_URL, Connection, check_reachable

_DEFAULT_MAX_BODY = 16 << 20
_IMAGE_ROOM = PROMPT_IMAGE_BYTES * 4 // 3  # as base64


def listen(host: str, port: int, *, refusal: str | None) -> socket.socket:
    """Return a listening socket. With a `refusal`, which says what to do, only loopback is allowed."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except OSError as error:
        raise InvalidRequest(f"--host {host!r}: {error.strerror}") from None
    if refusal and not ipaddress.ip_address(address[0]).is_loopback:
        raise InvalidRequest(f"{host} is not loopback: {refusal}")
    try:
        listener = socket.create_server(address, family=family, backlog=4096)
    except OSError as error:
        raise OSError(f"{error.strerror}; choose another --port or --host") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@flags.from_models
def serve(
    prompts: Annotated[
        PromptFlags, flags.Fields(["chat_template", "chat_template_kwargs", "processor_kwargs"])
    ],
    host: Annotated[
        str,
        flags.access_option(
            help="The address to listen on. Beyond loopback, it needs --api-key or --no-auth."
        ),
    ] = "127.0.0.1",
    port: flags.Port = 8000,
    tokenizer: Annotated[
        str | None, typer.Option(help="Names tokens in logprobs. Default: the workers'.")
    ] = None,
    api_key: flags.ApiKey = None,
    no_auth: Annotated[
        bool, flags.access_option("--no-auth", help="Let in anyone who can reach the port.")
    ] = False,
    max_jobs: Annotated[int, typer.Option(min=1, help="Jobs in flight before it answers 429.")] = 4096,
    max_body: Annotated[
        int | None,
        typer.Option(
            min=1, help="Bytes in a request before it answers 413. Default: 16 MiB, besides images."
        ),
    ] = None,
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
    """Serve a run over HTTP. It has the APIs of OpenAI, Anthropic, vLLM, SGLang, Atropos and simple_GRPO,
    and Prometheus metrics.
    """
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
    config = GatewayConfig(
        max_body=max_body or _DEFAULT_MAX_BODY,
        image_room=0 if max_body else _IMAGE_ROOM,
        tokenizer=tokenizer,
        api_key=api_key,
        weight_updates=updates,
    )
    app = create(RunClient(redis, run, max_jobs=max_jobs, chat_options=chat_options), config)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=20)).run([listener])


def view(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[PATH]...",
            help="An output or a training folder, or several to compare. Default: the live run at --redis.",
        ),
    ] = None,
    host: Annotated[
        str, flags.access_option(help="The address to listen on. Beyond loopback, it needs --api-key.")
    ] = "127.0.0.1",
    port: flags.Port = 8800,
    api_key: flags.ApiKey = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(help="Gives tokens their text. Default: the model's, if this machine has it."),
    ] = None,
    redis: flags.Redis = DEFAULT_URL,
    run: flags.Run = "default",
) -> None:
    """Watch, read and compare runs in a web page."""
    # Imported here, so that the other commands start without the HTTP server.
    import uvicorn

    from pipeline.viewer.app import create
    from pipeline.viewer.comparison import open_sources
    from pipeline.viewer.sources.live import LiveSource
    from pipeline.viewer.sources.protocol import Source

    sources: Sequence[Source] = (
        open_sources(paths) if paths else [LiveSource(Connection(redis, run, outage_timeout=0))]
    )
    titles = ", ".join(source.about.title for source in sources)
    app = create(*sources, key=api_key, vocabulary=require_vocabulary(tokenizer) if tokenizer else None)
    with listen(host, port, refusal=None if api_key else "set ROLLSTREAM_API_KEY") as listener:
        terminal.say(f"rollstream: showing {titles} on {url_of(listener, host)}")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)).run([listener])


@flags.from_models
def up(
    # --devices replaces --device. An attached server takes one worker, so `rollstream worker` attaches to it.
    config: Annotated[WorkerConfig, flags.stage_fields(without=["device", "engine_url", "engine_model"])],
    command_line: flags.CommandLine,
    model: Annotated[str | None, typer.Option(help="The model of the generate workers.")] = None,
    reference: Annotated[str | None, typer.Option(help="The model of the reference workers.")] = None,
    teacher: flags.Teacher = None,
    devices: Annotated[
        str | None,
        flags.placement_option(
            help="The workers' devices, as in 0,1,2 or cpu,cpu. Default: every GPU, or cpu."
        ),
    ] = None,
    reference_workers: Annotated[
        int | None,
        flags.placement_option(
            min=1, help="Workers for each reference or teacher. Default: a quarter of the devices in all."
        ),
    ] = None,
    trainer_ranks: Annotated[
        int | None,
        flags.placement_option(
            min=0,
            metavar="N",
            help="Leave the first N GPUs to your trainer. Default: room beside the first GPU's worker.",
        ),
    ] = None,
    dry_run: flags.DryRun = False,
    ray: flags.Ray = None,
    redis: flags.Redis = DEFAULT_URL,
    run: flags.Run = "default",
) -> None:
    """Start one worker on each device, and restart those that die."""
    stages = stage_workers(config, model=model, reference=reference, teachers=parse_teachers(teacher))
    if not stages:
        raise InvalidRequest("give --model, --agent, --reference, --teacher or --reward")
    command_line.refuse_unused(config.model_fields_set, stages)
    if not reference and not teacher:
        command_line.refuse(["reference_workers"], "there is no --reference or --teacher")
    if not model:
        command_line.refuse(["trainer_ranks"], "there is no --model")
    if ray:
        command_line.refuse(["devices"], "--ray uses the cluster's devices")
    if trainer_ranks is None and (devices or ray):
        trainer_ranks = 0
    job = Job(stages, reference_workers=reference_workers)

    def announce(placed: Plan) -> None:
        where = (f"{one.name} on {(one.worker and one.worker.device) or 'cpu'}" for one in placed.workers)
        terminal.say(f"rollstream: run {run!r} is served by {', '.join(where)}")
        if placed.ranks and not trainer_ranks:
            left = f"{placed.ranks[0].share:.0%} of cuda:0"
            terminal.say(f"rollstream: {left} is left for a trainer; --trainer-ranks 0 uses it")

    async def main(placed: Plan) -> None:
        await check_reachable(redis, run)
        supervisor = Supervisor(redis, run, placed.workers, launcher=launcher, max_crashes=None)
        await supervisor.run_until_signal(on_ready=partial(announce, placed))

    with open_launcher(ray) as launcher:
        hosts = launcher.hosts
        if devices:
            hosts = [replace(hosts[0], devices=named_devices(hosts[0], devices))]
        placed = plan_beside_trainer(hosts, job, read_sizes(job), trainer_ranks)
        if dry_run:
            print(placed.table())
        else:
            asyncio.run(main(placed))
