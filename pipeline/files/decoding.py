"""Bytes to text: gzip, byte-order marks, and what Windows saves."""

import codecs
import gzip
import logging
import re
from pathlib import Path
from typing import IO, Any

from pipeline.protocol.errors import InvalidRequest

log = logging.getLogger(__name__)

UNDECODED = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of bytes that are not text
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class TextFile:
    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        with path.open("rb") as file:
            self._open: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
        self._path, self._encoding = path, encoding or "utf-8-sig"
        if encoding is None:
            self._encoding = self._detect(name)

    def open(self) -> IO[str]:
        """Every kind of line end reads as a line feed."""
        return self._open(self._path, "rt", encoding=self._encoding, errors="surrogateescape")

    def _detect(self, name: str) -> str:
        with self._open(self._path, "rb") as file:
            head = file.read(4096)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InvalidRequest(f"{name} is a workbook or an archive; save it as CSV")
        if marked := next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), None):
            return marked
        if head.count(0) > len(head) / 4:
            return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
        good = bad = 0
        with self.open() as file:
            while block := file.read(1 << 20):
                if not block.isascii():
                    good, bad = good + _DECODED.subn("", block)[1], bad + UNDECODED.subn("", block)[1]
        if not bad or good >= bad:
            return "utf-8"  # a row with a stray byte fails alone
        log.warning("%s is not UTF-8, and is read as Windows-1252; --encoding names another", name)
        return "cp1252"
