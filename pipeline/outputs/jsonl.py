"""A JSONL output that an interrupted run can resume, and the hidden file with an output's settings.

The settings file keeps two runs from being mixed in one output. Other files beside it hold unfinished work.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any, Self

from pipeline.image_folder import ImageFolder
from pipeline.protocol.errors import InvalidRequest, PipelineError
from pipeline.protocol.images import ImageFiles
from pipeline.protocol.samples import DEFAULT_SAMPLING
from pipeline.rows import encode_row, is_output_row, scan

FORMAT = 1

Settings = Mapping[str, object]  # any JSON values

STDOUT = Path("/dev/stdout")
_STREAM_FOLDERS = Path("/dev"), Path("/dev/fd")  # /dev/stdout is not resumed, even if it leads to a file


def settings_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.rollstream")


def partial_path(output: Path) -> Path:
    """Return the JSONL file in which the rows of a Parquet output collect."""
    return output.with_name(f"{output.name}.partial")


def rows_path(output: Path) -> Path:
    """Return the file that has an output's rows. Until a Parquet output is finished, that is another."""
    return partial_path(output) if not output.exists() and partial_path(output).exists() else output


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path`. A power cut leaves the old or the new."""
    temporary = path.with_name(f".{path.name}.new")
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_settings(path: Path, settings: Settings) -> None:
    with replacing(path) as temporary:  # a crash must not leave an empty file, which fits any run
        temporary.write_text(json.dumps({"format": FORMAT, "settings": settings}))


def read_settings(path: Path) -> Settings:
    """Return the stored settings. An empty file has none, and so fits any run."""
    if not (content := path.read_bytes().strip()):
        return {}
    try:
        stored = json.loads(content)
        if stored["format"] == FORMAT:
            return dict(stored["settings"])
    except (ValueError, KeyError, TypeError):
        pass
    raise InvalidRequest(f"{path} is damaged or from a newer release; make it empty to continue unchecked")


def settings_of(output: Path) -> Settings:
    """Return the settings that a JSONL or Parquet output was begun with, or none if their file is gone."""
    stored = settings_path(partial_path(output) if output.suffix.lower() == ".parquet" else output)
    return read_settings(stored) if stored.exists() else {}


def models_of(output: Path) -> list[str]:
    """Return the models that an output's settings name, the policy first."""
    try:
        settings = settings_of(output)
    except InvalidRequest:
        return []
    return [model for name in ("model", "reference") if isinstance(model := settings.get(name), str)]


def check_settings(path: Path, settings: Settings, output: Path) -> None:
    """Raise if one of `settings` differs from that stored at `path`, and store those that are new.

    `output` is for the message.
    """
    if not path.exists():
        raise InvalidRequest(
            f"{output} exists without {path.name}, which says how it was begun; put that beside it, or "
            "choose another output. If you are sure that this command began it, create that file empty"
        )
    earlier = read_settings(path)
    # A sampling parameter that an earlier release lacked was at its default.
    used = {**DEFAULT_SAMPLING.model_dump(mode="json"), **earlier} if "temperature" in earlier else earlier
    if changed := [name for name, value in settings.items() if used.get(name, value) != value]:
        raise InvalidRequest(
            f"{output} was begun with another {', '.join(changed)}; delete it or choose another output"
        )
    if settings.keys() - earlier.keys():
        write_settings(path, {**earlier, **settings})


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
        self._images = ImageFolder.of(path)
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

    def write(self, row: dict[str, Any], images: ImageFiles | None = None) -> None:
        """Save the images that a row names, and then append it, unbuffered."""
        try:
            self._images.add(images or {})
        except OSError as error:
            raise _cannot_write(self._images.path, error) from None
        unwritten = memoryview(encode_row(row))
        try:
            while unwritten:
                written = self._file.write(unwritten)
                unwritten = unwritten[written:]
        except OSError as error:
            raise _cannot_write(self.path, error) from None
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


def _cannot_write(path: Path, error: OSError) -> PipelineError:
    return PipelineError(f"cannot write {path}: {error.strerror}; run again to continue")
