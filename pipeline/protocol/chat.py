"""The options of a chat, and the text of its messages."""

from dataclasses import dataclass, replace
from typing import Any, Self, TypedDict

from pipeline.protocol.errors import InvalidRequest

Tools = list[dict[str, Any]]  # JSON schemas of functions, as in OpenAI's API


class ChatKeywords(TypedDict, total=False):
    """The options of a chat, as keywords of `Pipeline.submit`."""

    tools: Tools | None
    """The JSON schemas of the functions that the chat template shows to the model."""
    chat_template_kwargs: dict[str, Any] | None
    """Variables for that template, such as `enable_thinking`."""
    continue_final_message: bool
    """Continue the chat's last message, and open no new turn."""
    chat_template: str | None
    """The text of a Jinja template, to use in place of the model's own."""


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """How a chat is rendered: the `ChatKeywords` as one value. Each is also a field of `Group`."""

    tools: Tools | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    chat_template: str | None = None

    def given(self) -> dict[str, Any]:
        """Return the options that are set, by name."""
        return {name: value for name, value in vars(self).items() if value}

    def over(self, defaults: "ChatOptions") -> Self:
        """Return these options with the template of `defaults`, and with its variables under their own."""
        variables = (defaults.chat_template_kwargs or {}) | (self.chat_template_kwargs or {})
        return replace(self, chat_template=defaults.chat_template, chat_template_kwargs=variables or None)


DEFAULT_CHAT_OPTIONS = ChatOptions()
CHAT_OPTION_NAMES = tuple(vars(DEFAULT_CHAT_OPTIONS))


def is_chat(prompt: object) -> bool:
    """True if a prompt is a list of messages, and not text or token ids. It need not be valid."""
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)


def is_text_part(part: object) -> bool:
    """True if a part of a message's content is text, in the form of any of OpenAI's APIs."""
    return (
        isinstance(part, dict)
        and part.get("type", "text") in ("text", "input_text", "output_text")
        and isinstance(part.get("text"), str)
    )


def content_text(content: object, separator: str = "") -> str:
    """Return a message's content as one text. Raises `InvalidRequest` for a part that is not text."""
    if not isinstance(content, list):
        return "" if content is None else str(content)
    for part in content:
        if not is_text_part(part):
            kind = part.get("type") if isinstance(part, dict) else None
            if kind in (None, "text"):
                raise InvalidRequest('each part of content must be {"type": "text", "text": TEXT}')
            raise InvalidRequest(f"only text is supported, not content of the type {kind!r:.80}")
    return separator.join(part["text"] for part in content)
