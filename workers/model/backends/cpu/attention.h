/* What `attention.c` offers to `layers.c`. `attention.py` has the same structures, and describes them. */

#pragma once

#include "vectors.h"

typedef struct {
  i64 source, target, num_slots;
} BlockCopy;

typedef struct {
  const i64 *positions, *table_offsets, *block_tables;
  const BlockCopy *copies;
  const i64 *last_keys, *rotary_rows;
  i64 num_tokens, num_copies, max_seq_len, num_threads;
} BatchMetadata;

typedef struct {
  float *keys, *values;
  i64 num_kv_heads, queries_per_kv, head_size, window, format;
  double scale, softcap;
} PagedLayer;

/* Stores the step's keys and values, and attends. `out` is bfloat16 if the format is DOT, and else float32.
 * Returns 1 if memory ran out. */
int attend(const BatchMetadata *batch, const PagedLayer *layer, const float *query, const float *key,
           const float *value, void *out);
