"""Finds the vocabulary that a group's ids belong to, and gives each token's text."""

import codecs
import heapq
from collections.abc import Callable

from pipeline.inputs.vocabulary import Token, Vocabulary
from pipeline.protocol.messages import Group

Lookup = Callable[[int], Token]

_CHECKED_WORDS = 20
_BYTES = [Token("", bytes([byte])) for byte in range(256)]
_SHOWN_AS_IDS = (
    "Tokens are shown as ids. For their text, give the --tokenizer of the model that sampled them."
)


def lookup_for(group: Group, vocabulary: Vocabulary | None) -> tuple[Lookup | None, str | None]:
    """Return what gives the group's tokens their true text, if anything does, and a notice.

    A row's fingerprint is not enough: a stub's row has none, or that of a reference which scored it later.
    """
    with_ids = (one for one in group.sequences if one.num_tokens)
    known = next(((one.token_ids, words) for one in with_ids if (words := (one.text or "").split())), None)
    if known and max(known[0]) < len(_BYTES) and _spells(_byte, *known):
        return _byte, None
    if vocabulary is None:
        return None, _SHOWN_AS_IDS
    lookup = vocabulary.__getitem__
    if group.tokenizer is None and not known:
        return lookup, "This row does not say which tokenizer its ids are of, so their text may be wrong."
    if group.tokenizer == vocabulary.fingerprint or (
        not group.tokenizer and known and _spells(lookup, *known)
    ):
        return lookup, None
    return None, f"These ids are of another tokenizer. {_SHOWN_AS_IDS}"


def pieces(ids: list[int], lookup: Lookup) -> list[str]:
    """Return each token's text. A character that spans several tokens goes with the last."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    return [token.name if token.data is None else decode(token.data) for token in map(lookup, ids)]


def partial_bytes(ids: list[int], lookup: Lookup) -> dict[int, str]:
    """Return, by id, the bytes in hexadecimal of the tokens that hold part of a character."""
    data = {id: lookup(id).data or b"" for id in set(ids)}
    return {id: one.hex(" ") for id, one in data.items() if one.decode(errors="ignore").encode() != one}


def _byte(id: int) -> Token:
    """The stub engine's vocabulary."""
    return _BYTES[id % len(_BYTES)]


def _spells(lookup: Lookup, ids: list[int], words: list[str]) -> bool:
    """True if the ids hold the longest of these words. A sample's text may lack its special tokens."""
    ordinary = [id for id in ids if not lookup(id).special]
    text = "".join(pieces(ids, lookup) + pieces(ordinary, lookup))
    return all(word in text for word in heapq.nlargest(_CHECKED_WORDS, words, key=len))
