"""Renders a chat as the text of a prompt, and refuses what the template would drop.

A template leaves out what it does not know, in silence. So each chat is also rendered with a marker in place
of each text and each function's name. A marker that is missing from the result names what was lost.
"""

import inspect
import itertools
import json
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import jinja2

from pipeline.protocol.chat import ChatOptions
from pipeline.protocol.errors import InvalidRequest, PipelineError
from pipeline.protocol.samples import Chat
from workers.text.messages import function_of, normalize, with_function
from workers.text.template_process import TemplateFailed, TemplateOverLimit, run_template

_MARKER = "rollstream{}marker"
_ANY_MARKER = re.compile(_MARKER.format(r"\d+"))
_STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")
_MAX_TEMPLATES = 32  # whose conventions are remembered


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
        if self.content_as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [
                with_function(call, arguments=json.dumps(call["function"]["arguments"], ensure_ascii=False))
                for call in message["tool_calls"]
            ]
        return message


class ChatRenderer:
    """Applies the chat template of a transformers tokenizer. `name` is the model's, for errors."""

    def __init__(self, tokenizer: Any, name: str) -> None:
        self._tokenizer = tokenizer
        self._name = name
        self._conventions = lru_cache(_MAX_TEMPLATES)(self._find_conventions)

    def render(self, messages: Chat, options: ChatOptions, add_generation_prompt: bool = True) -> str:
        """Return the text of a chat. See `TokenizerLike.render_chat`."""
        messages = normalize(messages)
        if not messages:
            raise InvalidRequest("the prompt is empty")
        if not add_generation_prompt:
            options = replace(options, continue_final_message=False)
        if options.continue_final_message and "tool_calls" in messages[-1]:
            raise InvalidRequest("continue_final_message cannot continue a message that has tool_calls")
        subject = "the given chat template" if options.chat_template else f"the chat template of {self._name}"
        options = replace(options, chat_template=self._template(options))
        marked = _MarkedChat(messages, options)
        try:
            conventions = self._conventions(options.chat_template)
            self._check_variables(options, conventions, subject)
            marked_text = self._apply(marked.messages, marked.options, conventions, add_generation_prompt)
            if lost := marked.first_lost(marked_text):
                raise InvalidRequest(f"{subject} would leave out {lost}")
            text = self._apply(messages, options, conventions, add_generation_prompt)
            text.encode()  # JSON text can spell half of a surrogate pair, which no tokenizer takes
            return text
        except TemplateOverLimit as error:
            raise TemplateOverLimit(f"{subject} failed: {error}") from None
        except PipelineError:
            raise
        except Exception as error:  # the template's, or from a value that it cannot take
            reason = _ANY_MARKER.sub("...", str(error).partition("\n")[0])[:300]
            raise InvalidRequest(f"{subject} failed: {reason}") from None

    def _template(self, options: ChatOptions) -> str:
        """Return the template's text. A checkpoint may have a second one for chats with tools."""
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


class _MarkedChat:
    """A normalized chat and its options, with a marker in place of each thing that the prompt must show.

    Reasoning and the text beside a tool call get none. Templates drop those from past turns by design.
    """

    def __init__(self, messages: Chat, options: ChatOptions) -> None:
        self._descriptions: dict[str, str] = {}  # by marker
        tools = [self._mark_function(tool, "tool", "tools, such as") for tool in options.tools or []]
        self.options = replace(options, tools=tools)
        self.messages = [self._mark_message(message, index) for index, message in enumerate(messages)]

    def first_lost(self, text: str) -> str | None:
        """Describe the first thing that the marked chat's text lacks, if there is one."""
        shown = set(_ANY_MARKER.findall(text))
        for marker, description in self._descriptions.items():
            if marker not in shown:
                return description
        for index, message in enumerate(self.messages):
            role = message["role"]
            if role not in _STANDARD_ROLES and role.lower() not in text.lower():  # it passed for another
                return f"the role {role!r:.80} of messages[{index}]"
        return None

    def _mark_message(self, message: dict[str, Any], index: int) -> dict[str, Any]:
        if calls := message.get("tool_calls"):
            where = f"the tool_calls of messages[{index}], such as"
            return {
                **message,
                "tool_calls": [self._mark_function(call, "tool call", where) for call in calls],
            }
        if not message["content"]:
            return message
        return {**message, "content": self._mark(f"messages[{index}], whose role is {message['role']!r:.80}")}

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
