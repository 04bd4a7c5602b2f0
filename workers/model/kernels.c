/* Float32 kernels for the CPU: a linear layer on packed weights, attention on pages in place, and RMS norm.
 * `cpu.py` compiles this file for the machine at hand and describes the layouts.
 * The first two are one inner loop, `multiply`, which keeps up to ROWS x WIDTH sums in registers. */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Left alone, GCC loads all rows' factors first and runs out of AVX's 16 registers, which costs a third. */
#if defined(__AVX__) && !defined(LANES)
#define FINISH_ROW(pair) __asm__ volatile("" : "+v"(pair[0]), "+v"(pair[1]))
#else
#define FINISH_ROW(pair)
#endif

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

enum { WIDTH = 2 * LANES, ROWS = 6, CACHED_FLOATS = 1 << 16 };
const int width = WIDTH, tile_rows = ROWS;

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int64_t i64;

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define EACH_ROW _Pragma("GCC unroll 6") for (int r = 0; r < rows; r++)
/* A constant row count lets the compiler keep the sums in registers. */
#define WITH_ROWS(rows, function, ...)             \
  switch (rows) {                                  \
    case 1: function(1, __VA_ARGS__); break;       \
    case 2: function(2, __VA_ARGS__); break;       \
    case 3: function(3, __VA_ARGS__); break;       \
    case 4: function(4, __VA_ARGS__); break;       \
    case 5: function(5, __VA_ARGS__); break;       \
    default: function(ROWS, __VA_ARGS__);          \
  }

/* sums += a[rows, depth] @ b[depth, WIDTH]. With `half`, a word of b holds two bfloat16 values.
 * Meanwhile it asks for the memory from `ahead` on, `pace` bytes a step. */
INLINE void multiply(int rows, floats sums[ROWS][2], const float *a, i64 a_row, const float *b, i64 b_row,
                     i64 depth, int half, const char *ahead, i64 pace) {
#pragma GCC unroll 2
  for (i64 k = 0; k < depth; k++, b += b_row) {
    if (ahead) __builtin_prefetch(ahead + k * pace, 0, 2);
    floats left = half ? (floats)(*(words *)b << 16) : *(floats *)b;
    floats right = half ? (floats)(*(words *)b & 0xffff0000) : *(floats *)(b + LANES);
    EACH_ROW {
      sums[r][0] += a[r * a_row + k] * left;
      sums[r][1] += a[r * a_row + k] * right;
      FINISH_ROW(sums[r]);
    }
  }
}

INLINE void put(int rows, floats sums[ROWS][2], float *out, i64 out_row) {
  EACH_ROW {
    *(floats *)(out + r * out_row) = sums[r][0];
    *(floats *)(out + r * out_row + LANES) = sums[r][1];
  }
}

INLINE void linear_tile(int rows, const float *x, const float *panel, float *y, i64 inputs, i64 outputs,
                        int half, const char *ahead, i64 pace) {
  floats sums[ROWS][2] = {0};
  if (half) multiply(rows, sums, x, inputs, panel, LANES, inputs, 1, ahead, pace);
  else multiply(rows, sums, x, inputs, panel, WIDTH, inputs, 0, ahead, pace);
  put(rows, sums, y, outputs);
}

/* y[count, outputs] = x[count, inputs] @ weight, a block of x at a time so that it stays in the cache. */
void linear(const float *x, const float *panels, float *y, i64 count, i64 inputs, i64 outputs, i64 half) {
  i64 panel_row = half ? LANES : WIDTH, fitting = CACHED_FLOATS / inputs + 4 * ROWS;
  i64 all_tiles = (count + ROWS - 1) / ROWS, blocks = (count + fitting - 1) / fitting;
#pragma omp parallel
  for (i64 block = 0; block < blocks; block++) {
    i64 first = block * all_tiles / blocks, tiles = (block + 1) * all_tiles / blocks - first;
    i64 pace = (4 * panel_row + tiles - 1) / tiles;
#pragma omp for schedule(guided, 2) nowait
    for (i64 column = 0; column < outputs / WIDTH; column++) {
      const float *panel = panels + column * inputs * panel_row;
      for (i64 tile = 0; tile < tiles; tile++) {
        i64 row = (first + tile) * count / all_tiles, rows = (first + tile + 1) * count / all_tiles - row;
        const char *ahead = (const char *)(panel + inputs * panel_row) + tile * inputs * pace;
        WITH_ROWS(rows, linear_tile, x + row * inputs, panel, y + row * outputs + column * WIDTH, inputs,
                  outputs, half, ahead, pace)
      }
    }
  }
}

void rms_norm(const float *x, const float *weight, float *y, i64 count, i64 size, double epsilon) {
#pragma omp parallel for if (count > 16)
  for (i64 row = 0; row < count; row++) {
    const float *in = x + row * size;
    float sum = 0;
    floats sums = {0};
    for (i64 i = 0; i < size; i += LANES) sums += *(floats *)(in + i) * *(floats *)(in + i);
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    float scale = 1 / sqrtf(sum / size + epsilon);
    for (i64 i = 0; i < size; i += LANES)
      *(floats *)(y + row * size + i) = *(floats *)(in + i) * scale * *(floats *)(weight + i);
  }
}

void write_pages(const float *key, const float *value, float *keys, float *values, const i64 *slots,
                 i64 tokens, i64 heads, i64 dim) {
#pragma omp parallel for if (tokens > 16)
  for (i64 row = 0; row < tokens * heads; row++) {
    i64 slot = slots[row / heads], page = (slot / WIDTH * heads + row % heads) * WIDTH * dim;
    for (i64 d = 0; d < dim; d++) keys[page + d * WIDTH + slot % WIDTH] = key[row * dim + d];
    memcpy(values + page + slot % WIDTH * dim, value + row * dim, 4 * dim);
  }
}

/* e^x for x <= 0, as 2^n times a Taylor series. It is 0 below -87, and NaN stays NaN. */
INLINE floats exponential(floats x) {
  floats shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
  floats t = x - n * 0.693359375f + n * 2.12194440e-4f;
  floats series =
      1 + t * (1 + t * (1 / 2.f + t * (1 / 6.f + t * (1 / 24.f + t * (1 / 120.f + t * (1 / 720.f))))));
  return (floats)((words)(series * (floats)(((words)shifted + 127) << 23)) & ~(words)(x < -87.f));
}

/* Turns scores[from..to) into weights that are 0 elsewhere in [first, last). Returns their sum. */
static float weigh(float *scores, i64 first, i64 from, i64 to, i64 last) {
  float top = -INFINITY, total = 0;
  floats tops = top + (floats){0}, totals = {0};
  for (i64 i = first; i < from; i++) scores[i] = -INFINITY;
  for (i64 i = to; i < last; i++) scores[i] = -INFINITY;
  for (i64 i = first; i < last; i += LANES) {
    words higher = (words)(*(floats *)(scores + i) > tops);
    tops = (floats)((*(words *)(scores + i) & higher) | ((words)tops & ~higher));
  }
  for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
  for (i64 i = first; i < last; i += LANES)
    totals += *(floats *)(scores + i) = exponential(*(floats *)(scores + i) - top);
  for (int lane = 0; lane < LANES; lane++) total += totals[lane];
  return total;
}

typedef struct {
  const float *query, *keys, *values;
  float *out;
  const i64 *positions;
  i64 heads, group, dim, window, longest;
  float scale;
} Step;

/* A row is one query head of one token; `group` of them share the key head `head`. */
INLINE void attend_tile(int rows, const Step *s, i64 head, i64 row, const i64 *pages, float *scores) {
  i64 dim = s->dim, offsets[ROWS], ends[ROWS], stride = s->heads * WIDTH * dim;
  float query[ROWS * dim], totals[ROWS];
  const float *keys = s->keys + head * WIDTH * dim, *values = s->values + head * WIDTH * dim;
  EACH_ROW {
    i64 token = (row + r) / s->group;
    offsets[r] = ((token * s->heads + head) * s->group + (row + r) % s->group) * dim;
    ends[r] = s->positions[token] + 1;
    for (i64 d = 0; d < dim; d++) query[r * dim + d] = s->query[offsets[r] + d] * s->scale;
  }
  i64 first = (ends[0] - MIN(ends[0], s->window)) / WIDTH * WIDTH, end = ends[rows - 1], at;
  for (at = first; at < end; at += WIDTH) {
    floats sums[ROWS][2] = {0};
    i64 page = pages[at / WIDTH] * stride;
    multiply(rows, sums, query, dim, keys + page, WIDTH, dim, 0, (const char *)(values + page), 4 * WIDTH);
    put(rows, sums, scores + at, s->longest);
  }
  EACH_ROW totals[r] = weigh(scores + r * s->longest, first, ends[r] - MIN(ends[r], s->window), ends[r], at);
  for (i64 d = 0; d < dim; d += WIDTH) {
    floats sums[ROWS][2] = {0};
    for (at = first; at < end; at += WIDTH)
      multiply(rows, sums, scores + at, s->longest, values + pages[at / WIDTH] * stride + d, dim,
               MIN(WIDTH, end - at), 0, 0, 0);
    EACH_ROW {
      *(floats *)(s->out + offsets[r] + d) = sums[r][0] / totals[r];
      *(floats *)(s->out + offsets[r] + d + LANES) = sums[r][1] / totals[r];
    }
  }
}

/* A tile is (first row, rows, where its sequence's pages begin in `table`). Returns 1 if memory ran out. */
int attend(const float *query, const float *keys, const float *values, float *out, const i64 *positions,
           const i64 *table, const i64 *tiles, i64 count, i64 heads, i64 group, i64 dim, i64 window,
           i64 longest, double scale) {
  Step step = {query, keys, values, out, positions, heads, group, dim, window, longest, scale};
  int failed = 0;
#pragma omp parallel reduction(| : failed)
  {
    float *scores = malloc(4 * ROWS * longest);
    failed = !scores;
#pragma omp for schedule(dynamic, count > 16 ? 8 : 1)
    for (i64 item = 0; item < heads * count; item++) {
      const i64 *tile = tiles + item % count * 3;
      if (scores) WITH_ROWS(tile[1], attend_tile, &step, item / count, tile[0], table + tile[2], scores)
    }
    free(scores);
  }
  return failed;
}
