"""The owner's side of the queue: submit jobs, see where they are, read their outcomes, and commit them.

A job of a session prefers that session's last worker. Redis remembers it, so all clients agree;
`lua/affinity.lua` has the rules.
"""

import asyncio
import hashlib
import itertools
import math
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import nullcontext, suppress
from enum import IntEnum
from typing import Any, NamedTuple

from redis.exceptions import OutOfMemoryError

from pipeline.protocol.errors import ImageLost, InvalidRequest
from pipeline.protocol.images import ImageFiles
from pipeline.protocol.limits import REMEMBERED_IDS
from pipeline.streams.images import ImageFetcher, split_hashes, store_images
from pipeline.streams.transport.connection import (
    MAX_COMMAND_BYTES,
    RESULTS,
    Connection,
    Script,
    bounded,
    load_script,
    text,
)

_SUBMIT = load_script("submit")
_LOCATE = load_script("locate")
_COMMITTED = load_script("committed")
_REPORT_PRODUCER = load_script("report_producer")
_POP = load_script("commit", "pop")
_DELETE = load_script("commit", "delete")

_IDS_PER_CALL = 1000  # so that no call holds Redis for long
_MAX_READ = 256  # replies
_DONE_TTL_MS = 3_600_000  # how long committed ids are remembered

_RECORD_COMMITS = load_script("record_commits")
_UNDO_COMMITS = load_script("undo_commits")
_CLAIM_CHECKPOINT = load_script("claim_checkpoint")

_MAX_RECORDED = 2 * REMEMBERED_IDS  # with a margin, because commits in the same millisecond have no order
_TTL_MS = 86_400_000


def affinity_of(session: str | None, group: str | None = None) -> str:
    """Return a job's `affinity`. A session that has no worker yet starts on that of its `group`."""
    if not isinstance(session, str | None):
        raise InvalidRequest("session: expected text")
    return " ".join(_key(name) for name in (session, group) if name)


def _key(name: str) -> str:
    """Hash a name, which may be any text of a user's, for use in a Redis key."""
    return hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=12).hexdigest()


class EncodedJob(NamedTuple):
    """A job as Redis sees it."""

    id: str
    route: str  # its stages, with commas between them
    cost: int  # the bytes that it counts as, against `max_bytes`
    body: bytes
    affinity: str = ""  # from `affinity_of`
    prompt_digest: str = ""  # tells a job that is sent again from another one with its id
    image_files: Mapping[str, bytes] = {}  # by hash; each is sent only if Redis lacks it

    def arguments(self) -> tuple[str, str, str, bytes]:
        """Return the job as `submit.lua` takes it."""
        cost = f"{self.cost} {self.prompt_digest} {','.join(self.image_files)}"
        return self.id, f"{self.route} {self.affinity}".rstrip(), cost.rstrip(), self.body


class Submitted(IntEnum):
    """What became of a job that was submitted."""

    KNOWN = 0
    NEW = 1
    CONFLICT = 2  # its id is known, with another prompt


class Reply(NamedTuple):
    """A job's outcome as Redis sees it. A `code` that is not empty marks a failure."""

    id: str
    body: bytes
    code: str
    message: str
    image_files: Mapping[str, bytes] = {}  # by hash


class JobQueue:
    """The jobs whose outcomes go to one reply stream.

    Unless that stream is `results`, they expire `lifetime` seconds after the last `submit` or `locate`.
    """

    def __init__(self, connection: Connection, reply: str = RESULTS, lifetime: float = 0) -> None:
        self.reply = reply
        self.losses = 0  # how often Redis was found to have lost this producer's writes
        self._connection = connection
        self._images = ImageFetcher(connection)
        self._ttl_ms = round(lifetime * 1000)
        self._producer = uuid.uuid4().hex
        self._producer_seq = itertools.count(1)
        self._last_seq = 0  # of the last call that Redis recorded
        # For `results`, a call proves only that those before it reached Redis, so calls go one at a time. For
        # other streams `locate` is a heartbeat, which must not wait for a large `submit`.
        self._seq_lock = asyncio.Lock() if reply == RESULTS else nullcontext()
        self._committed_since = 0  # in ms, on the server's clock
        self._read_count = 1

    async def submit(self, jobs: Sequence[EncodedJob], max_jobs: int, max_bytes: int) -> list[Submitted]:
        """Add jobs in order, as far as the budget and Redis's memory allow. Returns what became of those."""
        submitted: list[Submitted] = []
        with suppress(OutOfMemoryError):
            while batch := next(bounded(job.arguments() for job in jobs[len(submitted) :]), None):
                fields = [field for job in batch for field in job]
                answer = await self._call_in_sequence(_SUBMIT, max_jobs, max_bytes, *fields)
                submitted += (Submitted(one) for one in answer if isinstance(one, int))
                if missing := [one for one in answer if isinstance(one, bytes)]:
                    files = image_files_of(jobs[len(submitted) :])
                    await store_images(self._connection, files, missing, urgent=self.reply != RESULTS)
                elif len(answer) < len(batch):
                    break
        return submitted

    async def locate(self, ids: Sequence[str]) -> dict[str, str]:
        """Return the stream that each job is on, or `done`, or `unknown`."""
        streams = []
        for chunk in _chunks(ids):
            streams += await self._call_in_sequence(_LOCATE, *chunk)
        return dict(zip(ids, map(text, streams), strict=True))

    async def newly_committed(self) -> list[str] | None:
        """Return the ids that trainers committed since the last call, or None if some may be missing."""
        since = self._committed_since
        self._committed_since, ids = await self._connection.call(_COMMITTED, since)
        if len(ids) >= REMEMBERED_IDS or self._committed_since < since:  # too many, or the clock went back
            return None
        return list(map(text, ids))

    async def read(self) -> list[Reply]:
        """Wait up to a second for outcomes. Each is returned again until `forget` is called for it.

        A result comes with the images that workers added to its job.
        """
        streams = {f"{self._connection.prefix}reply:{self.reply}": 0}
        redis = self._connection.redis
        found = await self._connection.retry(lambda: redis.xread(streams, self._read_count, block=1000))
        replies = []
        for _, fields in found[0][1] if found else []:
            id, code = text(fields[b"id"]), text(fields[b"code"])
            added = [] if code else split_hashes(fields.get(b"added_images", b""))
            try:
                files = await self._images.fetch(added, wait=False) if added else {}
                replies.append(Reply(id, fields[b"body"], code, text(fields[b"message"]), files))
            except ImageLost:  # its producer then finds the job lost, and has it run again
                await self.forget([id])
        # XREAD has no limit in bytes, so the count grows only while replies are many and small.
        largest = max((len(reply.body) for reply in replies), default=0)
        self._read_count = max(1, min(_MAX_READ, 8 * len(replies), MAX_COMMAND_BYTES // (1 + largest)))
        return replies

    async def pop_newest(self, prefix: str) -> Reply | None:
        """Take and commit the newest result whose id has `prefix`, for clients that cannot acknowledge."""
        row = await self._connection.call(_POP, prefix, REMEMBERED_IDS, _DONE_TTL_MS, outage_timeout=0)
        if not row:
            return None
        id, body, code, message = row
        return Reply(text(id), body, text(code), text(message))

    async def forget(self, ids: Sequence[str]) -> None:
        """Delete jobs wherever they are. That cancels those that have not finished."""
        await self._delete(ids, max_done_ids=0)

    async def commit(self, ids: Sequence[str]) -> None:
        """Delete jobs, and skip their ids if they are submitted again."""
        await self._delete(ids, max_done_ids=REMEMBERED_IDS)

    async def renew(self, lease: float) -> None:
        """Tell `status` that this producer is alive, for `lease` seconds."""
        await self._connection.call(_REPORT_PRODUCER, self._producer, math.ceil(lease * 1000))

    async def close(self) -> None:
        """Delete this producer's lease and sequence number. Its jobs stay."""
        await self.renew(0)

    async def _delete(self, ids: Sequence[str], max_done_ids: int) -> None:
        for chunk in _chunks(ids):
            await self._connection.call(_DELETE, self.reply, max_done_ids, _DONE_TTL_MS, *chunk)

    async def _call_in_sequence(self, script: Script, *args: str | bytes | int) -> list[Any]:
        """Run a script that first checks that Redis has this producer's last call. If not, count a loss."""
        while True:
            async with self._seq_lock:
                seq = next(self._producer_seq)
                header = self.reply, self._ttl_ms, self._producer, self._last_seq, seq
                answer: list[Any] | None = await self._connection.call(script, *header, *args)
                if answer is not None:
                    self._last_seq = seq if self.reply == RESULTS else 0
                    return answer
                self.losses += 1
                self._last_seq = 0


def image_files_of(jobs: Iterable[EncodedJob]) -> ImageFiles:
    """Return the images of all these jobs."""
    return {hash: file for job in jobs for hash, file in job.image_files.items()}


def _chunks(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (ids[start : start + _IDS_PER_CALL] for start in range(0, len(ids), _IDS_PER_CALL))


async def record_commits(connection: Connection, trainer: str, ids: Sequence[str]) -> None:
    """Record that `trainer` is about to commit these ids."""
    for rows in bounded((id,) for id in ids[-_MAX_RECORDED:]):
        await connection.call(_RECORD_COMMITS, trainer, _MAX_RECORDED, _TTL_MS, *(id for (id,) in rows))


async def undo_commits(connection: Connection, trainer: str, *, keep: Set[str]) -> None:
    """Make Redis forget the commits of `trainer` but those of `keep`, so that their jobs can run again."""
    key = f"{connection.prefix}commits:{trainer}"
    recorded = map(text, await connection.retry(lambda: connection.redis.zrange(key, 0, -1)))
    for rows in bounded((id,) for id in recorded if id not in keep):
        await connection.call(_UNDO_COMMITS, trainer, *(id for (id,) in rows))


async def reset_keeper(connection: Connection, checkpoint: str) -> None:
    """Forget which rank lists a checkpoint's ids. It may be of an earlier attempt from that checkpoint."""
    await connection.retry(lambda: connection.redis.delete(f"{connection.prefix}keeper:{checkpoint}"))


async def claim_keeper(connection: Connection, checkpoint: str, consumer: str) -> bool:
    """Return whether `consumer` is to list a checkpoint's ids in its states. The first to ask is."""
    return bool(await connection.call(_CLAIM_CHECKPOINT, checkpoint, consumer, _TTL_MS, outage_timeout=0))
