"""JSON, a row at a time. Rows are cut apart before they are parsed, so a broken one fails alone."""

import json
import re
from collections.abc import Iterator
from typing import IO

from pipeline.files.columns import Record
from pipeline.files.decoding import UNDECODED
from pipeline.protocol.errors import InvalidRequest

_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.?)*+"?|[][{},]|[^][{},"\s]++')
_BLOCK = 1 << 16


def lines(file: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        if text := line.strip("\ufeff\x1a \t\n"):
            yield _parse(number, text)


def values(file: IO[str]) -> Iterator[Record]:
    """The items of an array, or objects that follow each other over several lines."""
    text, at, line, counted = "", 0, 1, 0  # `line` is that of `text[counted]`
    depth, floor, start = 0, 0, None  # rows lie at the depth `floor`; the open one began at `start`
    while True:
        keep = at if start is None else start
        block = file.read(max(_BLOCK, len(text) - keep))
        line += text.count("\n", counted, keep)
        text, at, counted, start = text[keep:] + block, at - keep, 0, None if start is None else 0
        for token in _TOKEN.finditer(text, at):
            if block and token.end() == len(text):
                break  # it may go on in the next block
            at, mark = token.end(), token[0]
            if start is None and (mark == "," or (mark, depth) in (("[", 0), ("]", 1))):
                depth = floor = {"[": 1, "]": 0}.get(mark, floor)
                continue
            start = token.start() if start is None else start
            depth += (mark in ("[", "{")) - (mark in ("]", "}"))
            if depth <= floor:
                line, counted = line + text.count("\n", counted, start), start
                yield _parse(line, text[start:at])
                start, depth = None, floor
        if not block:
            if start is not None or depth:
                line += text.count("\n", counted, start)
                yield Record(f"line {line}", InvalidRequest("a bracket is never closed; the rest is unread"))
            return


def _parse(line: int, text: str) -> Record:
    problem = "expected an object or a text"
    try:
        if UNDECODED.search(text):
            problem = "it has bytes that are not text"
        elif isinstance(fields := json.loads(text, object_pairs_hook=_object), dict | str):
            return Record(f"line {line}", fields)
    except (ValueError, RecursionError) as error:
        problem = f"not JSON: {getattr(error, 'msg', error)}"
    return Record(f"line {line}", InvalidRequest(problem))


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has one key twice")
    return fields
