"""Every command, by its name."""

import typer

from pipeline.cli import main
from workers.cli import check, publish, split, train, worker

COMMANDS = {
    **typer.main.get_command(main.app).commands,
    "worker": typer.main.get_command(worker.app),
    "split": typer.main.get_command(split.app),
    "train": typer.main.get_command(train.app),
    "publish": typer.main.get_command(publish.app),
    "check": typer.main.get_command(check.app),
}
