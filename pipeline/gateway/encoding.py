"""Writes replies as JSON a piece at a time, so that a large one does not hold up other requests.

A reply can have hundreds of megabytes. A thread would not help: `json.dumps` holds the GIL throughout, as
does the garbage collector when it visits millions of small objects. So the long arrays of a reply are lazy.
Their items are built, encoded and freed a few at a time, and the event loop gets a turn after each piece.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from itertools import islice

from starlette.responses import Response, StreamingResponse

PIECE_BYTES = 1 << 16  # a piece ends once it has this many
_BATCH_ITEMS = 32  # for one call of the C encoder; an item may hold 64 top logprobs

_dumps = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class LazyArray:
    """A JSON array of small, plain items, which are taken from `items` only when they are encoded."""

    def __init__(self, items: Iterable[object]) -> None:
        self.items = items


def json_fragments(value: object) -> Iterator[str]:
    """Yield the JSON text of `value` in short fragments.

    Besides plain data, `value` may be a `LazyArray`, or a dict or an iterator of such values. An iterator
    becomes an array. A list is plain data, and is encoded in one call.
    """
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else ''}{_dumps(key)}:"
            yield from json_fragments(item)
        yield "}"
    elif isinstance(value, LazyArray):
        items = iter(value.items)
        separator = ""
        yield "["
        while batch := list(islice(items, _BATCH_ITEMS)):
            yield separator + _dumps(batch)[1:-1]
            separator = ","
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from json_fragments(item)
        yield "]"
    else:
        yield _dumps(value)


class ReplyEncoder:
    """Encodes the replies of one event loop. However many are large, they get one piece in each turn."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def response(self, reply: object) -> Response:
        """Answer with `reply` as JSON. If that takes more than a piece, it is sent as it is encoded."""
        pieces = self.pieces(json_fragments(reply))
        first = await anext(pieces)
        if len(first) < PIECE_BYTES:
            await pieces.aclose()
            return Response(first, media_type="application/json")

        async def body() -> AsyncIterator[str]:
            yield first
            async for piece in pieces:
                yield piece

        return StreamingResponse(body(), media_type="application/json")

    async def pieces(self, fragments: Iterator[str]) -> AsyncGenerator[str, None]:
        """Join fragments into pieces. The first is made at once, so a small reply waits for no large one."""
        piece = _next_piece(fragments)
        while len(piece) >= PIECE_BYTES:
            yield piece
            async with self._turn:
                await asyncio.sleep(0)
                piece = _next_piece(fragments)
        if piece:
            yield piece


def _next_piece(fragments: Iterator[str]) -> str:
    taken = []
    size = 0
    for fragment in fragments:
        taken.append(fragment)
        size += len(fragment)
        if size >= PIECE_BYTES:
            break
    return "".join(taken)
