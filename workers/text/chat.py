"""Brings chat messages into one form, renders them as a prompt, and refuses what the template would lose.

A template leaves out what it does not know, in silence. So each chat is also rendered with a marker in place
of each text and each function's name. A marker that is missing from the result names what was lost.
A chat with images is rendered by the processor's template, which must write a placeholder for each.
"""

import inspect
import itertools
import json
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jinja2

from pipeline.protocol.errors import InvalidRequest, PipelineError
from pipeline.protocol.images import chat_image_hashes, image_part, is_image_part
from pipeline.protocol.samples import Chat, ChatOptions, content_text
from workers.text.images import Images, marked_hashes
from workers.text.template_process import TemplateFailed, TemplateOverLimit, run_template

_MEDIA = ("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url")
_MEDIA_FIELDS = frozenset([*_MEDIA, "images", "audios", "videos"])

_MARKER = "rollstream{}marker"
_ANY_MARKER = re.compile(_MARKER.format(r"\d+"))
_PRINTED_PART = re.compile(f"'text': '({_ANY_MARKER.pattern})'}}")  # by a template that expects a string
_SPELLED = uuid.uuid4().hex  # stands for text that spells a placeholder, while the template runs
_STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")
_MAX_TEMPLATES = 32  # whose conventions are remembered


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
    text = text_of(message)
    message["content"] = _parts(message["content"]) if chat_image_hashes([message]) else text
    # Templates test whether the key is there, so an empty list must go.
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise InvalidRequest("tool_calls: expected a list")
        message["tool_calls"] = [_call(call) for call in calls]
    return message


def _parts(content: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        image_part(part["sha256"]) if is_image_part(part) else _text_part(part["text"]) for part in content
    ]


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _refuse_media(item: dict[str, Any]) -> None:
    """Refuse media in a field of a message or of a text part, where a template would pass over it."""
    if not _MEDIA_FIELDS.isdisjoint(item) and (given := [name for name in _MEDIA_FIELDS if item.get(name)]):
        raise InvalidRequest(f"the field {min(given)!r} is not supported, only text and image parts")


def text_of(message: dict[str, Any]) -> str:
    """Return a message's content, but for its images, as one text."""
    content = message.get("content")
    if isinstance(content, dict) and content.get("type") in _MEDIA:  # a part without its list
        content = [content]
    if isinstance(content, dict | int | float):  # such as a tool's result
        return json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, str | list | None):
        raise InvalidRequest(f"content: expected text, not {type(content).__name__}")
    if isinstance(content, list):
        content = [part for part in content if not is_image_part(part)]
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


@dataclass(frozen=True)
class _Conventions:
    """What a template reads, and in which form it needs its input."""

    variables: frozenset[str]
    knows_developer: bool  # the role that is OpenAI's newer name for `system`
    reasoning_as_thinking: bool = False  # gpt-oss's name for `reasoning_content`
    content_as_parts: bool = False
    arguments_as_text: bool = False

    def adapt(self, message: dict[str, Any]) -> dict[str, Any]:
        """Return a normalized message in the form that the template needs."""
        message = dict(message)
        if message["role"] == "developer" and not self.knows_developer:
            message["role"] = "system"
        has_preamble = message["content"] and "tool_calls" in message  # it takes the reasoning's place
        if self.reasoning_as_thinking and message.get("reasoning_content") and not has_preamble:
            message.setdefault("thinking", message["reasoning_content"])
        if isinstance(content := message["content"], list):
            message["content"] = [{"type": "image"} if is_image_part(part) else part for part in content]
        elif self.content_as_parts:
            message["content"] = [_text_part(content)]
        if self.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [
                with_function(call, arguments=json.dumps(call["function"]["arguments"], ensure_ascii=False))
                for call in message["tool_calls"]
            ]
        return message


class ChatRenderer:
    """Applies the chat template of a transformers tokenizer. `name` is the model's, for errors."""

    def __init__(self, tokenizer: Any, name: str, images: Images | None = None) -> None:
        self._tokenizer = tokenizer
        self._images = images
        self._name = name
        self._conventions = lru_cache(_MAX_TEMPLATES)(self._find_conventions)

    def render(self, messages: Chat, options: ChatOptions, add_generation_prompt: bool = True) -> str:
        """Return the text of a chat. See `TokenizerLike.render_chat`."""
        given, messages = messages, normalize(messages)
        if not messages:
            raise InvalidRequest("the prompt is empty")
        hashes = chat_image_hashes(messages)
        images = self._images if hashes else None
        if hashes:
            if not images:
                raise InvalidRequest(f"{self._name} takes no images")
            for message, content in zip(messages, (one.get("content") for one in given), strict=True):
                if isinstance(content, list) and len(content) > 1:  # a processor's template joins them itself
                    message["content"] = _parts(content)
        if not add_generation_prompt:
            options = replace(options, continue_final_message=False)
        if options.continue_final_message and "tool_calls" in messages[-1]:
            raise InvalidRequest("continue_final_message cannot continue a message that has tool_calls")
        subject = "the given chat template" if options.chat_template else f"the chat template of {self._name}"
        options = replace(options, chat_template=self._template(options, images))
        marked = _MarkedChat(messages, options)
        try:
            conventions = self._conventions(options.chat_template)
            self._check_variables(options, conventions, subject)
            marked_text = self._apply(marked.messages, marked.options, conventions, add_generation_prompt)
            if lost := marked.first_lost(marked_text):
                raise InvalidRequest(f"{subject} would leave out {lost}")
            if marked.swaps_images(marked_text):
                raise InvalidRequest(f"{subject} would put the messages that have images in another order")
            apply = partial(self._apply, conventions=conventions, add_generation_prompt=add_generation_prompt)
            text = (
                _with_marks(apply, messages, options, images, subject) if images else apply(messages, options)
            )
            if marked_hashes(text) != hashes:
                raise InvalidRequest("the chat's text has U+FDD0 and a hash, which stand for an image")
            text.encode()  # JSON text can spell half of a surrogate pair, which no tokenizer takes
            return text
        except TemplateOverLimit as error:
            raise TemplateOverLimit(f"{subject} failed: {error}") from None
        except PipelineError:
            raise
        except Exception as error:  # the template's, or from a value that it cannot take
            reason = _ANY_MARKER.sub("...", str(error).partition("\n")[0])[:300]
            raise InvalidRequest(f"{subject} failed: {reason}") from None

    def _template(self, options: ChatOptions, images: Images | None) -> str:
        """Return the template's text. A checkpoint may have others for chats with images or with tools."""
        if images and not options.chat_template:
            own = images.processor.chat_template
            options = replace(options, chat_template=own.get("default") if isinstance(own, dict) else own)
        try:
            return str(self._tokenizer.get_chat_template(options.chat_template, options.tools or None))
        except ValueError:
            raise InvalidRequest(
                f"{self._name} has no default chat template; give one with --chat-template, or send text"
            ) from None

    def _check_variables(self, options: ChatOptions, conventions: _Conventions, subject: str) -> None:
        for name in options.chat_template_kwargs or {}:
            own_arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters
            if name in ("messages", "conversations") or (name in own_arguments and name != "documents"):
                raise InvalidRequest(f"chat_template_kwargs cannot set {name!r}")
            if name not in conventions.variables:
                raise InvalidRequest(f"chat_template_kwargs: {subject} never reads {name!r:.80}")

    def _apply(
        self, messages: Chat, options: ChatOptions, conventions: _Conventions, add_generation_prompt: bool
    ) -> str:
        assert options.chat_template is not None
        return run_template(
            options.chat_template,
            [conventions.adapt(message) for message in messages],
            tools=options.tools or None,  # given an empty list, Llama's template announces tools
            add_generation_prompt=add_generation_prompt and not options.continue_final_message,
            continue_final_message=options.continue_final_message,
            **self._tokenizer.special_tokens_map | (options.chat_template_kwargs or {}),
        )

    def _find_conventions(self, template: str) -> _Conventions:
        """Try small chats on a template, in the usual form first."""
        marker = _MARKER.format(0)
        function = {"name": "probe", "arguments": {"key": marker}}
        call = {"type": "function", "id": "call12345", "function": function}
        question = [{"role": "user", "content": marker}]
        answer: Chat = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]

        def shows(messages: Chat, conventions: _Conventions) -> bool:
            try:
                text = self._apply(messages, ChatOptions(chat_template=template), conventions, False)
            except TemplateFailed:
                return False
            return marker in text and f": {marker!r}}}" not in text  # the latter ends the repr of a dict

        found = _Conventions(_variables(template), bool(re.search("""['"]developer['"]""", template)))
        if ".thinking" in template and "reasoning_content" not in template:
            found = replace(found, reasoning_as_thinking=True)
        if not shows(question, found) and shows(question, other := replace(found, content_as_parts=True)):
            found = other
        if not shows(answer, found) and shows(answer, other := replace(found, arguments_as_text=True)):
            found = other
        return found


def _with_marks(
    apply: Callable[[Chat, ChatOptions], str],
    messages: Chat,
    options: ChatOptions,
    images: Images,
    subject: str,
) -> str:
    """Render a chat with a mark for each image, where the template writes the processor's token."""
    token = images.image_token

    def escape(value: Any) -> Any:
        if isinstance(value, dict):
            return {escape(key): escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(escape, value))
        return value.replace(token, _SPELLED) if isinstance(value, str) else value

    messages, hashes = escape(messages), chat_image_hashes(messages)
    options = replace(
        options, tools=escape(options.tools), chat_template_kwargs=escape(options.chat_template_kwargs)
    )
    text = apply(messages, options)
    if (count := text.count(token)) == len(hashes):
        return images.mark(text, hashes).replace(_SPELLED, token)
    for index, message in enumerate(messages):
        if chat_image_hashes([message]):
            without = [*messages[:index], {**message, "content": [_text_part("?")]}, *messages[index + 1 :]]
            if count - apply(without, options).count(token) < len(chat_image_hashes([message])):
                where = f"messages[{index}], whose role is {message['role']!r:.80}"
                raise InvalidRequest(f"{subject} would leave out an image of {where}")
    raise InvalidRequest(f"{subject} writes {token} {count} times for {len(hashes)} images")


class _MarkedChat:
    """A normalized chat and its options, with a marker in place of each thing that the prompt must show.

    Reasoning and the text beside a tool call get none. Templates drop those from past turns by design.
    """

    def __init__(self, messages: Chat, options: ChatOptions) -> None:
        self._descriptions: dict[str, str] = {}  # by marker
        self._image_markers: list[str] = []  # one for each message that has images
        tools = [self._mark_function(tool, "tool", "tools, such as") for tool in options.tools or []]
        self.options = replace(options, tools=tools)
        self.messages = [self._mark_message(message, index) for index, message in enumerate(messages)]

    def first_lost(self, text: str) -> str | None:
        """Describe the first thing that the marked chat's text lacks, if there is one."""
        shown = set(_ANY_MARKER.findall(text)) - set(_PRINTED_PART.findall(text))
        for marker, description in self._descriptions.items():
            if marker not in shown:
                return description
        for index, message in enumerate(self.messages):
            role = message["role"]
            if role not in _STANDARD_ROLES and role.lower() not in text.lower():  # it passed for another
                return f"the role {role!r:.80} of messages[{index}]"
        return None

    def swaps_images(self, text: str) -> bool:
        """True if the text has the messages with images in another order. Their placeholders are alike."""
        places = [text.find(marker) for marker in self._image_markers if marker in text]
        return places != sorted(places)

    def _mark_message(self, message: dict[str, Any], index: int) -> dict[str, Any]:
        if calls := message.get("tool_calls"):
            where = f"the tool_calls of messages[{index}], such as"
            return {
                **message,
                "tool_calls": [self._mark_function(call, "tool call", where) for call in calls],
            }
        content, where = message["content"], f"messages[{index}], whose role is {message['role']!r:.80}"
        if isinstance(content, list):
            parts = [_text_part(self._mark(where)) if part.get("text") else part for part in content]
            if chat_image_hashes([message]):
                if not any(part.get("text") for part in parts):
                    parts.append(_text_part(self._mark(f"an image of {where}")))
                self._image_markers.append(_MARKER.format(len(self._descriptions) - 1))
            return {**message, "content": parts}
        return {**message, "content": self._mark(where)} if content else message

    def _mark_function(self, item: dict[str, Any], kind: str, where: str) -> dict[str, Any]:
        return with_function(item, name=self._mark(f"{where} {function_of(item, kind)['name']!r:.80}"))

    def _mark(self, description: str) -> str:
        marker = _MARKER.format(len(self._descriptions))
        self._descriptions[marker] = description
        return marker


def _variables(template: str) -> frozenset[str]:
    """Return the names in a template's code, but for those of attributes."""
    tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(template) if kind != "whitespace"]
    pairs = itertools.pairwise(tokens)
    return frozenset(text for (_, before), (kind, text) in pairs if kind == "name" and before != ".")
