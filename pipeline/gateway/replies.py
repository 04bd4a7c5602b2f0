"""Writes replies as JSON a piece at a time, with their tokens' names and logprobs.

A reply can have hundreds of megabytes. A thread would not help: `json.dumps` holds the GIL throughout, as
does the garbage collector when it visits millions of small objects. So the long arrays of a reply are lazy.
Their items are built, encoded and freed a few at a time, and the event loop gets a turn after each piece.
"""

import asyncio
import codecs
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, tee

from starlette.responses import Response, StreamingResponse

from pipeline.inputs.vocabulary import Token, Vocabulary, id_name
from pipeline.protocol.samples import Sample, iter_field, iter_logprobs, iter_top_logprobs

PIECE_BYTES = 1 << 16  # a piece ends once it has this many
_BATCH_ITEMS = 32  # for one call of the C encoder; an item may hold 64 top logprobs

_dumps = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode

Top = Iterable[tuple[int, float]]  # the ids and logprobs of the likeliest tokens, best first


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


class TokenNamer:
    """Names the tokens of one reply. With `by_id`, or without a vocabulary, a name is `token_id:N`."""

    def __init__(self, vocabulary: Vocabulary | None = None, *, by_id: bool = False) -> None:
        self.vocabulary = vocabulary
        self._by_id = by_id

    def __call__(self, id: int) -> str:
        return id_name(id) if self._by_id else self.token(id).name

    def token(self, id: int) -> Token:
        return Token(id_name(id)) if self.vocabulary is None else self.vocabulary[id]


class TextCursor:
    """Follows a text token by token, and finds the character in which each token starts."""

    def __init__(self) -> None:
        self._position = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, token: Token, text: str) -> int:
        """Return the offset of the next token in `text`, and move past it."""
        offset = self._position
        piece = token.name if token.data is None else self._decoder.decode(token.data)
        if token.special and not text.startswith(piece, offset):
            return offset
        if not offset and text and not text.startswith(" "):
            piece = piece.removeprefix(" ")  # SentencePiece puts a space before the first word
        self._position += len(piece)
        return offset


def text_logprobs(
    sample: Sample, start: int, name_token: TokenNamer, cursor: TextCursor, *, shift: int
) -> dict[str, Iterator[object]]:
    """Return the columns of `/v1/completions`, from the token `start` on, where `cursor` stands.

    `shift` is the length of the text that comes before the sample's own.
    """
    text = sample.text or ""
    named, ranked, located = tee(iter_field(sample, "token_ids", start), 3)
    own = zip(ranked, iter_field(sample, "logprobs", start), strict=False)
    return {
        "tokens": map(name_token, named),
        "token_logprobs": iter_field(sample, "logprobs", start),
        "top_logprobs": map(partial(_by_name, name_token), own, iter_top_logprobs(sample, start)),
        "text_offset": (shift + cursor.advance(name_token.token(id), text) for id in located),
    }


def echo_logprobs(
    ids: Callable[[], Iterator[int]], text: str, scores: Sample, count: int, name_token: TokenNamer
) -> dict[str, Iterator[object]]:
    """Return the same columns for a prompt, with `count` top logprobs. Its first token has no logprob."""
    cursor = TextCursor()
    tops = (_by_name(name_token, own, islice(top, count)) for own, top in _positions(scores))
    return {
        "tokens": map(name_token, ids()),
        "token_logprobs": chain([None], iter_field(scores, "logprobs")),
        "top_logprobs": chain([None], tops),
        "text_offset": (cursor.advance(name_token.token(id), text) for id in ids()),
    }


def _by_name(name_token: TokenNamer, own: tuple[int, float], top: Top) -> dict[str, float]:
    """Key the logprobs of the likeliest tokens, and of the position's `own` token, by their names.

    Of two tokens with one text, the own one keeps it, or else the likelier. The other is named by id.
    """
    own_id, own_logprob = own
    own_name = name_token(own_id)
    entries: dict[str, float] = {}
    for id, logprob in top:
        name = name_token(id)
        is_taken = id != own_id and (name == own_name or name in entries)
        entries[id_name(id) if is_taken else name] = logprob
    entries.setdefault(own_name, own_logprob)
    return entries


def _positions(sample: Sample, start: int = 0) -> Iterator[tuple[tuple[int, float], Top]]:
    return zip(iter_logprobs(sample, start), iter_top_logprobs(sample, start), strict=False)


def _describe(id: int, logprob: float, name_token: TokenNamer) -> dict[str, object]:
    data = name_token.token(id).data
    return {"token": name_token(id), "logprob": logprob, "bytes": None if data is None else list(data)}


def chat_logprobs(sample: Sample, start: int, name_token: TokenNamer) -> dict[str, object]:
    """Return the shape of `/v1/chat/completions`: an object for each token from `start` on."""
    content = (
        {**_describe(*own, name_token), "top_logprobs": [_describe(*other, name_token) for other in top]}
        for own, top in _positions(sample, start)
    )
    return {"content": LazyArray(content)}


def token_logprobs(sample: Sample, name_token: TokenNamer) -> dict[str, object]:
    """Return the shape of vLLM's token route: a chat's, with each token's id, and its rank if known."""

    def describe(id: int, logprob: float, rank: int | None) -> dict[str, object]:
        return {**_describe(id, logprob, name_token), "token_id": id, "rank": rank}

    def position(id: int, logprob: float, top: Top) -> dict[str, object]:
        ranked = [(*other, rank) for rank, other in enumerate(top, start=1)]
        own_rank = next((rank for other, _, rank in ranked if other == id), None)
        return {**describe(id, logprob, own_rank), "top_logprobs": [describe(*other) for other in ranked]}

    return {"content": LazyArray(position(*own, top) for own, top in _positions(sample))}


def prompt_logprobs(scores: Sample, count: int, name_token: TokenNamer) -> LazyArray:
    """Return vLLM's shape: at each position but the first, the prompt's token and the `count` likeliest.

    A token that is not among those has the rank `count + 1`, or no rank if `count` is 0.
    """

    def describe(id: int, logprob: float, rank: int | None) -> dict[str, object]:
        return {"logprob": logprob, "rank": rank, "decoded_token": name_token(id)}

    def position(id: int, logprob: float, top: Top) -> dict[int, object]:
        entries: dict[int, object] = {id: describe(id, logprob, count + 1 if count else None)}
        for rank, (other, other_logprob) in enumerate(islice(top, count), start=1):
            entries[other] = describe(other, other_logprob, rank)
        return entries

    return LazyArray(chain([None], (position(*own, top) for own, top in _positions(scores))))
