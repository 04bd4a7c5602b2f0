"""Reads text files a record at a time: JSONL, JSON, CSV, TSV and plain lists, gzipped or not."""

import csv
import gzip
import io
import json
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.limits import MESSAGE_BYTES
from pipeline.rows import PROMPT_COLUMNS, Record, is_torn, tidy

_HEAD_CHARACTERS = 1 << 16
_MAX_NULS = 8
_GZIP_MAGIC = b"\x1f\x8b"
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# `surrogateescape` turns a byte that does not decode into a surrogate. NULs are a sign of a wider encoding.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")

# A string (which a line end also closes), a bracket or comma, or a run of anything else.
_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.?)*+"?|[][{},]|[^][{},"\s]++')
_BLOCK_CHARACTERS = 1 << 16

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a table of one column, where a comma is text
_HEADER_SEARCH_LINES = 30

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
SUFFIXES = {*_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".txt"}

_HEADER_LIKE = re.compile(r"\w+([,;\t]\w+)+")
_JSON_START = re.compile(r'\s*(\[\s*[{"\]]|\{\s*["}])')
_OUTPUT_START = re.compile(r'\{"id": ".*, "(samples": \[\{"token_ids"|error": \{"code")')  # under any name

_Parser = Callable[[IO[str]], Iterator[Record]]


class TextFile:
    """Opens a file, gzipped or not, as text, any number of times. `head` is the start of its text.

    Error messages call it `name`. Without an `encoding` it is UTF-8, or what its first four bytes show.
    """

    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        self._path = path
        with path.open("rb") as file:
            self._gzipped = file.read(2) == _GZIP_MAGIC
        with self._open_bytes() as file:
            start = file.read(4)
        if start in _WORKBOOK_MAGIC:
            raise InvalidRequest(f"{name} is a workbook or an archive; save it as CSV")
        self._encoding = encoding or json.detect_encoding(start)
        with self.open() as text:
            self.head = text.read(_HEAD_CHARACTERS)
        if self.head.count("\0") > _MAX_NULS:
            raise InvalidRequest("it is not a text file, or --encoding must name its encoding")

    def open(self) -> IO[str]:
        """Open the text from its start. Every kind of line end reads as a line feed.

        Bytes that do not decode are escaped, so that only their row fails; see `decoding_error`.
        """
        return io.TextIOWrapper(self._open_bytes(), self._encoding, errors="surrogateescape")

    def _open_bytes(self) -> gzip.GzipFile | io.BufferedReader:
        return gzip.open(self._path, "rb") if self._gzipped else self._path.open("rb")


def decoding_error(text: str) -> InvalidRequest | None:
    """Return the error for a row of a `TextFile` that holds bytes that did not decode, if it does."""
    if _NOT_TEXT.search(text):
        return InvalidRequest("it has bytes that are not text; name the encoding, as in --encoding cp1252")
    return None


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


class Dialect(NamedTuple):
    """How a table's lines are cut into cells."""

    delimiter: str
    skip_initial_space: bool
    quoted: bool = True  # if False, quotation marks are text


class Header(NamedTuple):
    """A line read as a table's header with one delimiter."""

    last_line: int  # a quoted name may span lines
    names: list[str]
    dialect: Dialect


def find_header(file: TextFile, prompt_columns: Collection[str]) -> Header | None:
    """Find the first line that names a prompt column and has more cells than the title lines above it."""
    csv.field_size_limit(MESSAGE_BYTES)
    with file.open() as text:
        lines = list(islice(text, _HEADER_SEARCH_LINES))
    single_column: Header | None = None
    widest_above = dict.fromkeys(_NO_DELIMITER + _DELIMITERS, 0)
    for index, line in enumerate(lines):
        if not line.strip(f"{_DELIMITERS} \n"):
            continue
        readings = {delimiter: _read_header(lines, index, delimiter) for delimiter in widest_above}
        candidates = [
            header
            for delimiter, header in readings.items()
            if any(name in prompt_columns for name in header.names)
            and widest_above[delimiter] < max(2, _width(header))
        ]
        best = max(candidates, key=_width, default=None)
        if best and _width(best) > 1:
            return best
        if single_column:
            break
        single_column = best  # a lone word such as "Problem" may be a title, so the next line is tried too
        for delimiter, header in readings.items():
            widest_above[delimiter] = max(widest_above[delimiter], _width(header))
    return single_column


def _read_header(lines: list[str], index: int, delimiter: str) -> Header:
    reader = csv.reader(lines[index:], delimiter=delimiter, skipinitialspace=True)
    names = [tidy(name) for name in next(reader)]
    last_line = index + reader.line_num
    first_row = next((line for line in lines[last_line:] if line.strip()), "")
    dialect = Dialect(delimiter, skip_initial_space=_spaces_are_layout(delimiter, lines[index], first_row))
    return Header(last_line, names, dialect)


def _width(header: Header) -> int:
    return sum(bool(name) for name in header.names)


def _spaces_are_layout(delimiter: str, header: str, first_row: str) -> bool:
    """True if the header and the first row put a space before every later cell that is not quoted."""
    first_row = first_row.replace(f'{delimiter}"', f'{delimiter} "')
    delimiters = max(1, header.count(delimiter))
    if any(line.count(f"{delimiter} ") < delimiters for line in (header, first_row)):
        return False
    cells = next(csv.reader([first_row], delimiter=delimiter))
    return all(cell.startswith(" ") for cell in cells[1:])


def read_records(file: TextFile, header: Header) -> Iterator[Record]:
    """Yield the rows below the header. Blank rows and repeats of the header are skipped."""
    names = header.names
    if undecoded := decoding_error("".join(names)):
        raise InvalidRequest(f"line {header.last_line}: {undecoded}")
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InvalidRequest(f"line {header.last_line}: two columns are named {repeated[0]!r}")
    dialect = header.dialect
    if dialect.delimiter == "\t" and not _quotes_pair_up(file, header):
        dialect = dialect._replace(quoted=False)  # spreadsheets quote TSV cells, but other programs do not
    max_cells = 0  # blank cells beyond the header are fine if the first row has them too
    with file.open() as text:
        for offset, cells in _split_rows(islice(text, header.last_line, None), dialect):
            where = f"line {header.last_line + offset}"
            if isinstance(cells, csv.Error):
                yield Record(where, InvalidRequest(f"its quotation marks do not pair up ({cells})"))
            elif "".join(cells).strip("\x1a \t") and [tidy(cell) for cell in cells] != names:
                max_cells = max_cells or max(len(names), len(cells))
                yield Record(where, _name_cells(names, cells, max_cells))


def _quotes_pair_up(file: TextFile, header: Header) -> bool:
    with file.open() as text:
        rows = _split_rows(islice(text, header.last_line, None), header.dialect)
        return not any(isinstance(cells, csv.Error) for _, cells in rows)


def _name_cells(names: list[str], cells: list[str], max_cells: int) -> dict[str, str] | InvalidRequest:
    """Pair a row's cells with the column names. Missing cells are empty."""
    if len(cells) > max_cells or any(cell.strip() for cell in cells[len(names) :]):
        return InvalidRequest(
            f"{len(cells)} cells under {len(names)} columns; quote text that holds a delimiter"
        )
    if undecoded := decoding_error("".join(cells)):
        return undecoded
    padded = cells + [""] * (len(names) - len(cells))
    return {
        name or f"column_{number}": cell
        for number, (name, cell) in enumerate(zip(names, padded, strict=False), 1)
        if name or cell
    }


def _split_rows(lines: Iterable[str], dialect: Dialect) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Yield each row's cells, or its error, with the number of its first line.

    After an error, reading resumes at the row's second line, so a stray quotation mark costs only one line.
    """
    unread = iter(lines)
    reread: deque[str] = deque()
    row_lines: list[str] = []
    number = 1

    def feed() -> Iterator[str]:
        while line := reread.popleft() if reread else next(unread, ""):
            row_lines.append(line)
            yield line

    while True:
        reader = csv.reader(
            feed(),
            delimiter=dialect.delimiter,
            skipinitialspace=dialect.skip_initial_space,
            quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
            strict=True,
        )
        try:
            for cells in reader:
                yield number, cells
                number += len(row_lines)
                row_lines.clear()
            return
        except csv.Error as error:
            yield number, error
            number += 1
            reread.extendleft(reversed(row_lines[1:]))
            row_lines.clear()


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
    header = find_header(file, prompt_columns)
    if header and (must_be_table or _is_convincing(header, suffix)):
        return partial(read_records, file, header)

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
    return read_values if is_array or spans_lines else read_lines


def _is_convincing(header: Header, suffix: str) -> bool:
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
