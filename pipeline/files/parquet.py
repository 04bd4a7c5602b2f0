"""A Parquet output file that an interrupted run can resume."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.files.arrow_rows import read_row_groups
from pipeline.files.columns import Fields
from pipeline.files.output import Output
from pipeline.files.output_rows import plain_row
from pipeline.files.output_settings import Settings, check_settings, partial_path, replacing, settings_path
from pipeline.files.parquet_schema import schema_for, to_table
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.strict_json import encodable

_BATCH_BYTES = 8 << 20  # of JSON; a batch becomes one row group


class ParquetOutput(Output):
    """Collects rows in a JSONL file, and converts it at the end, because Parquet cannot be appended to.

    The Parquet file of an earlier run stays whole until then, when collected rows replace those of their ids.
    """

    def __init__(self, path: Path, settings: Settings, *, retry_failed: bool = False) -> None:
        self._partial = partial_path(path)
        self._converted = path.exists()  # by an earlier run
        self._has_other_rows = self._converted
        if self._converted:  # first, so that a refusal leaves no partial file
            check_settings(settings_path(self._partial), settings, path)
        super().__init__(self._partial, settings, retry_failed=retry_failed)
        self.path = path
        self._collected_ids = {encodable(id) for id in self.done}
        if self._converted:
            self._read_converted_rows(retry_failed)

    def write(self, row: dict[str, Any]) -> None:
        super().write(row)
        self._collected_ids.add(encodable(row["id"]))

    def earlier_rows(self) -> Iterator[Fields]:
        done = {encodable(id) for id in self.done}
        if done:
            yield from (row for rows in self._batches() for row in rows if row["id"] in done)

    def finish(self) -> None:
        """Convert the collected rows to Parquet, and delete the JSONL file."""
        if self._collected_ids or not self._converted:
            self._convert()
        self._partial.unlink()

    def _read_converted_rows(self, retry_failed: bool) -> None:
        """Add the Parquet file's rows to `done` and `failed`, except those that are to be replaced."""
        try:
            table = pq.read_table(self.path, columns=["id", "error"])
        except pa.ArrowException as error:
            raise InvalidRequest(f"cannot read {self.path}: {error}") from None
        for id, failed in zip(table["id"].to_pylist(), table["error"].is_valid().to_pylist(), strict=True):
            if id not in self._collected_ids and not (failed and retry_failed):
                self.done.add(id)
                self.failed += failed

    def _convert(self) -> None:
        """Write the Parquet file under another name and rename it, so that it is never seen half written."""
        schema = schema_for(self._batches)
        with replacing(self.path) as temporary, pq.ParquetWriter(temporary, schema) as writer:
            for rows in self._batches():
                writer.write_table(to_table(rows, schema))

    def _batches(self) -> Iterator[list[Fields]]:
        """Yield all rows of the finished file, in batches: the earlier ones that stay, then the collected."""
        if self._converted:
            for stored in read_row_groups(self.path):
                if rows := [plain_row(row) for row in stored if row["id"] not in self._collected_ids]:
                    yield rows
        with self._partial.open("rb") as file:
            while rows := [json.loads(line) for line in file.readlines(_BATCH_BYTES)]:
                yield [{**row, "id": encodable(row["id"])} for row in rows]
