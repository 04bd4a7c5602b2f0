/* Linear layers on packed weights, RMS norm, and the decoder layers that are made of them.
 * `layers.py` and `stack.py` have the same structures. A static function shares its work among the threads that
 * call it. */

#include <omp.h>

#include "attention.h"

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
} Layer;

INLINE floats silu(floats x) {
  floats small = exponential((floats)((words)x | 0x80000000));
  words negative = (words)(x < 0);
  return (floats)(((words)(x * small) & negative) | ((words)x & ~negative)) / (1 + small);
}

/* Rows of sums lie `y_row` apart among the outputs, and `bias_row` apart in the bias. */
INLINE void finish(int rows, floats sums[ROWS][2], const Linear *w, i64 column, float *y, const float *plus,
                   i64 y_row, i64 bias_row) {
  if (w->bias) add(rows, sums, w->bias + column, bias_row);
  if (plus) add(rows, sums, plus + column, y_row);
  if (w->gated) EACH_ROW *(floats *)(y + (r * y_row + column) / 2) = silu(sums[r][0]) * sums[r][1];
  else put(rows, sums, y + column, y_row);
}

/* Several tokens against one panel. */
INLINE void linear_tile(int rows, const Linear *w, const float *x, const float *panel, i64 column, float *y,
                        const float *plus, const char *ahead, i64 pace) {
  floats sums[ROWS][2] = {0};
  if (w->half) multiply(rows, sums, x, w->inputs, panel, LANES, w->inputs, 1, ahead, pace);
  else multiply(rows, sums, x, w->inputs, panel, WIDTH, w->inputs, 0, ahead, pace);
  finish(rows, sums, w, column, y, plus, w->outputs, 0);
}

/* One token against several panels. */
INLINE void panels_tile(int rows, const Linear *w, const float *x, i64 column, float *y, const float *plus) {
  floats sums[ROWS][2] = {0};
  if (w->half) multiply_panels(rows, sums, x, w->panels + column * w->inputs / 2, LANES, w->inputs, 1);
  else multiply_panels(rows, sums, x, w->panels + column * w->inputs, WIDTH, w->inputs, 0);
  finish(rows, sums, w, column, y, plus, WIDTH, WIDTH);
}

/* A lone token waits for memory, which serves a core faster from several places at once than from one. */
static void project_one(const Linear *w, const float *x, float *y, const float *plus) {
  i64 panels = w->outputs / WIDTH, streams = MAX(1, MIN(ROWS, panels / omp_get_num_threads()));
#pragma omp for schedule(guided)
  for (i64 panel = 0; panel < panels; panel += streams)
    WITH_ROWS(MIN(streams, panels - panel), panels_tile, w, x, panel * WIDTH, y, plus)
}

/* y = plus + x @ w, a block of x at a time so that it stays in the cache. `plus` may be null, or y. */
static void project(const Linear *w, const float *x, float *y, const float *plus, i64 count) {
  if (count == 1) {
    project_one(w, x, y, plus);
    return;
  }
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

/* What a layer's parts hand to each other. Each has a row for each token. */
typedef struct {
  float *query, *key, *value, *attended, *normed, *wide;
} Scratch;

static void before_attention(const Layer *l, const Cache *c, const Plan *p, const Scratch *s, const float *x,
                             const float *cos, const float *sin) {
  i64 dim = c->dim, keys = c->heads * dim, queries = c->group * keys;
  normalise(l->norm, x, s->normed, p->tokens);
  project(l->qkv, s->normed, s->wide, 0, p->tokens);
#pragma omp for nowait
  for (i64 t = 0; t < p->tokens; t++) {
    float *qkv = s->wide + t * l->qkv->outputs;
    i64 at = p->positions[t] * dim;
    rotate(l->query_norm, qkv, s->query + t * queries, c->group * c->heads, dim, cos + at, sin + at);
    rotate(l->key_norm, qkv + queries, s->key + t * keys, c->heads, dim, cos + at, sin + at);
    memcpy(s->value + t * keys, qkv + queries + keys, 4 * keys);
  }
}

static void after_attention(const Layer *l, const Scratch *s, const float *x, float *y, i64 count) {
  project(l->out, s->attended, y, x, count);
  normalise(l->mlp_norm, y, s->normed, count);
  project(l->gate_up, s->normed, s->wide, 0, count);
  project(l->down, s->wide, y, y, count);
}

/* The layers have one shape, and the rotary angles a row for each position. Returns 1 if memory ran out. */
int run_layers(const Layer *l, const Cache *c, const Plan *p, const float *x, const float *cos, const float *sin,
               float *y, i64 depth) {
  i64 count = p->tokens, keys = count * c->heads * c->dim, queries = c->group * keys;
  i64 normed = count * l->norm->size, wide = count * MAX(l->qkv->outputs, l->gate_up->outputs / 2);
  float *all = aligned_alloc(4 * LANES, 4 * (2 * queries + 2 * keys + normed + wide));
  if (!all) return 1;
  float *key = all + 2 * queries, *rest = key + 2 * keys;
  Scratch s = {all, key, key + keys, all + queries, rest, rest + normed};
  for (; depth; depth--, l++, c++, x = y) {
#pragma omp parallel num_threads(p->threads)
    before_attention(l, c, p, &s, x, cos, sin);
    if (attend(p, c, s.query, s.key, s.value, s.attended)) break;
#pragma omp parallel num_threads(p->threads)
    after_attention(l, &s, x, y, count);
  }
  free(all);
  return depth > 0;
}
