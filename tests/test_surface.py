"""The public surface may grow, but nothing may leave it. `python -m tests.test_surface` prints it."""

import inspect
import json
from pathlib import Path

import typer
from pydantic import BaseModel

import pipeline
import workers
from pipeline.cli import main
from pipeline.client.results import Results
from pipeline.gateway import app, metrics, openai, simple_grpo
from workers import __main__ as worker
from workers.split import __main__ as split
from workers.split.client import Token
from workers.split.session import Session
from workers.training import __main__ as train
from workers.weights import __main__ as publish

COMMANDS = {
    **typer.main.get_command(main.app).commands,
    "worker": typer.main.get_command(worker.app),
    "split": typer.main.get_command(split.app),
    "train": typer.main.get_command(train.app),
    "publish": typer.main.get_command(publish.app),
}


def parameters(function):
    """With their places and defaults."""
    found = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    place = ["*" if one.kind is one.KEYWORD_ONLY else number for number, one in enumerate(found)]
    return [f"{at}:{one.replace(annotation=one.empty)}" for at, one in zip(place, found, strict=True)]


def members(thing):
    if inspect.isfunction(thing):
        return parameters(thing)
    if issubclass(thing, Exception):
        return [thing.code, *(base.__name__ for base in thing.__mro__[1:-3])]
    fields = thing.model_fields if issubclass(thing, BaseModel) else inspect.get_annotations(thing)
    public = {name: one for name, one in vars(thing).items() if not name.startswith(("_", "model_"))}
    functions = {**({} if fields else {"__init__": thing.__init__}), **public}
    calls = [
        f"{name} {one}" for name, f in functions.items() if inspect.isfunction(f) for one in parameters(f)
    ]
    return list(dict.fromkeys([*fields, *public, *calls]))


def surface():
    named = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in (pipeline, workers)
        for name in package.__all__
    }
    returned = {kind.__name__: kind for kind in (Results, Session, Token)}
    routers = app.checks, app.shared, openai.router, simple_grpo.router, metrics.router
    return {
        **{name: members(thing) for name, thing in {**named, **returned}.items()},
        **{
            f"rollstream {name}": [flag for one in command.params for flag in one.opts]
            for name, command in COMMANDS.items()
        },
        "routes": [
            f"{method} {route.path}"
            for router in routers
            for route in router.routes
            for method in route.methods
        ],
    }


def test_the_names_flags_and_routes_are_those_pinned():
    assert surface() == json.loads((Path(__file__).parent / "fixtures" / "surface.json").read_text())


if __name__ == "__main__":
    print(
        "{\n"
        + ",\n".join(f"{json.dumps(name)}: {json.dumps(items)}" for name, items in surface().items())
        + "\n}"
    )
