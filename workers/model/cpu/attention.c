/* Attention on pages in place. `attention.py` describes their layout. */

#include "vectors.h"

void write_pages(const float *key, const float *value, float *keys, float *values, const i64 *slots,
                 i64 tokens, i64 heads, i64 dim) {
#pragma omp parallel for if (tokens > 16)
  for (i64 row = 0; row < tokens * heads; row++) {
    i64 slot = slots[row / heads], page = (slot / WIDTH * heads + row % heads) * WIDTH * dim;
    for (i64 d = 0; d < dim; d++) keys[page + d * WIDTH + slot % WIDTH] = key[row * dim + d];
    memcpy(values + page + slot % WIDTH * dim, value + row * dim, 4 * dim);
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

/* A band is (first token, tokens, how many positions they share). `starts` says where each token's pages
 * begin in `table`. Returns 1 if memory ran out. */
int attend(const float *query, const float *keys, const float *values, float *out, const i64 *positions,
           const i64 *starts, const i64 *table, const i64 *bands, i64 count, i64 most_tokens, i64 heads,
           i64 group, i64 dim, i64 window, i64 longest, double scale) {
  i64 most_rows = most_tokens * group, stride = longest + WIDTH, size = group * dim;
  int failed = 0;
#pragma omp parallel reduction(| : failed)
  {
    float *scratch = aligned_alloc(4 * WIDTH, 4 * most_rows * (2 * dim + stride)), totals[most_rows];
    failed = !scratch;
#pragma omp for schedule(dynamic) nowait
    for (i64 item = 0; item < heads * count; item++) {
      if (failed) continue;
      i64 head = item / count, *band = (i64 *)bands + item % count * 3;
      i64 first = band[0], tokens = band[1], shared = band[2], rows = tokens * group, from = longest;
      Band b = {keys + head * WIDTH * dim, values + head * WIDTH * dim, scratch, scratch + 2 * most_rows * dim,
                scratch + most_rows * dim, dim, heads * WIDTH * dim, stride};
      const i64 *at = positions + first;

      memset(b.sums, 0, 4 * rows * dim);
      for (i64 t = 0; t < tokens; t++) {
        from = MIN(from, MAX(0, at[t] + 1 - window) / WIDTH * WIDTH);
        for (i64 i = 0; i < size; i += LANES)
          *(floats *)(b.query + t * size + i) = *(floats *)(query + ((first + t) * heads + head) * size + i) * (float)scale;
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
