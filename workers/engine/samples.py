"""Builds a `Sample` token by token."""

from typing import Any

from pipeline.protocol.samples import SAMPLED_COLUMNS, Sample, Sampling, Span
from workers.engine.sampling import SampledToken

_TOKEN_INDICES = {
    name: SampledToken._fields.index(column.token_field) for name, column in SAMPLED_COLUMNS.items()
}


def new_sample(sampling: Sampling) -> Sample:
    """Return a sample with no tokens, and an empty list for each column that `sampling` asks for."""
    columns: dict[str, Any] = {
        name: [] for name, column in SAMPLED_COLUMNS.items() if column.is_wanted(sampling)
    }
    return Sample(token_ids=[], versions=[], **columns)


class SampleWriter:
    """Adds tokens to a sample in place. It holds the sample's lists, as a message's fields are slow."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self._token_ids = sample.token_ids
        self._columns = self._find_columns()
        self._last_span: dict[str, Any] = vars(sample.versions[-1]) if sample.versions else {"version": None}

    def append(self, sampled: SampledToken, version: int) -> None:
        """Add a token to each column that the sample has, and extend its version spans."""
        self._token_ids.append(sampled.token)
        for name, index, column in self._columns:
            if (item := sampled[index]) is not None:
                column.append(item)
            elif SAMPLED_COLUMNS[name].has_rows:
                column.append([])
            else:  # the engine does not give this column
                setattr(self.sample, name, None)
                self._columns = self._find_columns()
        end = len(self._token_ids)
        if self._last_span["version"] == version:
            self._last_span["end"] = end
        else:
            self.sample.versions.append(Span(version=version, start=end - 1, end=end))
            self._last_span = vars(self.sample.versions[-1])

    def _find_columns(self) -> list[tuple[str, int, list[Any]]]:
        """Return the name, the index in a `SampledToken` and the list of each column that the sample has."""
        return [
            (name, index, column)
            for name, index in _TOKEN_INDICES.items()
            if (column := getattr(self.sample, name)) is not None
        ]
