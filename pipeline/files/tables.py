"""CSV and TSV as spreadsheets and people write them. Cells stay text."""

import csv
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from pipeline.files.columns import Record, tidy
from pipeline.files.decoding import UNDECODED, TextFile
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.limits import MESSAGE_BYTES

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a comma is text
_HEADER_WITHIN = 30  # lines


class Header(NamedTuple):
    line: int  # its last
    names: list[str]
    dialect: dict[str, Any]


def find_header(file: TextFile, prompts: Collection[str]) -> Header | None:
    """The first line that names a prompt column and is fuller than those above it."""
    csv.field_size_limit(MESSAGE_BYTES)
    with file.open() as opened:
        lines = list(islice(opened, _HEADER_WITHIN))
    found: list[Header] = []
    above: list[list[Header]] = []
    for at in (at for at, line in enumerate(lines) if line.strip(f"{_DELIMITERS} \n")):
        readings = [_reading(lines, at, delimiter) for delimiter in (_NO_DELIMITER, *_DELIMITERS)]
        naming = [
            header
            for kind, header in enumerate(readings)
            if set(header.names) & set(prompts)
            and all(_width(earlier[kind]) < max(2, _width(header)) for earlier in above)
        ]
        # A lone word such as "Problem" may be a title, so the next line gets its chance.
        if found or naming:
            found.append(max(naming or found, key=_width))
        if len(found) == 2 or (found and _width(found[0]) > 1):
            break
        above.append(readings)
    return max(found, key=_width, default=None)


def _reading(lines: list[str], at: int, delimiter: str) -> Header:
    reader = csv.reader(lines[at:], delimiter=delimiter, skipinitialspace=True)
    names, end = list(map(tidy, next(reader))), at + reader.line_num  # a name may span lines
    below = next((line for line in lines[end:] if line.strip()), "")
    return Header(end, names, _dialect(delimiter, lines[at], below))


def _width(header: Header) -> int:
    return sum(map(bool, header.names))


def _dialect(delimiter: str, *lines: str) -> dict[str, Any]:
    spaced = all(line.count(f"{delimiter} ") >= max(1, lines[0].count(delimiter)) for line in lines)
    spaced = spaced and all(
        cell.startswith(" ") for cell in next(csv.reader(lines[1:], delimiter=delimiter))[1:]
    )
    return {"delimiter": delimiter, "skipinitialspace": spaced, "strict": True}


def records(file: TextFile, header: Header) -> Iterator[Record]:
    names, dialect = header.names, header.dialect
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InvalidRequest(f"line {header.line}: two columns are named {twice[0]!r}")
    if dialect["delimiter"] == "\t":
        with file.open() as opened:  # spreadsheets quote cells; other programs' quotation marks are text
            if any(
                isinstance(cells, csv.Error) for _, cells in _rows(islice(opened, header.line, None), dialect)
            ):
                dialect = {**dialect, "quoting": csv.QUOTE_NONE}
    width = 0  # blank cells beyond the header are fine if the first row has them too
    with file.open() as opened:
        for offset, cells in _rows(islice(opened, header.line, None), dialect):
            where = f"line {header.line + offset}"
            if isinstance(cells, csv.Error):
                yield Record(where, InvalidRequest(f"its quotation marks do not pair up ({cells})"))
            elif "".join(cells).strip("\x1a \t") and list(map(tidy, cells)) != names:
                width = width or max(len(names), len(cells))
                yield Record(where, _fields(names, cells, width))


def _fields(names: list[str], cells: list[str], width: int) -> dict[str, str] | InvalidRequest:
    if len(cells) > width or any(cell.strip() for cell in cells[len(names) :]):
        return InvalidRequest(
            f"{len(cells)} cells under {len(names)} columns; quote text that holds a delimiter"
        )
    if any(map(UNDECODED.search, cells)):
        return InvalidRequest("it has bytes that are not text")
    padded = zip(names, [*cells, *[""] * len(names)], strict=False)
    return {name or f"column_{place}": cell for place, (name, cell) in enumerate(padded, 1) if name or cell}


def _rows(lines: Iterable[str], dialect: dict[str, Any]) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Each row with its first line's number. A stray quotation mark costs only its own line."""
    source, again, used, number = iter(lines), deque[str](), list[str](), 1

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(source, ""):
            used.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(feed(), **dialect):
                yield number, cells
                number += len(used)
                used.clear()
            return
        except csv.Error as error:
            yield number, error
            number += 1
            again.extendleft(reversed(used[1:]))
            used.clear()
