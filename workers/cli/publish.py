"""`rollstream publish`: announces a checkpoint as the next policy version."""

from typing import Annotated

import typer

from pipeline.cli import flags, terminal
from pipeline.streams.transport.connection import DEFAULT_URL

app = terminal.new_app()


@app.command(cls=terminal.GroupedHelp, no_args_is_help=True)
def publish(
    checkpoint: Annotated[str, typer.Argument(help="A model, a PEFT adapter, or safetensors files.")],
    store: Annotated[
        str, typer.Option(metavar="DIR_OR_URL", help="The weight store, which all generate workers can read.")
    ],
    dtype: Annotated[
        str | None,
        typer.Option(
            help="The published dtype. Default: the workers' if half precision, else the checkpoint's."
        ),
    ] = None,
    redis: flags.Redis = DEFAULT_URL,
    run: flags.Run = "default",
) -> None:
    """Announce a checkpoint as the next policy version, and print its number."""
    from workers.model.checkpoint.loading import quiet
    from workers.model.devices import named_dtype
    from workers.weights.publisher import Publisher
    from workers.weights.saved import read_checkpoint

    quiet()
    with Publisher(store, redis, run, dtype=named_dtype(dtype) if dtype else None) as publisher:
        version = publisher.publish(read_checkpoint(checkpoint, publisher.layout()))
    print(version)


if __name__ == "__main__":
    terminal.launch(app, "rollstream publish")
