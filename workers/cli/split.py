"""`rollstream split`: split decode of one prompt."""

import asyncio
from typing import Annotated

import typer

from pipeline import InvalidRequest, Sampling
from pipeline.cli import flags, terminal
from pipeline.cli.flags import PromptFlags
from pipeline.config import WorkerConfig
from pipeline.inputs.prompts import in_chat
from pipeline.launch.launcher import plan_here
from pipeline.launch.plan import Job
from pipeline.launch.private_redis import redis_or_private
from pipeline.launch.supervisor import Supervisor
from pipeline.protocol.codec import strict_json
from workers.cli.build import parse_layers

app = terminal.new_app()


@app.command(cls=terminal.GroupedHelp, no_args_is_help=True)
@flags.from_models
def split(
    sampling: Annotated[Sampling, flags.sampling_fields(without=["n"])],
    prompts: Annotated[PromptFlags, flags.Fields(["chat", "system"])],
    config: Annotated[WorkerConfig, flags.Fields(["device", "dtype"])],
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    model: Annotated[str, typer.Option(help="A model's name on the hub, or a folder.")],
    layers: Annotated[str, typer.Option(metavar=":K", help="The layers that run here.")],
    as_json: flags.Json = False,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads for the layers here.")] = None,
    redis: flags.RedisOrPrivate = None,
    run: flags.Run = "default",
) -> None:
    """Decode with the first layers here. Without --redis, it starts a worker for the rest."""
    local_layers = parse_layers(layers)
    if local_layers.start or not local_layers.stop:
        raise InvalidRequest(f"layers {layers!r}: the client keeps the first ones, as in :3")
    config = config.for_role("split", model=model, layers=f"{local_layers.stop}:")
    workers = [] if redis else [config]
    if workers and not threads:
        threads = 1  # the client's idle threads would take cores from the worker beside it

    from workers.split.client import SplitClient  # imports torch

    async def decode(client: SplitClient, supervisor: Supervisor) -> None:
        await supervisor.ready()
        asked = in_chat(prompt, prompts.system) if prompts.chat or prompts.system else prompt
        async for token in client.stream(asked, sampling):
            if not as_json:
                print(terminal.printable(token.text), end="", flush=True)
        print(strict_json(token.sample.model_dump(exclude_none=True), ascii=True) if as_json else "")
        terminal.say(
            f"{len(token.sample.token_ids)} tokens; the first after {token.first_token_seconds:.2f} s, "
            f"then {1000 * token.seconds_per_token:.1f} ms each; {token.bytes_sent:,} bytes sent"
        )

    async def main() -> None:
        async with (
            redis_or_private(redis) as url,
            SplitClient(
                model, local_layers.stop, url, run, device=config.device, dtype=config.dtype, threads=threads
            ) as client,
        ):
            supervisor = Supervisor(url, run, plan_here(Job(workers)).workers)
            await supervisor.run(decode(client, supervisor))

    asyncio.run(main())


if __name__ == "__main__":
    terminal.launch(app, "rollstream split")
