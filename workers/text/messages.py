"""Brings chat messages into one form: content as text, and the arguments of tool calls as objects."""

import json
from typing import Any

from pipeline.protocol.chat import content_text
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.samples import Chat

_MEDIA = ("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url")
_MEDIA_FIELDS = frozenset([*_MEDIA, "images", "audios", "videos"])


def normalize(messages: Chat, start: int = 0) -> Chat:
    """Return a copy of a chat in the one form, without null fields. Errors count messages from `start`."""
    normalized = []
    for index, message in enumerate(messages, start):
        try:
            normalized.append(_message(message))
        except InvalidRequest as error:
            raise InvalidRequest(f"messages[{index}]: {error}") from None
    return normalized


def function_of(item: Any, kind: str) -> dict[str, Any]:
    """Return the named function of a tool or a tool call, which may lack OpenAI's outer object."""
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise InvalidRequest(f"every {kind} must be a function with a name")
    return function


def with_function(item: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """Return a copy of a tool or a tool call, with these fields of its function set."""
    if "function" in item:
        return {**item, "function": {**item["function"], **changes}}
    return {**item, **changes}


def _message(given: dict[str, Any]) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str):
        raise InvalidRequest("every chat message needs a role")
    if "function_call" in message:
        raise InvalidRequest("function_call is not supported; send tool_calls")
    _refuse_media(message)
    message["content"] = text_of(message)
    # Templates test whether the key is there, so an empty list must go.
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise InvalidRequest("tool_calls: expected a list")
        message["tool_calls"] = [_call(call) for call in calls]
    return message


def _refuse_media(item: dict[str, Any]) -> None:
    """Refuse media in a field of a message or of a text part, where a template would pass over it."""
    if not _MEDIA_FIELDS.isdisjoint(item) and (given := [name for name in _MEDIA_FIELDS if item.get(name)]):
        raise InvalidRequest(f"the field {min(given)!r} is not supported, only text")


def text_of(message: dict[str, Any]) -> str:
    """Return a message's content as the text that a chat template is given."""
    content = message.get("content")
    if isinstance(content, dict) and content.get("type") in _MEDIA:  # a part without its list
        content = [content]
    if isinstance(content, dict | int | float):  # such as a tool's result
        return json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, str | list | None):
        raise InvalidRequest(f"content: expected text, not {type(content).__name__}")
    text = content_text(content, "\n")
    if isinstance(content, list):
        for part in content:
            _refuse_media(part)
    return text


def _call(call: Any) -> dict[str, Any]:
    function = function_of(call, "tool call")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "null")
        except (ValueError, RecursionError):
            raise InvalidRequest(f"the arguments of {function['name']!r:.80} are not valid JSON") from None
    if not isinstance(arguments, dict | None):
        raise InvalidRequest(f"the arguments of {function['name']!r:.80} are not a JSON object")
    outer = call if "function" in call else {key: call[key] for key in ["id"] if key in call}
    return {"type": "function", **outer, "function": {"name": function["name"], "arguments": arguments or {}}}
