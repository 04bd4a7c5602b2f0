/* What the float32 kernels share. Their inner loop, `multiply`, keeps up to ROWS x WIDTH sums in registers. */

#include <float.h>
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

enum { WIDTH = 2 * LANES, ROWS = 6 };

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int64_t i64;

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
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

/* The halves of WIDTH values at b. With `half`, a word of b holds two bfloat16 values. */
INLINE floats left_of(const float *b, int half) { return half ? (floats)(*(words *)b << 16) : *(floats *)b; }
INLINE floats right_of(const float *b, int half) {
  return half ? (floats)(*(words *)b & 0xffff0000) : *(floats *)(b + LANES);
}

/* sums += a[rows, depth] @ b[depth, WIDTH]. It asks for the memory from `ahead` on, `pace` bytes a step. */
INLINE void multiply(int rows, floats sums[ROWS][2], const float *a, i64 a_row, const float *b, i64 b_row,
                     i64 depth, int half, const char *ahead, i64 pace) {
#pragma GCC unroll 2
  for (i64 k = 0; k < depth; k++, b += b_row) {
    if (ahead) __builtin_prefetch(ahead + k * pace, 0, 2);
    floats left = left_of(b, half), right = right_of(b, half);
    EACH_ROW {
      sums[r][0] += a[r * a_row + k] * left;
      sums[r][1] += a[r * a_row + k] * right;
      FINISH_ROW(sums[r]);
    }
  }
}

/* sums += a[depth] @ b[rows, depth, WIDTH]. */
INLINE void multiply_panels(int rows, floats sums[ROWS][2], const float *a, const float *b, i64 b_row, i64 depth,
                            int half) {
  for (i64 k = 0; k < depth; k++, b += b_row) EACH_ROW {
    sums[r][0] += a[k] * left_of(b + r * depth * b_row, half);
    sums[r][1] += a[k] * right_of(b + r * depth * b_row, half);
  }
}

INLINE void add(int rows, floats sums[ROWS][2], const float *in, i64 in_row) {
  EACH_ROW {
    sums[r][0] += *(floats *)(in + r * in_row);
    sums[r][1] += *(floats *)(in + r * in_row + LANES);
  }
}

INLINE void put(int rows, floats sums[ROWS][2], float *out, i64 out_row) {
  EACH_ROW {
    *(floats *)(out + r * out_row) = sums[r][0];
    *(floats *)(out + r * out_row + LANES) = sums[r][1];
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

INLINE float sum_of(floats x) {
  float sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += x[lane];
  return sum;
}

/* Finite even if all are minus infinity, so that it can be subtracted. */
INLINE float largest(const float *x, i64 count) {
  float top = -FLT_MAX;
  floats tops = top + (floats){0};
  for (i64 i = 0; i < count; i += LANES) {
    words higher = (words)(*(floats *)(x + i) > tops);
    tops = (floats)((*(words *)(x + i) & higher) | ((words)tops & ~higher));
  }
  for (int lane = 0; lane < LANES; lane++) top = MAX(top, tops[lane]);
  return top;
}
