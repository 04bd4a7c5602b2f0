"""Reads the tool calls behind an opening delimiter: where they end, and their names and arguments.

What a model wrote as JSON is kept as it is. Only formats that write every value as bare text are cast.
"""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from pipeline.protocol.samples import Tools
from workers.text.response_templates import Field, Match

Function = dict[str, str]  # a `name`, and `arguments` as JSON text
Schema = dict[str, Any]

MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)

_TYPED_FORMATS = ("json", "python-call-list")  # their syntax tells a string from a number
_FIRST_CHARACTER = re.compile(r"\s*(.?)")
_IN_CODE = re.compile(r"(?<=`)(?<![^\s(]`)")  # behind a backtick that opens inline code
_JSON_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"?')
_SEMICOLON = re.compile(r";\s*")  # between JSON calls that have no closing delimiter
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


def is_prose(field: Field, opener: Match, *, finished: bool) -> bool:
    """Return whether an opening delimiter is only named: it is inline code, or no call follows it."""
    if _IN_CODE.match(opener.string, opener.start()):
        return True
    if field.content not in _TYPED_FORMATS or field.content_args or opener.groupdict():
        return False
    first = _FIRST_CHARACTER.findall(opener.string, opener.end(), opener.end() + 256)[0]
    return first not in "{[" if first else finished


class Calls:
    """The calls between one opening delimiter and its closing one, or else the end of the text."""

    def __init__(self, field: Field, opener: Match) -> None:
        self._field = field
        self._captures = opener.groupdict()
        self._bodies: list[str] = []
        text, self.end = opener.string, opener.end()
        is_json = field.content == "json" and not field.content_args
        while True:
            if is_json:
                closer = _search_outside_strings(field.close_re or _SEMICOLON, text, self.end)
            else:
                closer = field.close_re and field.close_re.search(text, self.end)
            self._bodies.append(text[self.end : closer.start() if closer else None])
            self.end = closer.end() if closer else len(text)
            if field.close_re or self.end == len(text):
                break
        self.is_closed = bool(field.close_re and closer)
        if closer:
            self._captures |= {name: value for name, value in closer.groupdict().items() if value is not None}

    def functions(self, tools: Tools) -> list[Function]:
        """Return the functions that are called. Raises one of `MALFORMED` if a call is malformed."""
        from transformers.utils.chat_parsing.content_parsers import process_field  # not for a stub worker

        values = [process_field(body, self._field, self._captures) for body in self._bodies]
        calls = [call for value in values for call in (value if isinstance(value, list) else [value])]
        if not calls:
            raise ValueError("the list of calls is empty")
        return [self._function(call.get("function", call), tools) for call in calls]

    def _function(self, function: dict[str, Any], tools: Tools) -> Function:
        name = function["name"]
        # Without delimiters, only its arguments tell a call from any other object that has a name.
        is_bare_name = self._field.close_re and function.keys() <= {"name", "type", "id"}
        arguments = function.get("arguments", function.get("parameters", {} if is_bare_name else None))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not name or not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("a call needs a name, and an object of arguments")
        if self._field.content not in _TYPED_FORMATS and "value_parser_by" not in self._field.content_args:
            declared = (tool.get("function", tool) for tool in tools)
            root = next((one.get("parameters") for one in declared if one["name"] == name), None)
            arguments = {key: _cast(value, _schemas_of(key, root)) for key, value in arguments.items()}
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (name + text).encode()  # raises for half of a surrogate pair, which no message can carry
        return {"name": name, "arguments": text}


def _search_outside_strings(pattern: Any, text: str, position: int) -> Match | None:
    match = pattern.search(text, position)
    while match and (quote := text.find('"', position, match.start())) >= 0:
        position = next(_JSON_STRING.finditer(text, quote)).end()
        if position > match.start():
            match = pattern.search(text, position)
    return match


def _schemas_of(key: str, root: Any) -> list[Schema]:
    """Return every schema that describes a parameter. `root` is that of all the function's parameters."""
    owners = _expand([root], root)
    declared = [one["properties"].get(key) for one in owners if isinstance(one.get("properties"), dict)]
    return _expand(declared, root) or _expand([one.get("additionalProperties") for one in owners], root)


def _expand(schemas: list[Any], root: Any) -> list[Schema]:
    """Return schemas with all those that they refer to or combine, each once."""
    found: dict[int, Schema] = {}
    while schemas:
        schema = schemas.pop()
        if not isinstance(schema, dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        for keyword in ("allOf", "anyOf", "oneOf"):
            schemas += _as_list(schema.get(keyword))
        if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
            with suppress(LookupError, TypeError, ValueError):
                target = root
                for step in reference.split("/")[1:]:
                    key = step.replace("~1", "/").replace("~0", "~")
                    target = target[int(key) if isinstance(target, list) else key]
                schemas.append(target)
    return list(found.values())


def _cast(text: Any, schemas: list[Schema]) -> Any:
    """Return the value that a parameter's text spells if its schemas allow that type, and else the text."""
    if isinstance(text, list):  # a template may collect the values of a repeated parameter
        return text if "array" in _types(schemas) else [_cast(item, schemas) for item in text]
    types = _types(schemas)
    if not isinstance(text, str) or not types or any(text in _choices(schema) for schema in schemas):
        return text
    value = _literal(text.strip())
    kind = _JSON_TYPES.get(type(value))
    if kind in types or (kind == "integer" and "number" in types):
        return value
    if kind == "number" and "integer" in types and value.is_integer():
        return int(value)
    return bool(value) if kind == "integer" and "boolean" in types and value in (0, 1) else text


def _types(schemas: list[Schema]) -> set[str]:
    """Return the JSON types, other than `string`, that schemas name or imply."""
    named: list[Any] = []
    for schema in schemas:
        implied = {"object": "properties" in schema, "array": "items" in schema}
        named += _as_list(schema.get("type")) or [kind for kind in implied if implied[kind]]
        named += [_JSON_TYPES.get(type(choice)) for choice in _choices(schema)]
        named += ["null"] if schema.get("nullable") else []
    return {kind for kind in _JSON_TYPES.values() if kind in named}


def _choices(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _literal(text: str) -> Any:
    """Return the value that text spells in JSON, or as Python prints it, which some chat templates do."""
    for read in (json.loads, _read_boolean, int, float, _read_repr):
        with suppress(*MALFORMED, SyntaxError, MemoryError):
            json.dumps(value := read(text), allow_nan=False)
            return value
    return text


def _read_boolean(text: str) -> bool:
    return {"true": True, "false": False}[text.lower()]


def _read_repr(text: str) -> Any:
    value = ast.literal_eval(text)
    if repr(value) != text:
        raise ValueError("Python does not print a value so")
    return value
