"""A JSONL output file that an interrupted run can resume."""

import fcntl
import json
import os
import shutil
from collections.abc import Container, Iterator
from io import FileIO
from pathlib import Path
from typing import Any, Self

from pipeline.files.output_rows import encode_row, is_output_row, scan
from pipeline.files.output_settings import Settings, check_settings, replacing, settings_path, write_settings
from pipeline.protocol.errors import InvalidRequest, PipelineError

STDOUT = Path("/dev/stdout")
_STREAM_FOLDERS = Path("/dev"), Path("/dev/fd")  # /dev/stdout is not resumed, even if it leads to a file


class Output:
    """Appends rows to a file. On opening it keeps the complete rows, and drops a last row that was cut short.

    `done` has the ids of the rows that were there already. `failed` counts error rows, old and new.
    With `retry_failed`, it also drops the error rows on opening, so that they can be written again.
    """

    _has_other_rows = False  # in another file, under the same settings

    def __init__(self, path: Path, settings: Settings, *, retry_failed: bool = False) -> None:
        self.path = path
        self._settings_path = settings_path(path)
        self.done: set[str] = set()
        self.failed = 0
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Opened anew, a redirected stdout has its own offset, and later writes to it overwrite the rows.
            self._file = FileIO(os.dup(1), "w") if path == STDOUT else path.open("ab", buffering=0)
        except OSError as error:
            raise InvalidRequest(f"cannot write {path}: {error.strerror}") from None
        self.resumable = path.is_file() and path.parent not in _STREAM_FOLDERS
        try:
            if self.resumable:
                self._lock(self._file, path)
                self._resume(settings, retry_failed)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, row: dict[str, Any]) -> None:
        """Append one row, unbuffered."""
        unwritten = memoryview(encode_row(row))
        try:
            while unwritten:
                written = self._file.write(unwritten)
                unwritten = unwritten[written:]
        except OSError as error:
            raise PipelineError(
                f"cannot write {self.path}: {error.strerror}; run again to continue"
            ) from None
        self.failed += "error" in row

    def earlier_rows(self) -> Iterator[dict[str, Any]]:
        """Yield the rows of `done`. Call it before the first `write`."""
        if self.done:
            with self.path.open("rb") as file:
                yield from map(json.loads, file)

    def check(self, settings: Settings) -> None:
        """Store settings that are known only once workers serve. Raises if it was begun with others."""
        if self.resumable:
            check_settings(self._settings_path, settings, self.path)

    def finish(self) -> None:
        """Complete the file once every row is written. JSONL needs nothing more."""

    def _lock(self, file: FileIO, path: Path) -> None:
        """Lock `file`, which was opened at `path`. Raises if another run holds it, or has replaced it."""
        in_use = InvalidRequest(f"another run is writing {self.path}")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use from None
        except OSError:
            pass  # some network file systems have no locks
        if not path.exists() or not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise in_use

    def _resume(self, settings: Settings, retry_failed: bool) -> None:
        complete_bytes, error_rows = self._read_existing_rows()
        if complete_bytes or self._has_other_rows:
            self.check(settings)
        else:
            write_settings(self._settings_path, settings)
        os.truncate(self.path, complete_bytes)
        if retry_failed and error_rows:
            self._drop_lines(error_rows.keys())
            self.done.difference_update(error_rows.values())
        else:
            self.failed = len(error_rows)

    def _drop_lines(self, numbers: Container[int]) -> None:
        """Replace the file with a copy that lacks these lines. A crash leaves the old file or the new one."""
        target = self.path.resolve()  # a symlink stays one
        try:
            with self._file, replacing(target) as temporary:  # the old file stays locked until it is replaced
                with target.open("rb") as old, temporary.open("wb") as new:
                    shutil.copymode(target, temporary)
                    new.writelines(line for number, line in enumerate(old, 1) if number not in numbers)
                self._file = temporary.open("ab", buffering=0)
                self._lock(self._file, temporary)
        except OSError as error:
            raise PipelineError(f"cannot rewrite {self.path}: {error.strerror}") from None

    def _read_existing_rows(self) -> tuple[int, dict[int, str]]:
        """Fill `done`. Returns the complete rows' size in bytes, and each error row's id by line number."""
        complete_bytes = 0
        error_rows = {}
        with self.path.open("rb") as file:
            for number, (line, record) in enumerate(scan(file), 1):
                row = record.fields
                if is_output_row(row) and line.endswith(b"\n"):
                    complete_bytes += len(line)
                    self.done.add(str(row["id"]))
                    if "error" in row:
                        error_rows[number] = str(row["id"])
                elif not is_output_row(row) and not record.is_torn:
                    raise InvalidRequest(f"{self.path} exists, and its {record.where} is not an output row")
        return complete_bytes, error_rows
