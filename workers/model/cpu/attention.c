/* Attention on pages in place. `attention.py` describes their layout. */

#include "attention.h"

static void write_pages(const Plan *p, const Cache *c, const float *key, const float *value) {
  i64 heads = c->heads, dim = c->dim;
#pragma omp parallel for num_threads(p->threads) if (p->tokens > 16)
  for (i64 row = 0; row < p->tokens * heads; row++) {
    i64 at = p->positions[row / heads], slot = at % WIDTH;
    i64 page = (p->table[p->starts[row / heads] + at / WIDTH] * heads + row % heads) * WIDTH * dim;
    for (i64 d = 0; d < dim; d++) c->keys[page + d * WIDTH + slot] = key[row * dim + d];
    memcpy(c->values + page + slot * dim, value + row * dim, 4 * dim);
  }
}

static void copy_pages(const Plan *p, const Cache *c) {
  i64 dim = c->dim;
  for (const i64 *copy = p->copies; copy < p->copies + 3 * p->copy_count; copy += 3)
    for (i64 head = 0; head < c->heads; head++) {
      i64 from = (copy[0] * c->heads + head) * WIDTH * dim, to = (copy[1] * c->heads + head) * WIDTH * dim;
      for (i64 d = 0; d < dim; d++) memmove(c->keys + to + d * WIDTH, c->keys + from + d * WIDTH, 4 * copy[2]);
      memmove(c->values + to, c->values + from, 4 * copy[2] * dim);
    }
}

/* Turns scores[from..to) into weights that are 0 elsewhere in [first, last). Returns their sum. */
static float weigh(float *scores, i64 first, i64 from, i64 to, i64 last) {
  for (i64 i = first; i < from; i++) scores[i] = -INFINITY;
  for (i64 i = to; i < last; i++) scores[i] = -INFINITY;
  float top = largest(scores + first, last - first);
  floats sums = {0};
  for (i64 i = first; i < last; i += LANES)
    sums += *(floats *)(scores + i) = exponential(*(floats *)(scores + i) - top);
  return sum_of(sums);
}

/* A band's rows for one key head: each token has `group` of them, one for each of its query heads. */
typedef struct {
  const float *keys, *values;
  float *query, *scores, *sums;
  i64 dim, page_stride, score_stride;
} Band;

INLINE void score_tile(int rows, const Band *b, i64 row, i64 at, const float *keys, const char *ahead) {
  floats sums[ROWS][2] = {0};
  multiply(rows, sums, b->query + row * b->dim, b->dim, keys, WIDTH, b->dim, 0, ahead, 4 * WIDTH);
  put(rows, sums, b->scores + row * b->score_stride + at, b->score_stride);
}

INLINE void mix_tile(int rows, const Band *b, i64 row, i64 at, const float *values, const char *ahead, i64 depth) {
  const float *weights = b->scores + row * b->score_stride + at;
  for (i64 d = 0; d < b->dim; d += WIDTH) {
    floats sums[ROWS][2] = {0};
    multiply(rows, sums, weights, b->score_stride, values + d, b->dim, depth, 0, ahead + 4 * WIDTH * d, 4 * WIDTH);
    add(rows, sums, b->sums + row * b->dim + d, b->dim);
    put(rows, sums, b->sums + row * b->dim + d, b->dim);
  }
}

/* Takes rows over the positions [from, to): to score the keys or, if `mixing`, to add up the values. */
static void sweep(const Band *b, int mixing, i64 first_row, i64 last_row, const i64 *pages, i64 from, i64 to) {
  const float *store = mixing ? b->values : b->keys;
  for (i64 at = from; at < to; at += WIDTH) {
    const float *page = store + pages[at / WIDTH] * b->page_stride;
    const float *next = at + WIDTH < to ? store + pages[at / WIDTH + 1] * b->page_stride
                                        : b->values + pages[from / WIDTH] * b->page_stride;
    for (i64 row = first_row; row < last_row; row += ROWS) {
      if (mixing) WITH_ROWS(last_row - row, mix_tile, b, row, at, page, (const char *)next, MIN(WIDTH, to - at))
      else WITH_ROWS(last_row - row, score_tile, b, row, at, page, (const char *)next)
    }
  }
}

int attend(const Plan *p, const Cache *c, const float *query, const float *key, const float *value, float *out) {
  const i64 *starts = p->starts, *table = p->table;
  i64 heads = c->heads, group = c->group, dim = c->dim, window = c->window ? c->window : p->longest;
  i64 count = p->band_count, most_rows = p->most_tokens * group, stride = p->longest + WIDTH, size = group * dim;
  int failed = 0;
  write_pages(p, c, key, value);
  copy_pages(p, c);
#pragma omp parallel num_threads(p->threads) reduction(| : failed)
  {
    float *scratch = aligned_alloc(4 * WIDTH, 4 * most_rows * (2 * dim + stride)), totals[most_rows];
    failed = !scratch;
#pragma omp for schedule(dynamic) nowait
    for (i64 item = 0; item < heads * count; item++) {
      if (failed) continue;
      const i64 head = item / count, *band = p->bands + item % count * 3;
      i64 first = band[0], tokens = band[1], shared = band[2], rows = tokens * group, from = p->longest;
      Band b = {c->keys + head * WIDTH * dim, c->values + head * WIDTH * dim, scratch,
                scratch + 2 * most_rows * dim, scratch + most_rows * dim, dim, heads * WIDTH * dim, stride};
      const i64 *at = p->positions + first;

      memset(b.sums, 0, 4 * rows * dim);
      for (i64 t = 0; t < tokens; t++) {
        from = MIN(from, MAX(0, at[t] + 1 - window) / WIDTH * WIDTH);
        for (i64 i = 0; i < size; i += LANES)
          *(floats *)(b.query + t * size + i) = *(floats *)(query + ((first + t) * heads + head) * size + i) * (float)c->scale;
      }
      for (int mixing = 0; mixing < 2; mixing++) {
        for (i64 row = 0; mixing && row < rows; row++) {
          i64 end = at[row / group] + 1, last = (MAX(end, shared) + WIDTH - 1) / WIDTH * WIDTH;
          totals[row] = weigh(b.scores + row * stride, from, end - window, end, last);
        }
        sweep(&b, mixing, 0, rows, table + starts[first], from, shared);
        for (i64 t = 0; t < tokens; t++)
          sweep(&b, mixing, t * group, (t + 1) * group, table + starts[first + t], MAX(from, shared), at[t] + 1);
      }
      for (i64 t = 0; t < tokens; t++)
        for (i64 i = 0; i < size; i += LANES)
          *(floats *)(out + ((first + t) * heads + head) * size + i) = *(floats *)(b.sums + t * size + i) / totals[t * group + i / dim];
    }
    free(scratch);
  }
  return failed;
}
