/* What `matmul.c` offers to the other kernels. `packed_weight.py` and `layers.py` have the same structures. */

#pragma once

#include "vectors.h"

typedef struct {
  const float *words;
  i64 in_features, out_features, format;
} Panels;

/* weight(x) + lora_b(lora_a(x)) + bias. The bias may be null, and so may the adapter. */
typedef struct {
  const Panels *weight;
  const float *bias;
  const Panels *lora_a, *lora_b;
} Linear;

/* y = residual + act(gate(x)) * linear(x). `gate` and `residual` may be null, and `residual` may be y.
 * act is SiLU or, with `gelu`, GELU in its tanh form.
 * x is the operand a of the weights' format, and its rows lie `x_stride` values apart.
 * `low` has room for lora_a(x) of the linear layer and of the gate. */
typedef struct {
  const Linear *linear, *gate;
  const float *x, *residual;
  void *y;
  float *low;
  i64 x_stride, y_bf16, gelu;
} Product;

/* x * sigmoid(z), from e^-|z|, which cannot overflow. */
INLINE floats times_sigmoid(floats x, floats z) {
  floats small = exponential((floats)((words)z | 0x80000000));
  words negative = (words)(z < 0);
  return (floats)(((words)(x * small) & negative) | ((words)x & ~negative)) / (1 + small);
}

/* Computes a product, shared among the threads that call it. It ends without a barrier. */
void matmul(const Product *p, i64 num_tokens);

/* `matmul` for y = residual + linear(x), in float32. */
void project(const Linear *linear, const float *x, float *y, const float *residual, float *low, i64 num_tokens);

/* Computes some panels of a product without adapters, on the calling thread alone. The bits are `matmul`'s. */
void matmul_alone(const Product *p, i64 num_tokens, i64 first_panel, i64 end_panel);
