"""From a step's groups to its gradient: cuts them into micro-batches, and runs each one's passes.

In place of a micro-batch, None runs the same passes to no effect, which keeps an idle rank in step.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline import Group, Sample, Sampling
from pipeline.protocol.samples import iter_field
from pipeline.stats.tally import floored_rewards
from workers.model.model import replace_forward
from workers.text.images import Images
from workers.training.logprobs import contexts_of, logprobs_and_entropy
from workers.training.loss import policy_loss, reverse_kl
from workers.training.options import Recipe
from workers.training.packing import Encode, common_prefix, prefix_keys, prefix_order
from workers.training.tensors import Row, Tensors, group_rows, rows_to_tensors
from workers.weights import distributed


@dataclass
class MicroBatch:
    """The sequences of one forward pass."""

    tensors: Tensors
    sampling: Sampling  # of which they share `temperature` and `max_tokens`
    packed: bool
    checkpoint_layers: bool
    old_logprobs: Tensor | None = None  # from `record_logprobs`


class PassMetrics(NamedTuple):
    """What the passes over one micro-batch measured."""

    loss: float  # its share of the update's loss
    tokens: int  # those with loss, which the sums below are over
    kl_sum: float
    entropy_sum: float
    clipped: int  # how many had their ratio clipped
    logprob_gap: float  # the largest difference between the trainer's logprob and the sampler's
    teacher_kl_sums: dict[str, float]  # by each teacher's name


def micro_batches(
    groups: Sequence[Group],
    recipe: Recipe,
    max_tokens: int,
    *,
    packed: bool = True,
    processor: Images | None = None,
) -> list[MicroBatch]:
    """Cut groups into micro-batches, largest first, and leave out the sequences whose gradient is zero.

    Args:
        max_tokens: the most tokens in a forward pass. A pass that needs more recomputes its layers.
        packed: what `can_pack` says of the model.
        processor: the model's, for groups with images.
    """
    kinds: dict[object, list[Row]] = {}
    for group in groups:
        for row in group_rows(group, _rewards(group, recipe), recipe.scale_rewards):
            if _has_loss(row.sequence) and (row.advantage or recipe.beta or row.sequence.scores):
                kinds.setdefault(_kind(row), []).append(row)
    to_tensors = partial(rows_to_tensors, packed=True, processor=processor)
    cuts = []
    for rows in kinds.values():
        sequences = prefix_keys([contexts_of(to_tensors([row]))[0] for row in rows])
        for indices, size in (_cut_packed if packed else _cut_padded)(sequences, max_tokens):
            cuts.append(([rows[index] for index in indices], size))
    cuts.sort(key=lambda cut: -cut[1])  # ranks wait for each other in every pass, so pair like with like
    return [
        MicroBatch(to_tensors(rows), rows[0].group.sampling, packed, size > max_tokens) for rows, size in cuts
    ]


def _rewards(group: Group, recipe: Recipe) -> list[float | None]:
    """Return a group's rewards, less DAPO's penalty for samples that come near `max_tokens`."""

    def penalised(sample: Sample) -> Sample:
        if sample.reward is None or not recipe.overlong_buffer:
            return sample
        room = group.sampling.max_tokens - max(map(_longest_turn, sample.sequences), default=0)
        share = min(1, max(0, 1 - room / recipe.overlong_buffer))
        return sample.model_copy(update={"reward": sample.reward - share * recipe.overlong_penalty})

    return floored_rewards([penalised(sample) for sample in group.samples])


def _has_loss(sequence: Sample) -> bool:
    return bool(sequence.num_tokens) and (
        sequence.peek("loss_mask") is None or any(iter_field(sequence, "loss_mask"))
    )


def _longest_turn(sequence: Sample) -> int:
    """Count the most tokens that were generated in one go. That is what `max_tokens` limits."""
    if sequence.peek("loss_mask") is None:
        return sequence.num_tokens
    is_generated = list(iter_field(sequence, "loss_mask"))
    if sequence.finish_reason:  # our engines give a forced token a version, though it has no loss
        for span in sequence.versions:
            is_generated[span.start : span.end] = [1] * (span.end - span.start)
    return max((len(list(run)) for generated, run in groupby(is_generated) if generated), default=0)


def _kind(row: Row) -> object:
    """Return all that rows must have in common to share a micro-batch."""
    sampling, sequence = row.group.sampling, row.sequence
    has_ref = sequence.peek("ref_logprobs") is not None
    lacks_mass = sampling.has_kept_logmass and sequence.peek("kept_logmass") is None
    teachers = frozenset(sequence.scores or {}), row.group.score_top_logprobs
    return sampling.temperature, sampling.max_tokens, has_ref, lacks_mass, sequence.logprobs_kind, teachers


def _cut_packed(sequences: list[Tensor], max_tokens: int) -> Iterator[tuple[list[int], int]]:
    """Yield the sequences of each micro-batch by number, and its tokens, a shared one counted once."""
    indices: list[int] = []
    size = 0
    for index in prefix_order(sequences):
        length = len(sequences[index])
        shared = common_prefix(sequences[indices[-1]], sequences[index]) if indices else 0
        # A long prefix does not count against the limit: recomputed layers cost less than repeating it.
        limit = max_tokens + (shared if 2 * shared > max_tokens else 0)
        if indices and size + length - shared > limit:
            yield indices, size
            indices, size, shared = [], 0, 0
        indices.append(index)
        size += length - shared
    yield indices, size


def _cut_padded(sequences: list[Tensor], max_tokens: int) -> Iterator[tuple[list[int], int]]:
    """Yield the sequences of each micro-batch by number, longest first, and its tokens with padding."""
    left = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    while left:
        longest = len(sequences[left[0]])
        count = max(1, max_tokens // longest)
        indices, left = left[:count], left[count:]
        yield indices, len(indices) * longest


@torch.no_grad()
def record_logprobs(
    model: Any, micro: MicroBatch | None, *, autocast: bool = False, encode: Encode | None = None
) -> None:
    """Note the model's logprobs in a micro-batch that is trained on only after other updates."""
    micro = micro or _idle_batch()
    micro.old_logprobs = _logprobs(model, micro, micro.tensors.to(model.device), autocast, encode)[0]


def accumulate_gradient(
    model: Any,
    micro: MicroBatch | None,
    recipe: Recipe,
    *,
    total_tokens: int,
    total_sequences: int,
    autocast: bool = False,
    minibatches: int = 1,
    encode: Encode | None = None,
) -> PassMetrics:
    """Add the gradient of one micro-batch's loss to the model's gradients.

    Args:
        total_tokens: the tokens with loss in the whole update, on all ranks, those left out included.
            Dividing by it makes the sum over micro-batches and ranks a mean over tokens.
        total_sequences: likewise, the sequences that have any.
        autocast: whether matrix products run in bfloat16.
        minibatches: the updates in this step. With several, the ratio is to the trainer's logprobs before
            the first, so the later ones' micro-batches must have been through `record_logprobs`.
        encode: gives the towers' outputs for an image.
    """
    is_idle, micro = micro is None, micro or _idle_batch()
    batch = micro.tensors.to(model.device)
    adapted = [module for module in model.modules() if hasattr(module, "base_layer")]
    if recipe.beta and adapted:  # the reference is the model without its adapter
        # PEFT's own switch also freezes the adapter, which FSDP would take for good if it saw that first.
        with torch.no_grad(), ExitStack() as stack:
            for module in adapted:
                stack.enter_context(replace_forward(module, module.base_layer.__call__))
            batch = replace(batch, ref_logprobs=_logprobs(model, micro, batch, autocast, encode)[0])
    logprobs, tops, entropy = _logprobs(model, micro, batch, autocast, encode)
    if is_idle:
        (logprobs.sum() * 0).backward()
        return PassMetrics(0.0, 0, 0.0, 0.0, 0, 0.0, {})

    old_logprobs = logprobs.detach() if micro.old_logprobs is None else micro.old_logprobs
    loss, kl, is_clipped = policy_loss(
        logprobs,
        batch,
        recipe,
        old_logprobs=old_logprobs if minibatches > 1 else None,
        total_tokens=total_tokens,
        total_sequences=total_sequences,
        max_tokens=micro.sampling.max_tokens,
    )
    assert batch.old_logprobs is not None
    mask = batch.completion_mask
    sampled = batch.old_logprobs - (0 if batch.kept_logmass is None else batch.kept_logmass)
    teacher_kl_sums = {}
    for (name, scores), top in zip((batch.scores or {}).items(), tops, strict=True):
        teacher_kl = reverse_kl(
            scores.select(mask),
            token_ids=batch.input_ids[mask],
            logprobs=logprobs[mask],
            old_logprobs=sampled[mask],
            top_logprobs=top,
        ).sum()
        loss = loss + recipe.teacher_weight / len(tops) * teacher_kl / total_tokens
        teacher_kl_sums[name] = teacher_kl.item()
    loss.backward()
    gaps = old_logprobs - batch.old_logprobs  # renormalising raises a logprob, so only one sign shows a fault
    return PassMetrics(
        loss=loss.item(),
        tokens=len(entropy),
        kl_sum=kl.sum().item(),
        entropy_sum=entropy.sum().item(),
        clipped=int(is_clipped.sum()),
        logprob_gap=(gaps.clamp(min=0) if batch.renormalised else gaps.abs()).max().item(),
        teacher_kl_sums=teacher_kl_sums,
    )


def _logprobs(
    model: Any, micro: MicroBatch, batch: Tensors, autocast: bool, encode: Encode | None
) -> tuple[Tensor, list[Tensor], Tensor]:
    """Run one pass. Returns the column of logprobs, those of each teacher's top tokens, and the entropy."""
    mask, on_cpu = batch.completion_mask, micro.tensors
    token_ids = batch.input_ids[mask][:, None]
    top_ids = [
        token_ids[:, :0] if scores.top_token_ids is None else scores.top_token_ids[mask]
        for scores in (batch.scores or {}).values()
    ]
    # Parallel experts and sharded adapters have collectives inside a layer, so all ranks must do the same.
    checkpoint_layers = torch.is_grad_enabled() and any(distributed.gather(micro.checkpoint_layers))
    # Autocast's cache would keep a copy of all weights, and sum the head's gradients in bfloat16.
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast, cache_enabled=False):
        logprobs, entropy = logprobs_and_entropy(
            model,
            contexts_of(on_cpu),
            on_cpu.sequences(on_cpu.completion_mask),
            torch.cat([token_ids, *top_ids], 1),
            temperature=micro.sampling.temperature,
            packed=micro.packed,
            checkpoint_layers=checkpoint_layers,
            encode=encode,
        )
    sampled, *tops = logprobs.split([1, *(ids.shape[1] for ids in top_ids)], 1)
    return batch.column(sampled[:, 0]), tops, entropy


def _idle_batch() -> MicroBatch:
    sample = Sample(token_ids=[0])
    group = Group(id="idle", prompt_ids=[0, 0], samples=[sample])
    tensors = rows_to_tensors([Row(group, sample, sample, 0.0)], packed=True)
    return MicroBatch(tensors, group.sampling, packed=False, checkpoint_layers=False)
