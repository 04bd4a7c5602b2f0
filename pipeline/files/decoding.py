"""Opens a file, gzipped or not, as text."""

import gzip
import io
import json
import re
from pathlib import Path
from typing import IO

from pipeline.protocol.errors import InvalidRequest

_HEAD_CHARACTERS = 1 << 16
_MAX_NULS = 8
_GZIP_MAGIC = b"\x1f\x8b"
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# `surrogateescape` turns a byte that does not decode into a surrogate. NULs are a sign of a wider encoding.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class TextFile:
    """Opens a file, gzipped or not, as text, any number of times. `head` is the start of its text.

    Error messages call it `name`. Without an `encoding` it is UTF-8, or what its first four bytes show.
    """

    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        self._path = path
        with path.open("rb") as file:
            self._gzipped = file.read(2) == _GZIP_MAGIC
        with self._open_bytes() as file:
            start = file.read(4)
        if start in _WORKBOOK_MAGIC:
            raise InvalidRequest(f"{name} is a workbook or an archive; save it as CSV")
        self._encoding = encoding or json.detect_encoding(start)
        with self.open() as text:
            self.head = text.read(_HEAD_CHARACTERS)
        if self.head.count("\0") > _MAX_NULS:
            raise InvalidRequest("it is not a text file, or --encoding must name its encoding")

    def open(self) -> IO[str]:
        """Open the text from its start. Every kind of line end reads as a line feed.

        Bytes that do not decode are escaped, so that only their row fails; see `decoding_error`.
        """
        return io.TextIOWrapper(self._open_bytes(), self._encoding, errors="surrogateescape")

    def _open_bytes(self) -> gzip.GzipFile | io.BufferedReader:
        return gzip.open(self._path, "rb") if self._gzipped else self._path.open("rb")


def decoding_error(text: str) -> InvalidRequest | None:
    """Return the error for a row of a `TextFile` that holds bytes that did not decode, if it does."""
    if _NOT_TEXT.search(text):
        return InvalidRequest("it has bytes that are not text; name the encoding, as in --encoding cp1252")
    return None
