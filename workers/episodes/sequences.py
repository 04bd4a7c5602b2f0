"""Builds an episode's training sequences from its turns, and a group's shared prompt from those."""

from typing import Any

from pipeline.protocol.arrays import as_list
from pipeline.protocol.samples import COLUMNS, SAMPLED_COLUMNS, Sample, Span
from pipeline.protocol.turns import common_length


def build_sequence(token_ids: list[int], turns: list[tuple[int, Sample]]) -> Sample:
    """Return a sequence that has loss on `turns`, each given with its position in `token_ids`."""
    last = turns[-1][1]
    sequence = Sample(text=last.text, finish_reason=last.finish_reason)
    sequence.token_ids = list(token_ids)
    sequence.loss_mask = [0] * len(token_ids)
    for start, sampled in turns:
        sequence.loss_mask[start : start + sampled.num_tokens] = [1] * sampled.num_tokens
        sequence.versions += _shifted(sampled.versions, start)
        sequence.logprobs_kind = sequence.logprobs_kind or sampled.logprobs_kind
        sequence.kept_kv = sequence.kept_kv or sampled.kept_kv
    for name in SAMPLED_COLUMNS:
        if all(sampled.peek(name) for _, sampled in turns):
            parts = [(start, as_list(sampled.peek(name))) for start, sampled in turns]
            setattr(sequence, name, _column(len(token_ids), parts))
    return sequence


def share_prompt(samples: list[Sample]) -> list[int]:
    """Cut from all sequences the start that they share, and return it as the group's `prompt_ids`.

    It holds no token with loss, and is empty if the sequences differ in their first token.
    """
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    prompt_ids = sequences[0].token_ids if sequences else []
    for sequence in sequences:
        first_sampled = sequence.loss_mask.index(1) if sequence.loss_mask else 0
        prompt_ids = prompt_ids[: min(first_sampled, common_length(prompt_ids, sequence.token_ids))]
    for sequence in sequences:
        for name in ("token_ids", *COLUMNS):
            if (column := getattr(sequence, name)) is not None:
                setattr(sequence, name, column[len(prompt_ids) :])
        sequence.versions = _shifted(sequence.versions, -len(prompt_ids))
    return prompt_ids


def _column(length: int, parts: list[tuple[int, list[Any]]]) -> list[Any]:
    """Return a column with each part at its position, and zeros or rows of zeros between them."""
    item = parts[0][1][0]
    zero = [type(item[0])(0)] * len(item) if isinstance(item, list) else type(item)(0)
    column = [zero] * length
    for start, values in parts:
        column[start : start + len(values)] = values
    return column


def _shifted(spans: list[Span], offset: int) -> list[Span]:
    return [Span(version=span.version, start=span.start + offset, end=span.end + offset) for span in spans]
