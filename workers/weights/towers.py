"""Decides whether a version carries a wrapper's towers: it does unless every worker's model has the same.

So frozen towers are never sent, and trained ones are. Their values decide, since a state dict does not say
what is frozen, and a trainer may start from another checkpoint than the workers.
"""

from contextlib import suppress
from functools import cache

import torch
from torch import Tensor, nn

from pipeline.protocol.errors import ImagesRefused, PipelineError
from pipeline.protocol.status import WorkerInfo
from workers.model.checkpoint import architecture, loading, towers, wrappers
from workers.model.checkpoint.adapter_folder import AdapterFolder
from workers.model.devices import DTYPES
from workers.weights.layout import Layout
from workers.weights.spool import chunks


def tower_source(model: nn.Module | None) -> str | None:
    """Return the checkpoint that has the towers of a wrapper which was loaded without them."""
    if model is None or wrappers.has_towers(model):
        return None
    return next(
        (vars(part)["tower_source"] for part in model.modules() if "tower_source" in vars(part)), None
    )


class TowerChooser:
    """Chooses for one publisher, which reads each checkpoint once."""

    def __init__(self) -> None:
        self._workers_digest = cache(_workers_digest)
        self._source_digest = cache(_source_digest)
        self._source_weights = cache(_source_weights)

    def choose(
        self, tensors: dict[str, Tensor], source: str | None, layout: Layout | None, workers: list[WorkerInfo]
    ) -> tuple[dict[str, Tensor], str | None]:
        """Return the tensors to write, and the digest of the towers if they are left out.

        `source` has the towers if `tensors` lack them. With no worker up, they are written if they are at
        hand, or if an adapter is merged into them.
        """
        dtype = DTYPES[(layout and layout.dtype) or "float32"]
        held = {name: one for name, one in tensors.items() if layout and not layout.own_name(name)}
        if held:
            digest = towers.digest(held, dtype, chunks)
        elif not source or not (digest := self._source_digest(source, dtype)):
            return tensors, None

        if layout:
            models = {(one.model, one.fingerprint) for one in workers if one.model} or {(layout.model, None)}
            workers_have_them = all(self._workers_digest(*model, dtype) == digest for model in models)
        else:
            workers_have_them = not AdapterFolder.find(source)
        if workers_have_them:
            return {name: one for name, one in tensors.items() if name not in held}, digest
        return tensors | (held or self._source_weights(source, dtype)), None


def _workers_digest(model: str, fingerprint: str | None, dtype: torch.dtype) -> str | None:
    """Return the digest of a worker's towers, or None if this host does not have its checkpoint."""
    with suppress(PipelineError, OSError):
        config = architecture.load_config(model)
        if (found := architecture.fingerprint(config, download=False)) and fingerprint in (found, None):
            return towers.checkpoint_digest(towers.without_lora(config)[0], dtype)
    return None


def _source_digest(source: str, dtype: torch.dtype) -> str | None:
    with suppress(ImagesRefused):  # it was saved without towers
        return towers.checkpoint_digest(architecture.load_config(source), dtype)
    return None


def _source_weights(source: str, dtype: torch.dtype) -> dict[str, Tensor]:
    return dict(loading.load_towers(architecture.load_config(source), dtype).state_dict())
