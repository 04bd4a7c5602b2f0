"""Compares runs: gives them titles that tell them apart, and sets their settings and results side by side."""

import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from pipeline.stats.summary import Comparison, Report
from pipeline.stats.tasks import Bin, TaskSummaries, TaskSummary, histograms
from pipeline.viewer.settings import differing
from pipeline.viewer.sources.output import OutputSource
from pipeline.viewer.sources.protocol import Source
from pipeline.viewer.sources.training import TrainingSource


def open_sources(paths: Sequence[Path]) -> list[TrainingSource | OutputSource]:
    """Open training folders and outputs. Each one's title is as much of its path's end as tells it apart."""
    sources = [
        TrainingSource(path) if path.is_dir() else OutputSource(path, is_compared=len(paths) > 1)
        for path in paths
    ]
    whole = [Path(os.path.abspath(path)).parts for path in paths]  # noqa: PTH100 - a link keeps its name
    for source, parts in zip(sources, whole, strict=True):
        count = 1
        while any(other != parts and other[-count:] == parts[-count:] for other in whole):
            count += 1
        source.about.title = str(Path(*parts[-count:]))
    return sources


class Settings(BaseModel):
    """Of the folders, or of the outputs. Each list has an item for each of them."""

    differing: dict[str, list[list[str]]]
    are_known: list[bool]

    @classmethod
    def of(cls, sources: Sequence[TrainingSource | OutputSource]) -> "Settings":
        settings = [source.settings() for source in sources]
        return cls(differing=differing(settings), are_known=list(map(bool, settings)))


class Results(BaseModel):
    """What `rollstream report` says of an output, and its histograms."""

    report: Report
    comparison: Comparison | None  # with the first output
    rewards: list[Bin]  # of the prompts' means
    lengths: list[Bin]


class SideBySide(BaseModel):
    """What the page cannot take from each run's overview."""

    settings: dict[str, Settings]  # by the kind of source
    results: dict[str, list[Results]]  # of each output by task, with all rows under ""


class Comparer:
    """Compares the outputs as far as they have been read, and again only once that is further."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._folders = [source for source in sources if isinstance(source, TrainingSource)]
        self._outputs = [source for source in sources if isinstance(source, OutputSource)]
        self._read: list[tuple[TaskSummaries, int]] = []
        self._results: dict[str, list[Results]] = {}

    def compare(self) -> SideBySide:
        summaries = [output.summaries for output in self._outputs]
        if (read := [(one, one.rows) for one in summaries]) != self._read:
            tasks = sorted({task for one in summaries for task in one.tasks})
            self._read, self._results = read, {task: _results(summaries, task) for task in tasks}
        settings = {"training": Settings.of(self._folders), "output": Settings.of(self._outputs)}
        return SideBySide(settings=settings, results=self._results)


def _results(outputs: Sequence[TaskSummaries], task: str) -> list[Results]:
    parts = [output.tasks.get(task) or TaskSummary() for output in outputs]
    reports = [part.summary.report() for part in parts]
    rewards = histograms([part.prompts_by_reward for part in parts])
    lengths = histograms([part.summary.samples_by_length for part in parts])
    return [
        Results(
            report=reports[i],
            comparison=part.results.minus(parts[0].results, reports[i], reports[0]) if i else None,
            rewards=rewards[i],
            lengths=lengths[i],
        )
        for i, part in enumerate(parts)
    ]
