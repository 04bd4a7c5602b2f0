"""Writes and reads policy versions. See docs/formats.md.

A version is either full or a delta on its parent. Its manifest has a checksum for every tensor, which covers
the tensor as it was last stored whole and each patch since. So a reader ends with exactly the publisher's
bits or with an error, and both sides hash only what is stored.

A version may also be a LoRA adapter alone. Its parent holds the base weights, which many adapters share.

Experiments that each have a Redis may share a store and a run name. So a version's folder carries the mark of
its experiment, and only that experiment deletes it.

A store that is away or silent raises `OSError`, and a damaged version raises `BadWeights`.
"""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from pipeline.protocol.errors import BadWeights
from pipeline.streams.versions import Announcement
from workers.model.lora import Adapter, Lora
from workers.weights import delta, files
from workers.weights.delta import Change, Patch
from workers.weights.files import Folder, Manifest, StoreFiles, VersionFiles
from workers.weights.spool import chunks
from workers.weights.watchdog import Watchdog

_MAX_DELTA_SHARE = 0.9  # of a full version's size


@dataclass(frozen=True)
class Version:
    """A policy version in host memory, or with no arguments the lack of one.

    Versions share the tensors that they have in common. Only `read` with `in_place` ever changes one.
    """

    announcement: Announcement | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)
    depth: int = 0
    folder_name: str | None = None  # where `tensors` were written; an adapter has a folder of its own
    adapter: Adapter = field(default_factory=dict)
    towers: str | None = None  # the digest of the towers that it leaves out


def checksum(tensor: Tensor) -> str:
    """Return the SHA-256 of a tensor's dtype, shape and bytes."""
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)} ".encode())
    for part in chunks(tensor):
        digest.update(delta.as_bytes(part).data)
    return digest.hexdigest()


class WeightStore:
    """The publisher's view of one run's versions. Readers need only an announcement and `read`."""

    def __init__(self, url: str) -> None:
        self._files = StoreFiles(url)
        self._mark = secrets.token_hex(4)

    def adopt(self, latest: Announcement | None, experiment: bytes) -> None:
        """Take on the mark of the run's latest version or, if it has none, that of the experiment's name."""
        folder = Folder.parse(latest.url) if latest else None
        self._mark = folder.mark if folder else hashlib.sha256(experiment).hexdigest()[:8]

    def last_number(self) -> int:
        """Return the highest number of any version, finished or not, or 0."""
        return max((folder.number for folder in self._files.folders()), default=0)

    def write(
        self, number: int, tensors: dict[str, Tensor], parent: Version | None, towers: str | None = None
    ) -> Version:
        """Write a version: as a delta on `parent` if that saves a tenth or more, and otherwise in full."""
        changes = _changes_since(parent, tensors) if parent else None
        if parent and parent.announcement and changes is not None:
            base = parent.announcement.base
            depth = parent.depth + 1
        else:
            parent = Version()
            changes = tensors
            base = number
            depth = 0

        checksums = _checksums_after(changes, parent.checksums)
        parts = list(files.split(delta.to_entries(changes)))
        manifest = Manifest(
            format=2,
            parent=parent.folder_name,
            depth=depth,
            shards=len(parts),
            checksums=checksums,
            towers=towers,
        )
        url, digest = self._files.write(number, self._mark, parts, manifest)
        announcement = Announcement(version=number, base=base, url=url, digest=digest)
        return Version(
            announcement, tensors, checksums, depth, folder_name=url.rpartition("/")[2], towers=towers
        )

    def write_adapter(self, number: int, adapter: Adapter, parent: Version) -> Version:
        """Write a version that is the weights of `parent` with this adapter, in place of any that it has."""
        assert parent.announcement
        entries: dict[str, Tensor] = {}
        for name, lora in adapter.items():
            entries.update(zip(_lora_keys(name), (lora.a, lora.b), strict=True))
        parts = list(files.split(entries))
        manifest = Manifest(
            format=3,
            parent=parent.folder_name,
            depth=parent.depth,
            shards=len(parts),
            checksums=_checksums_after(entries, {}),
            scales={name: lora.scale for name, lora in adapter.items()},
            towers=parent.towers,
        )
        url, digest = self._files.write(number, self._mark, parts, manifest)
        announcement = Announcement(version=number, base=parent.announcement.base, url=url, digest=digest)
        return replace(parent, announcement=announcement, adapter=adapter)

    def holds(self, announcement: Announcement) -> bool:
        """Return whether the announced version was written to this store."""
        return announcement.url.rpartition("/")[0] == self._files.url

    def delete_before(self, number: int, adapter_number: int) -> None:
        """Delete this experiment's weights below `number`, and its adapters below `adapter_number`.

        An old folder's mark is a random token. If that was adopted, the old folders before it go with it.
        """
        folders = [
            one
            for one in self._files.folders()
            if one.number < (adapter_number if one.is_adapter else number)
        ]
        own = [folder for folder in folders if folder.mark == self._mark]
        adopted = max((folder.number for folder in own if folder.is_old), default=0)
        own += [folder for folder in folders if folder.is_old and folder.number < adopted]
        self._files.delete([folder.path for folder in own])


def read(
    announcement: Announcement,
    held: Version,
    *,
    in_place: bool = False,
    watchdog: Watchdog | None = None,
    keep: Callable[[Tensor], Tensor] | None = None,
) -> Version:
    """Read and verify the announced version. If it builds on `held`, only the deltas since are fetched.

    `in_place` uses `held` up, to save a copy of the weights: deltas patch its tensors, and a full version
    frees them first. After an `OSError` or `BadWeights`, `held` is either unchanged or has no tensors.
    `keep` copies each new tensor to where it is to stay.
    """
    source = VersionFiles(announcement, watchdog or Watchdog())
    chain = source.chain(held.folder_name)
    start = held if chain[0][1].parent else Version()
    last_folder, last = chain[-1]
    # The adapter is read first: it may be deleted during the long read of its base.
    adapter = _read_adapter(source, *chain.pop()) if last.scales else {}
    if in_place and start is not held:
        held.tensors.clear()
    tensors = dict(start.tensors)
    checksums = start.checksums
    patches: defaultdict[str, list[Patch]] = defaultdict(list)  # those not applied yet

    def is_held(name: str) -> bool:
        return tensors[name] is start.tensors.get(name)

    def apply_patches(name: str) -> None:
        if is_held(name) and not in_place:
            tensors[name] = (keep or delta.clone)(tensors[name])
        for patch in patches.pop(name):
            patch.apply(tensors[name])

    for folder_name, manifest in chain:
        changes = delta.from_entries(source.entries(folder_name, manifest, keep))
        if manifest.format == 1:
            changes = _upgrade_format_1(changes, tensors)
        checksums = _checksums_after(changes, checksums)
        _verify(checksums, manifest.checksums)
        for name, change in changes.items():
            if not isinstance(change, Patch):
                tensors[name] = change
                patches.pop(name, None)
            elif name in tensors:
                patches[name].append(change)
            else:
                raise BadWeights(f"it lacks {name}")
        delta.on_all_cores(apply_patches, {n: tensors[n].nbytes for n in patches if not is_held(n)})
    delta.on_all_cores(apply_patches, {name: tensors[name].nbytes for name in patches})
    folder = last.parent if adapter else last_folder
    return Version(announcement, tensors, checksums, last.depth, folder, adapter, last.towers)


def _lora_keys(name: str) -> tuple[str, str]:
    """Return the keys of a layer's two matrices, which are those of PEFT's files."""
    return f"base_model.model.{name}.lora_A.weight", f"base_model.model.{name}.lora_B.weight"


def _read_adapter(source: VersionFiles, folder_name: str, manifest: Manifest) -> Adapter:
    entries = source.entries(folder_name, manifest)
    _verify(_checksums_after(entries, {}), manifest.checksums)
    adapter = {}
    for name, scale in manifest.scales.items():
        a, b = _lora_keys(name)
        adapter[name] = Lora(entries[a], entries[b], scale)
    return adapter


def _upgrade_format_1(changes: dict[str, Change], parent: dict[str, Tensor]) -> dict[str, Change]:
    """Replace each patch with the whole tensor that it makes, which is what format 1 has the checksum of."""
    upgraded = dict(changes)
    for name, change in changes.items():
        if isinstance(change, Patch) and name in parent:
            upgraded[name] = whole = delta.clone(parent[name])
            change.apply(whole)
    return upgraded


def _changes_since(parent: Version, tensors: dict[str, Tensor]) -> Mapping[str, Change] | None:
    """Return the delta from `parent` to `tensors`, or None if there can be none or it saves too little."""
    if parent.tensors.keys() != tensors.keys():
        return None
    sizes = delta.sizes(tensors)
    diffs = delta.on_all_cores(lambda name: delta.diff(parent.tensors[name], tensors[name]), sizes)
    changes = {name: change for name, change in diffs.items() if change is not None}
    return changes if sum(delta.sizes(changes).values()) < _MAX_DELTA_SHARE * sum(sizes.values()) else None


def _checksums_after(changes: Mapping[str, Change], before: dict[str, str]) -> dict[str, str]:
    """Return the checksums of a version's tensors, from its changes and those of its parent."""

    def checksum_after(name: str) -> str:
        change = changes[name]
        if not isinstance(change, Patch):
            return checksum(change)
        history = f"{before.get(name)} {checksum(change.indices)} {checksum(change.values)}"
        return hashlib.sha256(history.encode()).hexdigest()

    return before | delta.on_all_cores(checksum_after, delta.sizes(changes))


def _verify(actual: dict[str, str], expected: dict[str, str]) -> None:
    for name in actual.keys() | expected.keys():
        if name not in actual:
            raise BadWeights(f"it lacks {name}")
        if actual[name] != expected.get(name):
            raise BadWeights(f"{name} does not have the publisher's checksum")
