"""Shows an output file of `rollstream run`."""

import time
from pathlib import Path

from pipeline.files.output_settings import models_of, rows_path
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.tally import Tally
from pipeline.viewer.index import GroupIndex
from pipeline.viewer.outcome import Outcome
from pipeline.viewer.overview import Overview, Point, outcome_problems
from pipeline.viewer.sources.indexed_file import IndexedFile
from pipeline.viewer.sources.protocol import READ_SECONDS, About, Reading
from pipeline.viewer.table import TableQuery

_SERIES = "output"
_MAX_POINTS = 100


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

    def __init__(self, path: Path) -> None:
        self.about = About(kind="output", title=path.name, axis="row", series=[_SERIES])
        self.index = GroupIndex()
        self._path = path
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
        return self._file.find(key.rpartition(":")[2])

    async def models(self) -> list[str]:
        return models_of(self._path)

    def _read(self, deadline: float) -> Reading:
        if self._file.path != rows_path(self._path):
            self._file.forget()
            self._file = self._open()
        self._file.read(deadline)
        return Reading(complete=self._file.complete, notices=self._file.notices())

    def _open(self) -> IndexedFile:
        path = rows_path(self._path)
        return IndexedFile(path, self.index, name=path.name, series=_SERIES, on_row=self._blocks.add)
