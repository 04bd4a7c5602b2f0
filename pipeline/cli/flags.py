"""Makes a command's flags from pydantic models, and declares the flags that several commands share."""

import functools
import inspect
import json
import os
import tomllib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

import typer
from pydantic import BaseModel

from pipeline.config import OPTIONS, Flag, WorkerConfig, flag_name, variable_name
from pipeline.inputs.prompts import ChatFormat, Rows
from pipeline.protocol import limits
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.samples import ChatOptions, Sampling
from pipeline.rows import json_cell

T = TypeVar("T")

# Options under a heading of `--help`
redis_option = functools.partial(typer.Option, rich_help_panel="Redis")
placement_option = functools.partial(typer.Option, rich_help_panel="Placement")
access_option = functools.partial(typer.Option, rich_help_panel="Access")
_teacher_option = functools.partial(typer.Option, rich_help_panel="Teachers")

Redis = Annotated[str, redis_option(metavar="URL", help="The Redis server.")]
RedisOrPrivate = Annotated[
    str | None, redis_option(metavar="URL", help="The Redis server. Default: a private one.")
]
Run = Annotated[str, redis_option(metavar="NAME", help="The run. Runs on one server do not see each other.")]
Port = Annotated[int, access_option(min=0, max=65535, help="The port to listen on. 0 takes a free one.")]
ApiKey = Annotated[
    str | None, access_option(help="The key that clients must give. Safer in the environment than here.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DryRun = Annotated[
    bool, placement_option("--dry-run", help="Print each process with its devices and its memory, and stop.")
]
Ray = Annotated[
    str | None,
    placement_option(metavar="ADDRESS", help="Start the processes on this Ray cluster: auto, or HOST:PORT."),
]

Teacher = Annotated[
    list[str] | None,
    _teacher_option(
        metavar="[NAME=]MODEL", help="A model that scores in the stage reference:NAME. Repeatable."
    ),
]
ScoreTopLogprobs = Annotated[
    int, _teacher_option(min=0, max=limits.TOP_LOGPROBS, help="How many top tokens each teacher gives.")
]


def _read_config(context: typer.Context, path: Path | None) -> Path | None:
    """Make a TOML file's keys the defaults of the command's flags. `input` is its file of prompts."""
    if not path:
        return None
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"--config {path}: {error}") from None
    flags = {"input" if one.name == "file" else one.name: one for one in context.command.params}
    context.default_map = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in flags or name == "config_file":
            raise InvalidRequest(f"--config {path}: {key!r} is not a flag of this command")
        if name != key and name in values:
            raise InvalidRequest(f"--config {path}: {name} is given twice")
        if (name in OPTIONS and OPTIONS[name].secret) or (name == "redis" and "@" in str(value)):
            raise InvalidRequest(
                f"--config {path}: the file is saved, so give {key} as {variable_name(name)}"
            )
        items = value if isinstance(value, list) else [value]
        if isinstance(value, list) and not flags[name].multiple:
            raise InvalidRequest(f"--config {path}: {key} takes one value")
        # As text, so that each is checked as if it had been typed.
        texts = [item if isinstance(item, str) else json.dumps(item, default=str) for item in items]
        context.default_map[str(flags[name].name)] = texts if flags[name].multiple else texts[0]
    return path


ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="TOML",
        help="A recipe: a TOML file whose keys are flags. A flag here wins.",
        is_eager=True,
        callback=_read_config,
    ),
]


@dataclass(frozen=True)
class Fields:
    """Chooses the fields of a model that a command takes as flags. By default it takes all."""

    only: Collection[str] | None = None
    without: Collection[str] = ()

    def of(self, model: type[BaseModel]) -> list[str]:
        return [name for name in self.only or model.model_fields if name not in self.without]


def sampling_fields(*, without: Collection[str] = ()) -> Fields:
    """Choose the fields of `Sampling` that have flags. The others come from a row's `sampling` column."""
    return Fields(without=["stop_token_ids", "top_logprobs", "skip_special_tokens", *without])


def stage_fields(*, without: Collection[str]) -> Fields:
    """Choose the options of all workers but split ones. A command gives each its model and name."""
    names = [name for name, option in OPTIONS.items() if set(option.roles) != {"split"}]
    return Fields(names, without=["model", "name", *without])


@dataclass(frozen=True)
class CommandLine:
    """The names of the flags that were typed or in a config file, for refusing those without effect.

    Environment variables are exempt, since one environment serves many commands.
    """

    names: Sequence[str]
    typed: Sequence[str]  # those that are not from the file

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Raise if one of these flags was typed."""
        if given := [flag_name(name) for name in names if name in self.names]:
            raise InvalidRequest(f"{' and '.join(given)} would have no effect: {reason}")

    def refuse_unused(self, options: Collection[str], workers: Sequence[WorkerConfig]) -> None:
        """Raise if one of these worker options was typed, and applies to none of `workers`."""
        typed = [name for name in self.names if name in options]
        if unused := [flag_name(name) for name in typed if not any(one.uses(name) for one in workers)]:
            started = ", ".join(dict.fromkeys(map(_describe, workers))) or "none"
            raise InvalidRequest(
                f"no worker that this command starts uses {' or '.join(unused)}; it starts {started}"
            )


def _describe(worker: WorkerConfig) -> str:
    return f"{worker.role} ({worker.engine} engine)" if worker.uses("engine") else worker.role


def from_models(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each parameter of a command that is a pydantic model into a flag for each of the model's fields.

    The command gets the model, with only those fields set that a flag or a variable gave. A parameter named
    `command_line` gets the `CommandLine`. Typer handles the others as usual.
    """
    own = inspect.signature(command).parameters
    models: dict[str, tuple[type[BaseModel], list[str]]] = {}
    flags: list[Parameter] = []
    for name, parameter in own.items():
        model, *metadata = get_args(parameter.annotation) or [parameter.annotation]
        if inspect.isclass(model) and issubclass(model, BaseModel):
            fields = _find(Fields, metadata).of(model)
            models[name] = model, fields
            types = get_type_hints(model)  # without constraints, which the model checks itself
            types |= {one: str | None for one in fields if _takes_json(model, one)}
            flags += [
                Parameter(one, Parameter.KEYWORD_ONLY, default=_option(model, one), annotation=types[one])
                for one in fields
            ]
        elif name != "command_line":
            flags.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def wrapper(context: typer.Context, **arguments: Any) -> None:
        if "command_line" in own:
            given = [
                one.name for one in flags if _source(context, one.name) in ("COMMANDLINE", "DEFAULT_MAP")
            ]
            typed = [name for name in given if _source(context, name) == "COMMANDLINE"]
            arguments["command_line"] = CommandLine(given, typed)
        for name, (model, fields) in models.items():
            arguments[name] = _build(model, {field: arguments.pop(field) for field in fields}, context)
        command(**arguments)

    # Typer reads a command's flags from its signature.
    context = Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context)
    vars(wrapper)["__signature__"] = inspect.Signature([context, *flags])
    return wrapper


def _takes_json(model: type[BaseModel], name: str) -> bool:
    """True if a field is a dict, whose flag takes JSON text."""
    annotation = model.model_fields[name].annotation
    return any(get_origin(one) is dict for one in (annotation, *get_args(annotation)))


def _option(model: type[BaseModel], name: str) -> Any:
    field = model.model_fields[name]
    flag = _find(Flag, field.metadata)
    is_negatable = field.annotation is bool and (flag.negatable or field.default is True)
    negative = f"/{flag_name(f'no_{name}')}" if is_negatable else ""
    default = None if field.default_factory else field.default
    return typer.Option(
        ... if field.is_required() else default,
        flag_name(name) + negative,
        help=field.description,
        min=flag.min,
        max=flag.max,
        metavar="JSON" if _takes_json(model, name) else flag.metavar,
        rich_help_panel=flag.group or model.model_config.get("title") or model.__name__,
    )


def _build(model: type[BaseModel], values: dict[str, Any], context: typer.Context) -> BaseModel:
    given = {name: value for name, value in values.items() if _source(context, name) != "DEFAULT"}
    for name in given:
        if _source(context, name) == "ENVIRONMENT" and _find(Flag, model.model_fields[name].metadata).lines:
            given[name] = os.environ[variable_name(name)].splitlines()
        if _takes_json(model, name):
            given[name] = json_cell(given[name], flag_name(name), dict)
    return model(**given)


def _find(kind: type[T], metadata: Iterable[object]) -> T:
    """Return the annotation of this kind, or a default one."""
    return next((one for one in metadata if isinstance(one, kind)), kind())


def _source(context: typer.Context, name: str) -> str:
    """Say where a value came from: COMMANDLINE, ENVIRONMENT, DEFAULT_MAP (a config file) or DEFAULT."""
    source = context.get_parameter_source(name)
    return source.name if source else "DEFAULT"


class PromptFlags(BaseModel, title="Prompts", use_attribute_docstrings=True):
    """How a command turns a file's rows into prompts."""

    prompt_column: str | None = None
    """The column that holds the prompt."""
    encoding: str | None = None
    """The file's text encoding. Default: UTF-8, or UTF-16 or UTF-32 with a byte-order mark."""
    chat: bool = False
    """Wrap text in the model's chat template."""
    system: str | None = None
    """A system message. Implies --chat."""
    system_column: str | None = None
    """The column that holds the system message. Implies --chat."""
    chat_template: Annotated[Path | None, Flag(metavar="FILE")] = None
    """A Jinja template, in place of the model's."""
    chat_template_kwargs: Annotated[str | None, Flag(metavar="JSON")] = None
    """Variables for the chat template."""
    processor_kwargs: Annotated[str | None, Flag(metavar="JSON")] = None
    """How the model's processor sizes and splits images."""

    @cached_property
    def chat_options(self) -> ChatOptions:
        """The template and both kwargs. They are read once, as the template may be a pipe."""
        settings = json_cell(self.processor_kwargs, "--processor-kwargs", dict) or None
        return replace(chat_options(self.chat_template, self.chat_template_kwargs), processor_kwargs=settings)

    def rows(self, file: str, sampling: Sampling) -> Rows:
        """Open a file of prompts."""
        chat = ChatFormat(
            chat=self.chat, system=self.system, system_column=self.system_column, options=self.chat_options
        )
        return Rows(file, sampling, prompt_column=self.prompt_column, chat=chat, encoding=self.encoding)


def chat_options(template: Path | None, variables: str | None) -> ChatOptions:
    """Read the values of `--chat-template` and `--chat-template-kwargs`."""
    return ChatOptions(
        chat_template=_read_template(template) if template else None,
        chat_template_kwargs=json_cell(variables, "--chat-template-kwargs", dict) or None,
    )


def _read_template(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limits.META_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"--chat-template {path}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidRequest(f"--chat-template {path}: it is not UTF-8") from None
    if len(text) > limits.META_BYTES:
        raise InvalidRequest(f"--chat-template {path}: it has more than {limits.META_BYTES:,} characters")
    # A JSON file that holds a template would be rendered too, braces and all.
    if "messages" not in text or path.suffix.lower() == ".json":
        raise InvalidRequest(f"--chat-template {path}: expected a Jinja template that reads `messages`")
    return text
