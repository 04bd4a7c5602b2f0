"""One step's updates of the policy, on the groups of all ranks."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pipeline import Group
from workers.training.gradient import PassMetrics, accumulate_gradient, micro_batches, record_logprobs
from workers.training.logprobs import can_pack
from workers.training.policy import Policy


def update(policy: Policy, groups: Sequence[Group], learning_rate: float) -> dict[str, Any]:
    """Take an optimizer step for each minibatch. Every rank calls it, with its own groups.

    Returns those fields of `StepMetrics` that the passes of all ranks measured.
    """
    model, towers, ranks, settings = policy.model, policy.towers, policy.ranks, policy.settings
    packed = can_pack(model)
    parts = [groups[first :: settings.minibatches] for first in range(settings.minibatches)]
    minibatches = [
        micro_batches(
            ranks.balance(part),
            settings,
            settings.micro_batch_tokens,
            packed=packed,
            processor=towers.processor,
        )
        for part in parts
    ]
    if ranks.device == "cpu" and any(micro.checkpoint_layers for some in minibatches for micro in some):
        ranks.tune_allocator(recomputes=True)
    for micro in ranks.in_step([micro for later in minibatches[1:] for micro in later]):
        record_logprobs(model, micro, autocast=policy.autocast, encode=towers.encode)
        towers.trim()

    passes: list[PassMetrics] = []
    norms, tokens = [], 0
    for part, minibatch in zip(parts, minibatches, strict=True):
        own_tokens = sum(sample.num_loss_tokens for group in part for sample in group.samples)
        own_sequences = sum(one.num_loss_tokens > 0 for group in part for one in group.sequences)
        counts = ranks.gather((own_tokens, own_sequences))
        total_tokens, total_sequences = map(sum, zip(*counts, strict=True))
        measured = []
        for micro in ranks.in_step(minibatch):
            metrics = accumulate_gradient(
                model,
                micro,
                settings,
                total_tokens=total_tokens,
                total_sequences=total_sequences,
                autocast=policy.autocast,
                minibatches=settings.minibatches,
                encode=towers.encode,
            )
            measured.append(metrics)
            towers.trim()
        tokens += total_tokens
        if measured:
            towers.finish_gradient()
            norms.append(policy.step(learning_rate))
            # What a skipped update measured may not be finite.
            if ranks.first_in_tp and math.isfinite(norms[-1]):
                passes += measured

    passes = [PassMetrics(*fields) for some in ranks.gather(passes) for fields in some]
    applied = list(filter(math.isfinite, norms or [0.0]))
    norm = fmean(applied) if applied else None
    return {"tokens": tokens, "learning_rate": learning_rate, "grad_norm": norm} | _means(passes)


def _means(passes: Sequence[PassMetrics]) -> dict[str, Any]:
    """Average over the tokens that were computed, and for a teacher over those that it scored."""
    tokens = sum(one.tokens for one in passes)
    teachers = dict.fromkeys(name for one in passes for name in one.teacher_kl_sums)
    scored = {name: [one for one in passes if name in one.teacher_kl_sums] for name in teachers}
    return {
        "kl": sum(one.kl_sum for one in passes) / max(tokens, 1),
        "entropy": sum(one.entropy_sum for one in passes) / tokens if tokens else None,
        "clip_fraction": sum(one.clipped for one in passes) / max(tokens, 1),
        "logprob_gap": max((one.logprob_gap for one in passes), default=0.0),
        "teacher_kl": {
            name: sum(one.teacher_kl_sums[name] for one in some) / sum(one.tokens for one in some)
            for name, some in scored.items()
        },
    }
