"""What to do with one row of logits, and what came of it. No tensors."""

from array import array
from hashlib import blake2b
from typing import NamedTuple

from pipeline.protocol.messages import Sample, Sampling, Span


class Draw(NamedTuple):
    """Draw a token with the noise that `stream` and `position` name, or only score the token `given`."""

    sampling: Sampling
    stream: int
    position: int
    given: int | None = None


class Pick(NamedTuple):
    """`logprob` is not finite if the logits were not."""

    token: int
    logprob: float
    kept_logmass: float | None = None
    top_token_ids: list[int] | None = None
    top_logprobs: list[float] | None = None


def streams(seed: int | None, prompt: list[int], count: int) -> list[int]:
    """Each sample's own source of noise. Other seeds and other prompts share none of them."""
    root = blake2b(b"%d " % (seed or 0) + array("i", prompt).tobytes()).digest()
    return [
        int.from_bytes(blake2b(b"%d" % index, key=root, digest_size=8).digest()) for index in range(count)
    ]


def blank(sampling: Sampling) -> Sample:
    sample = Sample(token_ids=[], logprobs=[], versions=[], kept_logmass=[] if sampling.truncated else None)
    if sampling.top_logprobs:
        sample.top_token_ids, sample.top_logprobs = [], []
    return sample


def append(sample: Sample, pick: Pick, version: int) -> None:
    end = len(sample.token_ids)
    columns = (
        sample.token_ids,
        sample.logprobs,
        sample.kept_logmass,
        sample.top_token_ids,
        sample.top_logprobs,
    )
    for column, value in zip(columns, pick, strict=True):
        if column is not None:
            column.append(value)  # type: ignore[arg-type]
    if sample.versions and sample.versions[-1].version == version:
        sample.versions[-1].end = end + 1
    else:
        sample.versions.append(Span(version=version, start=end, end=end + 1))
