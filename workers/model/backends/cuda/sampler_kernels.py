"""The sampler's Triton kernels. `sampler.py` launches them.

Every reduction has a shape that depends on the vocabulary alone, so a row's bits do not depend on its batch.
Logits are only read, and are divided by the temperature as they are loaded.
"""

import triton
import triton.language as tl

from workers.model.backends import plain_sampler

VOCAB_BLOCK = tl.constexpr(plain_sampler.VOCAB_BLOCK)
TILE_BLOCKS = tl.constexpr(16)  # the blocks of the vocabulary that a program reads at once
_TILE = tl.constexpr(TILE_BLOCKS * VOCAB_BLOCK)
_MIN_LOGPROB = tl.constexpr(plain_sampler.MIN_LOGPROB)
_SPLITMIX_INCREMENT = tl.constexpr(plain_sampler.SPLITMIX_INCREMENT)
_INF = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(-3.4028234663852886e38)  # the lowest finite float32


@triton.jit(do_not_specialize=["temperatures", "cutoffs"])
def reduce_blocks(
    logits: tl.tensor,
    temperatures: tl.tensor,
    cutoffs: tl.tensor,
    block_max: tl.tensor,
    block_logmass: tl.tensor,
    vocab_size: int,
) -> None:
    """Store the maximum and the logsumexp of each block, without the logits below the row's cutoff.

    The grid is `(rows, tiles)`.
    """
    row = tl.program_id(0).to(tl.int64)
    num_blocks = tl.cdiv(vocab_size, VOCAB_BLOCK)
    blocks = tl.program_id(1) * TILE_BLOCKS + tl.arange(0, TILE_BLOCKS)
    ids = blocks[:, None] * VOCAB_BLOCK + tl.arange(0, VOCAB_BLOCK)[None, :]
    values = _load_logits(logits + row * vocab_size, ids, vocab_size, tl.load(temperatures + row))
    values = tl.where(values < tl.load(cutoffs + row), -_INF, values)
    maxima = tl.max(values, 1)
    shift = tl.where(maxima == -_INF, 0.0, maxima)
    logmass = shift + tl.log(tl.sum(tl.exp(values - shift[:, None]), 1))
    tl.store(block_max + row * num_blocks + blocks, maxima, blocks < num_blocks)
    tl.store(block_logmass + row * num_blocks + blocks, logmass, blocks < num_blocks)


@triton.jit(do_not_specialize=["temperatures", "top_ks", "top_ps", "cutoffs"])
def find_cutoffs(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    block_max: tl.tensor,
    block_logmass: tl.tensor,
    candidates: tl.tensor,
    cutoffs: tl.tensor,
    vocab_size: int,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """Store the lowest logit that top-k and then top-p keep, for each row that they truncate.

    One pass copies the logits that may be kept to `candidates`, and bisection reads only those.
    The grid is `(rows,)`.
    """
    row = tl.program_id(0).to(tl.int64)
    num_blocks = tl.cdiv(vocab_size, VOCAB_BLOCK)
    logits += row * vocab_size
    candidates += row * vocab_size
    block_max += row * num_blocks
    top_k = tl.load(top_ks + row).to(tl.float32)
    top_p = tl.load(top_ps + row)
    has_top_k = (top_k > 0) & (top_k < vocab_size)
    log_total = _logsumexp(_load_blocks(block_logmass + row * num_blocks, num_blocks, PADDED_BLOCKS))
    if (has_top_k | (top_p < 1)) & (tl.abs(log_total) < _INF):
        highest = tl.max(_load_blocks(block_max, num_blocks, PADDED_BLOCKS))
        if has_top_k:  # k tokens reach the k-th highest of the blocks' maxima
            cutoff = _bisect(block_max, num_blocks, tl.full((), _LOWEST, tl.float32), highest, top_k, None)
        else:  # all the tokens below this together hold less than 1 - top_p
            cutoff = tl.minimum(log_total + tl.log((1 - top_p) / vocab_size), highest)
        count = _copy_candidates(logits, vocab_size, tl.load(temperatures + row), cutoff, candidates)
        tl.debug_barrier()  # threads go on to read candidates that other threads stored

        target = top_p
        if has_top_k:
            cutoff = _bisect(candidates, count, cutoff, highest, top_k, None)
            # Top-p is a share of exactly k tokens, however many tie with the last.
            num_reaching, _, _ = _weigh(candidates, count, cutoff, None)
            mass, _, _ = _weigh(candidates, count, cutoff, log_total)
            target *= mass - (num_reaching - top_k) * tl.exp(cutoff - log_total)
        if top_p < 1:
            cutoff = _bisect(candidates, count, cutoff, highest, target, log_total)
        tl.store(cutoffs + row, cutoff)


@triton.jit(
    do_not_specialize=["temperatures", "cutoffs", "rng_keys", "positions", "tokens", "results", "num_top"]
)
def pick_tokens(
    logits: tl.tensor,
    temperatures: tl.tensor,
    cutoffs: tl.tensor,
    rng_keys: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    block_max: tl.tensor,
    block_logmass: tl.tensor,
    kept_block_logmass: tl.tensor,
    results: tl.tensor,
    vocab_size: int,
    num_top: int,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """Sample a token for each row that is given none, and store the rows that `sample_logits` describes.

    The grid is `(rows,)`.
    """
    row = tl.program_id(0).to(tl.int64)
    num_blocks = tl.cdiv(vocab_size, VOCAB_BLOCK)
    logits += row * vocab_size
    results += row * (3 + 2 * num_top)
    temperature = tl.load(temperatures + row)
    cutoff = tl.load(cutoffs + row)
    maxima = _load_blocks(block_max + row * num_blocks, num_blocks, PADDED_BLOCKS)
    kept_logmass = _load_blocks(kept_block_logmass + row * num_blocks, num_blocks, PADDED_BLOCKS)
    log_total = _logsumexp(_load_blocks(block_logmass + row * num_blocks, num_blocks, PADDED_BLOCKS))
    log_kept = tl.where(cutoff == -_INF, log_total, _logsumexp(kept_logmass))

    token = tl.load(tokens + row).to(tl.int32)
    if token < 0:
        position = tl.load(positions + row).to(tl.uint64)
        state = _splitmix64(tl.load(rng_keys + row).to(tl.uint64) + position * _SPLITMIX_INCREMENT)
        block_noise = _gumbel_noise(state, tl.arange(0, PADDED_BLOCKS) + VOCAB_BLOCK)
        block = _argmax(tl.where(temperature == 0, maxima, kept_logmass + block_noise))
        offsets = tl.arange(0, VOCAB_BLOCK)
        values = _load_logits(logits, block * VOCAB_BLOCK + offsets, vocab_size, temperature)
        noise = tl.where(temperature == 0, 0.0, _gumbel_noise(state, offsets))
        token = block * VOCAB_BLOCK + _argmax(tl.where(values < cutoff, -_INF, values + noise))
        token = tl.minimum(token, vocab_size - 1)  # a row of NaN still gives a valid id

    tl.store(results, token.to(tl.float32))
    tl.store(results + 1, _load_logits(logits, token, vocab_size, temperature) - log_total)
    tl.store(results + 2, tl.where(log_kept > log_total, 0.0, log_kept - log_total))
    _store_top(logits, vocab_size, temperature, maxima, log_total, results + 3, num_top)


@triton.jit
def _store_top(
    logits: tl.tensor,
    vocab_size: int,
    temperature: tl.tensor,
    maxima: tl.tensor,
    log_total: tl.tensor,
    results: tl.tensor,
    num_top: int,
) -> None:
    """Store the likeliest ids and then their logprobs, reading one block for each. Ties go by id."""
    blocks = tl.arange(0, maxima.shape[0])
    # Here minus infinity marks a token that is already listed, so impossible tokens rank just above it.
    maxima = tl.where(blocks * VOCAB_BLOCK < vocab_size, tl.maximum(maxima, _LOWEST), -_INF)
    last_value = tl.full((), _INF, tl.float32)
    last_id = tl.full((), -1, tl.int32)
    rank = 0
    while rank < num_top:
        block = _argmax(maxima)
        ids = block * VOCAB_BLOCK + tl.arange(0, VOCAB_BLOCK)
        values = tl.maximum(_load_logits(logits, ids, vocab_size, temperature), _LOWEST)
        unlisted = (values < last_value) | ((values == last_value) & (ids > last_id))
        values = tl.where(unlisted & (ids < vocab_size), values, -_INF)
        last_value = tl.max(values)
        last_id = tl.minimum(block * VOCAB_BLOCK + _argmax(values), vocab_size - 1)
        maxima = tl.where(blocks == block, tl.max(tl.where(ids == last_id, -_INF, values)), maxima)
        logprob = last_value - log_total
        tl.store(results + rank, last_id.to(tl.float32))
        tl.store(results + num_top + rank, tl.where(logprob < _MIN_LOGPROB, _MIN_LOGPROB, logprob))
        rank += 1


@triton.jit
def _copy_candidates(
    logits: tl.tensor, vocab_size: int, temperature: tl.tensor, floor: tl.tensor, candidates: tl.tensor
) -> tl.tensor:
    """Copy the logits that reach `floor` to the start of `candidates`, in order, and count them."""
    count = 0
    start = 0
    while start < vocab_size:
        values = _load_logits(logits, start + tl.arange(0, _TILE), vocab_size, temperature)
        reaches = values >= floor
        tl.store(candidates + count + tl.cumsum(reaches.to(tl.int32), 0) - 1, values, reaches)
        count += tl.sum(reaches.to(tl.int32))
        start += _TILE
    return count


@triton.jit
def _bisect(
    values: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    target: tl.tensor,
    log_total: tl.tensor | None,
) -> tl.tensor:
    """Return the highest value such that those reaching it weigh at least `target`, or else `low`.

    Each bound moves to one of the values, so the search ends on one exactly.
    """
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((low < middle) & (middle < high), middle, high)
        weight, next_up, next_down = _weigh(values, count, pivot, log_total)
        low = tl.where(weight >= target, next_up, low)
        high = tl.where(weight >= target, high, next_down)
    return low


@triton.jit
def _weigh(
    values: tl.tensor, count: tl.tensor, pivot: tl.tensor, log_total: tl.tensor | None
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the weight of the values that reach `pivot`, the lowest of them, and the highest of the rest.

    A value weighs its probability or, if `log_total` is None, 1.
    """
    weights = tl.zeros((_TILE,), tl.float32)
    next_up = tl.full((_TILE,), _INF, tl.float32)
    next_down = tl.full((_TILE,), -_INF, tl.float32)
    start = 0
    while start < count:
        offsets = start + tl.arange(0, _TILE)
        tile = tl.load(values + offsets, offsets < count, other=-_INF)
        reaches = tile >= pivot
        if log_total is None:
            weights += reaches.to(tl.float32)
        else:
            weights += tl.where(reaches, tl.exp(tile - log_total), 0.0)
        next_up = tl.minimum(next_up, tl.where(reaches, tile, _INF))
        next_down = tl.maximum(next_down, tl.where(reaches, -_INF, tile))
        start += _TILE
    return tl.sum(weights), tl.min(next_up), tl.max(next_down)


@triton.jit
def _load_logits(logits: tl.tensor, ids: tl.tensor, vocab_size: int, temperature: tl.tensor) -> tl.tensor:
    """Load logits over the temperature, rounded as on a CPU. Past the vocabulary they are minus infinity."""
    values = tl.load(logits + ids, ids < vocab_size, other=-_INF)
    return tl.div_rn(values, tl.where(temperature == 0, 1.0, temperature))


@triton.jit
def _load_blocks(pointer: tl.tensor, num_blocks: tl.tensor, PADDED_BLOCKS: tl.constexpr) -> tl.tensor:
    blocks = tl.arange(0, PADDED_BLOCKS)
    return tl.load(pointer + blocks, blocks < num_blocks, other=-_INF)


@triton.jit
def _logsumexp(values: tl.tensor) -> tl.tensor:
    """Reduce a vector. The result is NaN if it holds a NaN or plus infinity, or nothing finite."""
    highest = tl.max(values)
    return highest + tl.log(tl.sum(tl.exp(values - highest)))


@triton.jit
def _argmax(values: tl.tensor) -> tl.tensor:
    return tl.argmax(values, 0, tie_break_left=True).to(tl.int32)


@triton.jit
def _gumbel_noise(state: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Make the Gumbel variates with these indices, in float64 as the host does."""
    bits = _splitmix64(state + (indices + 1).to(tl.uint64) * _SPLITMIX_INCREMENT)
    uniform = ((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52
    return (-tl.log(-tl.log(uniform))).to(tl.float32)


@triton.jit
def _splitmix64(state: tl.tensor) -> tl.tensor:
    """Apply the output function of the SplitMix64 generator."""
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    return state ^ state >> 31
