"""Reads JSONL and JSON arrays a row at a time. Each row is parsed alone, so a broken one fails alone."""

import json
import re
from collections.abc import Iterator
from typing import IO

from pipeline.files.columns import Record
from pipeline.files.decoding import decoding_error
from pipeline.files.output_rows import is_torn
from pipeline.protocol.errors import InvalidRequest

# A string (which a line end also closes), a bracket or comma, or a run of anything else.
_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.?)*+"?|[][{},]|[^][{},"\s]++')
_BLOCK_CHARACTERS = 1 << 16


def read_lines(file: IO[str]) -> Iterator[Record]:
    """Yield a record for each line that is not blank."""
    for number, line in enumerate(file, 1):
        if text := line.strip("\ufeff\x1a \t\n"):
            record = _parse(number, text)
            is_broken = isinstance(record.fields, InvalidRequest)
            yield record._replace(is_torn=is_broken and is_torn(line.encode(errors="replace")))
        if not line.endswith("\n"):
            break  # if the file is growing, the rest of this line would look like another


def read_values(file: IO[str]) -> Iterator[Record]:
    """Yield the items of an array, or objects that follow each other and span several lines."""
    return _ValueReader(file).records()


class _ValueReader:
    """Finds where each row starts and ends by counting brackets. It holds one block or one row in memory."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._buffer = ""
        self._scanned = 0  # where in the buffer the next token is looked for
        self._row_start: int | None = None  # None between rows
        self._depth = 0
        self._row_depth = 0  # 1 inside the outer array, else 0
        self._line = 1
        self._line_offset = 0  # the place in the buffer whose line is `_line`

    def records(self) -> Iterator[Record]:
        more = True
        while more:
            more = self._refill()
            for token in _TOKEN.finditer(self._buffer, self._scanned):
                if more and token.end() == len(self._buffer):
                    break  # the token may go on in the next block
                if record := self._consume(token):
                    yield record
        if self._row_start is not None or self._depth:
            line = self._line_at(len(self._buffer) if self._row_start is None else self._row_start)
            yield Record(f"line {line}", InvalidRequest("a bracket is never closed; the rest is unread"))

    def _refill(self) -> bool:
        """Drop the text of finished rows and read another block. Returns False at the end of the file."""
        keep_from = self._scanned if self._row_start is None else self._row_start
        # A long row doubles the buffer each time, so that copying it stays linear.
        block = self._file.read(max(_BLOCK_CHARACTERS, len(self._buffer) - keep_from))
        self._line_at(keep_from)
        self._buffer = self._buffer[keep_from:] + block
        self._scanned -= keep_from
        self._line_offset = 0
        if self._row_start is not None:
            self._row_start = 0
        return bool(block)

    def _consume(self, token: re.Match[str]) -> Record | None:
        """Advance over one token. Returns the row that it completes, if any."""
        self._scanned = token.end()
        text = token[0]
        if self._row_start is None:
            if text == ",":
                return None
            if (text, self._depth) in (("[", 0), ("]", 1)):  # the outer array opens or closes
                self._row_depth = 1 if text == "[" else 0
                self._depth = self._row_depth
                return None
            self._row_start = token.start()
        if text in ("[", "{"):
            self._depth += 1
        elif text in ("]", "}"):
            self._depth -= 1
        if self._depth > self._row_depth:
            return None
        record = _parse(self._line_at(self._row_start), self._buffer[self._row_start : self._scanned])
        self._row_start = None
        self._depth = self._row_depth
        return record

    def _line_at(self, offset: int) -> int:
        """Advance the line count to a place in the buffer, and return it."""
        self._line += self._buffer.count("\n", self._line_offset, offset)
        self._line_offset = offset
        return self._line


def _parse(line: int, text: str) -> Record:
    where = f"line {line}"
    if undecoded := decoding_error(text):
        return Record(where, undecoded)
    try:
        fields = json.loads(text, object_pairs_hook=_without_duplicate_keys)
    except (ValueError, RecursionError) as error:
        return Record(where, InvalidRequest(f"not JSON: {getattr(error, 'msg', error)}"))
    if not isinstance(fields, dict | str):
        return Record(where, InvalidRequest("expected an object or a text"))
    return Record(where, fields)


def _without_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("an object has one key twice")
    return fields
