"""Reads an input file as numbered records, one at a time."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.protocol.errors import InvalidRequest


class Record(NamedTuple):
    """`fields` is an error if the row at `where` cannot be read."""

    where: str
    fields: dict[str, Any] | InvalidRequest


class Source:
    def __init__(self, name: str) -> None:
        self.name, self._path = name, Path(name)
        try:
            with self._path.open("rb") as file:
                self.fingerprint = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise InvalidRequest(f"cannot read {name}: {error.strerror}") from None

    def __iter__(self) -> Iterator[Record]:
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    try:
                        fields = json.loads(line)
                    except (ValueError, RecursionError) as error:
                        fields = InvalidRequest(f"not JSON: {error}")
                    if not isinstance(fields, dict | InvalidRequest):
                        fields = InvalidRequest("not a JSON object")
                    yield Record(f"line {number}", fields)
