"""From groups to what a loss needs."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pipeline import Batch, Group, InvalidRequest


@dataclass(frozen=True)
class Tensors:
    """`[samples, longest]` with right padding or, packed, `[1, tokens]`.

    Every column lines up with `input_ids`: place t describes token t, which the logits at t - 1 predict.
    Outside `completion_mask` the float columns are 0. A column that some sample lacks is None.
    """

    input_ids: Tensor
    position_ids: Tensor
    attention_mask: Tensor
    completion_mask: Tensor
    advantages: Tensor
    old_logprobs: Tensor | None
    ref_logprobs: Tensor | None
    kept_logmass: Tensor | None
    cu_seqlens: Tensor
    """`[samples + 1]`: where each sample begins when they are packed."""

    def to(self, device: torch.device | str) -> "Tensors":
        return replace(
            self, **{name: value.to(device) for name, value in vars(self).items() if value is not None}
        )


def advantages(rewards: Sequence[float | None], scale: bool = True) -> list[float]:
    """Rewards minus their mean and, with `scale`, over their deviation. A missing reward gives 0."""
    present = [None if reward is None or not math.isfinite(reward) else reward for reward in rewards]
    known = [reward for reward in present if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(known), statistics.stdev(known) + 1e-6 if scale else 1.0
    return [0.0 if reward is None else (reward - mean) / spread for reward in present]


def to_tensors(
    batch: Batch[Any] | Sequence[Group], *, packed: bool = False, pad_id: int = 0, scale: bool = True
) -> Tensors:
    groups = batch.groups if isinstance(batch, Batch) else batch
    pairs = [(group.prompt_ids, sample) for group in groups for sample in group.samples]
    if not pairs or not all(prompt for prompt, _ in pairs):
        raise InvalidRequest("to_tensors needs at least one sample, and the ids of every prompt")
    samples, lengths = [sample for _, sample in pairs], [len(p) + len(s.token_ids) for p, s in pairs]
    gains = [gain for group in groups for gain in advantages([s.reward for s in group.samples], scale)]

    def join(rows: Sequence[Sequence[Any]], dtype: torch.dtype, padding: int = 0) -> Tensor:
        tensors = [torch.tensor(row, dtype=dtype) for row in rows]
        return torch.cat(tensors)[None] if packed else pad_sequence(tensors, True, padding)

    def on_completions(rows: Sequence[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        return join([[0] * len(prompt) + row for (prompt, _), row in zip(pairs, rows, strict=True)], dtype)

    if kinds := {sample.logprobs_kind for sample in samples if sample.logprobs_kind}:
        raise InvalidRequest(
            f"these logprobs are {min(kinds)}; set `logprobs_kind` to None to use them anyway"
        )
    kept = [
        sample.kept_logmass if group.sampling.truncated else [0] * len(sample.token_ids)
        for group in groups
        for sample in group.samples
    ]
    old, reference = [sample.logprobs for sample in samples], [sample.ref_logprobs for sample in samples]
    return Tensors(
        input_ids=join([prompt + sample.token_ids for prompt, sample in pairs], torch.long, pad_id),
        position_ids=join([range(length) for length in lengths], torch.long),
        attention_mask=join([[1] * length for length in lengths], torch.long),
        completion_mask=on_completions([[1] * len(sample.token_ids) for sample in samples], torch.bool),
        advantages=on_completions(
            [[gain] * len(s.token_ids) for gain, s in zip(gains, samples, strict=True)]
        ),
        old_logprobs=None if None in old else on_completions(old),
        ref_logprobs=None if None in reference else on_completions(reference),
        kept_logmass=None if None in kept else on_completions(kept),
        cu_seqlens=torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
    )
