"""Samples tokens from logits, and computes their logprobs, in plain torch.

Sampling is the Gumbel-max trick in two rounds: first among blocks of the vocabulary, then within the block
that won. The noise depends on the request alone, and rounding in the logits almost never changes the token.
"""

import numpy as np
import torch
from torch import Tensor

from workers.model.forward_batch import to_device
from workers.model.step import SamplingBatch

VOCAB_BLOCK = 256
MIN_LOGPROB = -1e30  # stands for log 0 among top logprobs, which JSON cannot hold
SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15


def sample_logits(
    logits: Tensor, batch: SamplingBatch, num_top: int, *, top_p_candidates: int | None = None
) -> Tensor:
    """Sample or score one token for each row of `logits`, which it overwrites.

    A row of the result is the token, its logprob, the log of the mass that truncation kept, `num_top` ids
    and their logprobs. All are floats, so that one copy brings them to the host; ids are below 2^24.
    """
    device = logits.device
    greedy = batch.temperature == 0
    temperatures = np.where(greedy, 1, batch.temperature)
    if (temperatures != 1).any():
        logits /= to_device(temperatures, device, np.float32)[:, None]
    block_logmass = _vocab_blocks(logits).logsumexp(-1)
    log_total = block_logmass.logsumexp(-1)
    log_kept = log_total
    top = top_columns(logits, log_total, num_top)

    tokens = to_device(batch.token, device)
    if (batch.token < 0).any():
        if len(truncated_rows := batch.truncated.nonzero()[0]):
            rows = to_device(truncated_rows, device)
            truncated = truncate(logits[rows], log_total[rows], batch[truncated_rows], top_p_candidates)
            logits[rows] = truncated
            block_logmass[rows] = _vocab_blocks(truncated).logsumexp(-1)
            log_kept = block_logmass.logsumexp(-1)
        sampled = _gumbel_max(logits, block_logmass, batch)
        if greedy.any():
            sampled = torch.where(to_device(greedy, device, bool), logits.argmax(-1), sampled)
        tokens = torch.where(tokens < 0, sampled, tokens)

    logprobs = logits.gather(1, tokens[:, None])[:, 0] - log_total
    columns = torch.stack([tokens.float(), logprobs, (log_kept - log_total).clamp(max=0)], 1)
    return torch.cat([columns, top], 1)


def top_columns(logits: Tensor, log_total: Tensor, num_top: int) -> Tensor:
    """Return the ids of each row's `num_top` most likely tokens, and then their logprobs."""
    if not num_top:
        return logits[:, :0]
    top_logits, top_ids = logits.topk(num_top)
    return torch.cat([top_ids.float(), (top_logits - log_total[:, None]).clamp(min=MIN_LOGPROB)], 1)


def _vocab_blocks(logits: Tensor) -> Tensor:
    """Reshape logits to `[rows, blocks, VOCAB_BLOCK]`, padded with minus infinity."""
    if padding := -logits.shape[1] % VOCAB_BLOCK:
        logits = torch.nn.functional.pad(logits, (0, padding), value=-torch.inf)
    return logits.unflatten(1, (-1, VOCAB_BLOCK))


def _gumbel_max(logits: Tensor, block_logmass: Tensor, batch: SamplingBatch) -> Tensor:
    """Sample a block by its mass, and then a token within it."""
    device = logits.device
    noise = to_device(_gumbel_noise(batch, VOCAB_BLOCK + block_logmass.shape[1]), device, np.float32)
    block_start = (block_logmass + noise[:, VOCAB_BLOCK:]).argmax(-1, keepdim=True) * VOCAB_BLOCK
    ids = block_start + torch.arange(VOCAB_BLOCK, device=device)
    last_id = logits.shape[1] - 1
    block_logits = logits.gather(1, ids.clamp(max=last_id)).masked_fill_(ids > last_id, -torch.inf)
    return block_start[:, 0] + (block_logits + noise[:, :VOCAB_BLOCK]).argmax(-1)


def _gumbel_noise(batch: SamplingBatch, count: int) -> np.ndarray:
    """Make `count` Gumbel variates for each request, on the host, so that every device gets the same."""
    states = _splitmix64(batch.rng_key + batch.position.astype(np.uint64) * SPLITMIX_INCREMENT)
    bits = _splitmix64(states[:, None] + np.arange(1, count + 1, dtype=np.uint64) * SPLITMIX_INCREMENT)
    uniform = ((bits >> 12) + 0.5) * 2.0**-52
    return -np.log(-np.log(uniform))


def _splitmix64(state: np.ndarray) -> np.ndarray:
    """Apply the output function of the SplitMix64 generator."""
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    return state ^ state >> 31


def truncate(logits: Tensor, log_total: Tensor, batch: SamplingBatch, top_p_candidates: int | None) -> Tensor:
    """Apply top-k, and then top-p to what is left. Tokens that tie with the last one kept are kept too.

    Only the `top_p_candidates` most likely tokens are sorted, unless they turn out to hold too little mass.
    """
    vocab_size = logits.shape[1]
    device = logits.device
    limits = [min(top_k or vocab_size, vocab_size) for top_k in batch.top_k.tolist()]
    top_k = to_device(limits, device)[:, None]
    top_p = to_device(batch.top_p, device, np.float32)[:, None]
    max_count = max(limits)
    count = max_count
    if top_p_candidates:
        count = min(count, max([top_p_candidates, *(limit for limit in limits if limit < vocab_size)]))
    while True:
        sorted_logits = logits.topk(count).values
        within_top_k = torch.arange(count, device=device) < top_k
        cumulative = ((sorted_logits - log_total[:, None]).exp() * within_top_k).cumsum(-1)
        target = top_p * torch.where(top_k <= count, cumulative[:, -1:], 1.0)
        if count == max_count or not (cumulative[:, -1:] < target).any():
            break
        count = max_count
    last_in_top_p = torch.where(top_p < 1, (cumulative < target).sum(-1, keepdim=True), count)
    last_kept = last_in_top_p.minimum(top_k - 1).clamp(max=count - 1)
    return logits.masked_fill_(logits < sorted_logits.gather(1, last_kept), -torch.inf)
