"""The losses: a recipe's policy gradient with a KL penalty, and the reverse KL to a teacher."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline import Group, InvalidRequest
from pipeline.protocol.samples import ChatOptions
from workers import to_tensors
from workers.text.tokenizer import Tokenizer
from workers.training.logprobs import completion_logprobs
from workers.training.options import Recipe
from workers.training.tensors import ScoreTensors


def check_vocabularies(student: str, teachers: Mapping[str, str], chat: ChatOptions | None = None) -> None:
    """Refuse a teacher to which the student's ids mean other tokens, before any weights are loaded.

    Added tokens often differ, and count only if the prompts are a `chat` whose template writes them.
    """
    for name, model in teachers.items():
        ours, theirs = Tokenizer(student), Tokenizer(model)
        if len({ours.fingerprint, theirs.fingerprint} - {None}) > 1:
            raise InvalidRequest(f"teacher {name!r} ({model}) has another tokenizer than {student}")
        for id in ours.encode_prompt([{"role": "user", "content": "?"}], chat) if chat else []:
            token, other = (one.decode([id], [], special=True) for one in (ours, theirs))
            if other not in (token, None):
                raise InvalidRequest(
                    f"teacher {name!r} ({model}) reads {token!r} of {student}'s chat template as {other!r}"
                )


def reverse_kl(
    teacher: ScoreTensors, *, token_ids: Tensor, logprobs: Tensor, old_logprobs: Tensor, top_logprobs: Tensor
) -> Tensor:
    """Estimate KL(student || teacher) at each position. The estimate and its gradient are unbiased.

    The KL is a sum of `p * (log p - log q)` over the vocabulary. The terms of the teacher's top tokens are
    computed, and the drawn token stands for all the others. So more top tokens mean less noise.
    That needs a temperature above 0. No credit passes to earlier positions.

    Args:
        teacher: its scores, with one row for each position.
        token_ids: the drawn tokens.
        logprobs: the student's logprobs of those, with a gradient.
        old_logprobs: the sampler's, whose weights may be older.
        top_logprobs: the student's logprobs of the teacher's top tokens, with a gradient.
    """
    # The log ratios need no gradient: theirs adds up to that of the total probability, which is 0.
    drawn = (logprobs - old_logprobs).exp() * (logprobs.detach() - teacher.logprobs)
    if teacher.top_token_ids is None or teacher.top_logprobs is None:
        return drawn
    top = top_logprobs.exp() * (top_logprobs.detach() - teacher.top_logprobs)
    is_top = (teacher.top_token_ids == token_ids[:, None]).any(1)
    return top.sum(1) + drawn.masked_fill(is_top, 0)


class GroupLoss(NamedTuple):
    """What the forward passes over one group measured."""

    loss: float  # the group's share of the step's loss
    kl_sum: float  # summed over its tokens
    clipped: int  # how many tokens had their ratio clipped
    logprob_gap: float  # the largest difference between the trainer's logprob and the sampler's
    teacher_kl_sums: dict[str, float]  # by each teacher's name


def accumulate_gradient(
    model: Any,
    group: Group,
    recipe: Recipe,
    *,
    total_tokens: int,
    total_sequences: int,
    micro_batch_tokens: int,
    autocast: bool,
) -> GroupLoss:
    """Add the gradient of one group's loss to the model's gradients, a micro-batch at a time.

    Args:
        recipe: the loss's settings. A group without reference logprobs has no KL penalty.
        total_tokens: the tokens with loss in the whole step, on all ranks. Dividing by it makes the sum
            over micro-batches, groups and ranks a mean over tokens.
        total_sequences: likewise, the sequences that have any.
        micro_batch_tokens: the most tokens in a forward pass, prompts and padding included. A longer sample
            runs alone, with gradient checkpointing.
        autocast: whether matrix products run in bfloat16.
    """
    if not any(sample.num_loss_tokens for sample in group.samples):
        return GroupLoss(loss=0.0, kl_sum=0.0, clipped=0, logprob_gap=0.0, teacher_kl_sums={})
    batch = to_tensors([group], scale=recipe.scale_rewards).to(model.device)
    assert batch.old_logprobs is not None
    advantages = torch.zeros_like(batch.old_logprobs) if batch.advantages is None else batch.advantages
    scores = batch.scores or {}
    lengths = batch.attention_mask.sum(1).tolist()
    loss_sum = kl_sum = logprob_gap = 0.0
    clipped = 0
    teacher_kl_sums = dict.fromkeys(scores, 0.0)
    for rows in _micro_batches(lengths, micro_batch_tokens):
        longest = lengths[rows[0]]
        mask = batch.completion_mask[rows]
        if not mask.any():
            continue
        token_ids = batch.input_ids[rows][mask]
        teachers = {name: one.select(rows, mask) for name, one in scores.items()}
        # One pass gives the logprobs of the sampled tokens, and of each teacher's top tokens.
        no_ids = token_ids.new_empty(len(token_ids), 0)
        columns = [token_ids[:, None]]
        columns += [no_ids if one.top_token_ids is None else one.top_token_ids for one in teachers.values()]
        # Autocast's cache would keep a copy of all weights, and sum the head's gradients in bfloat16.
        with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast, cache_enabled=False):
            all_logprobs = completion_logprobs(
                model,
                batch.input_ids[rows, :longest],
                mask[:, :longest],
                temperature=group.sampling.temperature or 1.0,  # greedy samples have their logprobs at 1
                checkpoint_layers=longest > micro_batch_tokens,
                token_ids=torch.cat(columns, 1),
            )
        sampled, *tops = all_logprobs.split([ids.shape[1] for ids in columns], 1)
        logprobs, old_logprobs = sampled[:, 0], batch.old_logprobs[rows][mask]

        log_ratio = logprobs - old_logprobs
        surrogate, is_clipped = _surrogate(recipe, logprobs, log_ratio, advantages[rows][mask], mask)
        ref_logprobs = logprobs if batch.ref_logprobs is None else batch.ref_logprobs[rows][mask]
        ref_log_ratio = ref_logprobs - logprobs
        kl = ref_log_ratio.exp() - ref_log_ratio - 1  # the k3 estimator
        divisor = {
            "tokens": total_tokens,
            "sequences": total_sequences * mask.sum(1, keepdim=True).expand_as(mask)[mask],
            "max_tokens": total_sequences * group.sampling.max_tokens,
        }[recipe.mean_over]
        loss = ((recipe.beta * kl - surrogate) / divisor).sum()
        for (name, teacher), top in zip(teachers.items(), tops, strict=True):
            teacher_kl = reverse_kl(
                teacher, token_ids=token_ids, logprobs=logprobs, old_logprobs=old_logprobs, top_logprobs=top
            ).sum()
            loss = loss + recipe.teacher_weight / len(teachers) * teacher_kl / total_tokens
            teacher_kl_sums[name] += teacher_kl.item()
        loss.backward()

        loss_sum += loss.item()
        kl_sum += kl.sum().item()
        clipped += int(is_clipped.sum())
        logprob_gap = max(logprob_gap, log_ratio.abs().max().item())
    return GroupLoss(loss_sum, kl_sum, clipped, logprob_gap, teacher_kl_sums)


def _micro_batches(lengths: list[int], max_tokens: int) -> Iterator[list[int]]:
    """Yield the row numbers of each micro-batch, longest row first. Padded, its rows fit `max_tokens`."""
    rows = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    while rows:
        count = max(1, max_tokens // lengths[rows[0]])
        yield rows[:count]
        rows = rows[count:]


def _surrogate(
    recipe: Recipe, logprobs: Tensor, log_ratio: Tensor, advantages: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the objective of each token in `mask`, and whether clipping has changed it."""
    if recipe.ratio == "sequence":
        by_row = log_ratio.new_zeros(mask.shape).masked_scatter(mask, log_ratio)
        means = by_row.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
        log_ratio = means.expand_as(mask)[mask]
    ratio = log_ratio.exp()
    if recipe.objective == "cispo":
        weight = ratio.detach().clamp(max=1 + recipe.clip_high)
        return weight * advantages * logprobs, weight < ratio
    clipped = ratio.clamp(1 - recipe.clip_low, 1 + recipe.clip_high) * advantages
    return torch.min(ratio * advantages, clipped), clipped < ratio * advantages
