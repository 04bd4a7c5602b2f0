"""Loads a worker's towers, the model's vision parts, at its first image, and applies weight updates to them.

A version leaves out towers that equal those of the workers' model, and names them by their digest. A worker
whose model has other towers then refuses images, and so never uses weights that the trainer does not have.
"""

import hashlib
import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pipeline.protocol.errors import BadWeights, ImagesRefused
from workers.model import lora
from workers.model.checkpoint import architecture, loading, wrappers
from workers.model.checkpoint.adapter_folder import AdapterFolder
from workers.model.checkpoint.loading import TowerUpdate


class Towers:
    """The towers of the version that an engine holds. `load` and `update` run on the model's thread."""

    def __init__(self, config: Any, dtype: torch.dtype, device: torch.device) -> None:
        self._config = config
        self._dtype = dtype
        self._device = device
        self._fingerprint = architecture.fingerprint(config) if wrappers.wrapper_class(config) else None
        self._model: Any = None
        self._saved_adapter: lora.Adapter = {}
        self._matched_digest: str | None = None
        self._latest = TowerUpdate()
        self._is_current = False  # whether `_model` computes what `_latest` says
        self._held_key = ""  # of the weights in `_model`

    def load(self) -> Any:
        """Return a wrapper that has only its towers, always the same one. Raises `ImagesRefused`."""
        if self._is_current:
            return self._model
        update = self._latest
        if not (update.key or update.digest) and (self._model is None or self._held_key):
            self._check_files_unchanged()
        if self._model is None:
            base, adapter = _without_lora(self._config)
            self._model = loading.load_towers(base, self._dtype, self._device)
            weights = self._model.state_dict()
            self._saved_adapter = {name: one for name, one in adapter.items() if f"{name}.weight" in weights}
        if update.digest and update.digest != self._matched_digest:
            self._check_digest(update.digest)
        if update.key != self._held_key:
            self._copy_weights()
        kept = {} if update.key or update.digest else self._saved_adapter
        lora.install(self._model, {**kept, **update.adapter})
        self._is_current = True
        return self._model

    def prepare(self, update: TowerUpdate) -> TowerUpdate:
        """Copy what `update` will keep of lent tensors. It changes nothing, and may raise `BadWeights`."""
        weights = update.weights
        if update.key == self._latest.key:
            weights = self._latest.weights
        elif weights and self._model is None:
            weights = _on_disk(weights)
        adapter = {name: lora.Lora(a.clone(), b.clone(), s) for name, (a, b, s) in update.adapter.items()}
        return replace(update, weights=weights, adapter=adapter)

    def update(self, update: TowerUpdate) -> bool:
        """Follow a prepared version. Returns whether images must be encoded again."""
        old, self._latest = self._latest, update
        if (update.key, update.digest) == (old.key, old.digest) and not (update.adapter or old.adapter):
            return False
        self._is_current = False
        if self._model is not None and update.weights:
            self._copy_weights()
        return self._model is not None

    def _check_files_unchanged(self) -> None:
        if self._fingerprint and architecture.fingerprint(self._config) != self._fingerprint:
            raise ImagesRefused(f"the files of {self._config.name_or_path} have changed since loading")

    def _check_digest(self, expected: str) -> None:
        name, dtype = self._config.name_or_path, getattr(torch, expected.partition(":")[0])
        if digest(read_stored(name, self._model.state_dict()), dtype) != expected:
            raise ImagesRefused(
                f"the policy's towers are not those of {name}; publish again while this worker is up"
            )
        self._matched_digest = expected

    @torch.inference_mode()
    def _copy_weights(self) -> None:
        """Give the loaded towers the latest version's weights, or the checkpoint's if it has none."""
        weights = self._latest.weights
        if not self._latest.key:
            weights = loading.load_towers(_without_lora(self._config)[0], self._dtype).state_dict()
        state = self._model.state_dict()
        for name, weight in weights.items():
            state[name].copy_(weight)
        self._held_key = self._latest.key
        self._latest = replace(self._latest, weights={})


def _without_lora(config: Any) -> tuple[Any, lora.Adapter]:
    """Return the config of the weights that a worker loads, and the plain LoRA that it serves on them."""
    folder = AdapterFolder.find(config.name_or_path)
    if folder and (adapter := loading.plain_lora(folder, config)):
        return architecture.load_config(folder.base), adapter
    return config, {}


def digest(
    weights: Mapping[str, Tensor],
    dtype: torch.dtype,
    parts: Callable[[Tensor], Iterable[Tensor]] = lambda tensor: [tensor],
) -> str:
    """Name the values that weights have in `dtype`, as in `bfloat16:HEX`. `parts` reads a tensor."""
    checksums = dict.fromkeys(sorted(weights), 0)
    for name, weight in weights.items():
        for part in parts(weight):
            data = part.to(dtype).reshape(-1).view(torch.uint8).numpy().data
            checksums[name] = zlib.crc32(data, checksums[name])
    return f"{str(dtype).removeprefix('torch.')}:{hashlib.sha256(repr(checksums).encode()).hexdigest()}"


def read_stored(name: str, weight_names: Iterable[str]) -> dict[str, Tensor]:
    """Map these tower weights from a checkpoint's files. Returns none unless the files hold all as they are.

    No model is built, so a trainer may call it on any thread, and on one rank alone.
    """
    stems = {wrappers.stem(weight): weight for weight in weight_names}
    if adapter := AdapterFolder.find(name):
        towers = {stem.partition(".")[0] for stem in stems}
        if any(towers.intersection(key.split(".")) for key in load_file(adapter.weights_file())):
            return {}
        name = adapter.base
    found = {
        stems[stem]: tensor
        for file in architecture.weight_files(name, download=False)
        for key, tensor in load_file(file).items()
        if (stem := wrappers.stem(key)) in stems
    }
    return found if len(found) == len(stems) else {}


def _on_disk(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy tensors to a mapped file without a name, which takes no memory until they are read."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            save_file(dict(weights), Path(folder, "towers"))
            return load_file(Path(folder, "towers"))
    except (OSError, SafetensorError) as error:
        raise BadWeights(f"cannot keep the towers in {tempfile.gettempdir()}: {error}") from OSError(error)
