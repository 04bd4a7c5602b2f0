"""A worker's towers: they load at its first image, and follow the policy's versions from its start.

A version leaves out towers that equal those of the workers' model, and names them by their digest. A worker
whose model has other towers then refuses images, and so never uses weights that the trainer does not have.
"""

import hashlib
import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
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
        self._own_digest = cache(lambda dtype: checkpoint_digest(without_lora(config)[0], dtype))
        self._latest = TowerUpdate()
        self._is_current = False  # whether `_model` computes what `_latest` says
        self._held_key = ""  # of the weights in `_model`

    def load(self) -> Any:
        """Return a wrapper that has only its towers, always the same one. Raises `ImagesRefused`."""
        if self._is_current:
            return self._model
        from workers.model.model import linear  # which imports this module

        update = self._latest
        self._check_own_weights()
        if self._model is None:
            base, adapter = without_lora(self._config)
            self._model = loading.load_towers(base, self._dtype, self._device)
            weights = self._model.state_dict()
            self._saved_adapter = {name: one for name, one in adapter.items() if f"{name}.weight" in weights}
        if update.key != self._held_key:
            self._copy_weights()
        kept = {} if update.key or update.digest else self._saved_adapter
        lora.install(self._model, {**kept, **update.adapter}, linear)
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

    def _check_own_weights(self) -> None:
        """Refuse images if the version needs the towers of a checkpoint that this worker does not have."""
        name, digest = self._config.name_or_path, self._latest.digest
        if digest and digest != self._own_digest(getattr(torch, digest.partition(":")[0])):
            raise ImagesRefused(
                f"the policy's towers are not those of {name}; publish again while this worker is up"
            )
        trusts_files = not (digest or self._latest.key) and (self._model is None or self._held_key)
        if trusts_files and self._fingerprint and architecture.fingerprint(self._config) != self._fingerprint:
            raise ImagesRefused(f"the files of {name} have changed since this worker loaded them")

    @torch.inference_mode()
    def _copy_weights(self) -> None:
        """Give the loaded towers the latest version's weights, or the checkpoint's if it has none."""
        weights = self._latest.weights
        if not self._latest.key:
            weights = loading.load_towers(without_lora(self._config)[0], self._dtype).state_dict()
        state = self._model.state_dict()
        for name, weight in weights.items():
            state[name].copy_(weight)
        self._held_key = self._latest.key
        self._latest = replace(self._latest, weights={})


def without_lora(config: Any) -> tuple[Any, lora.Adapter]:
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


def checkpoint_digest(config: Any, dtype: torch.dtype) -> str:
    """Return the digest of a checkpoint's towers, which are in memory only meanwhile."""
    return digest(loading.load_towers(config, dtype).state_dict(), dtype)


def _on_disk(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy tensors to a mapped file without a name, which takes no memory until they are read."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            save_file(dict(weights), Path(folder, "towers"))
            return load_file(Path(folder, "towers"))
    except (OSError, SafetensorError) as error:
        raise BadWeights(f"cannot keep the towers in {tempfile.gettempdir()}: {error}") from OSError(error)
