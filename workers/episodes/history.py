"""Recognises a recorded conversation in a request, and finds where its last reply ends in the next prompt.

Each `after_*` function takes `rendered`, the later prompt from where the reply should start. It returns the
text after the reply, or None if the chat template did not keep the reply.
"""

import copy
import hashlib
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any, Generic, TypeVar

from pipeline.protocol.images import chat_image_hashes
from pipeline.protocol.messages import common_length
from pipeline.protocol.samples import Chat
from workers.text.chat import text_of

T = TypeVar("T")


class RunningValues(Generic[T]):
    """Computes a value for each start of a chat. It reuses the last chat's, which a request repeats."""

    def __init__(self, initial: T, step: Callable[[T, dict[str, Any], int], T]) -> None:
        """`step` takes the value so far, the next message and its index."""
        self._step = step
        self._messages: Chat = []
        self._values = [initial]

    def of(self, messages: Chat) -> list[T]:
        """Return the values of the first message, of the first two, and so on."""
        shared = common_length(self._messages, messages)
        del self._messages[shared:], self._values[shared + 1 :]
        for index, message in enumerate(messages[shared:], shared):
            self._values.append(self._step(self._values[-1], message, index))
            self._messages.append(copy.deepcopy(message))
        return self._values[1:]


def digest(text: str) -> bytes:
    """Return a short hash of `text`."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16]


def prefix_digests(text: str, lengths: Iterable[int]) -> dict[int, bytes]:
    """Return the `digest` of each of these starts of a text, in one pass over it."""
    hashed = hashlib.sha256()
    digests = {}
    for start, end in pairwise([0, *sorted(lengths)]):
        hashed.update(text[start:end].encode(errors="surrogatepass"))
        digests[end] = hashed.digest()[:16]
    return digests


def history_keys(messages: Chat, before: bytes = b"") -> list[bytes]:
    """Return a key for each start of a conversation: its first message, its first two, and so on.

    Keys ignore reasoning, the format of tool arguments, and whether a field is null, empty or absent.
    `before` is the key of the messages that come before these.
    """
    keys = []
    for message in messages:
        before = digest(before.hex() + json.dumps(_normalise(message), sort_keys=True))
        keys.append(before)
    return keys


def has_other_reasoning(sent: Chat, recorded: Chat) -> bool:
    """True if the agent changed the reasoning of a recorded message. To leave it out is no change."""
    return any(
        reasoning_of(theirs) not in ("", reasoning_of(ours))
        for theirs, ours in zip(sent, recorded, strict=False)
        if "reasoning_content" in theirs
    )


def reasoning_of(message: dict[str, Any]) -> str:
    """Return a message's reasoning, without the whitespace around it."""
    return str(message.get("reasoning_content") or "").strip()


def _normalise(message: dict[str, Any]) -> dict[str, Any]:
    is_reply = message.get("role") == "assistant"
    if chat_image_hashes([message]):
        content = [part.get("text", part) for part in message["content"]]
    else:
        content = [text_of(message).strip() if is_reply else text_of(message)]
    if not is_reply:
        return {name: value for name, value in message.items() if value} | {"content": content}
    calls = message.get("tool_calls") or []
    return {
        "content": content,
        "tool_calls": list(map(_normalise_call, calls)) if isinstance(calls, list) else calls,
    }


def _normalise_call(call: Any) -> Any:
    match call:
        case {"function": {"name": name} as function}:
            arguments = function.get("arguments")
            if isinstance(arguments, str):
                with suppress(ValueError, RecursionError):
                    arguments = json.loads(arguments)
            return [call.get("id"), name, arguments or {}]
    return call  # the renderer refuses it, or shows it as it is


def after_exact(rendered: str, sampled: str) -> str | None:
    """Find a reply that is rendered exactly as it was sampled."""
    return rendered[len(sampled) :] if sampled and rendered.startswith(sampled) else None


def after_respaced(rendered: str, sampled: str) -> str | None:
    """Find a reply that is rendered with other whitespace: templates trim text, and write JSON their way."""
    visible = _without_whitespace(sampled)
    match = re.match(rf"(?:\s*+\S){{{len(visible)}}}+", rendered)
    if not match or _without_whitespace(match[0]) != visible:
        return None
    return rendered[match.end() :].removeprefix(sampled[len(sampled.rstrip()) :])


def after_tool_calls(
    rendered: str, reply: dict[str, Any], *, stop_token: str, turn_length: Callable[[], int]
) -> str | None:
    """Find a reply whose tool calls are rendered in another form, by the token on which it stopped.

    The turn must still show the reply's reasoning, content and calls. `turn_length` finds its length,
    so that a stop token which closes some later turn is not taken for this one's.
    """
    turn, found, rest = rendered.partition(stop_token)
    if not found:
        return None
    names = [call["function"]["name"] for call in reply["tool_calls"]]
    shown = _without_whitespace(turn)
    parts = (reasoning_of(reply), text_of(reply), *names)
    is_shown = all(_without_whitespace(part) in shown for part in parts)
    return rest if is_shown and len(turn) <= turn_length() else None


def _without_whitespace(text: str) -> str:
    return "".join(text.split())
