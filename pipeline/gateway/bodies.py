"""Reads the bodies of requests, in bounded time and memory however slowly their clients send."""

import asyncio
from collections.abc import AsyncIterable
from tempfile import SpooledTemporaryFile

from pipeline.protocol.errors import PipelineError, QueueFull, TooLarge

IDLE_SECONDS = 30.0
MIN_RATE = 500  # bytes a second, so that a body which only trickles also ends
MEMORY_BYTES = 32 << 20  # of all unfinished bodies; past it, those that grow move to temporary files
TOTAL_BYTES = 4 << 30  # the same with those files
_SMALL_BYTES = 1 << 16  # a body of this size is never moved or refused for the sake of others


class RequestTimeout(PipelineError):
    """A client stopped sending its request."""

    code = "request_timeout"


class BodyReader:
    """Reads all the bodies of one server, which share its memory."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes  # of one body
        self._unfinished_bytes = 0

    async def read(self, chunks: AsyncIterable[bytes], content_length: int = 0) -> bytes:
        """Return a whole body. Raises `TooLarge`, `RequestTimeout`, or `QueueFull` if there is no room."""
        self._check_size(content_length)
        clock = asyncio.get_running_loop().time
        deadline = clock() + IDLE_SECONDS
        size = 0
        try:
            with SpooledTemporaryFile() as body:
                async with asyncio.timeout_at(deadline) as timeout:
                    async for chunk in chunks:
                        deadline = min(deadline + len(chunk) / MIN_RATE, clock() + IDLE_SECONDS)
                        timeout.reschedule(deadline)
                        size += len(chunk)
                        self._unfinished_bytes += len(chunk)
                        self._check_size(size)
                        if self._needs_file(size):
                            body.rollover()
                        body.write(chunk)
                body.seek(0)
                return body.read()
        except TimeoutError:
            raise RequestTimeout(f"the body stalled after {size:,} bytes") from None
        except OSError as error:
            raise QueueFull(f"the body could not be stored: {error.strerror}") from None
        finally:
            self._unfinished_bytes -= size

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise TooLarge(f"the body is larger than {self._max_bytes:,} bytes")

    def _needs_file(self, size: int) -> bool:
        """True if a body of this size cannot stay in memory. Raises if it cannot have a file either."""
        if size <= _SMALL_BYTES:
            return False
        if self._unfinished_bytes - size > TOTAL_BYTES:
            raise QueueFull(f"other unfinished requests hold more than {TOTAL_BYTES:,} bytes")
        return self._unfinished_bytes > MEMORY_BYTES
