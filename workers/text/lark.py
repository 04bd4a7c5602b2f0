"""Writes a schema, a regex or choices in llguidance's Lark, and refuses what that would ignore."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.samples import Sampling
from pipeline.runtime.extras import require

Schema = dict[str, Any]

# Keywords that say nothing about which values are valid.
ANNOTATIONS = frozenset(
    {"$schema", "$id", "$anchor", "$comment", "$defs", "definitions", "title", "description", "default"}
    | {"examples", "example", "deprecated", "readOnly", "writeOnly", "discriminator"}
)
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_KEYWORDS = ANNOTATIONS.union(
    _NAMED_SCHEMAS,
    _SCHEMAS,
    ["$ref", "type", "enum", "const", "required", "minProperties", "maxProperties", "minItems", "maxItems"],
    ["minLength", "maxLength", "pattern", "format"],
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"],
)
# With free whitespace, a model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def answer_rule(sampling: Sampling) -> str | None:
    """Return the body of a rule for the `json_schema`, `regex` or `choices`, if one is set."""
    if sampling.json_schema is not None:
        return json_rule(sampling.json_schema, "json_schema")
    if sampling.regex is not None:
        return regex(sampling.regex)
    if sampling.choices is None:
        return None
    # One pattern, since llguidance limits how many alternatives a rule has.
    escaped = (re.sub(r"\W", lambda sign: rf"\x{{{ord(sign[0]):x}}}", text) for text in sampling.choices)
    return regex("|".join(escaped))


def literal(text: str) -> str:
    """Return the term that matches exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    r"""Return the term that matches a pattern. As in a schema, `\d` and `\w` are ASCII."""
    return f"/{require('llguidance', 'grammar').regex_to_lark(pattern or '(?:)', 'dw')}/"


def json_rule(schema: Schema, subject: str) -> str:
    """Return the body of a rule for the JSON that a schema allows. `subject` names the schema in errors."""
    for part in subschemas(schema):
        check_keywords(part, _KEYWORDS, subject)
        if not str(reference := part.get("$ref", "#")).startswith("#"):
            raise InvalidRequest(f"{subject}: $ref must point into the schema, unlike {reference!r:.80}")
        if any(map(_is_rounded, [part.get("const"), part.get("enum")])):
            raise InvalidRequest(f"{subject}: an integer in const or enum must lie within 2**53 of 0")
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})


def _is_rounded(value: Any) -> bool:
    """True if a value has an integer that llguidance would change, as it reads numbers as floats."""
    if isinstance(value, dict | list):
        return any(map(_is_rounded, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > 2**53


def check_keywords(schema: Schema, known: frozenset[str], subject: str) -> None:
    """Refuse a schema that has other keywords than the `known` ones, at its top level."""
    if unknown := schema.keys() - known:
        raise InvalidRequest(f"{subject}: the keyword {min(unknown)!r:.80} is not supported")


def subschemas(schema: Schema) -> Iterator[Schema]:
    """Yield a schema and all those within it."""
    pending: list[Any] = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            yield part
            pending += [part.get(keyword) for keyword in _SCHEMAS]
            pending += [list(part[key].values()) for key in _NAMED_SCHEMAS if isinstance(part.get(key), dict)]
