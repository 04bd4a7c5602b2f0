"""The texts that a search looks at, and the short pieces of them that the table shows."""

import json
import zlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from typing import NamedTuple, Self

from pydantic import BaseModel

from pipeline.protocol.codec import encodable
from pipeline.protocol.messages import common_length

# In characters
_EXCERPT = 240
_CONTEXT = 30  # before a match, or a difference
_MAX_SHARED = 60  # of a start that is shown although another prompt has it too

_CUT = "…"


class Match(BaseModel):
    """Where a search found its text."""

    name: str  # such as "prompt" or "column answer"
    before: str
    text: str
    after: str


class Texts(NamedTuple):
    """The texts of a group or of a sample. Each has one space for any run of white space."""

    named: dict[str, str]
    shown: str  # a group's question, or a sample's start and end

    @classmethod
    def of(cls, named: dict[str, str], *, shown: str) -> Self:
        return cls(
            {encodable(name): _one_line(text) for name, text in named.items() if text}, _one_line(shown)
        )

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls(*json.loads(zlib.decompress(packed)))

    def pack(self) -> bytes:
        return zlib.compress(json.dumps(self).encode(), level=1)

    def searchable(self) -> str:
        """Return a text that holds `search_term(text)` if `find` finds that."""
        return "\n".join(self.named.values()).casefold()

    def find(self, term: str) -> Match | None:
        """Return the first match of a `search_term`."""
        for name, text in self.named.items():
            if (start := text.casefold().find(term)) >= 0:
                return _match(name, text, start, start + len(term))
        return None


def search_term(text: str) -> str:
    return _one_line(text).casefold()


def abridged(text: str) -> str:
    """Return a text, or if it is long, its start and its end, where an answer is."""
    if len(text) <= _EXCERPT:
        return text
    start, end = text[: _EXCERPT // 2], text[-_EXCERPT // 2 :]
    return f"{start.rsplit(' ', 1)[0]} {_CUT} {end.split(' ', 1)[-1]}"


def told_apart(groups: list[Texts]) -> list[str]:
    """Return a piece of each group's question, which leaves out a long start that another one has too.

    If prompts differ only outside their question, as in a system message, the piece is from there.
    """
    prompts = defaultdict(set)
    for group in groups:
        prompts[group.shown].add(group.named.get("prompt"))
    texts = [one.named.get("prompt", "") if len(prompts[one.shown]) > 1 else one.shown for one in groups]
    distinct = sorted(set(texts))
    pieces = {}
    for number, text in enumerate(distinct):
        neighbours = distinct[max(number - 1, 0) : number + 2]
        shared = max((common_length(text, other) for other in neighbours if other != text), default=0)
        start = shared if shared > _MAX_SHARED else 0
        pieces[text] = _before(text, start) + _shortened(text[start:])
    return [pieces[text] for text in texts]


def _match(name: str, text: str, folded_start: int, folded_end: int) -> Match:
    def folded_length(end: int) -> int:  # "ß" is folded to two characters
        return len(text[:end].casefold())

    start = bisect_right(range(len(text)), folded_start, key=folded_length) - 1
    end = bisect_left(range(len(text)), folded_end, key=folded_length)
    return Match(
        name=name, before=_before(text, start), text=_shortened(text[start:end]), after=_shortened(text[end:])
    )


def _before(text: str, end: int) -> str:
    """Return the few words that lead up to `end`, from the start of their sentence if that is near."""
    if end <= _CONTEXT:
        return text[:end]
    context = text[end - _CONTEXT : end]
    return _CUT + context.split(". " if ". " in context else " ", 1)[-1]


def _shortened(text: str) -> str:
    return text if len(text) <= _EXCERPT else text[:_EXCERPT] + _CUT


def _one_line(text: str) -> str:
    return " ".join(encodable(text).split())
