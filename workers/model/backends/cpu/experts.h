/* What `experts.c` offers to `layers.c`. `layers.py` has the same structure. */

#pragma once

#include "matmul.h"

/* Gated MLPs of one shape. Their matrices are stacked, and in `gate_up` each expert's gate comes first. */
typedef struct {
  const Panels *gate_up, *down;
  i64 num_experts, gelu;
} Experts;

/* Allocates floats for vectors, or returns null. */
INLINE float *allocate(i64 count) { return aligned_alloc(4 * LANES, 4 * LANES * (count / LANES + 1)); }

/* Chooses one token's `top_k` experts, and weights them by the softmax of its logits, which it overwrites.
 * The logits have room for whole vectors. With `normalise`, the weights sum to 1. */
void route(float *logits, i64 num_experts, i64 top_k, int normalise, i64 *chosen, float *weights);

/* y = residual + the weighted sum of each token's chosen experts. `residual` may be null, or y.
 * x is a linear layer's input. `chosen` and `weights` are [tokens, top_k]. Returns 1 if memory ran out. */
int run_experts(const Experts *experts, const float *x, const i64 *chosen, const float *weights, float *y,
                const float *residual, i64 num_tokens, i64 top_k, i64 num_threads);
