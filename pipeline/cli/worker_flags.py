"""Gives a command the fields of `WorkerConfig` as flags."""

import functools
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from pipeline.launch.config import OPTIONS, WorkerConfig, flag_name, variable_name
from pipeline.launch.reward_specs import parse_rewards
from pipeline.protocol.errors import InvalidRequest

Command = Callable[..., None]


@dataclass(frozen=True)
class WorkerFlags:
    """The worker options that a command was given, as flags or in the environment."""

    config: WorkerConfig
    on_command_line: Sequence[str]
    own_flags: Sequence[str] = ()  # the command's other parameters that are on the command line

    def refuse_unused(self, workers: Sequence[WorkerConfig], *, allow: Collection[str] = ()) -> None:
        """Raise if a flag applies to none of `workers`, unless it is one of `allow`.

        Environment variables are exempt, since one environment serves many commands.
        """
        unused = [
            flag_name(name)
            for name in self.on_command_line
            if name not in allow and not any(worker.uses(name) for worker in workers)
        ]
        if unused:
            started = ", ".join(dict.fromkeys(map(_describe, workers))) or "none"
            raise InvalidRequest(
                f"no worker that this command starts uses {' or '.join(unused)}; it starts {started}"
            )

    def refuse_given(self, names: Iterable[str], reason: str) -> None:
        """Raise if one of these parameters of the command is on the command line, where it has no effect."""
        if given := [flag_name(name) for name in names if name in self.own_flags]:
            raise InvalidRequest(f"{' and '.join(given)} would have no effect: {reason}")


def stage_options(*, without: Collection[str]) -> list[str]:
    """List the options of all workers but split ones. A command gives each its model and name."""
    return [
        name
        for name, option in OPTIONS.items()
        if set(option.roles) != {"split"} and name not in ("model", "name", *without)
    ]


def with_worker_flags(names: Iterable[str]) -> Callable[[Command], Command]:
    """Add a flag for each of these options to a command, which receives them as its parameter `options`."""
    names = list(names)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(context: typer.Context, **arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in names}
            given = {name: value for name, value in values.items() if _source(context, name) != "DEFAULT"}
            if "reward" in given:
                given["reward"] = _rewards(context, given["reward"])
            on_command_line = [name for name in names if _source(context, name) == "COMMANDLINE"]
            own_flags = [name for name in arguments if _source(context, name) == "COMMANDLINE"]
            command(options=WorkerFlags(WorkerConfig(**given), on_command_line, own_flags), **arguments)

        # Typer reads a command's flags from its signature.
        own = [one for one in inspect.signature(command).parameters.values() if one.name != "options"]
        context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
        vars(wrapper)["__signature__"] = inspect.Signature([*own, context, *map(_parameter, names)])
        return wrapper

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    field = WorkerConfig.model_fields[name]
    option = OPTIONS[name]
    flag = typer.Option(
        help=option.help, min=option.min, max=option.max, metavar=option.metavar, rich_help_panel=option.group
    )
    annotation = Annotated[field.annotation, flag]  # type: ignore[name-defined]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation
    )


def _rewards(context: typer.Context, values: list[str]) -> list[str] | None:
    """Return the checked values of `--reward`. Its variable has one a line, as paths may have spaces."""
    if _source(context, "reward") == "ENVIRONMENT":
        values = os.environ[variable_name("reward")].splitlines()
    values = [value.strip() for value in values if value.strip()]
    parse_rewards(values)
    return values or None


def _source(context: typer.Context, name: str) -> str:
    """Say where an option's value came from: COMMANDLINE, ENVIRONMENT or DEFAULT."""
    source = context.get_parameter_source(name)
    return source.name if source else "DEFAULT"


def _describe(worker: WorkerConfig) -> str:
    return f"{worker.role} ({worker.engine} engine)" if worker.uses("engine") else worker.role
