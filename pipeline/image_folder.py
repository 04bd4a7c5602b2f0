"""The images of output files. A row names them by hash, and the files lie in a folder next to its file.

All outputs in one directory share that folder. So an output keeps its images when it is renamed, compressed,
filtered or joined with another, and one that is graded again repeats none.
"""

import os
import re
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.images import ImageFiles, image_hash

HASH = re.compile("[0-9a-f]{64}")

_NAME = "rollstream-images"
_WRITERS = 8  # a disk syncs several files as fast as one


class ImageFolder:
    """The folder for the outputs in `directory`. It is made when it gets its first image."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / _NAME

    @classmethod
    def of(cls, output: Path) -> "ImageFolder":
        """Return the folder of an output file, also behind a link. A pipe's is in the working directory."""
        return cls(output.resolve().parent if output.is_file() else Path.cwd())

    def add(self, files: ImageFiles) -> None:
        """Write the files that it lacks, or raise `OSError`. Once it returns, they outlast a power cut."""
        if new := {hash: file for hash, file in files.items() if not self._has(hash, len(file))}:
            self.path.mkdir(exist_ok=True)
            with ThreadPoolExecutor(_WRITERS) as writers:
                list(writers.map(self._write, new, new.values()))
            _sync_names(self.path)
            _sync_names(self.path.parent)

    def read(self, hashes: Iterable[str]) -> ImageFiles:
        """Return these files. Raises `InvalidRequest` for one that is missing or has changed."""
        return {hash: self._read(hash) for hash in dict.fromkeys(hashes)}

    def _has(self, hash: str, size: int) -> bool:
        path = self.path / hash
        return path.is_file() and path.stat().st_size == size

    def _write(self, hash: str, content: bytes) -> None:
        temporary = self.path / f".{uuid.uuid4().hex}.new"  # another rank or run may write the same image
        try:
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.path / hash)
        finally:
            temporary.unlink(missing_ok=True)

    def _read(self, hash: str) -> bytes:
        if not HASH.fullmatch(hash):
            raise InvalidRequest(f"{hash!r:.80} is not the hash of an image")
        path = self.path / hash
        try:
            file = path.read_bytes()
        except OSError as error:
            raise InvalidRequest(
                f"cannot read the image {path}: {error.strerror}; keep {_NAME} next to its outputs"
            ) from None
        if image_hash(file) != hash:
            raise InvalidRequest(f"the image {path} is damaged or was changed")
        return file


def _sync_names(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # some network file systems cannot sync a directory
    finally:
        os.close(descriptor)
