"""Reads CSV and TSV as spreadsheets and people write them. Cells stay text."""

import csv
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from pipeline.files.columns import Record, tidy
from pipeline.files.decoding import TextFile, decoding_error
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.limits import MESSAGE_BYTES

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a table of one column, where a comma is text
_HEADER_SEARCH_LINES = 30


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
