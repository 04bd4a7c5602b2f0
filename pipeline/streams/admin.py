"""An operator's commands: list and remove dead letters, and delete a run."""

from functools import partial
from typing import NamedTuple

from pipeline.streams.transport.connection import Connection, bounded, load_script, text

_REMOVE = load_script("remove_dead_letter")


class DeadLetter(NamedTuple):
    """A job that was given up on, or an entry that was not a job."""

    entry: str
    id: str
    route: list[str]  # from the stage where it died
    message: str
    body: bytes


async def dead_letters(connection: Connection) -> list[DeadLetter]:
    """Return the run's dead letters, oldest first. Each is read by itself, because its body may be large."""
    read_next = partial(connection.redis.xrange, f"{connection.prefix}dead", count=1)
    result: list[DeadLetter] = []
    while found := await connection.retry(partial(read_next, f"({result[-1].entry}" if result else "-")):
        result.append(_parse_dead_letter(*found[0]))
    return result


async def latest_dead_letters(connection: Connection, count: int) -> list[DeadLetter]:
    """Return a few dead letters, newest first."""
    found = await connection.retry(
        partial(connection.redis.xrevrange, f"{connection.prefix}dead", count=count)
    )
    return [_parse_dead_letter(*entry) for entry in found]


def _parse_dead_letter(entry: bytes, fields: dict[bytes, bytes]) -> DeadLetter:
    stage = text(fields[b"stream"]).removeprefix("stage:")
    later_stages = [name for name in text(fields[b"route"]).split(",") if name]
    return DeadLetter(
        entry=text(entry),
        id=text(fields[b"id"]),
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
