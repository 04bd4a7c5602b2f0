"""Parses a Redis URL, and finds the one master that holds a run.

A run never spans servers, so Sentinel and Cluster only decide where to connect. They are asked again for each
new connection. While a Cluster slot moves, commands wait: following ASK would run a script on half its keys.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode

from redis import exceptions
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.crc import key_slot

from pipeline.protocol.errors import InvalidRequest

DEFAULT_URL = "redis://127.0.0.1:6379"
SOCKET_TIMEOUT = 10.0
_URL = re.compile(r"(rediss?|unix)(?:\+(sentinel|cluster))?://(?:(.*)@)?([^/?]*)([^?]*)(?:\?(.*))?")
_DEFAULT_OPTIONS = {"socket_timeout": SOCKET_TIMEOUT, "socket_connect_timeout": 5}
_DISCOVERY_OPTIONS = {"db": 0, "socket_timeout": 2, "socket_connect_timeout": 2}


def without_passwords(url: str) -> str:
    """Return a URL that `Address` accepts, less the passwords in its login and its query."""
    match = _URL.fullmatch(url)
    assert match
    login, query = match[3] or "", match[6] or ""
    user = login.partition(":")[0]
    kept = "&".join(part for part in query.split("&") if "password" not in unquote(part.partition("=")[0]))
    scheme = url.partition("://")[0]
    return f"{scheme}://{user and f'{user}@'}{match[4]}{match[5]}{kept and f'?{kept}'}"


class Node(NamedTuple):
    host: str
    port: int


class Address:
    """Where a run's Redis is, and how to log in to it."""

    name: str  # for messages; it never holds the password
    discovery: str  # "sentinel", "cluster", or "" if the URL names the master itself
    options: dict[str, Any]  # the keyword arguments of a redis-py connection pool
    timeout: float  # seconds of silence after which a command fails

    def __init__(self, url: str, key: str) -> None:
        """`key` is any key of the run. It decides the Cluster slot."""
        try:
            self._parse(url)
        except (ValueError, TypeError):
            raise InvalidRequest(f"the Redis URL is malformed; it should look like {DEFAULT_URL}") from None
        self._slot = key_slot(key.encode())

    async def find_master(self) -> Node:
        """Ask the sentinels or the cluster's nodes, one after another, which server holds the run."""
        options = {**self.options, **_DISCOVERY_OPTIONS}
        ask = self._ask_cluster
        if self.discovery == "sentinel":
            options.update(self._sentinel_login)
            ask = self._ask_sentinel
        problem = "none knows it"
        for node in list(self._nodes):
            pool = ConnectionPool(**{**options, "host": node.host, "port": node.port})
            try:
                async with Redis.from_pool(pool) as client:
                    if master := await ask(client):
                        return master
            except (exceptions.RedisError, OSError) as error:
                problem = str(error)
            with suppress(ValueError):  # the others are asked first next time
                self._nodes.remove(node)
                self._nodes.append(node)
        raise exceptions.ConnectionError(f"cannot find the master through the {self.discovery}: {problem}")

    def _parse(self, url: str) -> None:
        match = _URL.fullmatch(url)
        if not match:
            raise ValueError
        scheme, discovery, login, hosts, path, query = match.groups("")
        self.discovery = discovery
        self.name = hosts or path
        parameters = dict(parse_qsl(query))
        self._sentinel_login = {
            "username": parameters.pop("sentinel_username", None),
            "password": parameters.pop("sentinel_password", None),
        }
        default_port = 6379
        if discovery == "sentinel":
            default_port = 26379
            _, service, *database = path.split("/")
            self._service = service
            path = "".join(f"/{number}" for number in database)
        per_host = [
            parse_url(f"{scheme}://{login}@{host}{path}?{urlencode(parameters)}") for host in hosts.split(",")
        ]
        self._nodes = [Node(str(one.get("host")), one.get("port", default_port)) for one in per_host]
        self.options = {**_DEFAULT_OPTIONS, **per_host[0], "protocol": 2}
        self.timeout = self.options["socket_timeout"]
        ConnectionPool(**self.options).make_connection()  # refuses an unknown option now

    async def _ask_sentinel(self, client: Redis) -> Node | None:
        found = await client.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
        return Node(found[0].decode(), int(found[1])) if found else None

    async def _ask_cluster(self, client: Redis) -> Node | None:
        """Return the master of the run's slot, and remember every node that the cluster lists."""
        master = None
        asked_host = client.connection_pool.connection_kwargs["host"]
        for first_slot, last_slot, *members in await client.execute_command("CLUSTER", "SLOTS"):
            nodes = [Node(host.decode() if host else asked_host, port) for host, port, *_ in members]
            self._nodes += [node for node in nodes if node not in self._nodes]
            if first_slot <= self._slot <= last_slot:
                master = nodes[0]
        return master
