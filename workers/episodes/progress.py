"""The saved progress of a job's episodes: a log of their turns, their `once` results and their ends."""

from collections import defaultdict
from typing import Any

from pydantic import Field

from pipeline.protocol.arrays import Message
from pipeline.protocol.codec import decode_log, encode
from pipeline.protocol.images import ImageFiles
from pipeline.protocol.samples import EpisodeError
from pipeline.serving.role import JobContext
from workers.episodes.recorder import Turn


class SavedTurn(Message):
    """A reply. `key` names the request, and how many equal ones came before it."""

    key: str
    turn: Turn
    reply: dict[str, Any] | None = None
    """Only after a prefill, where the turn's last message holds more than the reply."""


class SavedResult(Message):
    """What a call of `once` returned, as msgpack."""

    key: str
    result: bytes


class End(Message):
    """How an episode ended. `turns` are the numbers of the saved turns that its last attempt asked for."""

    outcome: float | dict[str, float] | EpisodeError | None = None
    turns: list[int] = Field(default_factory=list)


class Record(Message):
    """One event of the episode `index`. A `restart` discards all that the episode saved before."""

    index: int = Field(ge=0)
    turn: SavedTurn | None = None
    once: SavedResult | None = None
    end: End | None = None
    restart: bool = False


class SavedEpisode:
    """All that one episode has saved. Each method that adds to it returns once Redis has the addition."""

    def __init__(self, context: JobContext, index: int, records: list[Record]) -> None:
        self.turns: list[SavedTurn] = []
        self.results: dict[str, bytes] = {}
        self.end: End | None = None
        self.image_files = context.image_files  # those of the whole job
        self._context = context
        self._index = index
        for record in records:
            self._apply(record)

    async def add(self, **event: Any) -> None:
        """Save a `Record` with these fields."""
        record = Record(index=self._index, **event)
        body = encode(record)
        self._apply(record)
        await self._context.append(body)

    async def keep_images(self, files: ImageFiles) -> None:
        """Save images, before any turn that names them."""
        await self._context.keep_images(files)

    async def recall(self, key: str) -> bytes | None:
        """Return a result of `once`. It waits while the lease is in doubt, as another worker may have one."""
        await self._context.wait_until_held()
        return self.results.get(key)

    async def flush(self) -> None:
        """Return once Redis has all that was added, even by a caller that was cancelled."""
        await self._context.append(b"")

    def _apply(self, record: Record) -> None:
        if record.restart:
            self.turns.clear()
            self.results.clear()
        if record.turn:
            self.turns.append(record.turn)
        if record.once:
            self.results[record.once.key] = record.once.result
        self.end = record.end


def read_episodes(context: JobContext, count: int) -> list[SavedEpisode]:
    """Return each of a job's episodes as earlier workers left it."""
    records = defaultdict(list)
    for record in decode_log(bytes(context.journal), Record):
        records[record.index].append(record)
    return [SavedEpisode(context, index, records[index]) for index in range(count)]
