"""Shows a training folder: that of `rollstream train`, or a trainer's `save_to`."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pipeline.image_folder import ImageFolder
from pipeline.outputs import steps
from pipeline.outputs.jsonl import models_of
from pipeline.outputs.steps import StepMetrics
from pipeline.protocol.errors import InvalidRequest
from pipeline.stats.tally import Tally
from pipeline.viewer.index import GroupIndex
from pipeline.viewer.progress import progress
from pipeline.viewer.settings import Shown, folder_settings, shown
from pipeline.viewer.sources.output import IndexedFile, stamp
from pipeline.viewer.sources.protocol import (
    READ_SECONDS,
    About,
    Gone,
    Overview,
    Point,
    Problem,
    Reading,
    outcome_problems,
)
from pipeline.viewer.table import Outcome, TableQuery

_FOLDERS = {"training": steps.ROLLOUTS, "held-out": steps.EVALUATIONS}  # by series
_METRICS = steps.BATCHES, steps.METRICS, steps.EVALUATION_METRICS
_CHARTED = {"reward", "kl", "entropy", "grad_norm", "clip_fraction", "staleness", "logprob_gap"}
_MAX_NOTICES = 5
_MAX_INDEX_BYTES = 4 << 30  # the text of a long run would fill the disk


class _Metrics(NamedTuple):
    """What a folder's metrics files held when they had these stamps."""

    stamps: object
    training: list[StepMetrics]
    held_out: list[StepMetrics]
    series: dict[str, list[Point]]
    notices: list[str]


class TrainingSource:
    """A `Source` for a folder. It indexes only the steps that a reader asks for, the latest first."""

    def __init__(self, folder: Path) -> None:
        if not any((folder / name).exists() for name in (steps.ROLLOUTS, steps.METRICS)):
            raise InvalidRequest(
                f"{folder} is not a training folder: it has no {steps.ROLLOUTS} and no {steps.METRICS}"
            )
        self.about = About(kind="training", title=folder.resolve().name, axis="step", series=list(_FOLDERS))
        self.index = GroupIndex()
        self._folder = folder
        self._files: dict[str, IndexedFile] = {}  # by their path within the folder
        self._names: list[set[str]] = []  # in the subfolders, when `_files` was made
        self._metrics: _Metrics | None = None

    async def read(self, query: TableQuery) -> Reading:
        self._list_files()
        wanted = [file for file in self._files.values() if query.covers(file.series, file.step or 0)]
        wanted.sort(
            key=lambda file: file.step or 0, reverse=query.order == "desc" or query.sort != "position"
        )
        unread = [number for number, file in enumerate(wanted) if not file.is_current(query.prompt)]
        deadline = time.monotonic() + READ_SECONDS  # from here, because a look at many files takes long too
        complete, notices = True, []
        for number in unread:
            file = wanted[number]
            if not self._make_room(keep=wanted, count=number + 1):
                notices.append(
                    f"The index is full, so only steps {wanted[0].step} to a part of {file.step} were read. "
                    "For the others, filter by step."
                )
                break
            if not (complete := file.read(deadline, query.prompt)):
                break
        notices += [notice for file in wanted for notice in file.notices()]
        return Reading(complete=complete, notices=notices[:_MAX_NOTICES])

    async def overview(self) -> tuple[Overview, Reading]:
        metrics = self._read_metrics()
        sentence, is_problem = progress(self._folder, metrics.training, metrics.held_out)
        problems = [Problem(text=sentence)] if sentence and is_problem else []
        for last in metrics.series["training"][-1:]:
            step_filter: dict[str, str | float] = {"series": "training", "start": last.start, "end": last.end}
            problems += outcome_problems(last.values, where=f"In step {last.start:.0f}", filter=step_filter)
        overview = Overview(
            series=metrics.series, problems=problems, progress=None if is_problem else sentence
        )
        return overview, Reading(complete=True, notices=metrics.notices[:_MAX_NOTICES])

    def settings(self) -> Shown:
        changes = {line.step: line.changed for line in self._read_metrics().training if line.changed}
        return shown(folder_settings(self._folder), changes)

    async def find(self, key: str) -> Outcome | None:
        self._list_files()
        name, _, address = key.rpartition(":")
        if name not in self._files:
            raise Gone("This group's step is not kept. Its file was deleted.")
        return self._files[name].find(address)

    async def image(self, key: str, hash: str) -> bytes:
        self._list_files()
        if not (file := self._files.get(key.rpartition(":")[0])):
            raise Gone("Its step was deleted.")
        return ImageFolder.of(file.path).read([hash])[hash]

    async def models(self) -> list[str]:
        return [str(self._folder / steps.CHECKPOINT), *models_of(self._folder / steps.ROLLOUTS)]

    def _make_room(self, *, keep: list[IndexedFile], count: int) -> bool:
        """If the index is full, forget all but the first `count` files of `keep`. True if it has room."""
        if self.index.size > _MAX_INDEX_BYTES:
            for file in set(self._files.values()).difference(keep[:count]):
                file.forget()
        return self.index.size <= _MAX_INDEX_BYTES

    def _read_metrics(self) -> _Metrics:
        stamps = [stamp(self._folder / name) for name in _METRICS]
        if self._metrics and self._metrics.stamps == stamps:
            return self._metrics
        notices: list[str] = []

        def read(name: str) -> list[StepMetrics]:
            lines, damaged = steps.read_metrics(self._folder / name)
            notices.extend(f"{name}: line {number} is damaged, and is left out." for number in damaged)
            return lines

        has_batches = (self._folder / steps.BATCHES).exists()  # then a `metrics.jsonl` is the user's own
        training = list(_join_ranks(read(steps.BATCHES))) if has_batches else read(steps.METRICS)
        held_out = read(steps.EVALUATION_METRICS)
        series = {"training": list(map(_point, training)), "held-out": list(map(_point, held_out))}
        self._metrics = _Metrics(stamps, training, held_out, series, notices)
        return self._metrics

    def _list_files(self) -> None:
        names = [_names_in(self._folder / subfolder) for subfolder in _FOLDERS.values()]
        if names == self._names:
            return
        self._names = names
        files = {}
        for series, subfolder in _FOLDERS.items():
            for path, step in steps.step_files(self._folder / subfolder).items():
                name = f"{subfolder}/{path.name}"
                known = self._files.pop(name, None)
                files[name] = known or IndexedFile(path, self.index, name=name, series=series, step=step)
        for deleted in self._files.values():
            deleted.forget()
        self._files = files


def _point(line: StepMetrics) -> Point:
    values = {
        **line.model_dump(include=_CHARTED, exclude_none=True),
        **line.metrics,
        **{f"teacher_kl/{name}": kl for name, kl in line.teacher_kl.items()},
    }
    if line.tokens is not None and line.seconds:
        values["tokens_per_second"] = line.tokens / line.seconds
    return Point(start=line.step, end=line.step, values=values)


def _names_in(folder: Path) -> set[str]:
    return set(os.listdir(folder)) if folder.is_dir() else set()  # noqa: PTH208 - a `Path` each is slow


def _join_ranks(batches: list[StepMetrics]) -> Iterator[StepMetrics]:
    """Yield the metrics of each step, over the batches of all ranks."""
    by_step = defaultdict(list)
    for batch in batches:
        by_step[batch.step].append(batch)
    for step, ranks in sorted(by_step.items()):
        tally = Tally.merged(batch.tally for batch in ranks)
        yield StepMetrics(
            step=step,
            seconds=max(batch.seconds for batch in ranks),
            metrics=tally.metrics(),
            staleness=max((batch.staleness for batch in ranks if batch.staleness is not None), default=None),
            tokens=round(tally.means["length"].total) if "length" in tally.means else 0,
        )
