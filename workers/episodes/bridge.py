"""Finds where a sampled reply ends in the text of a later prompt, so that only what follows is encoded.

Each function takes `rendered`, the later prompt from where the reply should start. It returns the text after
the reply, or None if the chat template did not keep the reply.
"""

import re
from collections.abc import Callable
from typing import Any

from workers.episodes.history import reasoning_of
from workers.text.messages import text_of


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
