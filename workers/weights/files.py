"""The files of a weight store, in a folder or at any fsspec URL.

A transfer moves its bytes a block at a time, so that silence is noticed. A read holds up to two copies of one
shard in memory, and a write holds none.
"""

import hashlib
import io
import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, Literal, NamedTuple, Self
from urllib.parse import urlsplit

import fsspec
import safetensors.torch
import torch
from fsspec.implementations.local import LocalFileSystem
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from pipeline.protocol.errors import BadWeights, explain
from pipeline.runtime.extras import require
from pipeline.streams.versions import Announcement
from workers.weights.delta import as_bytes
from workers.weights.failures import MissingFile
from workers.weights.spool import chunks
from workers.weights.watchdog import Progress, Watchdog

BLOCK_BYTES = 8 << 20
_SHARD_BYTES = 64 << 20  # several transfers run at once, and each read copies its shard

WRITE_SILENCE_TIMEOUT = 300.0  # a network file system may send a whole shard only as it is closed
_ADAPTER_SUFFIX = "-adapter"
# The number, the experiment's mark, a token, and the suffix
_FOLDER_PATTERN = rf"v(\d{{8,}})-([0-9a-f]{{8}})([0-9a-f]{{8}})?({_ADAPTER_SUFFIX})?"


def split(entries: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Group entries into shards of up to 64 MiB. A larger tensor is a shard of its own."""
    shard: dict[str, Tensor] = {}
    size = 0
    for key, tensor in entries.items():
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        shard[key] = tensor
        size += tensor.nbytes
    if shard:
        yield shard


def write_safetensors(file: BinaryIO, shard: dict[str, Tensor], progress: Progress) -> None:
    """Write tensors, which may be spooled, to an open file. The library would first copy them all twice."""
    names = sorted(shard, key=lambda name: -shard[name].itemsize)  # so that each is aligned
    header = {}
    end = 0
    for name in names:
        tensor = shard[name]
        start, end = end, end + tensor.nbytes
        header[name] = {
            "dtype": _dtype_name(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": (start, end),
        }
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    for name in names:
        for block in chunks(shard[name], BLOCK_BYTES // shard[name].itemsize):
            file.write(as_bytes(block).data)
            progress()


def _dtype_name(dtype: torch.dtype) -> str:
    """Return what safetensors calls a dtype."""
    try:
        [(_, entry)] = safetensors.deserialize(safetensors.torch.save({"": torch.empty(1, dtype=dtype)}))
    except KeyError:
        raise BadWeights(f"a weight has the dtype {dtype}, which cannot be published") from None
    return str(entry["dtype"])


def read_safetensors(file: BinaryIO, progress: Progress) -> dict[str, Tensor]:
    """Read a shard from an open file. Each tensor has memory of its own."""
    data = io.BytesIO()
    while block := file.read(BLOCK_BYTES):
        data.write(block)
        progress()
    try:
        return safetensors.torch.load(data.getvalue())
    except (SafetensorError, KeyError) as error:  # the latter for a dtype that torch lacks
        raise BadWeights(f"a shard is damaged: {error}") from None


class Folder(NamedTuple):
    """A version's folder, and what its name says."""

    path: str
    number: int
    mark: str
    is_old: bool  # from before experiments had marks
    is_adapter: bool

    @classmethod
    def parse(cls, path: str) -> Self | None:
        """Return None if the path or URL is not that of a version."""
        match = re.search(f"/{_FOLDER_PATTERN}/?$", path)
        return (
            cls(path, int(match[1]), match[2], is_old=not match[3], is_adapter=bool(match[4]))
            if match
            else None
        )


class Manifest(BaseModel):
    """The `manifest.json` in a version's folder. It is written last."""

    format: Literal[1, 2, 3]
    parent: str | None = Field(pattern=f"^{_FOLDER_PATTERN}$")  # the folder that it builds on
    depth: int  # deltas since the last full version
    shards: int
    checksums: dict[str, str]
    scales: dict[str, float] = Field(
        default={}, exclude_if=lambda scales: not scales
    )  # of an adapter's layers
    # The digest of a wrapper's towers, if the version leaves them out because the workers have them
    towers: str | None = Field(
        default=None,
        pattern="^(bfloat16|float16|float32):[0-9a-f]{64}$",
        exclude_if=lambda towers: not towers,
    )


class StoreFiles:
    """Lists, writes and deletes the folders of one run's versions."""

    def __init__(self, url: str) -> None:
        _check_url(url)
        self._fs, self._root = _open(url)
        # Workers need a folder's absolute path. Any other URL stays as it is, since fsspec drops its host.
        is_local = isinstance(self._fs, LocalFileSystem)
        self.url: str = self._fs.unstrip_protocol(self._root) if is_local else url

    def folders(self) -> list[Folder]:
        """Return the folder of each version, finished or not."""
        try:
            paths = Watchdog().call(lambda: self._fs.ls(self._root, detail=False))
        except FileNotFoundError:
            self._check_bucket()
            return []
        return [folder for path in paths if (folder := Folder.parse(path))]

    def write(
        self, number: int, mark: str, parts: list[dict[str, Tensor]], manifest: Manifest
    ) -> tuple[str, str]:
        """Write a version's shards and then its manifest to a new folder. Returns its URL and its digest."""
        manifest_json = manifest.model_dump_json().encode()
        folder_name = (
            f"v{number:08d}-{mark}{secrets.token_hex(4)}{_ADAPTER_SUFFIX if manifest.scales else ''}"
        )
        folder = f"{self._root}/{folder_name}"

        def write_shard(index: int, progress: Progress) -> None:
            with self._fs.open(_shard_path(folder, index), "wb", block_size=BLOCK_BYTES) as file:
                write_safetensors(file, parts[index], progress)

        self._check_bucket()
        Watchdog().call(lambda: self._fs.makedirs(folder, exist_ok=True))
        Watchdog(WRITE_SILENCE_TIMEOUT).map(write_shard, range(len(parts)))
        Watchdog().call(lambda: self._fs.pipe_file(f"{folder}/manifest.json", manifest_json))
        return f"{self.url}/{folder_name}", hashlib.sha256(manifest_json).hexdigest()

    def delete(self, paths: list[str]) -> None:
        """Delete these folders, if they exist."""

        def delete_folder(path: str, _: Progress) -> None:
            with suppress(FileNotFoundError):
                self._fs.rm(path, recursive=True)

        Watchdog().map(delete_folder, paths)

    def _check_bucket(self) -> None:
        """Refuse a bucket that is not there, which `makedirs` would create. Only object stores have one."""
        bucket = self._root.partition("/")[0]
        if bucket and not Watchdog().call(lambda: self._fs.exists(bucket)):
            raise FileNotFoundError(f"the bucket {bucket!r} does not exist, or cannot be reached")


class VersionFiles:
    """Reads the files of an announced version, and of those that it builds on."""

    def __init__(self, announcement: Announcement, watchdog: Watchdog) -> None:
        self._digest = announcement.digest
        self._watchdog = watchdog
        self._fs, folder = watchdog.call(lambda: _open(announcement.url))
        self._root, _, self._folder_name = folder.rpartition("/")

    def chain(self, held_folder: str | None) -> list[tuple[str, Manifest]]:
        """Return each folder to read and its manifest, from a full version or the child of the held one."""
        manifest_json = self._manifest_json(self._folder_name)
        if hashlib.sha256(manifest_json).hexdigest() != self._digest:
            raise BadWeights("its manifest is not the one that was announced")
        chain = {self._folder_name: _parse_manifest(manifest_json)}
        parent = chain[self._folder_name].parent
        while parent and parent != held_folder:
            if parent in chain:
                raise BadWeights("its deltas build on each other in a cycle")
            with self._detect_missing_file():
                chain[parent] = _parse_manifest(self._manifest_json(parent))
            parent = chain[parent].parent
        return list(reversed(chain.items()))

    def entries(
        self, folder_name: str, manifest: Manifest, keep: Callable[[Tensor], Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Read all shards of one version. Each whole tensor is replaced by what `keep` returns for it."""

        def read_shard(index: int, progress: Progress) -> dict[str, Tensor]:
            path = _shard_path(f"{self._root}/{folder_name}", index)
            with self._fs.open(path, "rb", block_size=BLOCK_BYTES) as file:
                shard = read_safetensors(file, progress)
            return {key: keep(one) if keep and "/" not in key else one for key, one in shard.items()}

        with self._detect_missing_file():
            parts = self._watchdog.map(read_shard, range(manifest.shards))
        return {key: entry for part in parts for key, entry in part.items()}

    def _manifest_json(self, folder_name: str) -> bytes:
        path = f"{self._root}/{folder_name}/manifest.json"
        return bytes(self._watchdog.call(lambda: self._fs.cat_file(path)))

    @contextmanager
    def _detect_missing_file(self) -> Iterator[None]:
        """Blame the version for a missing file, unless its manifest has gone too: then the store is away."""
        try:
            yield
        except FileNotFoundError as error:
            self._manifest_json(self._folder_name)
            raise MissingFile(f"a file is missing: {error}") from error


def _check_url(url: str) -> None:
    """Refuse a store's URL that would be misread, or that must not be announced to the run."""
    if re.match(r"(?!file:)\w+:/[^/]", url):  # as `Path` leaves it
        raise ValueError("a URL needs two slashes after its scheme; pass it as a string, not as a Path")
    if "://" in url and (urlsplit(url).password or "?" in url):
        raise ValueError("its URL has a password or a query; give those in fsspec's configuration")


def _open(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of a URL, and the path within it."""
    if url.startswith("s3:"):
        require("s3fs", "s3")
    return fsspec.url_to_fs(url, use_listings_cache=False)


def _shard_path(folder: str, index: int) -> str:
    return f"{folder}/{index:04d}.safetensors"


def _parse_manifest(manifest_json: bytes) -> Manifest:
    try:
        return Manifest.model_validate_json(manifest_json)
    except ValidationError as error:
        raise BadWeights(f"a manifest is damaged, or from a later release: {explain(error)}") from None
