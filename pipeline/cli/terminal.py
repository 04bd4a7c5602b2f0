"""What every command shares: safe printing, one-line errors, and options from the environment."""

import io
import logging
import os
import re
import sys
from typing import Annotated, Any, Literal, NoReturn

import typer

from pipeline.protocol.errors import InvalidRequest, PipelineError

Redis = Annotated[str, typer.Option(metavar="URL", help="The Redis server.")]
OwnRedis = Annotated[
    str | None, typer.Option(metavar="URL", help="The Redis server. Default: a private one.")
]
Run = Annotated[str, typer.Option(metavar="NAME", help="The run. Runs on one server do not see each other.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda:1, or cuda:0,cuda:1 to spread one model.")]
Dtype = Annotated[str | None, typer.Option(help="Default: float32 on a CPU, bfloat16 on CUDA.")]
Reward = Annotated[
    str | None, typer.Option(metavar="NAME", help="exact_match, last_number, math_verify or module:function.")
]
PromptColumn = Annotated[str | None, typer.Option(help="The column that holds the prompt.")]
Encoding = Annotated[str | None, typer.Option(help="Default: UTF-8, UTF-16 or Windows-1252, as it looks.")]
Chat = Annotated[bool, typer.Option("--chat", help="Wrap text in the model's chat template.")]
System = Annotated[str | None, typer.Option(help="A system message. Implies --chat.")]
Engine = Annotated[Literal["native", "vllm", "sglang", "stub"], typer.Option(help="What generates.")]
MaxTokens = Annotated[int, typer.Option(help="The longest sample.")]
Temperature = Annotated[float, typer.Option(help="0 is greedy.")]
TopP = Annotated[float, typer.Option(help="1 is off.")]
TopK = Annotated[int, typer.Option(help="0 is off.")]
Seed = Annotated[int | None, typer.Option(help="Default: a new one for each prompt.")]
Stop = Annotated[list[str] | None, typer.Option(help="End a sample at this text. Repeatable.")]
IgnoreEos = Annotated[bool, typer.Option("--ignore-eos", help="Go on past the model's stop tokens.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Models and users can write anything. Here it stays text, and moves no cursor."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def layer_range(text: str) -> slice:
    if not (found := re.fullmatch(r"(\d{0,6}):(\d{0,6})", text)):
        raise InvalidRequest(f"layers {text!r}: write a range such as :3, 3:17 or 17:")
    return slice(*(int(end) if end else None for end in found.groups()))


def say(text: object) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"rollstream: {self.format(record)}")  # sys.stderr as it is now: a progress bar replaces it


def new_app(help: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=help,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def launch(app: typer.Typer, name: str) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for package in ("pipeline", "workers"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Log()], False
        logger.setLevel(logging.INFO)
    command = typer.main.get_command(app)
    _from_environment(command)
    try:
        command(prog_name=name)
    except (PipelineError, OSError) as error:
        if str(error):
            say(f"rollstream: {error}")
        sys.exit(2 if isinstance(error, InvalidRequest) else 1)
    sys.exit(0)


def _from_environment(command: Any) -> None:
    for option in command.params:
        if option.param_type_name == "option":
            option.envvar = "ROLLSTREAM_" + max(option.opts, key=len).lstrip("-").upper().replace("-", "_")
    for child in getattr(command, "commands", {}).values():
        _from_environment(child)
