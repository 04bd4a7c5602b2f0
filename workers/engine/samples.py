"""A sampled token, each sample's random key, and the writer that builds a `Sample`. No tensors."""

from array import array
from collections.abc import Iterable
from hashlib import blake2b
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.samples import SAMPLED_COLUMNS, Sample, Sampling, Span
from workers.model.step import SamplingBatch


class SampledToken(NamedTuple):
    """A token with its logprob, which is not finite if the logits were not."""

    token: int
    logprob: float
    kept_logmass: float | None = None
    top_token_ids: list[int] | None = None
    top_logprobs: list[float] | None = None
    has_loss: int = 1  # 0 if a thinking budget forced it


def unpack_tokens(rows: np.ndarray, batch: SamplingBatch) -> list[SampledToken]:
    """Read a sampler's result, with as many top logprobs in each row as it asked for.

    A row is the token, its logprob, the log of the kept mass, some top ids, and as many top logprobs.
    """
    columns = rows[:, 0].astype(np.int64).tolist(), rows[:, 1].tolist(), rows[:, 2].tolist()
    fields = zip(*columns, repeat(None), repeat(None), repeat(1))
    tokens = list(map(tuple.__new__, repeat(SampledToken), fields))
    for row in batch.top_logprobs.nonzero()[0]:
        top_ids, top_logprobs = rows[row, 3:].reshape(2, -1)[:, : batch.top_logprobs[row]]
        tokens[row] = tokens[row]._replace(
            top_token_ids=top_ids.astype(np.int64).tolist(), top_logprobs=top_logprobs.tolist()
        )
    return tokens


def rng_keys(seed: int | None, prompt_ids: list[int], sample_indices: Iterable[int]) -> list[int]:
    """Derive the random key of each of these samples. Other seeds and other prompts share none of them."""
    root = blake2b(b"%d " % (seed or 0) + array("i", prompt_ids).tobytes()).digest()
    digests = [blake2b(b"%d" % index, key=root, digest_size=8).digest() for index in sample_indices]
    return [int.from_bytes(digest) for digest in digests]


def refuse_processors(sampling: Sampling, engine: str) -> None:
    """Raise if `sampling` changes the logits, for an engine that cannot."""
    if names := sampling.processors:
        raise InvalidRequest(f"{', '.join(names)}: not supported by {engine}")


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
