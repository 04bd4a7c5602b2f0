"""Opens an input by its name: a text or Parquet file, standard input or a Hugging Face dataset."""

import hashlib
import json
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

from pipeline.image_folder import ImageFolder
from pipeline.inputs.text import SUFFIXES, TextFile, choose_reader
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.images import is_image_file
from pipeline.rows import Fields, Record, tidy
from pipeline.runtime.extras import require

_BATCH_ROWS = 256
_BATCH_BYTES = 16 << 20
_SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")  # `save_to_disk` writes one of these

# A name with one of these suffixes is a file even if it is missing, and never the name of a dataset.
_FILE_SUFFIXES = {*SUFFIXES, ".parquet", ".gz", ".xlsx"}
_PARQUET_MAGIC = b"PAR1\x15"


def read_parquet(path: Path, without: Container[str] = ()) -> Iterator[Record]:
    """Yield the rows of a Parquet file, holding one batch in memory. Columns `without` are not read."""
    return _records(read_row_groups(path, without))


def read_row_groups(path: Path, without: Container[str] = ()) -> Iterator[list[Fields]]:
    """Yield a Parquet file's rows in batches. None spans two row groups, which are small if rows are long."""
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        columns = _columns_without(file.schema_arrow.names, without)
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            rows = _batch_rows(group.num_rows, group.total_byte_size)
            yield from map(_rows, file.iter_batches(rows, row_groups=[index], columns=columns))


def _columns_without(names: list[str], without: Container[str]) -> list[str] | None:
    """Return the columns to read, or None for all."""
    wanted = [name for name in names if tidy(name) not in without]
    return wanted if 0 < len(wanted) < len(names) else None


def _batch_rows(num_rows: int, num_bytes: int) -> int:
    """Return how many rows to read at a time from a table of this size: few, if they hold images."""
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * num_rows // max(1, num_bytes)))


class Dataset:
    """One split of a Hugging Face dataset, named as FOLDER[:SPLIT] or NAME[:CONFIG]:SPLIT."""

    def __init__(self, name: str) -> None:
        self._dataset = _load_dataset(name).with_format("arrow")
        self.fingerprint: str = self._dataset._fingerprint

    def records(self, without: Container[str]) -> Iterator[Record]:
        table = self._dataset.data
        columns = _columns_without(table.column_names, without) or table.column_names
        batches = self._dataset.iter(_batch_rows(table.num_rows, table.nbytes))
        return _records(_rows(batch.select(columns)) for batch in batches)


def _load_dataset(name: str) -> Any:
    try:
        datasets = require("datasets", "datasets")
    except InvalidRequest as error:
        raise InvalidRequest(f"it is not a file. If it is a dataset, {error}") from None
    datasets.disable_progress_bars()
    location, *options = [name] if Path(name).exists() else name.split(":")
    try:
        if any(Path(location, file).exists() for file in _SAVED_DATASET_FILES):
            loaded = datasets.load_from_disk(location)
        else:
            loaded = datasets.load_dataset(location, *options[:-1])
    except Exception as error:
        raise InvalidRequest(f"it is neither a file nor a dataset NAME[:CONFIG]:SPLIT ({error})") from None
    if isinstance(loaded, dict):
        return _choose_split(loaded, location, options[-1] if options else None)
    return loaded


def _choose_split(splits: Mapping[str, object], location: str, wanted: str | None) -> object:
    """Return the split that was asked for, or the only one."""
    first = next(iter(splits))
    if wanted is None and len(splits) == 1:
        return splits[first]
    if wanted is None or wanted not in splits:
        raise InvalidRequest(f"add one of its splits, as in {location}:{first}: {', '.join(splits)}")
    return splits[wanted]


def _rows(batch: Any) -> list[Fields]:
    """Return the rows of an Arrow batch. A `prompt` of Arrow's JSON type is parsed: it may be a chat."""
    from pyarrow import JsonType

    rows = batch.to_pylist()
    if any(field.name == "prompt" and isinstance(field.type, JsonType) for field in batch.schema):
        return [{**row, "prompt": json.loads(row["prompt"] or "null")} for row in rows]
    return rows


def _records(batches: Iterable[list[Fields]]) -> Iterator[Record]:
    rows = (row for batch in batches for row in batch)
    for number, row in enumerate(rows, 1):
        yield Record(f"row {number}", _plain(row))


def _plain(value: Any) -> Any:
    """Return a value as data that a job can carry. Dates, decimals and UTF-8 bytes become text."""
    match value:
        case None | str() | int() | float() | list([int() | float(), *_]):
            return value
        case bytes() if is_image_file(value):  # a BMP or a TIFF can be valid UTF-8
            return value
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return value
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
    return str(value)


class Source:
    """The records of an input, which can be iterated more than once.

    `name` is a file, `-` for standard input, or a Hugging Face dataset as FOLDER or NAME[:CONFIG][:SPLIT].
    Without `tables`, CSV and TSV are read as plain lines. A Parquet file or a dataset `has_structs`.
    The paths in its rows start from `folder`.
    """

    _content: Dataset | Path
    _read: Callable[[Container[str]], Iterator[Record]]

    def __init__(
        self, name: str, prompt_column: str | None = None, encoding: str | None = None, *, tables: bool = True
    ) -> None:
        self.name = "standard input" if name == "-" else name
        self.images = ImageFolder.of(Path("/dev/stdin" if name == "-" else name))  # if it is an output
        self.has_structs = True
        self.folder = Path(name).parent
        with self._naming_errors():
            if _is_dataset(name):
                dataset = Dataset(name)
                self._content = dataset
                location = Path(name if Path(name).exists() else name.partition(":")[0])
                self.folder = location if location.is_dir() else Path()
                self._read = dataset.records
                return
            path = self._regular_file(name)
            self._content = path
            with path.open("rb") as file:
                is_parquet = file.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC
            if is_parquet:
                self._read = partial(read_parquet, path)
            else:
                self.has_structs = False
                text = TextFile(path, self.name, encoding)
                read = choose_reader(text, name, prompt_column, tables_allowed=tables)
                self._read = lambda _: read()

    @cached_property
    def fingerprint(self) -> str:
        """A text that changes with the content."""
        if not isinstance(self._content, Path):
            return self._content.fingerprint
        with self._naming_errors(), self._content.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def __iter__(self) -> Iterator[Record]:
        return self.skim(without=())

    def skim(self, without: Container[str]) -> Iterator[Record]:
        """Yield the records. They lack the columns `without`, if that saves reading those."""
        with self._naming_errors():
            yield from self._read(without)

    def _regular_file(self, name: str) -> Path:
        """Return a path that can be read more than once. A pipe is copied to a temporary file."""
        if name == "-":
            return self._spool(sys.stdin.buffer)
        path = Path(name)
        return path if path.is_file() else self._spool(path.open("rb"))

    def _spool(self, stream: IO[bytes]) -> Path:
        self._spooled = tempfile.NamedTemporaryFile(prefix="rollstream-")  # noqa: SIM115
        with stream:
            shutil.copyfileobj(stream, self._spooled)
        self._spooled.flush()
        self.folder = Path()
        return Path(self._spooled.name)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        """Turn any failure to read into one line that names the input."""
        try:
            yield
        except (OSError, EOFError, ValueError, LookupError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            raise InvalidRequest(f"cannot read {self.name}: {reason}") from None


def _is_dataset(name: str) -> bool:
    if name == "-":
        return False
    path = Path(name)
    return path.is_dir() or not (path.exists() or path.suffix.lower() in _FILE_SUFFIXES)
