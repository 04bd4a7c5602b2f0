/* Linear layers on packed weights, RMS norm, and the two halves of a decoder layer that are made of them.
 * `layers.py` has the same structures. A static function shares its work among the threads that call it. */

#include "vectors.h"

enum { CACHED_FLOATS = 1 << 16 };
const int width = WIDTH;

typedef struct {
  const float *panels, *bias;
  i64 inputs, outputs, half, gated;
} Linear;

typedef struct {
  const float *weight;
  i64 size;
  double epsilon;
} Norm;

typedef struct {
  const Norm *norm, *mlp_norm, *query_norm, *key_norm;
  const Linear *qkv, *out, *gate_up, *down;
  i64 heads, key_heads, dim;
} Layer;

INLINE floats silu(floats x) {
  floats small = exponential((floats)((words)x | 0x80000000));
  words negative = (words)(x < 0);
  return (floats)(((words)(x * small) & negative) | ((words)x & ~negative)) / (1 + small);
}

INLINE void linear_tile(int rows, const Linear *w, const float *x, const float *panel, i64 column, float *y,
                        const float *plus, const char *ahead, i64 pace) {
  floats sums[ROWS][2] = {0};
  if (w->half) multiply(rows, sums, x, w->inputs, panel, LANES, w->inputs, 1, ahead, pace);
  else multiply(rows, sums, x, w->inputs, panel, WIDTH, w->inputs, 0, ahead, pace);
  if (w->bias) add(rows, sums, w->bias + column, 0);
  if (plus) add(rows, sums, plus + column, w->outputs);
  if (w->gated) EACH_ROW *(floats *)(y + (r * w->outputs + column) / 2) = silu(sums[r][0]) * sums[r][1];
  else put(rows, sums, y + column, w->outputs);
}

/* y = plus + x @ w, a block of x at a time so that it stays in the cache. `plus` may be null, or y. */
static void project(const Linear *w, const float *x, float *y, const float *plus, i64 count) {
  i64 inputs = w->inputs, panel_row = w->half ? LANES : WIDTH, fitting = CACHED_FLOATS / inputs + 4 * ROWS;
  i64 all_tiles = (count + ROWS - 1) / ROWS, blocks = (count + fitting - 1) / fitting;
  for (i64 block = 0; block < blocks; block++) {
    i64 first = block * all_tiles / blocks, tiles = (block + 1) * all_tiles / blocks - first;
    i64 pace = (4 * panel_row + tiles - 1) / tiles;
#pragma omp for schedule(guided, 2) nowait
    for (i64 column = 0; column < w->outputs; column += WIDTH) {
      const float *panel = w->panels + column / WIDTH * inputs * panel_row;
      for (i64 tile = 0; tile < tiles; tile++) {
        i64 row = (first + tile) * count / all_tiles, rows = (first + tile + 1) * count / all_tiles - row;
        i64 at = row * w->outputs >> w->gated;
        const char *ahead = (const char *)(panel + inputs * panel_row) + tile * inputs * pace;
        WITH_ROWS(rows, linear_tile, w, x + row * inputs, panel, column, y + at, plus ? plus + at : 0, ahead,
                  pace)
      }
    }
  }
#pragma omp barrier
}

INLINE void normalise_row(const Norm *n, const float *x, float *y) {
  floats sums = {0};
  for (i64 i = 0; i < n->size; i += LANES) sums += *(floats *)(x + i) * *(floats *)(x + i);
  float scale = 1 / sqrtf(sum_of(sums) / n->size + n->epsilon);
  for (i64 i = 0; i < n->size; i += LANES)
    *(floats *)(y + i) = *(floats *)(x + i) * scale * *(floats *)(n->weight + i);
}

static void normalise(const Norm *n, const float *x, float *y, i64 count) {
#pragma omp for
  for (i64 row = 0; row < count; row++) normalise_row(n, x + row * n->size, y + row * n->size);
}

/* The rotary embedding of one token's heads, which turns the first half of each against the second. */
INLINE void rotate(const Norm *n, float *x, float *y, i64 heads, i64 dim, const float *cos, const float *sin) {
  for (; heads--; x += dim, y += dim) {
    if (n) normalise_row(n, x, x);
    for (i64 i = 0, j = dim / 2; j < dim; i += LANES, j += LANES) {
      floats first = *(floats *)(x + i), second = *(floats *)(x + j);
      *(floats *)(y + i) = first * *(floats *)(cos + i) - second * *(floats *)(sin + i);
      *(floats *)(y + j) = second * *(floats *)(cos + j) + first * *(floats *)(sin + j);
    }
  }
}

void linear(const Linear *w, const float *x, float *y, i64 count) {
#pragma omp parallel
  project(w, x, y, 0, count);
}

void rms_norm(const Norm *n, const float *x, float *y, i64 count) {
#pragma omp parallel if (count > 16)
  normalise(n, x, y, count);
}

void logsumexp(const float *x, float *y, i64 count, i64 size) {
#pragma omp parallel for
  for (i64 row = 0; row < count; row++) {
    float top = largest(x + row * size, size);
    floats sums = {0};
    for (i64 i = 0; i < size; i += LANES) sums += exponential(*(floats *)(x + row * size + i) - top);
    y[row] = top + logf(sum_of(sums));
  }
}

void before_attention(const Layer *l, const float *x, const float *cos, const float *sin, float *query,
                      float *key, float *value, float *normed, float *wide, i64 count) {
  i64 dim = l->dim, queries = l->heads * dim, keys = l->key_heads * dim;
#pragma omp parallel
  {
    normalise(l->norm, x, normed, count);
    project(l->qkv, normed, wide, 0, count);
#pragma omp for nowait
    for (i64 t = 0; t < count; t++) {
      float *qkv = wide + t * l->qkv->outputs;
      rotate(l->query_norm, qkv, query + t * queries, l->heads, dim, cos + t * dim, sin + t * dim);
      rotate(l->key_norm, qkv + queries, key + t * keys, l->key_heads, dim, cos + t * dim, sin + t * dim);
      memcpy(value + t * keys, qkv + queries + keys, 4 * keys);
    }
  }
}

void after_attention(const Layer *l, const float *x, const float *attended, float *y, float *normed,
                     float *wide, i64 count) {
#pragma omp parallel
  {
    project(l->out, attended, y, x, count);
    normalise(l->mlp_norm, y, normed, count);
    project(l->gate_up, normed, wide, 0, count);
    project(l->down, wide, y, y, count);
  }
}
