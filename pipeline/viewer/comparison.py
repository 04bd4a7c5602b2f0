"""Compares runs: gives them titles that tell them apart, and finds the settings in which they differ."""

import os
from collections.abc import Sequence
from pathlib import Path

from pipeline.viewer.sources.output import OutputSource
from pipeline.viewer.sources.training import TrainingSource


def open_sources(paths: Sequence[Path]) -> list[TrainingSource | OutputSource]:
    """Open training folders and outputs. Each one's title is as much of its path's end as tells it apart."""
    sources = [TrainingSource(path) if path.is_dir() else OutputSource(path) for path in paths]
    whole = [Path(os.path.abspath(path)).parts for path in paths]  # noqa: PTH100 - a link keeps its name
    for source, parts in zip(sources, whole, strict=True):
        count = 1
        while any(other != parts and other[-count:] == parts[-count:] for other in whole):
            count += 1
        source.about.title = str(Path(*parts[-count:]))
    return sources
