"""Remote engines on a mock of vLLM or SGLang."""

import sys
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from pipeline import Pipeline
from tests.support.processes import until
from tests.support.serving import serving
from workers.engine.remote.engine import RemoteEngine
from workers.engine.remote.server import Launch, Server
from workers.model.checkpoint.architecture import base_name
from workers.roles.generate import Generate


class Kit(NamedTuple):
    name: str
    model: str
    python: str
    arguments: str


def mock_python(folder):
    """Write an interpreter that starts the mock server, whichever module it is asked for."""
    python = folder / "python"
    python.write_text(
        f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).parents[1]}/support/mock_engine.py" "$@"\n'
    )
    python.chmod(0o755)
    return str(python)


@asynccontextmanager
async def served(kit, url, run, address=None, key=None):
    launch = None if address else Launch(base_name(kit.model), "cpu", "float32", kit.python, kit.arguments)
    engine = RemoteEngine(kit.model, Server(kit.name, launch, address, key, 250, 120))
    async with serving(url, run, lambda link: Generate(engine, link), lease=4), Pipeline(url, run) as pipe:
        await until(lambda: not engine.report().starting, 250)
        yield pipe, engine
