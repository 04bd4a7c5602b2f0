"""One run on one Redis: its key prefix, a small pool, and what to do when Redis does not answer.

redis-py's own retries are off. Everything sent through `retry` is safe to send twice.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis

from pipeline.protocol.errors import InvalidRequest, RedisUnavailable
from pipeline.protocol.limits import check_run_name

log = logging.getLogger(__name__)

DEFAULT_URL = "redis://127.0.0.1:6379"
RESULTS = "results"
_POOL_SIZE = 6
_SOCKET_TIMEOUT = 10.0
_TRANSIENT = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError, OSError)

T = TypeVar("T")


@cache
def _source(script: str) -> str:
    folder = files(__package__) / "lua"
    return (folder / "lib.lua").read_text() + (folder / f"{script}.lua").read_text()


def text(value: bytes) -> str:
    return value.decode(errors="replace")


class Connection:
    def __init__(self, url: str, run: str, patience: float = math.inf) -> None:
        """`patience` is how many seconds a command waits for Redis to come back."""
        self.url, self.run, self.patience = url, check_run_name(run), patience
        self.prefix = f"rollstream:{{{run}}}:"
        self.last_outage = -math.inf
        self._scripts: dict[str, Any] = {}
        try:
            parts = urlsplit(url)
            self.address = parts.netloc.rpartition("@")[2] or parts.path  # never the password
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=_POOL_SIZE,
                timeout=None,
                protocol=2,
                socket_timeout=_SOCKET_TIMEOUT,
                socket_connect_timeout=5,
            )
        except ValueError:
            raise InvalidRequest(f"the Redis URL is malformed; it should look like {DEFAULT_URL}") from None
        self.redis: Any = Redis.from_pool(pool)

    async def __aenter__(self) -> "Connection":
        try:
            await self.redis.ping()
        except (exceptions.RedisError, OSError) as error:
            await self.close()
            raise RedisUnavailable(f"cannot reach Redis at {self.address}: {error}") from None
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.redis.aclose()

    async def call(self, script: str, *args: str | bytes | int, patience: float | None = None) -> Any:
        if script not in self._scripts:
            self._scripts[script] = self.redis.register_script(_source(script))
        return await self.retry(lambda: self._scripts[script](keys=[self.prefix], args=args), patience)

    async def retry(self, command: Callable[[], Awaitable[T]], patience: float | None = None) -> T:
        deadline = time.monotonic() + (self.patience if patience is None else patience)
        pause = 0.02
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        while True:
            try:
                return await command()
            except exceptions.AuthenticationError as error:
                raise RedisUnavailable(f"Redis at {self.address} refused the login: {error}") from None
            except _TRANSIENT as error:
                now = time.monotonic()
                if now >= deadline:
                    raise RedisUnavailable(f"lost Redis at {self.address}: {error}") from None
                if now - self.last_outage > 2 * _SOCKET_TIMEOUT:
                    log.warning("Redis at %s does not answer (%s); trying again", self.address, error)
                self.last_outage = now
            except exceptions.OutOfMemoryError:
                raise
            except exceptions.RedisError as error:
                raise RedisUnavailable(f"Redis at {self.address} refused a command: {error}") from error
            finally:
                # Python 3.11's `wait_for`, which redis-py sends through, can swallow a cancellation.
                if task.cancelling() > cancellations:
                    raise asyncio.CancelledError
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.5)


async def check_reachable(url: str, run: str) -> None:
    async with Connection(url, run):
        pass
