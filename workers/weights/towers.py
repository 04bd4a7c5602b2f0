"""Decides whether a version carries a wrapper's towers: it does unless every worker's model has the same.

So frozen towers are not sent, and trained ones are. Their values decide, since a state dict does not say what
is frozen, and a trainer may start from another checkpoint than the workers.
"""

from contextlib import suppress
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from pipeline.protocol.errors import PipelineError
from pipeline.protocol.status import WorkerInfo
from workers.model.checkpoint import architecture, loading, towers, wrappers
from workers.model.devices import DTYPES
from workers.weights.layout import Layout
from workers.weights.spool import chunks


class DroppedTowers(NamedTuple):
    """The towers of a wrapper that `loading.load` left in its checkpoint."""

    checkpoint: str
    names: tuple[str, ...]

    @classmethod
    def of(cls, model: nn.Module | None) -> Self | None:
        """Return those of a model, which may lie inside PEFT's or another."""
        for part in model.modules() if model is not None else ():
            if "tower_source" in vars(part) and not wrappers.has_towers(part):
                names = tuple(name for tied, _ in wrappers.tower_shapes(part) for name in tied)
                return cls(str(part.tower_source), names)
        return None


class TowerChooser:
    """Chooses for one publisher, which reads each checkpoint once."""

    def __init__(self) -> None:
        self._stored_digest = cache(_stored_digest)
        self._load = cache(_load)

    def choose(
        self,
        tensors: dict[str, Tensor],
        dropped: DroppedTowers | None,
        layout: Layout | None,
        workers: list[WorkerInfo],
    ) -> tuple[dict[str, Tensor], str | None]:
        """Return the tensors to write, and the digest of the towers if they are left out.

        With no worker up, towers are written if the trainer holds them.
        """
        dtype = DTYPES[(layout and layout.dtype) or "float32"]
        held = {name: one for name, one in tensors.items() if layout and not layout.own_name(name)}
        digest: str | None
        if held:
            names, digest = tuple(held), towers.digest(held, dtype, chunks)
        elif dropped:
            names, digest = dropped.names, self._stored_digest(*dropped, dtype, None)
        else:
            return tensors, None

        models = {(one.model, one.fingerprint) for one in workers if one.model and layout}
        if layout and layout.model and not models:  # its worker has not reported yet
            models = {(layout.model, None)}
        if digest and all(self._stored_digest(model, names, dtype, one) == digest for model, one in models):
            return {name: one for name, one in tensors.items() if name not in held}, digest
        return tensors | (self._load(dropped.checkpoint) if dropped else {}), None


def _stored_digest(
    checkpoint: str, names: tuple[str, ...], dtype: torch.dtype, fingerprint: str | None
) -> str | None:
    """Return the digest of a checkpoint's towers, unless this host lacks them or has another of that name."""
    with suppress(PipelineError, OSError):
        config = architecture.load_config(checkpoint)
        is_same = not fingerprint or architecture.fingerprint(config, download=False) == fingerprint
        if is_same and (weights := towers.read_stored(checkpoint, names)):
            return towers.digest(weights, dtype)
    return None


def _load(checkpoint: str) -> dict[str, Tensor]:
    """Load a checkpoint's towers. Where that is refused, the trainer has none to compute with either."""
    with suppress(PipelineError):
        return dict(loading.load_towers(architecture.load_config(checkpoint), torch.float32).state_dict())
    return {}
