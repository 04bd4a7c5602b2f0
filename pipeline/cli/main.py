"""The entry point of `rollstream`, and its list of commands."""

import os

import typer

from pipeline.cli import terminal
from pipeline.cli.admin import dead, delete, status
from pipeline.cli.report import report
from pipeline.cli.run import run
from pipeline.cli.serve import serve, up, view
from pipeline.runtime.child import python

app = terminal.new_app("Rollouts and reference logprobs for RL post-training, on Redis streams.")


def _add_exec_command(name: str, *, module: str, help: str) -> None:
    """Add a command that replaces this process with `python -m module`.

    Commands that need torch live in `workers`, which this package does not import. With exec, signals sent
    to this process reach them.
    """

    def command(context: typer.Context) -> None:
        arguments = python(module, *context.args)
        os.execv(arguments[0], arguments)

    pass_through = {
        "allow_extra_args": True,
        "ignore_unknown_options": True,
        "allow_interspersed_args": False,
    }
    app.command(name, help=help, add_help_option=False, context_settings=pass_through)(command)


for command in (run, report, view, up, serve, status, dead, delete):
    app.command(cls=terminal.GroupedHelp)(command)
_add_exec_command("worker", module="workers", help="Serve one stage of a run.")
_add_exec_command(
    "train", module="workers.training", help="Train a model with RL, or distil a teacher into it."
)
_add_exec_command(
    "split", module="workers.cli.split", help="Decode with the first layers here, the rest on workers."
)
_add_exec_command(
    "publish", module="workers.cli.publish", help="Announce a checkpoint as the next policy version."
)
_add_exec_command(
    "check", module="workers.cli.check", help="Compare a worker's logprobs with a plain forward pass."
)


def main() -> None:
    terminal.launch(app, "rollstream")
