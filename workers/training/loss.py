"""The losses: a recipe's policy gradient with a KL penalty, and the reverse KL to a teacher."""

from typing import NamedTuple

import torch
from torch import Tensor

from pipeline import InvalidRequest
from workers.training.options import Recipe
from workers.training.tensors import ScoreTensors, Tensors


class PolicyLoss(NamedTuple):
    """A loss, and its metrics for each token in `completion_mask`."""

    loss: Tensor
    kl: Tensor
    is_clipped: Tensor


def policy_loss(
    logprobs: Tensor,
    batch: Tensors,
    recipe: Recipe,
    *,
    old_logprobs: Tensor | None = None,
    total_tokens: int | None = None,
    total_sequences: int | None = None,
    max_tokens: int | None = None,
) -> PolicyLoss:
    """Return a recipe's loss on a batch. Without `batch.ref_logprobs` it has no KL term.

    Args:
        logprobs: the policy's, with a gradient, as a column like `batch.old_logprobs`.
        old_logprobs: the trainer's own before its first update on this batch, which the ratio is then taken
            to. The default is the sampler's or, with `recipe.importance` or a renormalised batch,
            `logprobs` themselves.
        total_tokens: the tokens with loss in the whole update, if the batch is only a part of it.
        total_sequences: likewise, the sequences that have any.
        max_tokens: that of the sampling, for `mean_over="max_tokens"`.
    """
    if batch.old_logprobs is None or batch.advantages is None:
        raise InvalidRequest("policy_loss needs the sampler's logprobs, and rewards")
    if recipe.mean_over == "max_tokens" and not max_tokens:
        raise InvalidRequest('mean_over="max_tokens" needs max_tokens')
    # A ratio to renormalised logprobs would be clipped for the mass that top-k and top-p cut off.
    reweighs = recipe.importance != "none" or batch.renormalised
    if old_logprobs is None:
        old_logprobs = logprobs if reweighs else batch.old_logprobs
    mask = batch.completion_mask
    new, old, advantages = logprobs[mask], old_logprobs[mask].detach(), batch.advantages[mask]
    lengths = torch.stack([row.sum() for row in batch.sequences(mask)])

    log_ratio = new - old
    if recipe.ratio == "sequence":
        sums = torch.stack([row.sum() for row in log_ratio.split(lengths.tolist())])
        log_ratio = (sums / lengths.clamp(min=1)).repeat_interleave(lengths)
    ratio = log_ratio.exp()
    if recipe.objective == "cispo":
        capped = ratio.detach().clamp(max=1 + recipe.clip_high)
        objective, is_clipped = capped * advantages * new, capped < ratio
    else:
        clipped = ratio.clamp(1 - recipe.clip_low, 1 + recipe.clip_high) * advantages
        objective, is_clipped = torch.min(ratio * advantages, clipped), clipped < ratio * advantages

    # Truncation, constraints and penalties change a token's chance from what its logprob says. This weight
    # undoes that, and is above 1 for a token that a penalty made rarer.
    log_weight = torch.zeros_like(old) if batch.kept_logmass is None else batch.kept_logmass[mask]
    if reweighs:
        log_weight = log_weight + old - batch.old_logprobs[mask]
    weight = log_weight.exp()
    too_large = 0 if recipe.importance == "mask" else recipe.importance_cap
    weight = weight.masked_fill(weight > recipe.importance_cap, too_large)

    ref_log_ratio = torch.zeros_like(old) if batch.ref_logprobs is None else batch.ref_logprobs[mask] - new
    kl = ref_log_ratio.exp() - ref_log_ratio - 1  # the k3 estimator

    sequences = total_sequences or (lengths > 0).sum()
    divisors: dict[str, Tensor | int] = {
        "tokens": total_tokens or len(new),
        "sequences": sequences * lengths.repeat_interleave(lengths),
        "max_tokens": sequences * (max_tokens or 0),
    }
    loss = ((recipe.beta * kl - weight * objective) / divisors[recipe.mean_over]).sum()
    return PolicyLoss(loss, kl.detach(), is_clipped)


def reverse_kl(
    teacher: ScoreTensors, *, token_ids: Tensor, logprobs: Tensor, old_logprobs: Tensor, top_logprobs: Tensor
) -> Tensor:
    """Estimate KL(student || teacher) at each position. The estimate and its gradient are unbiased.

    The KL is a sum of `p * (log p - log q)` over the vocabulary. The terms of the teacher's top tokens are
    computed, and the sampled token stands for all the others. So more top tokens mean less noise.
    That needs a temperature above 0. No credit passes to earlier positions.

    Args:
        teacher: its scores, with one row for each position.
        token_ids: the sampled tokens.
        logprobs: the student's logprobs of those, with a gradient.
        old_logprobs: those of the distribution that was sampled from, whose weights may be older.
        top_logprobs: the student's logprobs of the teacher's top tokens, with a gradient.
    """
    # The log ratios need no gradient: theirs adds up to that of the total probability, which is 0.
    sampled = (logprobs - old_logprobs).exp() * (logprobs.detach() - teacher.logprobs)
    if teacher.top_token_ids is None or teacher.top_logprobs is None:
        return sampled
    top = top_logprobs.exp() * (top_logprobs.detach() - teacher.top_logprobs)
    is_top = (teacher.top_token_ids == token_ids[:, None]).any(1)
    return top.sum(1) + sampled.masked_fill(is_top, 0)
