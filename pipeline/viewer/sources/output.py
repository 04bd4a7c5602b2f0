"""Shows an output file, which it indexes a piece at a time while the file may grow or be replaced."""

import itertools
import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipeline.image_folder import ImageFolder
from pipeline.inputs.source import Source
from pipeline.outputs import steps
from pipeline.outputs.jsonl import models_of, rows_path
from pipeline.protocol.errors import InvalidRequest
from pipeline.rows import Record, encode_row, scan, starts_as_row
from pipeline.stats.tally import Tally
from pipeline.stats.tasks import TaskSummaries
from pipeline.viewer.index import GroupIndex
from pipeline.viewer.settings import Shown, output_settings, shown
from pipeline.viewer.sources.protocol import READ_SECONDS, About, Overview, Point, Reading, outcome_problems
from pipeline.viewer.table import Outcome, Place, TableQuery

_HEAD_BYTES = 1 << 16
_TAIL_BYTES = 1 << 10

_SERIES = "output"
_MAX_POINTS = 100
_EVALUATION_SHARD = 1 << 20  # a step's evaluation follows the rollouts of all its ranks


class Stamp(NamedTuple):
    """What changes when a file does. A copy can keep the time of modification, but not this one."""

    inode: int
    size: int
    changed_at: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_ino, status.st_size, status.st_ctime_ns)


class _LineReader:
    """Reads JSONL as `run` writes it, and goes on where it stopped.

    A row's address is its offset, or if `numbered`, its number from 0.
    """

    def __init__(self, path: Path, *, numbered: bool) -> None:
        self._path = path
        self._numbered = numbered
        self._offset = 0
        self._lines = 0
        self._tail = b""  # the last bytes that were read

    def has_same_tail(self) -> bool:
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._tail))
            return file.read(len(self._tail)) == self._tail

    def records(self) -> Iterator[tuple[int, Record]]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line, record in scan(file, self._lines + 1):
                address = self._lines if self._numbered else self._offset
                if not record.is_torn:
                    self._offset += len(line)
                    self._lines += line.endswith(b"\n")
                    self._tail = (self._tail + line[-_TAIL_BYTES:])[-_TAIL_BYTES:]
                if not line.isspace():
                    yield address, record

    def row_at(self, address: int) -> object:
        with self._path.open("rb") as file:
            file.seek(sum(map(len, itertools.islice(file, address))) if self._numbered else address)
            return next((record.fields for _, record in scan(file)), None)


class IndexedFile:
    """One output file. The groups of a training step lie at that `step`, and others at their row's number.

    JSONL is read in place. Any other form, such as Parquet or gzip, has its rows copied into the index.
    """

    def __init__(
        self,
        path: Path,
        index: GroupIndex,
        *,
        name: str,
        series: str,
        step: int | None = None,
        numbered: bool = False,
        on_row: Callable[[int, Outcome, Tally], None] | None = None,
    ) -> None:
        """`on_row` gets each row, its number and its tally. A replaced file starts at row 1 again.

        With `numbered`, the rows of JSONL have the keys that they will have in another form.
        """
        self.path = path
        self.series = series
        self.step = step
        self.complete = False
        self.rows = 0
        self.first_error: str | None = None  # of a row that is not an output row
        self.error: str | None = None  # why the rest of the file cannot be read
        self._torn: str | None = None  # where the last row is cut short
        self._on_row = on_row
        self._index = index
        self._name = name
        self._numbered = numbered
        self._seen: Stamp | None = None  # when it was last opened
        self._lines: _LineReader | None = None
        self._records: Iterator[tuple[int, Record]] = iter(())
        self._bad_rows = 0
        self._entries = ""  # those that `_unread_entries` has given
        self._unread_entries: Iterator[str] = iter(())
        self._followed: set[str] = set()  # the prompts whose rows are all indexed

    def is_current(self, prompt: str | None = None) -> bool:
        """True if all rows are indexed, or all of a `prompt`, and the file has not changed since."""
        is_read = self.complete or prompt in self._followed
        return is_read and self._seen is not None and self._seen == stamp(self.path)

    def read(self, deadline: float, prompt: str | None = None) -> bool:
        """Index at least one more row, and others until `deadline`. True if none is left.

        Given a prompt's key, it may leave out the rows of other prompts.
        """
        try:
            self._follow_changes()
            if prompt and self._lines:
                return self._read_prompt(self._lines, prompt, deadline)
            for address, record in self._records:
                self._add(address, record)
                if time.monotonic() > deadline:
                    return False
        except OSError as error:
            self.error = f"cannot read {self._name}: {error.strerror}"
            self._seen = None
        except InvalidRequest as error:
            self.error = str(error)
        self.complete = True
        return True

    def notices(self) -> list[str]:
        """Say what could not be read."""
        notices = [self.error] if self.error else []
        if self.first_error:
            notices.append(f"{self.first_error}. Rows left out: {self._bad_rows:,}.")
        if self._torn:
            notices.append(
                f"{self._name}: {self._torn} is cut short. Its run is still writing, or was stopped."
            )
        return notices

    def find(self, address: str) -> Outcome | None:
        """Return the outcome at the address that ends its key."""
        self.read(deadline=0)
        with suppress(OSError, ValueError, OverflowError):
            if self._lines:
                return Outcome.of_row(self._lines.row_at(int(address)))
            while not (copy := self._index.copy(self._key(address))) and not self.complete:
                self.read(deadline=0)
            return Outcome.of_row(json.loads(copy)) if copy else None
        return None

    def forget(self) -> None:
        """Remove its rows from the index. The next `read` starts again."""
        self._index.remove_part(self._name)
        self.rows = self._bad_rows = 0
        self.first_error = self.error = self._torn = self._seen = None
        self._records = iter(())
        self.complete = False

    def _follow_changes(self) -> None:
        before, seen = self._seen, Stamp.of(self.path)
        if seen == before:
            return
        self.complete = False
        self.error = self._torn = None
        self._records = iter(())
        has_grown = before and before.inode == seen.inode and before.size < seen.size
        if not (has_grown and self._lines and self.rows and self._lines.has_same_tail()):
            self.forget()
            self._lines = _LineReader(self.path, numbered=self._numbered) if _is_plain(self.path) else None
        self._seen = seen
        self._entries, self._unread_entries, self._followed = "", steps.prompt_entries(self.path), set()
        self._records = (
            self._lines.records() if self._lines else enumerate(Source(str(self.path), tables=False))
        )

    def _read_prompt(self, lines: _LineReader, prompt: str, deadline: float) -> bool:
        for entries in self._unread_entries:
            self._entries += entries
            if time.monotonic() > deadline:
                return False
        for offset in map(int, re.findall(f"{prompt} ([0-9]+)", self._entries)):
            if self._key(offset) not in self._index:
                with suppress(InvalidRequest):
                    self._index.add(
                        Outcome.of_row(lines.row_at(offset)), self._place(offset), part=self._name
                    )
                    if time.monotonic() > deadline:
                        return False
        self._followed.add(prompt)
        return True

    def _key(self, address: int | str) -> str:
        return f"{self._name}:{address}"

    def _place(self, address: int) -> Place:
        key = self._key(address)
        if self.step is None:
            return Place(key=key, series=self.series, position=self.rows)
        is_evaluation = self.path.parent.name == steps.EVALUATIONS
        shard = steps.rank_of(self.path) + is_evaluation * _EVALUATION_SHARD
        return Place(key=key, series=self.series, position=self.step, order=(shard, address))

    def _add(self, address: int, record: Record) -> None:
        if record.is_torn:
            self._torn = record.where
            return
        try:
            outcome = Outcome.of_row(record.fields)
        except InvalidRequest as error:
            self._bad_rows += 1
            self.first_error = self.first_error or f"{self._name}: {record.where}: {error}"
            return
        self.rows += 1
        copy = encode_row(record.fields) if not self._lines and isinstance(record.fields, dict) else None
        tally = self._index.add(outcome, self._place(address), part=self._name, copy=copy)
        if self._on_row:
            self._on_row(self.rows, outcome, tally)


def stamp(path: Path) -> Stamp | None:
    """Return a file's stamp, or None if it is not there."""
    with suppress(OSError):
        return Stamp.of(path)
    return None


def _is_plain(path: Path) -> bool:
    """True if the file is empty, or starts as JSONL that `run` wrote."""
    with path.open("rb") as file:
        head = file.readline(_HEAD_BYTES)
    return starts_as_row(head) and b"\r" not in head.rstrip()


class _Blocks:
    """The tallies of equally long blocks of rows. The blocks double in length as the rows grow."""

    def __init__(self) -> None:
        self.tallies: list[Tally] = []
        self.length = 1

    def add(self, row: int, tally: Tally) -> None:
        if row == 1:
            self.tallies, self.length = [], 1
        if row > _MAX_POINTS * self.length:
            self.tallies = [Tally.merged(self.tallies[i : i + 2]) for i in range(0, _MAX_POINTS, 2)]
            self.length *= 2
        if row > len(self.tallies) * self.length:
            self.tallies.append(Tally())
        self.tallies[-1].merge(tally)


class OutputSource:
    """A `Source` for one file. It raises `InvalidRequest` if that is missing, or is not an output."""

    def __init__(self, path: Path, *, is_compared: bool = False) -> None:
        self.about = About(kind="output", title=path.name, axis="row", series=[_SERIES])
        self.index = GroupIndex()
        self._path = path
        self.summaries = TaskSummaries()  # only if it is compared, as they grow with the rows
        self._is_compared = is_compared
        self._blocks = _Blocks()
        self._file = self._open()
        self._read(deadline=0)
        if error := self._file.error or self._file.first_error:
            raise InvalidRequest(error)

    async def read(self, query: TableQuery) -> Reading:
        return self._read(time.monotonic() + READ_SECONDS)

    async def overview(self) -> tuple[Overview, Reading]:
        reading = await self.read(TableQuery())
        rows, length = self._file.rows, self._blocks.length
        tallies = self._blocks.tallies if rows else []
        points = [
            Point(start=i * length + 1, end=min((i + 1) * length, rows), values=tally.metrics())
            for i, tally in enumerate(tallies)
        ]
        totals = Tally.merged(tallies).metrics()
        problems = outcome_problems(totals, where=f"In {rows:,} rows", filter={})
        return Overview(series={_SERIES: points}, totals=totals, problems=problems), reading

    async def find(self, key: str) -> Outcome | None:
        self._read(deadline=0)
        return self._file.find(key.rpartition(":")[2])

    async def image(self, key: str, hash: str) -> bytes:
        return ImageFolder.of(self._file.path).read([hash])[hash]

    async def models(self) -> list[str]:
        return models_of(self._path)

    def settings(self) -> Shown:
        return shown(output_settings(self._path), {})

    def _add_row(self, row: int, outcome: Outcome, tally: Tally) -> None:
        self._blocks.add(row, tally)
        if self._is_compared:
            if row == 1:
                self.summaries = TaskSummaries()
            self.summaries.add(outcome.result, tally)

    def _read(self, deadline: float) -> Reading:
        if self._file.path != rows_path(self._path):
            self._file.forget()
            self._file = self._open()
        self._file.read(deadline)
        if not self._file.rows:
            self.summaries = TaskSummaries()
        return Reading(complete=self._file.complete, notices=self._file.notices())

    def _open(self) -> IndexedFile:
        path = rows_path(self._path)
        return IndexedFile(
            path,
            self.index,
            name=self._path.name,
            series=_SERIES,
            numbered=path != self._path,  # it will become Parquet
            on_row=self._add_row,
        )
