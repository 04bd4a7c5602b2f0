"""Tells JSON, tables and plain lists of prompts apart, by a file's suffix and its first lines."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

from pipeline.files import json_rows, tables
from pipeline.files.columns import PROMPT_COLUMNS, Record, tidy
from pipeline.files.decoding import TextFile, decoding_error
from pipeline.protocol.errors import InvalidRequest

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
SUFFIXES = {*_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".txt"}

_HEADER_LIKE = re.compile(r"\w+([,;\t]\w+)+")
_JSON_START = re.compile(r'\s*(\[\s*[{"\]]|\{\s*["}])')
_OUTPUT_START = re.compile(r'\{"id": ".*, "(samples": \[\{"token_ids"|error": \{"code")')  # under any name

_Parser = Callable[[IO[str]], Iterator[Record]]


def choose_reader(
    file: TextFile, name: str, prompt_column: str | None, *, tables_allowed: bool
) -> Callable[[], Iterator[Record]]:
    """Return a function that reads the file's records from the start, in the format that the file has."""
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    head = file.head.lstrip("\ufeff \t\n")
    is_output = _OUTPUT_START.match(head)
    if is_output or suffix in _JSON_SUFFIXES or (suffix != ".txt" and _JSON_START.match(head)):
        return partial(_read, file, _json_parser(head, suffix))
    if not tables_allowed:
        return partial(_read, file, _read_prompt_lines)

    prompt_columns = [tidy(prompt_column)] if prompt_column else list(PROMPT_COLUMNS)
    must_be_table = suffix in _TABLE_SUFFIXES or bool(prompt_column)
    header = tables.find_header(file, prompt_columns)
    if header and (must_be_table or _is_convincing(header, suffix)):
        return partial(tables.read_records, file, header)

    first_line = head.partition("\n")[0]
    if head and (must_be_table or (suffix != ".txt" and _HEADER_LIKE.fullmatch(first_line))):
        wanted = " or ".join(prompt_columns)
        raise InvalidRequest(
            f"no column is named {wanted}; use --prompt-column. It begins: {first_line[:200]}"
        )
    return partial(_read, file, _read_prompt_lines)


def _json_parser(head: str, suffix: str) -> _Parser:
    """Choose between one row a line, and rows that may span lines."""
    first_line, _, rest = head.partition("\n")
    is_array = head.startswith("[") and (suffix != ".jsonl" or bool(_JSON_START.match(head)))
    spans_lines = first_line.strip() == "{" or (suffix == ".json" and not rest.lstrip().startswith("{"))
    return json_rows.read_values if is_array or spans_lines else json_rows.read_lines


def _is_convincing(header: tables.Header, suffix: str) -> bool:
    """True if the line is a table's header, and not a word such as "question" in a list of prompts."""
    if header.dialect.delimiter == "\t":
        return True  # spreadsheets save tab-separated text as .txt
    return suffix != ".txt" and (header.last_line == 1 or len(header.names) > 1)


def _read(file: TextFile, parser: _Parser) -> Iterator[Record]:
    with file.open() as text:
        yield from parser(text)


def _read_prompt_lines(file: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        prompt = line.removeprefix("\ufeff").removesuffix("\n")
        if prompt.strip():
            yield Record(f"line {number}", decoding_error(prompt) or prompt)
