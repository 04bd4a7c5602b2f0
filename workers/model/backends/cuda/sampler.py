"""The sampler on the device, with the same noise as on a CPU, and its check against the plain one.

A slice of logits takes two uploads and two launches, or four launches if a row has top-k or top-p. The host
reads nothing back here.
"""

import numpy as np
import torch
import triton
from torch import Tensor

from workers.model.backends import plain_sampler
from workers.model.backends.cuda import sampler_kernels as kernels
from workers.model.forward_batch import to_device
from workers.model.step import SamplingBatch

_NUM_WARPS = 8
_CHECK_TOLERANCE = 1e-4


def sample_logits(logits: Tensor, batch: SamplingBatch, num_top: int) -> Tensor:
    """Sample or score one token for each row, as `plain_sampler.sample_logits` does."""
    with torch.cuda.device_of(logits):  # Triton launches on the current device
        return _launch(logits.contiguous(), batch, num_top)


def _launch(logits: Tensor, batch: SamplingBatch, num_top: int) -> Tensor:
    num_rows, vocab_size = logits.shape
    num_blocks = triton.cdiv(vocab_size, plain_sampler.VOCAB_BLOCK)
    padded_blocks = triton.next_power_of_2(num_blocks)
    truncated = batch.truncated
    floats = [batch.temperature, np.where(truncated, batch.top_p, 1), np.full(num_rows, -np.inf)]
    integers = [
        np.where(truncated, batch.top_k, 0),
        batch.rng_key.view(np.int64),
        batch.position,
        batch.token,
    ]
    temperatures, top_ps, cutoffs = to_device(floats, logits.device, np.float32)
    top_ks, rng_keys, positions, tokens = to_device(integers, logits.device)

    def reduce_blocks() -> tuple[Tensor, Tensor]:
        maxima = logits.new_empty(num_rows, num_blocks)
        logmass = torch.empty_like(maxima)
        grid = num_rows, triton.cdiv(num_blocks, kernels.TILE_BLOCKS.value)
        kernels.reduce_blocks[grid](
            logits, temperatures, cutoffs, maxima, logmass, vocab_size, num_warps=_NUM_WARPS
        )
        return maxima, logmass

    block_max, block_logmass = reduce_blocks()
    kept_block_logmass = block_logmass
    if truncated.any():
        kernels.find_cutoffs[(num_rows,)](
            logits=logits,
            temperatures=temperatures,
            top_ks=top_ks,
            top_ps=top_ps,
            block_max=block_max,
            block_logmass=block_logmass,
            candidates=torch.empty_like(logits),
            cutoffs=cutoffs,
            vocab_size=vocab_size,
            PADDED_BLOCKS=padded_blocks,
            num_warps=_NUM_WARPS,
        )
        _, kept_block_logmass = reduce_blocks()
    results = logits.new_empty(num_rows, 3 + 2 * num_top)
    kernels.pick_tokens[(num_rows,)](
        logits=logits,
        temperatures=temperatures,
        cutoffs=cutoffs,
        rng_keys=rng_keys,
        positions=positions,
        tokens=tokens,
        block_max=block_max,
        block_logmass=block_logmass,
        kept_block_logmass=kept_block_logmass,
        results=results,
        vocab_size=vocab_size,
        num_top=num_top,
        PADDED_BLOCKS=padded_blocks,
        num_warps=_NUM_WARPS,
    )
    return results


def check(vocab_size: int, device: torch.device) -> None:
    """Raise `ValueError` unless a row of each kind gives what the plain sampler gives on the CPU.

    This also compiles the kernels, so that no step waits for them.
    """
    batch = SamplingBatch(
        temperature=np.array([1, 0, 0.7, 1, 1.3, 1, 1], np.float32),
        top_k=np.array([0, 0, 20, 0, 50, 0, 0]),
        top_p=np.array([1, 1, 1, 0.8, 0.9, 1, 0.5], np.float32),
        top_logprobs=np.full(7, min(3, vocab_size)),
        rng_key=np.iinfo(np.uint64).max - np.arange(7, dtype=np.uint64),
        position=np.arange(7) * 5000,
        token=np.array([-1, -1, -1, -1, -1, vocab_size - 1, -1]),
    )
    # Coarse logits tie, and leave top-p no cut so close that rounding decides it.
    logits = (torch.randn(7, vocab_size, generator=torch.Generator().manual_seed(0)) * 8).round() / 4
    logits[-1, vocab_size // 2] = torch.nan
    num_top = batch.num_top
    actual = sample_logits(logits.to(device), batch, num_top).cpu()
    expected = plain_sampler.sample_logits(logits, batch, num_top)
    if actual[-1, 1].isfinite():
        raise ValueError("it gave a finite logprob for logits that held NaN")
    if not actual[:-1, 0].equal(expected[:-1, 0]):
        raise ValueError("it drew other tokens than the plain sampler")
    logprob_columns = [1, 2, *range(-num_top, 0)]  # top ids that tie may come in any order
    error = (actual - expected)[:-1, logprob_columns].abs().max().item()
    if not error <= _CHECK_TOLERANCE:
        raise ValueError(f"its logprobs lay {error:.2g} from the plain sampler's")
