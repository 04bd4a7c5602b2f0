"""How a model marks the reasoning and the tool calls of its replies, in transformers' format.

Older checkpoints have no such response template, so one is put together from what their chat template and
vocabulary show.
"""

import json
import re
from collections.abc import Collection
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.protocol.errors import InvalidRequest

THINKING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_TAG = re.compile("|".join(map(re.escape, [*THINKING_TAGS, *THINKING_TAGS.values()])))
_IN_A_SENTENCE = re.compile(r"(?<=[^\s>] )|(?<=[`'\"(])")  # behind a word and a space, or in quotes

Spec = dict[str, Any]
Field = Any  # a field of a template, as transformers compiles it
Match = Any  # of one of its delimiters, from the `regex` package

# The field of the reply that each field of a template fills.
REPLY_FIELDS = {
    "content": "content",
    "tool_calls": "tool_calls",
    **dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "reasoning_content"),
}

_TAGS = {*THINKING_TAGS, *THINKING_TAGS.values(), "<|channel>", "<tool_call>", "</tool_call>"}

_ASSISTANT_HEADERS = [
    "<|im_start|>assistant\n",
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "<|assistant|>",
    "<\N{FULLWIDTH VERTICAL LINE}Assistant\N{FULLWIDTH VERTICAL LINE}>",
]
_NAME_AND_BODY = {"function": {"name": "{name}", "arguments": "{content}"}}

# Qwen2.5 and Qwen3
_JSON_CALLS = {
    "open": "<tool_call>",
    "close": "</tool_call>",
    "content": "json",
    "repeats": True,
    "transform": {"function": "{content}"},
}
# Qwen3.5 and Qwen3-Coder, which at times leave out the outer tags. Values are not escaped, so a closing tag
# counts only where the next thing is what the format puts there.
_XML_CALLS = {
    "open_pattern": (
        r"(?:<tool_call>\s*|(?m:^)(?="  # without the outer tag, calls that run into prose are an example
        r"(?:<function=[^<>\s]+>\s*+(?:</function>|<parameter="
        r"(?:(?!<function=|</parameter>\s*</function>).)*+(?:</parameter>\s*</function>)?)\s*+){1,8}+"
        r"(?:</?tool_call>|<function=|\Z)"
        r"))<function=(?P<name>[^<>\s]+)>"
    ),
    "close_pattern": (
        r"</function>(?<=(?:</parameter>|<function=[^<>\s]+>)\s*</function>)"
        r"\s*+(?:</tool_call>|(?=<function=|<tool_call>)|\Z)"
        # If the end of a call follows, laid out as one, this call is quoted in a value.
        r"(?!(?:(?!<function=).)*?</parameter>\s*+(?:(?<=\n)</function>|</function>\s*</tool_call>))"
    ),
    "content": "xml-inline",
    "content_args": {
        "tag_pattern": (
            r"<parameter=(?P<key>[^<>\n]+)>\n?"
            r"(?P<value>(?><function=(?:(?!<function=).)*?</function>|.)*?)"
            r"\n?</parameter>(?=\s*(?:<parameter=|\Z))"
            r"|\S"  # text outside a parameter has no key, which makes the call malformed
        )
    },
    "repeats": True,
    "transform": _NAME_AND_BODY,
}
# Llama 3.1 and later: the whole reply is JSON objects.
_BARE_JSON_CALLS = {"open_pattern": r"(?:<\|python_tag\|>|\A)\s*(?=\{)", "content": "json", "repeats": True}
# gpt-oss. A call's recipient comes before or after its channel, and any header may end with a content type.
_HEADER_END = r"(?:<\|constrain\|>|[\w ]){0,40}<\|message\|>"
_CHANNELS: Spec = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "reasoning_content": {"open_pattern": r"<\|channel\|>analysis" + _HEADER_END, "close": "<|end|>"},
        "tool_calls": {
            "open_pattern": (
                r"(?:<\|channel\|>\w+)? ?to=(?:functions\.)?(?P<name>[^<\s]{1,256}+)(?: ?<\|channel\|>)?"
                + _HEADER_END
            ),
            "close": ["<|call|>", "<|end|>", "<|return|>"],
            "content": "json",
            "repeats": True,
            "transform": _NAME_AND_BODY,
        },
        "content": {
            "close_pattern": (
                r"<\|start\|>assistant|<\|end\|>|<\|return\|>|<\|channel\|>(?:commentary|final)" + _HEADER_END
            )
        },
    },
}
_CALL_FORMATS = {
    "json": _JSON_CALLS,
    "xml": _XML_CALLS,
    "bare_json": _BARE_JSON_CALLS,
    "channels": _CHANNELS["fields"]["tool_calls"],
}


def opens_thinking(prompt: str) -> bool:
    """Return whether a prompt ends with an opening tag, so that its completions have only the closing one."""
    return prompt.rstrip().endswith(tuple(THINKING_TAGS))


def after_thinking(text: str, *, starts_in_thinking: bool = False, has_thought: bool = False) -> str:
    """Return the text behind the thinking. It is empty if the thinking never ends.

    Once the model has thought, a tag in a sentence is part of its answer. With `has_thought`, the text is a
    message's content, whose thinking was taken out.
    """
    is_thinking, start = starts_in_thinking, 0
    for tag in _TAG.finditer(text):
        if has_thought and not is_thinking and _IN_A_SENTENCE.match(text, tag.start()):
            continue
        is_thinking = tag[0] in THINKING_TAGS
        if not is_thinking:
            has_thought, start = True, tag.end()
    return "" if is_thinking else text[start:]


class Thinking(NamedTuple):
    """The tags around a reply's thinking."""

    opener: str
    closer: str
    is_open: bool  # the prompt has opened it


def thinking_of(template: "ResponseTemplate | None", prompt_end: str) -> Thinking | None:
    """Return how the model thinks behind a prompt, or None if it does not, or has already."""
    for opener, closer in THINKING_TAGS.items():
        if prompt_end.rstrip().endswith(opener):
            return Thinking(opener, closer, is_open=True)
    if template is None or template.thinking_tags is None:
        return None
    opener, closer = template.thinking_tags
    if template.compiled.start_anchor_re.search(prompt_end):
        prompt_end = template.compiled.truncate_past_last_anchor(prompt_end)
    return None if closer in prompt_end else Thinking(opener, closer, prompt_end.lstrip().startswith(opener))


class ResponseTemplate:
    """A checked response template. Raises `ValueError` if `spec` is not one that we can use."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self.compiled = _compile(spec)
        if unknown := self.compiled.fields.keys() - REPLY_FIELDS.keys():
            raise ValueError(f"the field {min(unknown)!r} is none of {', '.join(REPLY_FIELDS)}")
        self.has_calls = "tool_calls" in self.compiled.fields
        if self.compiled.implicit == "tool_calls":
            raise ValueError("the field 'tool_calls' needs 'open' or 'open_pattern'")

    def replaces(self, other: "ResponseTemplate") -> bool:
        """Return whether both templates have tool calls, and this one fills every field that `other` does."""
        ours, theirs = ({REPLY_FIELDS[name] for name in one.compiled.fields} for one in (self, other))
        return other.has_calls and ours >= theirs

    @cached_property
    def call_format(self) -> str | None:
        """The name of the format of its tool calls, if that is one of ours."""
        calls = self._spec["fields"].get("tool_calls")
        return next((name for name, spec in _CALL_FORMATS.items() if spec == calls), None)

    @cached_property
    def thinking_tags(self) -> tuple[str, str] | None:
        """The texts that open and end the reasoning, if they are known."""
        for name, field in self.compiled.fields.items():
            if REPLY_FIELDS[name] == "reasoning_content" and field.open_re:
                own = self._spec["fields"][name].get("open"), self._spec["fields"][name].get("close")
                if isinstance(own[0], str) and isinstance(own[1], str):
                    return own[0], own[1]
                return next(
                    (tags for tags in THINKING_TAGS.items() if field.open_re.match(tags[0] + "\n")), None
                )
        return None

    @cached_property
    def delimiters(self) -> str:
        """The text of all delimiters, in which to look for special tokens."""
        return json.dumps(self._spec["fields"], ensure_ascii=False).replace("\\", "")


def _compile(spec: Spec) -> Any:
    # Imported here, so that a stub worker starts without transformers.
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        return load_response_template(spec)
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def read_response_template(path: str) -> ResponseTemplate:
    """Read the JSON file of `--response-template`."""
    try:
        return ResponseTemplate(json.loads(Path(path).read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"--response-template {path}: {error}") from None


@lru_cache(maxsize=16)
def infer_response_template(chat_template: str, *, has_think_token: bool) -> ResponseTemplate | None:
    """Return a template for the markup that a chat template shows, or None if it shows none that we know."""
    if "<|channel|>analysis" in chat_template:
        return ResponseTemplate(_CHANNELS)
    fields: Spec = {}
    for opener, closer in THINKING_TAGS.items():
        if opener in chat_template or closer in chat_template or (has_think_token and opener == "<think>"):
            fields.setdefault("reasoning_content", {"open": opener, "close": closer})
    if "<tool_call>" in chat_template and "<function=" in chat_template:
        fields["tool_calls"] = _XML_CALLS
    elif "<tool_call>" in chat_template and '"arguments"' in chat_template.replace("\\", ""):
        fields["tool_calls"] = _JSON_CALLS
    elif "<|start_header_id|>" in chat_template and '"parameters"' in chat_template:
        fields["tool_calls"] = _BARE_JSON_CALLS
    if not fields:
        return None
    return ResponseTemplate({"start_anchor": _ASSISTANT_HEADERS, "fields": {**fields, "content": {}}})


def markup_tokens(special_tokens: Collection[str], template: ResponseTemplate | None) -> set[str]:
    """Return the special tokens that delimit reasoning or tool calls. A sample's text keeps them."""
    delimiters = template.delimiters if template else ""
    return {token for token in special_tokens if token in _TAGS or token in delimiters}
