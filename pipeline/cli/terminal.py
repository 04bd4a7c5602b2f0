"""What every command shares: safe printing, grouped help, one-line errors and ROLLSTREAM_* variables."""

import io
import logging
import os
import re
import sys
from typing import Any, NoReturn

import typer
from typer.core import TyperCommand

from pipeline.config import variable_name
from pipeline.protocol.errors import InvalidRequest, PipelineError

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LOGGERS = ("pipeline", "workers")


def printable(text: object) -> str:
    """Escape control characters, so that what a model or a user wrote cannot move the cursor."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def say(text: object) -> None:
    """Print a line to standard error."""
    print(printable(text), file=sys.stderr, flush=True)


def set_log_level(level: int) -> None:
    for name in _LOGGERS:
        logging.getLogger(name).setLevel(level)


def exit_status(error: Exception) -> int:
    """Return 2 for bad usage or input, and 1 for any other error."""
    return 2 if isinstance(error, InvalidRequest) else 1


class GroupedHelp(TyperCommand):
    """A command whose plain-text help lists each option under its `rich_help_panel`.

    It refuses a flag that is given twice, unless that is repeatable. Typer would drop the first value.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(args=list(args))
        for parameter in given:
            if not parameter.multiple and given.count(parameter) > 1:
                raise InvalidRequest(f"{parameter.opts[0]} is given twice, and takes only one value")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            default = "Arguments" if parameter.param_type_name == "argument" else "Options"
            heading = getattr(parameter, "rich_help_panel", None) or default
            vars(parameter)["show_envvar"] = False  # the last line says it for all
            if record := parameter.get_help_record(ctx):
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)
        formatter.write_paragraph()
        formatter.write_text("Each option can come from a variable too: --NAME is ROLLSTREAM_NAME.")


def new_app(help: str | None = None) -> typer.Typer:
    """Return a Typer application with plain-text help and errors."""
    return typer.Typer(
        help=help,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def launch(app: typer.Typer, name: str) -> NoReturn:
    """Run `app` as the program `name`, and exit. An expected error prints as one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for package in _LOGGERS:
        logger = logging.getLogger(package)
        logger.handlers = [_StderrHandler()]
        logger.propagate = False
    set_log_level(logging.INFO)
    command = typer.main.get_command(app)
    _add_environment_variables(command)
    try:
        command(prog_name=name)
    except (PipelineError, OSError) as error:
        if str(error):
            say(f"rollstream: {error}")
        sys.exit(exit_status(error))
    sys.exit(0)


class _StderrHandler(logging.Handler):
    """Logs to whatever `sys.stderr` is at the time, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        say(f"rollstream: {self.format(record)}")


def _add_environment_variables(command: Any) -> None:
    """Let each option of `command` and its subcommands come from its ROLLSTREAM_* variable."""
    for parameter in command.params:
        if parameter.param_type_name == "option":
            parameter.envvar = variable_name(max(parameter.opts, key=len))
    for subcommand in getattr(command, "commands", {}).values():
        _add_environment_variables(subcommand)
