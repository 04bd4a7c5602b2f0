"""Samples tokens with the kernel in `sampler.c`. `plain_sampler.py` is its reference implementation."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from workers.model.backends.cpu.kernels import Kernels
from workers.model.backends.cpu.layers import count_rows
from workers.model.backends.hardware import CPU
from workers.model.backends.plain_sampler import top_columns, truncate
from workers.model.step import SamplingBatch


def sample_logits(kernels: Kernels, logits: Tensor, batch: SamplingBatch, num_top: int) -> Tensor:
    """Sample or score one token for each row, as `plain_sampler.sample_logits` does."""
    logits = logits.contiguous()
    result = _sample(kernels, logits, batch)
    log_total = result[:, 2].copy()
    result[:, 2] = 0
    if len(rows := batch.truncated.nonzero()[0]):
        again = replace(batch[rows], temperature=np.ones(len(rows)))
        kept = truncate(logits[rows], torch.from_numpy(log_total[rows]), again, CPU.top_p_candidates)
        tokens, _, log_kept = _sample(kernels, kept, again).T
        result[rows, 0] = tokens
        with np.errstate(invalid="ignore"):  # infinite logits give NaN, for the engine to report
            result[rows, 1] = logits.numpy()[rows, tokens.astype(np.int64)] - log_total[rows]
            result[rows, 2] = (log_kept - log_total[rows]).clip(max=0)
    if not num_top:
        return torch.from_numpy(result)
    return torch.cat([torch.from_numpy(result), top_columns(logits, torch.from_numpy(log_total), num_top)], 1)


def _sample(kernels: Kernels, logits: Tensor, batch: SamplingBatch) -> np.ndarray:
    """Apply the temperatures in place. Returns each row's token, its logprob and the row's logsumexp."""
    vocab_size = logits.shape[1]
    if count_rows(logits, vocab_size) != len(batch) or (batch.token >= vocab_size).any():
        raise ValueError("the sample requests do not fit the logits")
    result = np.empty((len(batch), 3), np.float32)
    arrays = (
        np.ascontiguousarray(batch.temperature, np.float32),
        np.ascontiguousarray(batch.rng_key, np.uint64),
        np.ascontiguousarray(batch.position, np.int64),
        np.ascontiguousarray(batch.token, np.int64),
        result,
    )
    kernels.sample_tokens(logits.data_ptr(), *(array.ctypes.data for array in arrays), len(batch), vocab_size)
    return result
