"""Launches or attaches to an inference server, calls it, and notices when and why it dies."""

import asyncio
import json
import os
import re
import secrets
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp

from pipeline.launch.shares import server_share
from pipeline.protocol.errors import EngineDied, InvalidRequest, ModelRefused, PipelineError, WorkerError
from pipeline.runtime.child import Child, free_port, scratch_folder
from workers.engine.remote.dialects import Dialect, RouteRefused, Sglang, Vllm
from workers.engine.remote.launch import LaunchPlan, command
from workers.model import devices

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ERROR = re.compile(r"(?:\b[\w.]*(?:Error|Exception)|\berror): \S.*")
# Warnings quote errors that the server survived, and a parent process only reports that its child failed.
_NOT_THE_CAUSE = re.compile(r"\bWARNING\b|\b[Ss]ee\b.*\babove\b|\bcheck the logs\b|\bchild (process )?failed")
_MAX_CAUSE_CHARS = 600

_DTYPE_FLAG = re.compile(r"--dtype[ =]+(\w+)")
_RANK_FLAG = re.compile(r"--max[-_]lora[-_]rank[ =]+(\d+)")
_MAX_SOCKET_PARENT_BYTES = 60  # a socket's whole path has about 100
_MAX_LOG_BYTES = 16 << 20
_LOG_TAIL_LINES = 30
_BAD_REQUEST_STATUSES = 400, 413, 422  # the only answers that blame the job
_ROUTE_REFUSED_STATUSES = 401, 403, 404, 405
_LOAD_ROUTES = "/collective_rpc", "/update_weights_from_disk"
_NO_ANSWER = aiohttp.ClientError, RuntimeError, TimeoutError  # RuntimeError: the session has been closed


def find_cause(log: str) -> str:
    """Return the last error in a log that is more than a pointer to another, or else the last line."""
    lines = [line.strip() for line in _COLOUR.sub("", log).splitlines() if line.strip()]
    for line in reversed(lines):
        if (error := _ERROR.search(line)) and not _NOT_THE_CAUSE.search(line):
            return error[0][:_MAX_CAUSE_CHARS]
    return lines[-1][:_MAX_CAUSE_CHARS] if lines else "it printed nothing"


@dataclass(frozen=True)
class Launch:
    """How the user asked for a server to be launched."""

    model: str
    device: str | None
    dtype: str | None
    python: str | None
    arguments: str
    memory_share: float | None = None
    tp: int | None = None  # by default the number of its GPUs


class Start(NamedTuple):
    """What updates have made a launched server need."""

    checkpoint: Path | None = None  # weights to start on, in place of the model's own
    lora_rank: int = 0


class Server:
    """One vLLM or SGLang server: a child process if there is a `launch`, and else the one at `url`.

    Only this user can call a child: vLLM listens in a private folder, and SGLang asks for a key.
    """

    def __init__(
        self,
        name: str,
        launch: Launch | None,
        url: str | None,
        key: str | None,
        start_timeout: float,
        stall_timeout: float,
    ) -> None:
        if url and urlsplit(url).scheme not in ("http", "https"):
            raise InvalidRequest("--engine-url should look like http://127.0.0.1:8000")
        self.name = name
        self.launch = launch
        self.start = Start(lora_rank=int([0, *_RANK_FLAG.findall(launch.arguments if launch else "")][-1]))
        self.gpus = devices.physical_gpus(launch.device) if launch else []
        self.dtype: str | None = None  # an attached server tells it in `read_settings`
        self.attached_lora_rank = 0  # the highest that an attached server takes
        if launch:
            self._planned_dtype = launch.dtype or ("bfloat16" if self.gpus else "float32")
            dtype = [self._planned_dtype, *_DTYPE_FLAG.findall(launch.arguments)][-1]
            self.dtype = dtype if dtype in devices.DTYPES else None
        self.dialect: Dialect = Vllm(self) if name == "vllm" else Sglang(self)
        self._url = (url or "").rstrip("/").removesuffix("/v1")
        self._key = key or (secrets.token_hex(16) if launch else "")
        self._start_timeout = start_timeout
        self._stall_timeout = stall_timeout
        self._child: Child | None = None
        self._kept_log: Path | None = None
        self._free_share = 1.0
        self._launching = asyncio.Lock()
        self._in_flight = 0
        self._last_answer = 0.0

    @asynccontextmanager
    async def up(self) -> AsyncIterator[None]:
        """Launch the server if it is ours, and wait until it is healthy. Leaving kills a launched one."""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        is_too_deep = len(os.fsencode(tempfile.gettempdir())) > _MAX_SOCKET_PARENT_BYTES
        with scratch_folder("/tmp" if is_too_deep else None) as self._folder:
            self._log = self._folder / "log"
            self._socket = self._folder / "socket" if self.launch and self.name == "vllm" else None
            connect = (
                partial(aiohttp.UnixConnector, str(self._socket)) if self._socket else aiohttp.TCPConnector
            )
            # Servers close a connection that is idle for 5 s, and reusing one then would look like a death.
            connector = connect(limit=0, keepalive_timeout=2)
            timeout = aiohttp.ClientTimeout(sock_connect=30)
            self._http = aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout)
            async with self._http:
                try:
                    async with devices.load_locks(self.gpus):
                        if self.launch:
                            self._free_share = devices.free_share(self.gpus) if self.gpus else 1.0
                            self._child = self._start(self.launch)
                        await self._wait_until_healthy()
                    yield
                finally:
                    if self._child:
                        self._child.kill()

    async def relaunch(self, start: Start) -> None:
        """Replace a launched server that has no request open. It does not count as a death."""
        assert self.launch
        assert self._child
        self.start = start
        async with self._launching, devices.load_locks(self.gpus):
            self._child.kill()
            self._child = self._start(self.launch)
            await self._wait_until_healthy()

    async def read_settings(self) -> None:
        """Ask an attached server for its dtype, and for the adapters that it takes, if it tells."""
        dtype = rank = None
        with suppress(PipelineError, KeyError, TypeError):
            if self.name == "sglang":
                info = await self.call("/server_info")
                dtype, rank = info.get("dtype"), info.get("max_lora_rank")
            else:
                info = await self.call("/server_info?config_format=json")
                dtype = info["vllm_config"]["model_config"]["dtype"].removeprefix("torch.")
                if info["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]:
                    rank = info["vllm_config"]["lora_config"]["max_lora_rank"]
        self.dtype = dtype if dtype in devices.DTYPES else None
        self.attached_lora_rank = rank or 0

    async def call(self, path: str, body: Any = None) -> Any:
        """POST a JSON body, or GET without one, and return the JSON reply. Errors say who is at fault."""
        text = b"".join([piece async for piece in self.read(path, body)]).decode(errors="replace")
        with suppress(ValueError):  # such as a proxy's page
            return json.loads(text or "null")
        raise await self.error(path, 200, text)

    async def read(self, path: str, body: Any = None) -> AsyncGenerator[bytes, None]:
        """Yield a reply as it arrives. Closing the generator disconnects, which aborts the request."""
        if not self._in_flight:
            self._last_answer = time.monotonic()
        if path in _LOAD_ROUTES:  # they are silent for as long as a start
            self._last_answer = time.monotonic() + max(0, self._start_timeout - self._stall_timeout)
        self._in_flight += 1
        try:
            method = "GET" if body is None else "POST"
            async with self._http.request(method, self._url + path, json=body) as reply:
                if reply.status >= 300:
                    raise await self.error(path, reply.status, await reply.text(errors="replace"))
                async for piece in reply.content.iter_any():
                    self._last_answer = time.monotonic()
                    yield piece
            self._last_answer = time.monotonic()
        except _NO_ANSWER as error:
            raise EngineDied(f"{self.name} did not answer: {type(error).__name__}") from None
        finally:
            self._in_flight -= 1

    async def error(self, path: str, status: int, text: str) -> Exception:
        """Return the error that says who is at fault for a bad reply."""
        problem = f"{self.name} answered {path} with {status}: {self._redact(text)[:500]}"
        if status in _BAD_REQUEST_STATUSES:
            return InvalidRequest(problem)
        if status in _ROUTE_REFUSED_STATUSES:
            return RouteRefused(problem)
        if status < 500:
            return WorkerError(problem)
        await asyncio.sleep(1)  # a dying server fails its requests first, and its health check later
        return WorkerError(problem) if await self._answers("/health") else EngineDied(problem)

    async def wait_for_death(self) -> str:
        """Wait until the server exits, stops answering or stalls, and return what happened."""
        missed_checks = 0
        while True:
            await asyncio.sleep(0.5)
            async with self._launching:
                if self._child and self._child.status is not None:
                    return f"{self.name} ended with status {self._child.status}{self._log_tail()}"
                missed_checks = 0 if await self._answers(self.dialect.liveness_path) else missed_checks + 1
            if missed_checks > 1:
                return f"{self.name} stopped answering{self._log_tail()}"
            if self._in_flight and time.monotonic() - self._last_answer > self._stall_timeout:
                return f"{self.name} sent nothing for {self._stall_timeout:g} s{self._log_tail()}"
            if self._child and self._log.stat().st_size > _MAX_LOG_BYTES:
                os.truncate(self._log, 0)

    def _start(self, launch: Launch) -> Child:
        python = launch.python or sys.executable
        program = shutil.which(python)
        if not program:
            raise InvalidRequest(f"--engine-python: {python} is not a program")
        plan = LaunchPlan(
            model=launch.model,
            port=free_port(),
            dtype=self._planned_dtype,
            gpus=len(self.gpus),
            key=self._key,
            folder=self._folder,
            memory_share=launch.memory_share
            if self.gpus and server_share(launch.arguments) is None
            else None,
            free_share=self._free_share,
            socket=self._socket,
            checkpoint=self.start.checkpoint,
            lora_rank=self.start.lora_rank,
            tp=launch.tp or max(1, len(self.gpus)),
            arguments=launch.arguments,
        )
        if self._socket:
            self._socket.unlink(missing_ok=True)
        flags, env = command(self.name, plan)
        env = {"GLOO_SOCKET_IFNAME": "lo", **env, **os.environ, "CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}
        env["PATH"] = f"{Path(program).parent}:{env.get('PATH', '')}"  # for the tools of its own environment
        self._url = "http://localhost" if self._socket else f"http://127.0.0.1:{plan.port}"
        with self._log.open("ab") as log:
            return Child([python, *flags, *shlex.split(launch.arguments)], env, log)

    async def _wait_until_healthy(self) -> None:
        deadline = time.monotonic() + self._start_timeout
        while not await self._answers("/health"):
            if self._child and self._child.status is not None:
                raise ModelRefused(self._explain_failed_start(self._child.status))
            if time.monotonic() > deadline:
                address = urlsplit(self._url).netloc.rpartition("@")[2]  # never the password
                problem = f"{self.name} at {address} was not healthy after {self._start_timeout:g} s"
                raise WorkerError(problem + self._log_tail())
            await asyncio.sleep(0.2)

    async def _answers(self, path: str) -> bool:
        """Return whether a GET of this path gives 200."""
        with suppress(*_NO_ANSWER):
            async with asyncio.timeout(self._stall_timeout), self._http.get(self._url + path) as reply:
                return reply.status == 200
        return False

    def _explain_failed_start(self, status: int) -> str:
        """Copy the log out of the scratch folder, and return a message with the cause and the copy's path."""
        log = self._redact(self._log.read_text(errors="replace"))
        if not self._kept_log:  # one file, however often the server is restarted
            descriptor, path = tempfile.mkstemp(prefix=f"rollstream-{self.name}-", suffix=".log")
            os.close(descriptor)
            self._kept_log = Path(path)
        self._kept_log.write_text(log)
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        return f"{self.name} {ending} as it started: {find_cause(log)}\nIts log is in {self._kept_log}"

    def _log_tail(self) -> str:
        """Return the end of a launched server's log, as text to append to an error message."""
        if not self._child:
            return ""
        lines = self._log.read_bytes()[-8000:].decode(errors="replace").splitlines()[-_LOG_TAIL_LINES:]
        return self._redact(". The end of its log:\n" + "\n".join(lines))

    def _redact(self, text: str) -> str:
        return text.replace(self._key, "***") if self._key else text
