"""Lets a turn of a session leave out the start of its prompt, which its generate worker has kept.

Client and worker each keep the session's latest sequences. A prefix is named by a hash of its ids, so a
worker restores exactly those ids, or says that it lacks them.
"""

import hashlib
from array import array
from collections.abc import Sequence

from pydantic import Field

from pipeline.protocol import limits
from pipeline.protocol.base import Message

_MAX_SEQUENCES = 4  # of one session: an agent, and a few sub-agents that take turns with it


class Turn(Message):
    """Marks a generate job whose `prompt_ids` follow a prefix, and whose result has no prompt."""

    session: str = Field(max_length=limits.ID_LENGTH)
    prefix_tokens: int = Field(default=0, ge=0)
    prefix_hash: str = Field(default="", max_length=64)
    missed: bool = False
    """Set in the result if the worker lacks the prefix. The samples then have what earlier workers saved."""


class SessionHistory:
    """The latest sequences of one session, each a prompt with its completion."""

    def __init__(self, session: str) -> None:
        self._session = session
        self._sequences: list[array[int]] = []

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self._sequences))

    def add(self, ids: Sequence[int]) -> None:
        """Keep a sequence, in place of those that it extends."""
        new = array("i", ids)
        others = [old for old in self._sequences if old != new[: len(old)]]
        self._sequences = [*others, new][-_MAX_SEQUENCES:]

    def turn_for(self, prompt_ids: Sequence[int]) -> Turn:
        """Name the longest kept prefix of a prompt that leaves at least one token to send."""
        ids = array("i", prompt_ids[:-1])
        length = max((common_length(ids, kept) for kept in self._sequences), default=0)
        if not length:
            return Turn(session=self._session)
        return Turn(session=self._session, prefix_tokens=length, prefix_hash=_hash(ids[:length]))

    def prefix_of(self, turn: Turn) -> "array[int] | None":
        """Return the ids that a turn left out, or None if they are not kept."""
        if not turn.prefix_tokens:
            return array("i")
        prefixes = (kept[: turn.prefix_tokens] for kept in reversed(self._sequences))
        return next((prefix for prefix in prefixes if _hash(prefix) == turn.prefix_hash), None)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return how many items two sequences of one type share at their start."""
    low = 0
    high = min(len(first), len(second))
    while low < high:  # a bisection, because slices are compared much faster than items
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def _hash(ids: "array[int]") -> str:
    return hashlib.blake2b(ids, digest_size=16).hexdigest()
