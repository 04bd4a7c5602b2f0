"""An operator's commands: list and remove dead letters, and delete a run."""

from functools import partial
from typing import NamedTuple

from pipeline.streams.transport.connection import Connection, bounded, load_script, text

_REMOVE = load_script("remove_dead_letter")


class DeadLetter(NamedTuple):
    """A job that was given up on, or an entry that was not a job."""

    entry: str
    id: str
    reply: str  # its owner
    route: list[str]  # from the stage where it died
    message: str
    body: bytes


async def dead_letters(connection: Connection) -> list[DeadLetter]:
    """Return the run's dead letters, oldest first."""
    result: list[DeadLetter] = []
    while found := await next_dead_letter(connection, after=result[-1].entry if result else "0-0"):
        result.append(found)
    return result


async def next_dead_letter(connection: Connection, *, after: str) -> DeadLetter | None:
    """Return the dead letter that follows an entry. Each is read by itself, because its body may be large."""
    key = f"{connection.prefix}dead"
    found = await connection.retry(partial(connection.redis.xrange, key, f"({after}", count=1))
    return _parse_dead_letter(*found[0]) if found else None


def _parse_dead_letter(entry: bytes, fields: dict[bytes, bytes]) -> DeadLetter:
    stage = text(fields[b"stream"]).removeprefix("stage:")
    later_stages = [name for name in text(fields[b"route"]).split(",") if name]
    return DeadLetter(
        entry=text(entry),
        id=text(fields[b"id"]),
        reply=text(fields[b"reply"]),
        route=[stage, *later_stages],
        message=text(fields[b"message"]),
        body=fields[b"body"],
    )


async def remove_dead_letter(connection: Connection, dead_letter: DeadLetter) -> None:
    await connection.call(_REMOVE, dead_letter.entry)


async def delete_run(connection: Connection) -> int:
    """Delete every key of the run. Returns how many there were."""

    async def scan() -> set[bytes]:
        return {key async for key in connection.redis.scan_iter(f"{connection.prefix}*", 1000)}

    keys = await connection.retry(scan)
    for batch in bounded((key,) for key in keys):
        await connection.retry(partial(connection.redis.unlink, *(key for (key,) in batch)))
    return len(keys)
