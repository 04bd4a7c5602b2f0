"""The one copy of a run's policy that a host holds: a file for each tensor, which its workers map.

Workers take turns under a file lock. The first that needs a version reads it from the store, and the others
find it there. A delta patches the files in place, unless a worker is loading from them: then it patches
copies. The index is away while files change, so a worker that is killed leaves nothing that is trusted.
"""

import errno
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

from pipeline.protocol.errors import BadWeights
from pipeline.runtime.shared_folder import SharedFolder, try_lock
from pipeline.streams.versions import Announcement
from workers.model.lora import Lora
from workers.weights import store
from workers.weights.delta import as_bytes
from workers.weights.store import Version
from workers.weights.watchdog import Watchdog

FROZEN_SECONDS = 120.0  # without a sign of life from the worker that fetches; its own watchdog is quicker
_LAG_SECONDS = 3.0  # that a worker waits to hear of the copy's version, before it fetches an older one
_POLL_SECONDS = 0.01
_MEMORY_FOLDER = "/dev/shm"
_ROOM_PER_WEIGHT = 8  # bytes: two copies in float32


class _File(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]


class _Index(BaseModel):
    """A `Version`, with files in place of its tensors."""

    announcement: Announcement
    tensors: dict[str, _File]
    checksums: dict[str, str]
    depth: int
    folder_name: str | None
    adapter: dict[str, tuple[_File, _File, float]]
    towers: str | None


class HostCopy:
    """One worker's access to the copy that all workers with the same `key` share.

    It lies in shared memory if that has room for a model of `num_weights`, and else in the temporary folder.
    """

    def __init__(self, key: str, num_weights: int) -> None:
        self._key = key
        room = shutil.disk_usage(_MEMORY_FOLDER).total if os.access(_MEMORY_FOLDER, os.W_OK) else -1
        self._parent = _MEMORY_FOLDER if room > _ROOM_PER_WEIGHT * num_weights else None
        self._folder: SharedFolder | None = None
        self._turn: Path | None = None  # the lock file, while this worker has its turn
        self.others_silence = 0.0  # the seconds without progress of the worker that this one waits for

    def read(self, latest: Callable[[], Announcement], watchdog: Watchdog) -> tuple[Version, IO[bytes]]:
        """Return the version that is the latest at this worker's turn. It raises as `store.read` does.

        The tensors keep their values until the file that comes with them is closed.
        """
        try:
            return self._read(latest, watchdog)
        except OSError as error:
            if error.errno != errno.ENOSPC or not self._parent:
                raise
        self.close()
        self._parent = None  # others have filled the shared memory
        return self._read(latest, watchdog)

    def _read(self, latest: Callable[[], Announcement], watchdog: Watchdog) -> tuple[Version, IO[bytes]]:
        with self._take_turn(watchdog) as turn:
            self._turn = Path(turn.name)
            try:
                self.show_progress(0)
                folder = self._turn.parent
                index = _read_index(folder)
                deadline = time.monotonic() + _LAG_SECONDS
                while index and index.announcement.version > latest().version and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
                announcement = latest()
                if not index or index.announcement != announcement:
                    index = _fetch(folder, index, announcement, watchdog)
                version = _map_version(folder, index, writable=False)
                readers = (folder / "readers").open("a+b")
                fcntl.flock(readers, fcntl.LOCK_SH)
                return version, readers
            finally:
                self._turn = None

    def show_progress(self, silence: float) -> None:
        """If it is this worker's turn, tell those that wait how long ago its fetch last made progress."""
        if turn := self._turn:
            with suppress(OSError):
                os.utime(turn, (time.time() - silence,) * 2)

    def close(self) -> None:
        """Leave the copy, which goes with its last worker."""
        if self._folder:
            self._folder.close()
            self._folder = None

    def _take_turn(self, watchdog: Watchdog) -> IO[bytes]:
        """Return the locked file. Behind a frozen worker, this one goes on with a copy of its own."""
        if not (self._folder and self._folder.exists):
            self._folder = SharedFolder(self._key, self._parent)
        turn = (self._folder.path / "turn").open("a+b")
        since = time.time()
        try:
            while not try_lock(turn):
                self.others_silence = time.time() - max(since, os.fstat(turn.fileno()).st_mtime)
                if watchdog.aborted or self.others_silence > FROZEN_SECONDS:
                    turn.close()
                    if watchdog.aborted:
                        raise TimeoutError("the read was given up")
                    self.close()
                    self._key += " again"  # where the others that waited go too
                    return self._take_turn(watchdog)
                time.sleep(_POLL_SECONDS)
        finally:
            self.others_silence = 0.0
        return turn


def _fetch(folder: Path, old: _Index | None, announcement: Announcement, watchdog: Watchdog) -> _Index:
    """Bring the folder from its old version to the announced one."""
    with (folder / "readers").open("a+b") as readers:
        in_place = try_lock(readers)
    (folder / "index").unlink(missing_ok=True)
    _delete_other_files(folder, old)  # those of a worker that was killed
    held = _map_version(folder, old, writable=True) if old else Version()
    old_paths = list(folder.glob("*.bin"))

    def keep(tensor: Tensor) -> Tensor:
        """Copy a tensor to a new file. Writing finds a full disk, where a mapping would crash."""
        with suppress(IndexError):
            while not held.tensors:  # a full version has freed them
                old_paths.pop().unlink(missing_ok=True)
        file = _File(f"{secrets.token_hex(8)}.bin", str(tensor.dtype).removeprefix("torch."), tensor.shape)
        try:
            (folder / file.name).write_bytes(as_bytes(tensor).data)
        except OSError as error:
            raise OSError(
                error.errno, f"cannot keep the weights in {folder.parent}: {error.strerror}"
            ) from error
        return _map(folder, file, writable=True)

    def file_of(tensor: Tensor) -> _File:
        return vars(tensor).get("file") or file_of(keep(tensor))

    index = None
    try:
        version = store.read(announcement, held, in_place=in_place, watchdog=watchdog, keep=keep)
        old = None  # it may be patched by now
        index = _Index(
            announcement=announcement,
            tensors={name: file_of(tensor) for name, tensor in version.tensors.items()},
            checksums=version.checksums,
            depth=version.depth,
            folder_name=version.folder_name,
            adapter={
                name: (file_of(a), file_of(b), scale) for name, (a, b, scale) in version.adapter.items()
            },
            towers=version.towers,
        )
        return index
    except (OSError, BadWeights):
        index = old if held.tensors else None
        raise
    except Exception as error:  # it may be half patched
        raise BadWeights(f"{type(error).__name__}: {error}") from error
    finally:
        _delete_other_files(folder, index)
        if index:
            (folder / "next").write_text(index.model_dump_json())
            (folder / "next").rename(folder / "index")


def _read_index(folder: Path) -> _Index | None:
    """Return None unless the index and all of its files are there."""
    with suppress(FileNotFoundError):
        index = _Index.model_validate_json((folder / "index").read_bytes())
        if _file_names(index) <= {path.name for path in folder.iterdir()}:
            return index
    return None


def _file_names(index: _Index) -> set[str]:
    matrices = (file for a, b, _ in index.adapter.values() for file in (a, b))
    return {file.name for file in (*index.tensors.values(), *matrices)}


def _delete_other_files(folder: Path, index: _Index | None) -> None:
    """Delete the files that the index does not name. A worker that has one mapped keeps its values."""
    kept = _file_names(index) if index else set()
    for path in folder.glob("*.bin"):
        if path.name not in kept:
            path.unlink(missing_ok=True)


def _map_version(folder: Path, index: _Index, *, writable: bool) -> Version:
    tensors = {name: _map(folder, file, writable=writable) for name, file in index.tensors.items()}
    adapter = {
        name: Lora(_map(folder, a, writable=False), _map(folder, b, writable=False), scale)
        for name, (a, b, scale) in index.adapter.items()
    }
    return Version(
        index.announcement, tensors, index.checksums, index.depth, index.folder_name, adapter, index.towers
    )


def _map(folder: Path, file: _File, *, writable: bool) -> Tensor:
    """Return a tensor on the file's own pages. Unless it is `writable`, a change stays in this process."""
    size = torch.Size(file.shape).numel()
    flat = torch.from_file(str(folder / file.name), writable, size, dtype=getattr(torch, file.dtype))
    tensor = flat.view(file.shape)
    vars(tensor)["file"] = file
    return tensor
