"""Images in Redis: one key for each file, which goes when the last job that holds it does.

A sender names its images first, and stores only those that Redis says it lacks. So a file crosses the wire
once, however many jobs use it. A reader that finds a held image missing asks the producers for it.
"""

import asyncio
import time
from collections.abc import Iterable
from functools import partial

from pipeline.protocol.codec import run_by_size
from pipeline.protocol.errors import ImageLost
from pipeline.protocol.images import ImageFiles, image_hash
from pipeline.runtime.lru import LruCache
from pipeline.streams.transport.connection import Connection, bounded, load_script, text

_STORE = load_script("store_images")
_REPORT = load_script("report_image")

_RESEND_SECONDS = 30.0  # how long a reader waits for a producer; each looks about once a second
_POLL_SECONDS = 0.2


async def store_images(
    connection: Connection, files: ImageFiles, hashes: Iterable[bytes], *, urgent: bool = True
) -> None:
    """Store those of `files` that Redis has asked for. If it is full, only `urgent` ones are taken."""
    asked = dict.fromkeys(map(text, hashes))
    for batch in bounded((hash, files[hash]) for hash in asked if hash in files):
        await connection.call(_STORE, int(urgent), *(field for image in batch for field in image))


async def lost_images(connection: Connection) -> set[bytes]:
    """Return the hashes of the images that readers wait for."""
    return set(await connection.retry(partial(connection.redis.smembers, f"{connection.prefix}lost_images")))


async def read_image(connection: Connection, hash: str) -> bytes | None:
    """Return what Redis has under a hash, unchecked."""
    file: bytes | None = await connection.retry(
        partial(connection.redis.get, f"{connection.prefix}image:{hash}")
    )
    return file


def split_hashes(listed: bytes) -> list[str]:
    """Parse a list of images as the scripts write it."""
    return text(listed).split(",") if listed else []


class ImageFetcher:
    """Fetches images and checks their hashes. It caches the latest, up to `cache_bytes`."""

    def __init__(self, connection: Connection, cache_bytes: int = 0) -> None:
        self._connection = connection
        self._cache = LruCache[str, bytes](cache_bytes, len)
        # With one read at a time, jobs that start together share it, and a heartbeat finds a connection.
        self._reading = asyncio.Lock()

    async def fetch(self, hashes: Iterable[str], *, wait: bool = True) -> ImageFiles:
        """Return the files, or raise `ImageLost`. With `wait`, producers get time to resend a missing one."""
        return {
            hash: self._cache.get(hash) or await self._fetch(hash, wait) for hash in dict.fromkeys(hashes)
        }

    async def _fetch(self, hash: str, wait: bool) -> bytes:
        deadline = time.monotonic() + _RESEND_SECONDS
        while True:
            async with self._reading:
                if cached := self._cache.get(hash):
                    return cached
                file = await read_image(self._connection, hash)
                if file is not None and await run_by_size(image_hash, file, num_bytes=len(file)) == hash:
                    return self._cache.put(hash, file)
            is_held = await self._connection.call(_REPORT, hash, int(file is not None))
            if not (is_held and wait) or time.monotonic() > deadline:
                raise ImageLost(f"Redis lacks the image {hash}, and no producer sent it again")
            await asyncio.sleep(_POLL_SECONDS)
