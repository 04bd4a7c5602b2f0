"""What the scheduler asks of a step, without tensors: its chunks, and what to sample from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.protocol.samples import Sampling

_PACKED_SAMPLING = np.dtype(
    [("temperature", "f4"), ("top_p", "f4"), ("top_k", "i8"), ("top_logprobs", "i8"), ("rng_key", "u8")]
)


class Chunk(NamedTuple):
    """`size` new tokens of one sequence, from position `start`. Prefill and decode differ only in `size`.

    `block_table` lists the blocks that hold the sequence's keys and values. If `copy_from` is a block, the
    part of the first unfinished block that lies before `start` is copied from it, after the step's own keys
    and values are written.

    A hybrid's state after the chunk goes to `state_slot`, and also to `save_state_to`. The state before it is
    read from `state_from` if that is set, and else from `state_slot`.
    """

    block_table: list[int]
    start: int
    size: int
    copy_from: int | None = None
    state_slot: int = 0
    state_from: int | None = None
    save_state_to: int | None = None

    @property
    def end(self) -> int:
        return self.start + self.size


class SampleRequest(NamedTuple):
    """What to do with one row of logits: sample a token or, if `token` is given, only score that one.

    `rng_key` and `position` decide its noise, so that the token does not depend on the batch.
    """

    sampling: Sampling
    rng_key: int
    position: int
    token: int | None = None


@dataclass(frozen=True)
class SamplingBatch:
    """The sample requests of a step as arrays, with one element for each row of logits."""

    temperature: np.ndarray  # float32; 0 is greedy
    top_k: np.ndarray  # int64; 0 is no limit
    top_p: np.ndarray  # float32; 1 is no limit
    top_logprobs: np.ndarray  # int64
    rng_key: np.ndarray  # uint64
    position: np.ndarray  # int64
    token: np.ndarray  # int64; the token to score, or -1 to sample one

    @classmethod
    def of(cls, requests: Sequence[SampleRequest]) -> "SamplingBatch":
        """Gather requests into arrays."""
        samplings = [request.sampling for request in requests]
        return cls(
            temperature=np.array([sampling.temperature for sampling in samplings], np.float32),
            top_k=np.array([sampling.top_k for sampling in samplings], np.int64),
            top_p=np.array([sampling.top_p for sampling in samplings], np.float32),
            top_logprobs=np.array([sampling.top_logprobs for sampling in samplings], np.int64),
            rng_key=np.array([request.rng_key for request in requests], np.uint64),
            position=np.array([request.position for request in requests], np.int64),
            token=np.array([-1 if one.token is None else one.token for one in requests], np.int64),
        )

    @classmethod
    def of_packed(cls, parameters: list[bytes], positions: list[int]) -> "SamplingBatch":
        """Gather the results of `pack_sampling`, which is far quicker than `of`."""
        rows = np.frombuffer(b"".join(parameters), _PACKED_SAMPLING)
        columns = {name: rows[name].copy() for name in _PACKED_SAMPLING.names or ()}
        return cls(**columns, position=np.array(positions, np.int64), token=np.full(len(rows), -1))

    def __len__(self) -> int:
        return len(self.token)

    def __getitem__(self, rows: slice | np.ndarray) -> "SamplingBatch":
        return SamplingBatch(**{name: column[rows] for name, column in vars(self).items()})

    @property
    def num_top(self) -> int:
        """The most top logprobs that any row asks for."""
        return int(self.top_logprobs.max(initial=0))

    @property
    def truncated(self) -> np.ndarray:
        """Whether top-k or top-p applies to each row."""
        return (self.token < 0) & (self.temperature > 0) & ((self.top_k > 0) | (self.top_p < 1))


def pack_sampling(sampling: Sampling, rng_key: int) -> bytes:
    """Pack a sample's sampling parameters, which hold at all its positions, as one row of an array."""
    row = sampling.temperature, sampling.top_p, sampling.top_k, sampling.top_logprobs, rng_key
    return np.array(row, _PACKED_SAMPLING).tobytes()
