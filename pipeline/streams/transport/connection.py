"""The connection to one run on one Redis: its key prefix, its Lua scripts and its retries.

redis-py's own retries are off. Everything sent through `retry` is safe to send twice.
"""

import asyncio
import hashlib
import logging
import math
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

from redis import exceptions

from pipeline.protocol.errors import RedisUnavailable
from pipeline.protocol.limits import check_run_name
from pipeline.runtime.tasks import Backoff
from pipeline.streams.transport.address import DEFAULT_URL as DEFAULT_URL
from pipeline.streams.transport.address import SOCKET_TIMEOUT, Address
from pipeline.streams.transport.client import Client

MAX_COMMAND_BYTES = 4 << 20  # Redis serves nobody else while a script runs, for about 10 ms a MB
MAX_ARGUMENTS = 3900  # some managed servers allow 3,999; the rest is left for the command's own

Row = TypeVar("Row", bound=Sequence[str | bytes | int])

log = logging.getLogger(__name__)

RESULTS = "results"  # the name of the reply stream that trainers consume

_TRANSIENT_ERRORS = (
    # The server is down, or is no longer the master.
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    OSError,
    # The run is moving to another server, which may not have the scripts.
    exceptions.AskError,
    exceptions.TryAgainError,
    exceptions.ClusterError,
    exceptions.NoScriptError,
)
_TRANSIENT_MESSAGES = re.compile(
    r"\b(UNBLOCKED|MISCONF|NOREPLICAS|BUSY|READONLY)\b|non local key|cluster is down"
)
_TOO_OLD_MESSAGES = re.compile(r"Invalid stream ID|unknown command")

T = TypeVar("T")


class Script(NamedTuple):
    source: bytes
    sha: str  # the name that EVALSHA knows it by


def load_script(*parts: str) -> Script:
    """Join `lib.lua` and the named files, in that order, into one script.

    Comments are a third of it, and each client sends it to a new server. So their lines are left empty.
    """
    folder = files("pipeline.streams") / "lua"
    source = b"".join((folder / f"{part}.lua").read_bytes() for part in ("lib", *parts))
    source = re.sub(rb"(?m)^ *--.*", b"", source)
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest())


def bounded(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Yield the rows in order, in batches within both limits. A row that is over them goes alone.

    It reads only one row past the batch that it yields, so taking the first batch of a long queue is cheap.
    """
    batch: list[Row] = []
    size = arguments = 0
    for row in rows:
        row_size = sum(map(_size, row))
        if batch and (size + row_size > MAX_COMMAND_BYTES or arguments + len(row) > MAX_ARGUMENTS):
            yield batch
            batch = []
            size = arguments = 0
        batch.append(row)
        size += row_size
        arguments += len(row)
    if batch:
        yield batch


def _size(argument: str | bytes | int) -> int:
    return len(argument if isinstance(argument, bytes) else str(argument).encode(errors="replace"))


def text(value: bytes) -> str:
    return value.decode(errors="replace")


class Connection:
    """Sends commands and scripts for one run. Entering it checks that Redis answers, and is fit for it."""

    def __init__(self, url: str, run: str, outage_timeout: float = math.inf) -> None:
        """`outage_timeout` is how many seconds a command waits for Redis to come back."""
        self.url = url
        self.run = check_run_name(run)
        self.outage_timeout = outage_timeout
        self.prefix = f"rollstream:{{{run}}}:"
        self.last_outage = -math.inf  # in `time.monotonic()`
        self.last_error: float | None = None  # the same, but only if a command failed or was very slow
        self._address = Address(url, self.prefix)
        self.address = self._address.name
        self.redis: Any = Client(self._address)  # redis-py's annotations mix its sync and async clients

    async def __aenter__(self) -> "Connection":
        try:
            try:
                await self.redis.ping()
            except exceptions.BusyLoadingError:  # the address is right, so this is worth waiting for
                await self.retry(self.redis.ping)
            await self._check_version()
            await self._check_eviction()
        except (exceptions.RedisError, OSError) as error:
            await self.close()
            raise RedisUnavailable(f"cannot reach Redis at {self.address}: {error}") from None
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.redis.disconnect_all()

    async def call(
        self, script: Script, *args: str | bytes | int, outage_timeout: float | None = None
    ) -> Any:
        """Run a script with the run's prefix as its key, and retry it through an outage."""

        async def evaluate() -> Any:
            try:
                return await self.redis.execute_command("EVALSHA", script.sha, 1, self.prefix, *args)
            except exceptions.NoScriptError:
                return await self.redis.execute_command("EVAL", script.source, 1, self.prefix, *args)

        return await self.retry(evaluate, outage_timeout)

    async def retry(self, command: Callable[[], Awaitable[T]], outage_timeout: float | None = None) -> T:
        """Call `command` until Redis answers. Raises `RedisUnavailable` if it refuses, or stays down."""
        started = time.monotonic()
        down_since: float | None = None
        backoff = Backoff(0.02, 0.5)
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        while True:
            try:
                return await command()
            except exceptions.AuthenticationError as error:
                raise RedisUnavailable(f"Redis at {self.address} refused the login: {error}") from None
            except exceptions.OutOfMemoryError:
                raise
            except (exceptions.RedisError, OSError) as error:
                if not _is_transient(error):
                    raise RedisUnavailable(f"Redis at {self.address} refused a command: {error}") from error
                self._reset_connections(error)
                # The time in which a long command made progress is no part of the outage.
                down_since = down_since or max(started, time.monotonic() - self._address.timeout)
                # Read on each try, so that lowering the attribute ends a wait that has begun.
                timeout = self.outage_timeout if outage_timeout is None else outage_timeout
                if time.monotonic() - down_since >= timeout:
                    raise RedisUnavailable(f"lost Redis at {self.address}: {error}") from None
                self._record_outage(error)
            finally:
                # Python 3.11's `wait_for`, used by redis-py to find the master, can swallow a cancellation.
                if task.cancelling() > cancellations:
                    raise asyncio.CancelledError
            await asyncio.sleep(backoff.next_delay())

    async def max_memory(self) -> int:
        """Return the server's `maxmemory` in bytes, or 0 if it has none or does not tell."""
        return int((await self.retry(lambda: self._info("memory"))).get("maxmemory", 0))

    async def memory_share(self) -> float:
        """Return the share of its `maxmemory` that the server uses, or 0 if it has none or does not tell."""
        memory = await self.retry(lambda: self._info("memory"))
        used = memory.get("used_memory", 0) - memory.get("mem_not_counted_for_evict", 0)
        return float(used / memory["maxmemory"]) if memory.get("maxmemory") else 0.0

    def _reset_connections(self, error: Exception) -> None:
        """Close the idle connections, because another server may be the master now."""
        if isinstance(error, exceptions.MovedError):  # a plain URL has led to a node of a cluster
            self._address.discovery = "cluster"
        self.redis.disconnect_idle()

    def _record_outage(self, error: Exception) -> None:
        """Note the time, and warn once for each outage."""
        now = time.monotonic()
        if now - self.last_outage > 2 * SOCKET_TIMEOUT:
            log.warning("Redis at %s does not answer (%s); trying again", self.address, error)
        self.last_outage = self.last_error = now

    async def _check_version(self) -> None:
        """Refuse a server before Redis 6.2. It tries an exclusive range, because INFO may be forbidden."""
        try:
            await self.redis.xrange(f"{self.prefix}nothing", "(0-0", "+", count=1)
        except exceptions.ResponseError as error:
            if _TOO_OLD_MESSAGES.search(str(error)):
                version = (await self._info("server")).get("redis_version")
                found = f"is version {version}" if version else "is too old"
                raise RedisUnavailable(
                    f"Redis at {self.address} {found}; Rollstream needs Redis 6.2 or later, or Valkey"
                ) from None

    async def _check_eviction(self) -> None:
        """Refuse a server that evicts keys. A `volatile` policy does too, as many of ours have an expiry."""
        memory = await self._info("memory")
        policy = memory.get("maxmemory_policy", "noeviction")
        if policy != "noeviction" and memory.get("maxmemory") != 0:
            raise RedisUnavailable(
                f"Redis at {self.address} evicts keys when it is full ({policy}), which loses jobs; "
                "set its maxmemory-policy to noeviction"
            )

    async def _info(self, section: str) -> dict[str, Any]:
        try:
            return dict(await self.redis.info(section))
        except exceptions.ResponseError:  # not every server has INFO, or allows it
            return {}


def _is_transient(error: Exception) -> bool:
    return isinstance(error, _TRANSIENT_ERRORS) or bool(_TRANSIENT_MESSAGES.search(str(error)))


async def check_reachable(url: str, run: str) -> None:
    """Raise `RedisUnavailable` unless Redis answers now."""
    async with Connection(url, run):
        pass
