/* What `attention.c` offers to `layers.c`. `attention.py` has the same structures, and describes them. */

#include "vectors.h"

typedef struct {
  const i64 *positions, *starts, *table, *bands, *copies;
  i64 tokens, band_count, copy_count, most_tokens, longest, threads;
} Plan;

typedef struct {
  float *keys, *values;
  i64 heads, group, dim, window;
  double scale;
} Cache;

/* Stores the step's keys and values, and attends. Returns 1 if memory ran out. */
int attend(const Plan *plan, const Cache *cache, const float *query, const float *key, const float *value,
           float *out);
