"""Turns a request's `tool_choice` into a grammar of calls, in the model's own format."""

import json
import re
from typing import Any

from pipeline.protocol import limits
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import ToolChoice
from pipeline.protocol.samples import CONSTRAINTS, ChatOptions, Sampling
from workers.text.chat import function_of
from workers.text.lark import (
    ANNOTATIONS,
    Schema,
    answer_rule,
    check_keywords,
    json_rule,
    literal,
    regex,
    subschemas,
)
from workers.text.protocol import TokenizerLike

_ANY = "(?s:.*)"
_NO_PARAMETERS: Schema = {"additionalProperties": False}
_DEFINITIONS = ("$defs", "definitions")
_DEFINITION = re.compile(r"#/(\$defs|definitions)/([^/]+)")
_VALUE_END = "\n</parameter>\n"
_NOT_STRINGS = ["object", "array", "number", "boolean", "null"]
_XML_OBJECT = ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}
_XML_STRING = ANNOTATIONS | {"type", "minLength", "maxLength", "pattern"}


def constrain_calls(
    tokenizer: TokenizerLike, sampling: Sampling, options: ChatOptions, choice: ToolChoice | None
) -> Sampling:
    """Return `sampling` with a grammar for the replies that `choice` allows, or itself if none is needed.

    A `json_schema`, `regex` or `choices` holds for a reply without calls, and becomes part of the grammar.
    """
    choice = choice or ToolChoice()
    required = choice.required or choice.name is not None
    functions = [function_of(tool, "tool") for tool in options.tools or []]
    functions = [function for function in functions if choice.name in (None, function["name"])]
    if required and not functions:
        raise InvalidRequest(f"tool_choice: tools has no {repr(choice.name)[:80] if choice.name else 'tool'}")
    answer = answer_rule(sampling) if functions and not required else None
    if not functions or (choice.parallel and not required and answer is None):
        return sampling

    subject = (
        "tool_choice" if required else "parallel_tool_calls" if answer is None else "tools with a format"
    )
    if sampling.grammar is not None or options.continue_final_message:
        other = "continue_final_message" if options.continue_final_message else "grammar"
        raise InvalidRequest(f"{subject} cannot be combined with {other}")
    template = tokenizer.response_template(options.chat_template)
    if template is None or template.call_format is None:
        raise InvalidRequest(f"{subject}: there is no grammar for the format of this model's tool calls")
    writer = _Writer(tokenizer, functions, answer, required, choice.parallel and choice.name is None)
    grammar = writer.grammar(template.call_format)
    return Sampling(**sampling.model_dump(exclude=set(CONSTRAINTS)), grammar=grammar)


class _Writer:
    """Writes the Lark rules for one request's replies."""

    def __init__(
        self,
        tokenizer: TokenizerLike,
        functions: list[dict[str, Any]],
        answer: str | None,
        required: bool,
        parallel: bool,
    ) -> None:
        self._tokenizer = tokenizer
        self._required = required
        self._parallel = parallel
        self._rules: dict[str, str] = {}  # each one's name, by its body
        self._size = 0
        self._answer = answer and self._rule(answer)
        self._schemas: dict[str, Schema] = {}  # of each function's arguments
        for function in functions:
            schema = function.get("parameters") or _NO_PARAMETERS
            if not isinstance(schema, dict) or schema.get("type", "object") != "object":
                raise InvalidRequest(f"{_subject(function['name'])} must be the schema of an object")
            self._schemas[function["name"]] = {**schema, "type": "object"}

    def grammar(self, call_format: str) -> str:
        """Return the grammar for one of the formats that `ResponseTemplate.call_format` names."""
        formats = {
            "json": self._json,
            "xml": self._xml,
            "bare_json": self._bare_json,
            "channels": self._channels,
        }
        start = formats[call_format]()
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for body, name in self._rules.items())])

    def _json(self) -> str:
        return self._tagged(self._json_call("arguments") + r' "\n"', "<tool_call>")

    def _xml(self) -> str:
        calls = (f"{literal(f'<function={name}>')} {self._parameters(name)}" for name in self._schemas)
        return self._tagged(self._rule(" | ".join(calls)) + r' "</function>\n"', "<tool_call>|<function=")

    def _bare_json(self) -> str:
        text = self._text(r"<\|python_tag\|>", rf" & ~/\s*\{{{_ANY}/")
        return self._or_answer(self._repeated(self._json_call("parameters"), "; "), text)

    def _channels(self) -> str:
        """A message is one call and ends the turn. Its header follows the thinking, so that is here too."""
        channel, constrain, message, end, start = (
            self._tag(f"<|{name}|>") for name in ("channel", "constrain", "message", "end", "start")
        )
        text = self._text(r"<\|(channel|end)\|>")
        kind = f'{constrain} "json" {message}'
        calls = " | ".join(
            f"{literal(f'commentary to=functions.{name} ')} {kind} {self._arguments(name)}"
            for name in self._schemas
        )
        final = "" if self._required else f' | "final" {message} {self._answer or text}'
        return (
            f'({channel} "analysis" {message} {text}? {end} {start} "assistant")? {channel} ({calls}{final})'
        )

    def _tagged(self, call: str, openers: str) -> str:
        """Return replies with calls between tags. `openers` matches all that would start a call in text."""
        opener, text = self._tag("<tool_call>"), self._text(openers)
        rest = self._rule(rf'"\n" {call} {self._tag("</tool_call>")}')
        if self._required or self._answer:
            return self._or_answer(self._repeated(f"{opener} {rest}", "\n"), text)
        if opener.startswith('"'):  # text is greedy, and would run into a tag that is not a token
            return f"{text} | {self._rule(f'{text}? {opener}', lazy=True)} {rest}"
        return f"{text} | {text}? {opener} {rest}"

    def _or_answer(self, calls: str, text: str) -> str:
        return calls if self._required else f"{calls} | {self._answer or text}"

    def _repeated(self, call: str, separator: str) -> str:
        return f"{call} ({literal(separator)} {call})*" if self._parallel else call

    def _json_call(self, key: str) -> str:
        """The terms are those of JSON, so that a call and an answer in JSON can start alike."""
        calls = " | ".join(
            f'{literal(json.dumps(name, ensure_ascii=False))} ", " "\\"{key}\\"" ": " {self._arguments(name)}'
            for name in self._schemas
        )
        return self._rule(f'"{{" "\\"name\\"" ": " ({calls}) "}}"')

    def _arguments(self, name: str) -> str:
        return self._rule(json_rule(self._schemas[name], _subject(name)))

    def _parameters(self, name: str) -> str:
        """Return a function's arguments as `<parameter=KEY>` elements, in the schema's order."""
        root, subject = self._schemas[name], _subject(name)
        json_rule(root, subject)  # for what it refuses
        check_keywords(root, _XML_OBJECT, subject)
        if not all(_DEFINITION.match(part["$ref"]) for part in subschemas(root) if "$ref" in part):
            raise InvalidRequest(f"{subject}: in this model's format, a $ref must point into $defs")
        terms = [r'"\n"']
        try:
            required = dict.fromkeys(root.get("required", []), root.get("additionalProperties", True))
            properties = root.get("properties", {})
            for key in properties | required:
                value = self._value(properties.get(key, required.get(key)), root, subject)
                opener = literal(f"<parameter={key}>\n")
                terms.append(f"({opener} {value}){'' if key in required else '?'}")
        except (LookupError, TypeError, AttributeError, RecursionError):
            raise InvalidRequest(f"{subject} are not a valid schema") from None
        return " ".join(terms)

    def _value(self, schema: Any, root: Schema, subject: str) -> str:
        """Return a parameter's value with its closing tag. A string is bare text, and all else is JSON."""
        schema = {} if schema is True else {key: schema[key] for key in schema if key not in ANNOTATIONS}
        self._count(len(str(schema)))  # references can repeat it many times
        kind, end = schema.get("type"), literal(_VALUE_END)
        if schema.keys() == {"$ref"} and (path := _DEFINITION.fullmatch(schema["$ref"])):
            return self._value(root[path[1]][path[2]], root, subject)
        if schema.keys() == {"anyOf"} or isinstance(kind, list):
            branches = [{**schema, "type": one} for one in kind] if kind else schema["anyOf"]
            return self._rule(" | ".join(self._value(branch, root, subject) for branch in branches))
        if schema.keys() - {"type"} in ({"enum"}, {"const"}):
            values = schema.get("enum", [schema.get("const")])
            texts = (value if isinstance(value, str) else json.dumps(value) for value in values)
            return self._rule(" | ".join(literal(text + _VALUE_END) for text in texts))
        if kind != "string" and (kind or schema.keys() - _XML_STRING):
            if any("$ref" in part for part in subschemas(schema)):
                schema |= {key: root[key] for key in _DEFINITIONS if key in root}
            return f"{self._rule(json_rule({'type': _NOT_STRINGS, **schema}, subject))} {end}"
        check_keywords(schema, _XML_STRING, subject)
        if not all(type(schema.get(key, 0)) is int for key in ("minLength", "maxLength")):
            raise InvalidRequest(f"{subject}: minLength and maxLength must be integers")
        terms = f" & /(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
        if pattern := schema.get("pattern"):
            # It may match anywhere, unless it is anchored. With alternatives, only a whole match is sure.
            before = "" if "|" in pattern or pattern.startswith("^") else _ANY
            after = "" if "|" in pattern or pattern.endswith("$") else _ANY
            terms += f" & {regex(before + pattern + after)}"
        text = self._text(r"<\/parameter>|<function=|<\/function>", terms)
        return self._rule(f"{text} {end}", terminal=True)

    def _text(self, excluded: str, terms: str = "") -> str:
        """Return any text in which the pattern `excluded` does not occur."""
        return self._rule(f"/{_ANY}/ & ~/{_ANY}({excluded}){_ANY}/{terms}", terminal=True)

    def _tag(self, text: str) -> str:
        """Return a tag as its token if it has one, since text never matches a special token."""
        token_ids = self._tokenizer.encode(text)
        return f"<[{token_ids[0]}]>" if len(token_ids) == 1 else literal(text)

    def _rule(self, body: str, *, terminal: bool = False, lazy: bool = False) -> str:
        """Add a rule, and return its name."""
        self._count(len(body))
        name = f"{'TEXT' if terminal else 'rule'}_{len(self._rules)}{'[lazy]' if lazy else ''}"
        return self._rules.setdefault(body, name).removesuffix("[lazy]")

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > limits.CONSTRAINT_BYTES:
            raise InvalidRequest(
                f"tools: their grammar would have over {limits.CONSTRAINT_BYTES:,} characters"
            )


def _subject(name: str) -> str:
    return f"the parameters of the tool {name!r:.80}"
