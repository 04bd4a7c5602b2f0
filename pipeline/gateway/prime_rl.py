"""The control routes that prime-rl calls around a weight update: `/pause`, `/update_weights`, `/resume`."""

import asyncio
import tempfile
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from pipeline.gateway.handlers import Gateway, JsonRequest, WeightUpdates
from pipeline.protocol.errors import BadWeights, InvalidRequest, PipelineError
from pipeline.runtime.child import Child, python
from pipeline.runtime.http_server import while_connected
from pipeline.streams.transport.connection import Connection

_BAD_INPUT = 2  # the exit status of a command


def _require_updates(gateway: Gateway) -> WeightUpdates:
    """Refuse with a 403 if updates are off. Some releases of prime-rl take a 404 as leave to go without."""
    if not gateway.config.weight_updates:
        raise HTTPException(403, "this route needs a gateway started with --weight-store and --weights-from")
    return gateway.config.weight_updates


class _UpdateRequest(JsonRequest):
    weight_dir: str


async def pause(gateway: Gateway, http: Request) -> Response:
    """Hold new jobs until `/resume`. With `mode=wait`, answer once those in flight have finished."""
    _require_updates(gateway)
    mode = http.query_params.get("mode", "keep")
    if mode not in ("keep", "wait"):
        raise InvalidRequest("mode: expected keep or wait")
    gateway.client.gate.pause()
    if mode == "wait":
        await while_connected(http, gateway.client.gate.drained())
    return JSONResponse({"status": "paused"})


async def resume(gateway: Gateway, _: Request) -> Response:
    """Let the held jobs start."""
    _require_updates(gateway)
    gateway.client.gate.resume()
    return JSONResponse({"status": "resumed"})


async def update_weights(gateway: Gateway, http: Request) -> Response:
    """Publish a checkpoint as the next policy version, and answer once a worker samples from it."""
    updates = _require_updates(gateway)
    request = _UpdateRequest.parse(await gateway.read_json(http))
    folder = await asyncio.to_thread(_allowed_folder, request.weight_dir, updates.root)
    async with updates.lock:
        version = await _publish(folder, updates, gateway.client.connection)
    await while_connected(http, gateway.client.require_version(version))
    return JSONResponse({"status": "ok", "version": version})


def _allowed_folder(name: str, root: Path) -> Path:
    """Resolve a folder under `root`. The refusal does not tell whether a path outside it exists."""
    try:
        root = root.resolve()
        folder = (root / name).resolve()
        allowed = folder.is_relative_to(root) and folder.is_dir()
        allowed = allowed and all(file.resolve().is_relative_to(root) for file in folder.iterdir())
    except (OSError, ValueError, RuntimeError):  # a name that is too long, has a NUL, or loops
        allowed = False
    if not allowed:
        raise InvalidRequest("weight_dir: expected a folder under --weights-from, with no link out of it")
    return folder


async def _publish(folder: Path, updates: WeightUpdates, connection: Connection) -> int:
    """Run `rollstream publish`, which needs torch, and return the version that it printed."""
    command = python("workers.cli.publish", folder, f"--run={connection.run}")
    secrets = {"ROLLSTREAM_REDIS": connection.url, "ROLLSTREAM_STORE": updates.store}  # `ps` shows arguments
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        child = Child(command, env=secrets, output=output)
        try:
            status = await child.wait()
        finally:
            child.kill()
        output.seek(0)
        lines = output.read().splitlines()
    if status == 0:
        return int(next(line for line in reversed(lines) if line.isdigit()))
    cause = lines[-1].removeprefix("rollstream: ") if lines else f"exit status {status}"
    error = BadWeights if status == _BAD_INPUT else PipelineError
    raise error(f"the weights were not published: {cause}")
