"""A chat as the page reads it, and which messages of an episode were sampled.

A row does not store that. It has the positions of the sampled tokens, which are matched to the messages here.
Users' values become text here too, because JavaScript would round their numbers.
"""

import json
from itertools import accumulate, groupby, pairwise
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel

from pipeline.protocol.images import is_image_part
from pipeline.protocol.samples import Sample, is_text_part
from pipeline.viewer.token_text import Lookup, pieces

Content = list[str | dict[str, Any]]  # texts and image parts

_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_ONE_LINE = 200  # characters; a longer value that holds objects is indented


class Turn(BaseModel):
    """The tokens from `start` to `end`, which the model gave in one go."""

    start: int
    end: int
    versions: list[int]
    loss_tokens: int


class Call(NamedTuple):
    """A tool call."""

    name: str
    arguments: str


class MessageDetail(BaseModel):
    """One message. In the row, any of its fields may have an unexpected shape."""

    role: str
    name: str
    thinking: str
    content: Content
    calls: list[Call]
    origin: Literal["sampled", "repeated", "agent", "unknown"] | None = None  # of an episode's reply
    turn: Turn | None = None  # in which it was sampled
    sequence: int | None = None  # that has the turn, if this one only repeats it

    @classmethod
    def of(cls, message: dict[str, Any]) -> Self:
        calls = message.get("tool_calls") or []
        return cls(
            role=as_text(message.get("role") or ""),
            name=as_text(message.get("name") or ""),
            thinking=as_text(next(filter(None, map(message.get, _THINKING_FIELDS)), "")),
            content=_content(message.get("content")),
            calls=[_call(call) for call in (calls if isinstance(calls, list) else [calls])],
        )

    @property
    def texts(self) -> list[str]:
        """What any chat template writes as it is, in order. Thinking is often dropped."""
        texts = [part for part in self.content if isinstance(part, str)] + [call.name for call in self.calls]
        return [text.strip() for text in texts if text.strip()] or self.thinking.split()[-1:]


def as_text(value: object) -> str:
    """Return a string as it is, and any other value as JSON."""
    if isinstance(value, str):
        return value
    line = json.dumps(value, ensure_ascii=False, default=repr)
    is_short = len(line) <= _ONE_LINE or "{" not in line
    return line if is_short else json.dumps(value, ensure_ascii=False, default=repr, indent=2)


def _content(content: object) -> Content:
    is_parts = isinstance(content, list) and any(is_image_part(one) or _is_text(one) for one in content)
    parts: Any = content if is_parts else [] if content is None else [content]
    return [one if is_image_part(one) else as_text(one["text"] if _is_text(one) else one) for one in parts]


def _is_text(part: Any) -> bool:
    """True for a text part, but not for a user's object that has a `text` among its fields."""
    return is_text_part(part) and ("type" in part or len(part) == 1)


def _call(call: Any) -> Call:
    function = call.get("function", call) if isinstance(call, dict) else call
    if not isinstance(function, dict):
        return Call("", as_text(function))
    return Call(as_text(function.get("name") or ""), as_text(function.get("arguments", function)))


def turns_of(sequence: Sample) -> list[Turn]:
    """Return the runs of tokens that have a version, or if the row has no versions, those that have loss."""
    mask = sequence.loss_mask or [1] * sequence.num_tokens
    is_sampled = [0] * len(mask) if sequence.versions else mask
    for span in sequence.versions:
        is_sampled[span.start : span.end] = [1] * len(mask[span.start : span.end])
    turns = []
    end = 0
    for sampled, run in groupby(is_sampled):
        start, end = end, end + len(list(run))
        if sampled:
            versions = {span.version for span in sequence.versions if start <= span.start < end}
            turns.append(
                Turn(start=start, end=end, versions=sorted(versions), loss_tokens=sum(mask[start:end]))
            )
    return turns


def marked_conversations(
    sample: Sample, given: list[int], lookup: Lookup | None
) -> list[list[MessageDetail]]:
    """Return the messages of each of an episode's sequences, with the origin of each reply.

    `given` says for each sequence how many of its first messages are the prompt's.
    """
    sequences = [sample, *(sample.branches or [])]
    chats = [[MessageDetail.of(message) for message in one.messages or []] for one in sequences]
    for sequence, chat, start in zip(sequences, chats, given, strict=True):
        _mark_turns(chat[start:], sequence, lookup)
    _mark_repeats(chats)
    return chats


def _mark_repeats(chats: list[list[MessageDetail]]) -> None:
    """Mark the replies that another sequence sampled: behind the same message, or as a branch's last."""
    sampled = {}
    for number, chat in enumerate(chats):
        for before, message in pairwise(chat):
            if message.turn:
                sampled[_gist(before), _gist(message)] = number, message.turn
        if number and chat and chat[-1].turn:
            sampled["", _gist(chat[-1])] = number, chat[-1].turn
    for number, chat in enumerate(chats):
        for before, message in pairwise(chat):
            if message.origin == "agent":
                gist = _gist(message)
                source = sampled.get((_gist(before), gist)) or sampled.get(("", gist))
                if source and source[0] != number:
                    message.origin = "repeated"
                    message.sequence, message.turn = source


def _gist(message: MessageDetail) -> str:
    """Return what stays of a message when an agent passes it back."""
    return repr((message.content, message.calls))


def _mark_turns(messages: list[MessageDetail], sequence: Sample, lookup: Lookup | None) -> None:
    """Give each turn of a sequence to the reply that was sampled in it. The last turn is the last reply."""
    turns = turns_of(sequence)
    replies = [message for message in messages if message.role == "assistant"]
    if not turns or not replies:
        return
    if len(turns) == len(replies):
        for reply, turn in zip(replies, turns, strict=True):
            reply.turn = turn
    else:
        replies[-1].turn = turns[-1]
        if lookup and len(turns) > 1:
            _find_turns(messages, turns, pieces(sequence.token_ids, lookup))
    is_complete = sum(reply.turn is not None for reply in replies) == len(turns)
    for reply in replies:
        reply.origin = "sampled" if reply.turn else "agent" if is_complete else "unknown"


def _find_turns(messages: list[MessageDetail], turns: list[Turn], token_texts: list[str]) -> None:
    """Find the messages in the sequence's text, from its end. A reply that ends within a turn gets it."""
    text = "".join(token_texts)
    offsets = [0, *accumulate(map(len, token_texts))]
    cursor = len(text)
    for message in reversed(messages):
        for part in reversed(message.texts):
            if message.turn or (at := _find_last(part, text, cursor)) < 0:
                continue
            cursor = at
            if message.role == "assistant":
                end = at + len(part)
                message.turn = next(
                    (one for one in turns if offsets[one.start] < end <= offsets[one.end]), None
                )
        if message.turn:
            cursor = min(cursor, offsets[message.turn.start])


def _find_last(part: str, text: str, end: int) -> int:
    """Return where `part` last stands before `end`, or -1. A short one must not be found within markup."""
    while (at := text.rfind(part, 0, end)) >= 0:
        end = at + len(part)
        if not (part.isalnum() and (text[at - 1 : at].isalpha() or text[end : end + 1].isalpha())):
            break
        end -= 1
    return at
