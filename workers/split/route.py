"""Chooses the layer ranges that a session visits, from those that live workers serve."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.status import WorkerInfo


class ModelIdentity(NamedTuple):
    """A client's model. Its workers must have the same fingerprint and dtype; the name is for messages."""

    name: str
    fingerprint: str | None
    dtype: str

    def matches(self, worker: WorkerInfo) -> bool:
        return worker.fingerprint == self.fingerprint and worker.dtype == self.dtype


class LayerRange(NamedTuple):
    """The layers from `start` up to, and not including, `stop`."""

    start: int
    stop: int

    def __str__(self) -> str:
        return f"{self.start}:{self.stop}"

    @property
    def stage(self) -> str:
        """The stage whose workers serve these layers."""
        return f"split:{self}"


class SplitWorker(NamedTuple):
    """A live split worker."""

    layers: LayerRange
    info: WorkerInfo


def find_route(workers: Sequence[SplitWorker], model: ModelIdentity, layers: LayerRange) -> list[LayerRange]:
    """Return consecutive ranges that cover `layers`, or raise an `InvalidRequest` that says what is missing.

    Where several ranges end at the same layer, each of their workers is as likely to be chosen as another.
    """
    usable = [worker.layers for worker in workers if model.matches(worker.info)]
    random.shuffle(usable)
    routes: dict[int, list[LayerRange]] = {layers.start: []}  # by the layer at which they stop
    for candidate in sorted(usable, key=lambda candidate: candidate.stop):
        if candidate.start in routes:
            routes.setdefault(candidate.stop, [*routes[candidate.start], candidate])
    if layers.stop in routes:
        return routes[layers.stop]

    for worker in workers:
        if worker.layers.start in routes and worker.layers not in usable:
            raise InvalidRequest(_describe_mismatch(worker, model))
    gap_start = max(routes)
    gap_stop = min((start for start, _ in usable if start > gap_start), default=layers.stop)
    served = ", ".join(sorted({str(worker.layers) for worker in workers}))
    raise InvalidRequest(f"no split worker serves layers {gap_start}:{gap_stop}; the workers have {served}")


def _describe_mismatch(worker: SplitWorker, model: ModelIdentity) -> str:
    prefix = f"the worker for layers {worker.layers} has another"
    if worker.info.fingerprint != model.fingerprint:
        return f"{prefix} model: {worker.info.model}, and this client has {model.name}"
    return f"{prefix} dtype: {worker.info.dtype}, and this client has {model.dtype}"
