"""The registry of policy versions: which one is the latest, and where its files are."""

from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from pipeline.protocol.errors import BadMessage, explain
from pipeline.protocol.status import PublisherInfo
from pipeline.streams.transport.connection import Connection, load_script, text

_ANNOUNCE = load_script("announce")
_POLICY_CHANGED = load_script("pacing", "policy_changed")
_POLICY = load_script("publishers", "policy")
_REPORT_PUBLISHER = load_script("publishers", "report_publisher")

PROMISE_SECONDS = 15
TAKEOVER_SECONDS = 5.0  # of a publisher's silence, after which another may take its place
_EXPERIMENT_SECONDS = 24 * 3600  # the name is needed only until the first version is announced


class Announcement(BaseModel, frozen=True):
    """Says that a policy version's files are complete."""

    version: int
    base: int  # the full version that it builds on
    url: str
    digest: str  # the SHA-256 of the manifest at `url`


class PublisherSnapshot(NamedTuple):
    """A publisher that has reported in the last `PROMISE_SECONDS`."""

    name: str
    expires_at: int  # in ms on Redis's clock; each report moves it
    info: PublisherInfo


class PolicySnapshot(NamedTuple):
    """What a trainer needs to know of the run's weights before it gets a batch."""

    version: int  # the latest, announced or promised
    first_version: int  # of the latest publisher; 0 if there has been none
    publishers: list[PublisherSnapshot]


def parse_publishers(rows: list[Any]) -> list[PublisherSnapshot]:
    """Parse what `live_publishers` in `publishers.lua` returns."""
    return [
        PublisherSnapshot(text(name), expires_at, PublisherInfo.model_validate_json(info))
        for name, expires_at, info in rows
    ]


def _parse(stored: bytes) -> Announcement | None:
    try:
        return Announcement.model_validate_json(stored) if stored else None
    except ValidationError as error:
        raise BadMessage(f"the run's policy announcement is damaged: {explain(error)}") from None


class VersionRegistry:
    """Publishers announce versions here, and workers and trainers read them."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._redis = connection.redis
        self._prefix = connection.prefix

    async def announce(self, known: Announcement | None = None) -> Announcement | None:
        """Announce `known`, unless Redis has that version or a later one. Returns the latest announcement."""
        fields = (known.version, known.model_dump_json()) if known else (0, "")
        _, latest = await self._connection.call(_ANNOUNCE, *fields)
        return _parse(latest)

    async def current(self) -> int:
        """Return the latest version, announced or promised."""
        version, _ = await self._connection.call(_ANNOUNCE, 0, "")
        return int(version)

    async def policy(self, outage_timeout: float | None = None) -> PolicySnapshot:
        """Return the latest version, and what its publishers report."""
        version, first_version, publishers = await self._connection.call(
            _POLICY, outage_timeout=outage_timeout
        )
        return PolicySnapshot(version, first_version, parse_publishers(publishers))

    async def report(self, name: str, info: PublisherInfo, *, first_version: int) -> PublisherSnapshot | None:
        """Store a publisher's report, which lapses unless repeated, or return the one that is in its way."""
        times = PROMISE_SECONDS * 1000, int(TAKEOVER_SECONDS * 1000)
        arguments = name, *times, first_version, info.model_dump_json(exclude_none=True)
        return next(iter(parse_publishers(await self._connection.call(_REPORT_PUBLISHER, *arguments))), None)

    async def leave(self, name: str) -> None:
        """Remove a publisher's report."""
        await self._connection.call(_REPORT_PUBLISHER, name, 0, 0, 0, "{}", outage_timeout=0)

    async def name_experiment(self, name: str) -> None:
        """Give a run on a new Redis the name by which its publisher finds its old versions in the store."""
        await self._connection.call(_POLICY_CHANGED, "experiment", name, _EXPERIMENT_SECONDS * 1000)

    async def experiment(self) -> bytes | None:
        """Return what `name_experiment` stored."""
        return await self._connection.retry(lambda: self._redis.get(f"{self._prefix}experiment"))

    async def wait_beyond(self, version: int) -> None:
        """Return when a later version is announced, and after a second at the latest."""
        stream = {f"{self._prefix}policy": f"{version}-0"}
        await self._connection.retry(lambda: self._redis.xread(stream, 1, block=1000))

    async def promise(self, version: int) -> None:
        """Say that `version` is being written, so paced stages wait for it. This lapses unless repeated."""
        await self._connection.call(_POLICY_CHANGED, "promised", version, PROMISE_SECONDS * 1000)

    async def share_layout(self, layout: str) -> None:
        """Store the names and shapes of the generate workers' weights, for publishers to check against."""
        await self._connection.call(_POLICY_CHANGED, "layout", layout, PROMISE_SECONDS * 1000)

    async def layout(self) -> bytes | None:
        """Return what `share_layout` stored, unless it has expired."""
        return await self._connection.retry(lambda: self._redis.get(f"{self._prefix}layout"))

    async def wake_generators(self) -> None:
        """Wake the workers of paced stages, which may have been waiting for new weights."""
        await self._connection.call(_POLICY_CHANGED)
