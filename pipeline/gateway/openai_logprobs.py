"""The logprobs of a choice, in the two shapes of OpenAI's API and in vLLM's for ids and for prompts."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, tee

from pipeline.compat.unpacking import iter_field, iter_logprobs, iter_top_logprobs
from pipeline.files.vocabulary import id_name
from pipeline.gateway.encoding import LazyArray
from pipeline.gateway.token_names import TextCursor, TokenNamer
from pipeline.protocol.samples import Sample

Top = Iterable[tuple[int, float]]  # the ids and logprobs of the likeliest tokens, best first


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
