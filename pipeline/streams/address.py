"""From a URL to connections that reach the one master that holds a run.

A run never spans servers, so Sentinel and Cluster only decide where to connect. That is asked anew for each
connection. While a Cluster slot moves, commands wait: following ASK would run a script on half of its keys.
"""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlencode

from redis import exceptions
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import Connection, parse_url
from redis.crc import key_slot

from pipeline.protocol.errors import InvalidRequest
from pipeline.streams.client import Client

DEFAULT_URL = "redis://127.0.0.1:6379"
SOCKET_TIMEOUT = 10.0
_URL = re.compile(r"(rediss?|unix)(?:\+(sentinel|cluster))?://(?:(.*)@)?([^/?]*)([^?]*)(?:\?(.*))?")
_BASICS = {"socket_timeout": SOCKET_TIMEOUT, "socket_connect_timeout": 5}

Place = tuple[str, int]


class Address:
    def __init__(self, url: str, key: str) -> None:
        try:
            self._parse(url)
        except (ValueError, TypeError):
            raise InvalidRequest(f"the Redis URL is malformed; it should look like {DEFAULT_URL}") from None
        self._slot = key_slot(key.encode())

    def connect(self) -> Any:
        address = self

        class Following(self._options.get("connection_class", Connection)):  # type: ignore[misc]
            async def _connect(self) -> None:
                if address.kind:
                    self.host, self.port = await address._master()
                await super()._connect()

        return Client(**{**self._options, "connection_class": Following})

    def _parse(self, url: str) -> None:
        if not (parts := _URL.fullmatch(url)):
            raise ValueError
        scheme, self.kind, login, hosts, path, query = parts.groups("")
        self.name = hosts or path  # never the password
        extras = dict(parse_qsl(query))
        self._sentinel_login = {key: extras.pop(f"sentinel_{key}", None) for key in ("username", "password")}
        if self.kind == "sentinel":
            _, self._service, *database = path.split("/")
            path = "".join(f"/{number}" for number in database)
        each = [
            parse_url(f"{scheme}://{login}@{host}{path}?{urlencode(extras)}") for host in hosts.split(",")
        ]
        usual = 26379 if self.kind == "sentinel" else 6379
        self._places: list[Place] = [(str(one.get("host")), one.get("port", usual)) for one in each]
        self._options: dict[str, Any] = {**_BASICS, **each[0], "protocol": 2}
        ConnectionPool(**self._options).make_connection()  # refuses an unknown option now

    async def _master(self) -> Place:
        ask: Callable[[Any], Awaitable[Place | None]] = self._by_slot
        options = {**self._options, "db": 0, "socket_timeout": 2, "socket_connect_timeout": 2}
        if self.kind == "sentinel":
            ask, options = self._by_service, {**options, **self._sentinel_login}
        problem = "none knows it"
        for place in list(self._places):
            try:
                async with Redis.from_pool(
                    ConnectionPool(**{**options, "host": place[0], "port": place[1]})
                ) as node:
                    if master := await ask(node):
                        return master
            except (exceptions.RedisError, OSError) as error:
                problem = str(error)
            with suppress(ValueError):  # the others are asked first next time
                self._places.remove(place)
                self._places.append(place)
        raise exceptions.ConnectionError(f"cannot find the master through the {self.kind}: {problem}")

    async def _by_service(self, sentinel: Any) -> Place | None:
        found = await sentinel.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
        return (found[0].decode(), int(found[1])) if found else None

    async def _by_slot(self, node: Any) -> Place | None:
        master, asked = None, node.connection_pool.connection_kwargs["host"]
        for first, last, *members in await node.execute_command("CLUSTER", "SLOTS"):
            places = [(member[0].decode() if member[0] else asked, member[1]) for member in members]
            self._places += [place for place in places if place not in self._places]
            if first <= self._slot <= last:
                master = places[0]
        return master
