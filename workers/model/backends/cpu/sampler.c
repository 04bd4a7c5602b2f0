/* The Gumbel-max sampling of `plain_sampler.py`, with the same noise, in one pass over the logits. */

#include "vectors.h"

enum { VOCAB_BLOCK = 256 };
static const uint64_t SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15;

static uint64_t splitmix64(uint64_t state) {
  state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
  state = (state ^ state >> 27) * 0x94D049BB133111EB;
  return state ^ state >> 31;
}

/* The index of the first largest value. With `noisy`, they get the Gumbel variates that follow `state`. */
static i64 argmax(const float *x, i64 count, int noisy, uint64_t state) {
  i64 best = 0;
  float max = -INFINITY;
  for (i64 i = 0; i < count; i++) {
    float value = x[i];
    if (noisy) value += (float)-log(-log(((splitmix64(state += SPLITMIX_INCREMENT) >> 12) + 0.5) * 0x1p-52));
    if (value > max) max = value, best = i;
  }
  return best;
}

/* The logsumexp of whole vectors of values. It leaves the largest in `max`. */
static float logsumexp(const float *x, i64 count, float *max) {
  float largest = *max = max_of(x, count);
  floats sums = {0};
  for (i64 i = 0; i < count; i += LANES) sums += exponential(load(x, i, 0) - largest);
  return largest + logf(sum_of(sums));
}

/* Divides a block of logits by the temperature in place, and returns its logsumexp. The last may be short. */
static float block_logmass(float *logits, i64 count, float temperature, float *max) {
  if (count == VOCAB_BLOCK) {
    for (i64 i = 0; temperature != 1 && i < count; i += LANES) store(logits, i, 0, load(logits, i, 0) / temperature);
    return logsumexp(logits, count, max);
  }
  float padded[VOCAB_BLOCK];
  for (i64 i = 0; i < VOCAB_BLOCK; i++) padded[i] = i < count ? logits[i] /= temperature : -INFINITY;
  return logsumexp(padded, VOCAB_BLOCK, max);
}

/* Divides each row of logits by its temperature, and samples its token unless one is given.
 * A row of `out` is the token, its logprob, and the logsumexp of the divided logits. */
void sample_tokens(float *all_logits, const float *temperatures, const uint64_t *rng_keys,
                   const i64 *positions, const i64 *tokens, float (*out)[3], i64 num_rows, i64 vocab_size) {
  i64 num_blocks = (vocab_size + VOCAB_BLOCK - 1) / VOCAB_BLOCK;
  i64 padded_blocks = (num_blocks + LANES - 1) / LANES * LANES;
#pragma omp parallel for if (num_rows > 1)
  for (i64 row = 0; row < num_rows; row++) {
    float *logits = all_logits + row * vocab_size;
    int noisy = temperatures[row] != 0;
    float masses[padded_blocks], maxima[num_blocks], max;
    for (i64 block = 0, at = 0; block < num_blocks; block++, at += VOCAB_BLOCK)
      masses[block] = block_logmass(logits + at, MIN(VOCAB_BLOCK, vocab_size - at), noisy ? temperatures[row] : 1,
                                    maxima + block);
    for (i64 block = num_blocks; block < padded_blocks; block++) masses[block] = -INFINITY;
    float log_total = logsumexp(masses, padded_blocks, &max);

    i64 token = tokens[row];
    if (token < 0) {
      uint64_t state = splitmix64(rng_keys[row] + positions[row] * SPLITMIX_INCREMENT);
      uint64_t block_state = state + VOCAB_BLOCK * SPLITMIX_INCREMENT;
      token = VOCAB_BLOCK * argmax(noisy ? masses : maxima, num_blocks, noisy, block_state);
      token += argmax(logits + token, MIN(VOCAB_BLOCK, vocab_size - token), noisy, state);
    }
    out[row][0] = token, out[row][1] = logits[token] - log_total, out[row][2] = log_total;
  }
}
