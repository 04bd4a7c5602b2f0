"""Parses a sample into an assistant message in OpenAI's shape, whole or as it grows.

Whatever the model writes, there is a message: if a tool call is malformed, the reply's calls are text.
A delimiter counts only where the format puts it, which transformers' own parser cannot be told.
"""

import hashlib
import json
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.samples import DEFAULT_CHAT_OPTIONS, ChatOptions, Sample, Tools
from workers.text.protocol import TokenizerLike
from workers.text.response_templates import (
    REPLY_FIELDS,
    THINKING_TAGS,
    Field,
    Match,
    ResponseTemplate,
    Thinking,
    thinking_of,
)
from workers.text.tool_calls import MALFORMED, Calls, Function, is_prose

Reply = dict[str, Any]

_CONTENT, _REASONING, _CALLS = "content", "reasoning_content", "tool_calls"
_PREFIX_TOKENS = 64  # the end of the prompt in which the assistant's header is first looked for
_CONTEXT = 64  # characters that a stream keeps of what it has parsed, for patterns that look behind
_SHORT = 256  # characters of undecided text that a stream scans again for each new piece


def check_tools(tokenizer: TokenizerLike, options: ChatOptions) -> None:
    """Refuse tools if the model's calls could not be recognised."""
    template = tokenizer.response_template(options.chat_template)
    if options.tools and not (template and template.has_calls):
        raise InvalidRequest(
            "tools: the format of this model's tool calls is not known; "
            "start the workers with --response-template"
        )


def thinking_after(tokenizer: TokenizerLike, prompt_ids: list[int]) -> Thinking | None:
    """Return how the model thinks behind a prompt, or None if it does not, or has already."""
    template = None
    with suppress(InvalidRequest):  # a job that parses no reply needs no usable template
        template = tokenizer.response_template()
    turn = _turn_so_far(tokenizer, template, prompt_ids) if template else ""
    prompt_end = turn or tokenizer.decode(prompt_ids[-_PREFIX_TOKENS:], after=[], special=True) or ""
    thinking = thinking_of(template, prompt_end)
    return thinking if thinking and (thinking.is_open or not turn.strip()) else None  # not amid an answer


def parse_reply(
    tokenizer: TokenizerLike,
    prompt_ids: list[int],
    sample: Sample,
    options: ChatOptions = DEFAULT_CHAT_OPTIONS,
) -> Reply:
    """Return a finished sample as a message: `role`, `content`, and any `reasoning_content` and `tool_calls`.

    Calls are looked for only if `options` has tools. Their ids depend only on the prompt's and the sample's
    ids, and their `arguments` are JSON text. A sample without `text` is decoded.
    """
    text = sample.text
    if text is None:
        ids = [id for id in sample.token_ids if id not in tokenizer.stop_ids]
        text = tokenizer.decode(ids, prompt_ids) or ""
    template = tokenizer.response_template(options.chat_template)
    if template is None:
        return {"role": "assistant", "content": text}
    prefix = _turn_so_far(tokenizer, template, prompt_ids)
    truncated = sample.finish_reason == "length"
    try:
        reply, functions = _Parser(template, prefix, options.tools).finish(text, truncated=truncated)
    except MALFORMED:
        reply, functions = _Parser(template, prefix, None).finish(text, truncated=truncated)
    if functions:
        reply["content"] = reply["content"].rstrip() or None
        reply["tool_calls"] = _with_ids(functions, prompt_ids, sample.token_ids)
    return reply


class ReplyStream:
    """Gives one sample's reply in pieces that join into what `parse_reply` returns.

    From the first tool call on, the rest waits for the end, when it is known whether the calls are valid.
    """

    def __init__(
        self, tokenizer: TokenizerLike, prompt_ids: list[int], options: ChatOptions, sent: Sample
    ) -> None:
        """The client already has the `text` and the `reply` of `sent`."""
        self._tokenizer = tokenizer
        self._prompt_ids = prompt_ids
        self._options = options
        self._pieces = [sent.text or ""]
        self._num_sent = {name: len((sent.reply or {}).get(name) or "") for name in (_CONTENT, _REASONING)}
        self._num_parsed: Counter[str] = Counter()
        self._parser: _Parser | None = None

    def read(self, sample: Sample, new_text: str) -> Reply | None:
        """Return what `new_text` adds to the reply, or None if the model's replies have no markup."""
        template = self._tokenizer.response_template(self._options.chat_template)
        if template is None:
            return None
        self._pieces.append(new_text)
        if sample.finish_reason:
            finished = sample.model_copy(update={"text": "".join(self._pieces)})
            reply = parse_reply(self._tokenizer, self._prompt_ids, finished, self._options)
            self._num_parsed.clear()
        elif self._parser:
            reply = self._parser.feed(new_text)
        else:
            prefix = _turn_so_far(self._tokenizer, template, self._prompt_ids)
            self._parser = _Parser(template, prefix, self._options.tools)
            reply = self._parser.feed("".join(self._pieces))
        for name, num_sent in self._num_sent.items():
            if text := reply.get(name):
                reply[name] = text[num_sent - self._num_parsed[name] :]
                self._num_parsed[name] += len(text)
                self._num_sent[name] += len(reply[name])
        return reply


class _Parser:
    """Splits a turn at its template's delimiters. The turn is a `prefix` from the prompt, then the reply.

    Reasoning opens only at the start of a message. Without `tools`, calls are content.
    """

    def __init__(self, template: ResponseTemplate, prefix: str, tools: Tools | None) -> None:
        self._fields: list[Field] = list(template.compiled.fields.values())
        self._outside: Field | None = template.compiled.fields.get(template.compiled.implicit)
        self._tools = tools or []
        self._calls: Field | None = template.compiled.fields.get(_CALLS) if tools else None
        self._texts = _Texts()
        self._functions: list[Function] = []
        self._text = prefix
        self._reply_start = len(prefix)
        self._position = 0  # in `_text`, up to which it is parsed
        self._unread: list[str] = []
        self._num_unread = 0
        self._matches: dict[Any, tuple[int, Match | None]] = {}  # by pattern: from where, and what was found
        self._open: Field | None = None
        self._last: str | None = None  # the part of the reply that this message has written to last
        self._finished = self._truncated = False

    def feed(self, text: str) -> Reply:
        """Add text of an unfinished sample. Return what no later text can change, and was not returned."""
        self._unread.append(text)
        self._num_unread += len(text)
        undecided = len(self._text) - self._position
        if undecided <= max(_SHORT, self._num_unread):  # a long one is scanned again once it has doubled
            self._parse()
        return {"role": "assistant", **self._texts.take()}

    def finish(self, text: str, *, truncated: bool) -> tuple[Reply, list[Function]]:
        """Parse a sample's whole text into its texts and its calls. Raises if a call is malformed."""
        self._unread.append(text)
        self._finished, self._truncated = True, truncated
        self._parse()
        return {"role": "assistant", _CONTENT: "", **self._texts.take(finished=True)}, self._functions

    def _parse(self) -> None:
        dropped = max(self._position - _CONTEXT, 0)
        self._text = self._text[dropped:] + "".join(self._unread)
        self._position -= dropped
        self._reply_start -= dropped
        self._unread, self._num_unread, self._matches = [], 0, {}
        while self._read_field(self._open) if self._open else self._read_outside():
            pass

    def _read_outside(self) -> bool:
        """Read up to and with the next delimiter. Return whether there is more to read."""
        watched = [(field.open_re or field.close_re, field) for field in self._fields if self._counts(field)]
        found = [(match, field) for pattern, field in watched if (match := self._search(pattern))]
        if not found:
            self._take(self._outside, len(self._text))
            return False
        match, field = min(found, key=lambda one: (one[0].start(), not one[0].partial, -one[0].end()))
        self._take(self._outside, match.start())
        if not self._counts(field):  # reasoning, behind the text that was just taken
            return True
        if not self._is_decided(match):
            return False
        if field is self._calls:
            return self._read_calls(match)
        if field is self._outside:
            self._last = None
        else:
            self._open = field
            self._last = self._name(field)
            self._texts.has_reasoning |= self._last == _REASONING
        self._pass(match)
        return True

    def _read_field(self, field: Field) -> bool:
        """Read the open field up to and with its closing delimiter. Return whether there is more to read."""
        closer = self._search(field.close_re)
        if closer and self._is_decided(closer):
            self._take(field, closer.start())
            self._position, self._open = closer.end(), None
            return True
        end = closer.start() if closer else len(self._text)
        if self._calls and self._name(field) == _REASONING:
            end = min(end, self._start_of_last_calls())
        self._take(field, end)
        if self._finished:
            self._open = None
        return self._finished and end < len(self._text)

    def _read_calls(self, opener: Match) -> bool:
        may_be_prose = self._name(self._outside) == _CONTENT and self._last != _CALLS
        if may_be_prose and is_prose(self._calls, opener, finished=self._finished):
            self._take(self._outside, opener.end())
            self._pass(opener)
            return True
        if not self._finished:
            return False
        calls = Calls(self._calls, opener)
        if self._truncated and not calls.is_closed:
            raise ValueError("the last call was cut off")
        if calls.end > self._reply_start:
            self._functions += calls.functions(self._tools)
        self._pass(opener)
        self._position, self._last = calls.end, _CALLS
        return True

    def _start_of_last_calls(self) -> int:
        """Return where unclosed reasoning gives way to calls that end the turn, or may yet."""
        assert self._calls
        start, position = None, self._position
        while not self._truncated and (opener := self._search(self._calls.open_re, position)):
            if self._text[position : opener.start()].strip():
                start = None
            if self._is_decided(opener) and is_prose(self._calls, opener, finished=self._finished):
                start, position = None, max(opener.end(), position + 1)
            elif not self._finished:
                return opener.start()
            else:
                calls = Calls(self._calls, opener)
                first, start = opener.start() if start is None else start, None
                with suppress(*MALFORMED):
                    calls.functions(self._tools)
                    start = first
                position = max(calls.end, position + 1)
        return len(self._text) if start is None or self._text[position:].strip() else start

    def _counts(self, field: Field) -> bool:
        """Return whether a field's delimiter counts here. One that does not stays in the content."""
        if field in (self._outside, self._calls) or self._name(self._outside) != _CONTENT:
            return True
        return REPLY_FIELDS[field.name] == _REASONING and self._last is None

    def _search(self, pattern: Any, start: int | None = None) -> Match | None:
        """Return a pattern's next match, which may be partial until the text is finished."""
        start = self._position if start is None else start
        if pattern is None or start > len(self._text):
            return None
        searched_from, match = self._matches.get(pattern, (start + 1, None))
        if start < searched_from or (match and match.start() < start):
            match = pattern.search(self._text, start, partial=not self._finished)
            self._matches[pattern] = start, match
        return match

    def _pass(self, match: Match) -> None:
        """Go on behind a delimiter. One that is empty must not be found again."""
        self._position = match.end()
        if not match[0]:
            later = match.re.search(self._text, match.end() + 1, partial=not self._finished)
            self._matches[match.re] = match.end(), later if match.end() < len(self._text) else None

    def _is_decided(self, match: Match) -> bool:
        """Return whether more text cannot change a match. `$` also matches before a last newline."""
        return self._finished or not (
            match.partial or self._text[match.end() : match.end() + 2] in ("", "\n")
        )

    def _take(self, field: Field | None, end: int) -> None:
        """Give the text up to `end` to a field. Without a field it is dropped."""
        start, self._position = self._position, end
        if name := self._name(field):
            if self._text[start:end].strip():
                self._last = name
            cut = min(max(start, self._reply_start), end)
            self._texts.add(name, self._text[cut:end], prefill=self._text[start:cut])

    def _name(self, field: Field | None) -> str | None:
        """Return the text of the reply that a field fills. Calls that are not read fill the content."""
        return field and REPLY_FIELDS[field.name].replace(_CALLS, _CONTENT)


class _Texts:
    """A reply's content and reasoning, without the whitespace around the reasoning."""

    def __init__(self) -> None:
        self.has_reasoning = False
        self._begun: set[str] = set()
        self._stable: dict[str, list[str]] = defaultdict(list)
        self._trailing: dict[str, list[str]] = defaultdict(list)  # whitespace

    def add(self, name: str, text: str, *, prefill: str) -> None:
        self.has_reasoning |= name == _REASONING
        if prefill.strip():
            self._begun.add(name)
        stable = text.rstrip()
        if stable:
            self._release(name, stable)
            self._begun.add(name)
        self._trailing[name].append(text[len(stable) :])

    def take(self, *, finished: bool = False) -> dict[str, str]:
        """Return the texts that were added since the last call."""
        if finished:
            self._release(_CONTENT, "")
        texts = {name: "".join(pieces) for name, pieces in self._stable.items()}
        self._stable.clear()
        return texts

    def _release(self, name: str, text: str) -> None:
        text = "".join(self._trailing.pop(name, [])) + text
        self._stable[name].append(text.lstrip() if self.has_reasoning and name not in self._begun else text)


def _turn_so_far(tokenizer: TokenizerLike, template: ResponseTemplate, prompt_ids: list[int]) -> str:
    """Return what the prompt has behind the assistant's header. It may have opened the reasoning."""
    length = _PREFIX_TOKENS
    while True:
        tail = tokenizer.decode(prompt_ids[-length:], after=[], special=True) or ""
        if template.compiled.start_anchor_re.search(tail):
            return template.compiled.truncate_past_last_anchor(tail)
        if length >= len(prompt_ids):  # a chat template with another header
            known = (tag for tag in THINKING_TAGS if tag in template.delimiters)
            return next((tag for tag in known if tail.rstrip().endswith(tag)), "")
        length *= 8


def _with_ids(functions: list[Function], prompt_ids: list[int], token_ids: list[int]) -> list[Reply]:
    # The prompt's length and its end tell turns apart. All of it would make an episode's cost quadratic.
    turn = [len(prompt_ids), prompt_ids[-256:], token_ids]
    digest = hashlib.sha256(json.dumps(turn).encode()).hexdigest()[:20]
    return [
        {"id": f"call_{digest}{index}", "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]
