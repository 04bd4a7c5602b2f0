"""Opens an input by its name: a file, standard input or a dataset."""

import hashlib
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO

from pipeline.files import arrow_rows, text_formats
from pipeline.files.columns import Record
from pipeline.files.decoding import TextFile
from pipeline.protocol.errors import InvalidRequest

# A name with one of these suffixes is a file even if it is missing, and never the name of a dataset.
_FILE_SUFFIXES = {*text_formats.SUFFIXES, ".parquet", ".gz", ".xlsx"}
_PARQUET_MAGIC = b"PAR1\x15"


class Source:
    """The records of an input, which can be iterated more than once.

    `name` is a file, `-` for standard input, or a Hugging Face dataset as FOLDER or NAME[:CONFIG][:SPLIT].
    Without `tables`, CSV and TSV are read as plain lines. A Parquet file or a dataset `has_structs`.
    """

    _content: arrow_rows.Dataset | Path
    _read: Callable[[], Iterator[Record]]

    def __init__(
        self, name: str, prompt_column: str | None = None, encoding: str | None = None, *, tables: bool = True
    ) -> None:
        self.name = "standard input" if name == "-" else name
        self.has_structs = True
        with self._naming_errors():
            if _is_dataset(name):
                dataset = arrow_rows.Dataset(name)
                self._content = dataset
                self._read = dataset.records
                return
            path = self._regular_file(name)
            self._content = path
            with path.open("rb") as file:
                is_parquet = file.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC
            if is_parquet:
                self._read = partial(arrow_rows.read_parquet, path)
            else:
                self.has_structs = False
                text = TextFile(path, self.name, encoding)
                self._read = text_formats.choose_reader(text, name, prompt_column, tables_allowed=tables)

    @cached_property
    def fingerprint(self) -> str:
        """A text that changes with the content."""
        if not isinstance(self._content, Path):
            return self._content.fingerprint
        with self._naming_errors(), self._content.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def __iter__(self) -> Iterator[Record]:
        with self._naming_errors():
            yield from self._read()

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
