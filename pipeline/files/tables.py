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
    line: int
    names: list[str]
    dialect: dict[str, Any]


def find_header(file: TextFile, prompts: Collection[str]) -> Header | None:
    """The first line that names a prompt column. A title above it may be such a word too."""
    csv.field_size_limit(MESSAGE_BYTES)
    with file.open() as opened:
        head = [
            (n, line)
            for n, line in enumerate(islice(opened, _HEADER_WITHIN), 1)
            if line.strip(f"{_DELIMITERS} \n")
        ]
    found: list[Header] = []
    for (number, line), (_, below) in zip(head, [*head[1:], (0, "")], strict=False):
        readings = [
            Header(
                number,
                [tidy(cell) for cell in next(csv.reader([line], delimiter=one, skipinitialspace=True))],
                _dialect(one, line, below),
            )
            for one in (_NO_DELIMITER, *_DELIMITERS)
        ]
        naming = [header for header in readings if set(header.names) & set(prompts)]
        if found or naming:
            found.append(max(naming or found, key=_width))
        if len(found) == 2 or (found and _width(found[0]) > 1):
            break
    return max(found, key=_width, default=None)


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
    with file.open() as opened:
        for offset, cells in _rows(islice(opened, header.line, None), dialect):
            where = f"line {header.line + offset}"
            if isinstance(cells, csv.Error):
                yield Record(where, InvalidRequest(f"its quotation marks do not pair up ({cells})"))
            elif "".join(cells).strip("\x1a \t") and list(map(tidy, cells)) != names:
                yield Record(where, _fields(names, cells))


def _fields(names: list[str], cells: list[str]) -> dict[str, str] | InvalidRequest:
    if any(cell.strip() for cell in cells[len(names) :]):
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
