/* Vector helpers for the kernels. The inner loop, `multiply`, keeps ROWS x WIDTH float32 sums in registers.
 * Each sum takes its terms in one fixed order, so its bits depend on neither the batch nor the threads. */

#pragma once

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Left alone, GCC reorders and copies the sums until it runs out of AVX's 16 registers, which costs up to half. */
#if defined(__FMA__) && !defined(LANES)
#define ADD_PRODUCT(sum, a, b) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define LOAD_AGAIN(pointer) __asm__ volatile("" : "+r"(pointer))
#else
#define ADD_PRODUCT(sum, a, b) sum += a * b
#define LOAD_AGAIN(pointer)
#endif

/* A file whose loops are short, with much code around them, has no registers for unrolling or for a mask. */
#ifdef SHORT_LOOPS
#define UNROLL
#define IN_MEMORY volatile
#else
#define UNROLL _Pragma("GCC unroll 2")
#define IN_MEMORY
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

#if defined(__AVX512BF16__) && LANES == 16
#include <immintrin.h>
#define HAS_DOT 1
#else
#define HAS_DOT 0
#endif

enum { WIDTH = 2 * LANES, ROWS = 6, CACHE_LINE = 64 };
enum { LOW_ROWS = 4 }; /* a tile of so few rows waits for memory */

/* The operands of a product a @ b. In bfloat16, a 32-bit word holds two neighbours along the summed dimension,
 * and is addressed as a float. `kernels.py` has the same values. */
typedef enum {
  FLOAT32, /* both are float32 */
  WIDEN,   /* a is float32, and b is bfloat16 that is widened as it is loaded */
  DOT,     /* both are bfloat16, for the processor's dot-product instruction */
} Format;

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint16_t half __attribute__((may_alias));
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

/* The same with a constant format, as the second argument. */
#define WITH_ROWS_AND_FORMAT(rows, format, function, ...)                            \
  {                                                                                  \
    if (HAS_DOT && format == DOT) WITH_ROWS(rows, function, DOT, __VA_ARGS__)        \
    else if (format == WIDEN) WITH_ROWS(rows, function, WIDEN, __VA_ARGS__)          \
    else WITH_ROWS(rows, function, FLOAT32, __VA_ARGS__)                             \
  }

/* The words that `count` values take as the operand a, and as the operand b. */
INLINE i64 a_words(Format format, i64 count) { return format == DOT ? count / 2 : count; }
INLINE i64 b_words(Format format, i64 count) { return format == FLOAT32 ? count : count / 2; }

/* Loads a vector from the index `at` of an array of float32 or, with `bf16`, of bfloat16. */
INLINE floats load(const void *array, i64 at, int bf16) {
  if (!bf16) return *(floats *)((float *)array + at);
  return (floats)(__builtin_convertvector(*(halves *)((half *)array + at), words) << 16);
}

/* Rounds to the nearest bfloat16, and a tie to the even one. */
INLINE halves narrow(floats x) {
#if HAS_DOT
  return (halves)_mm512_cvtneps_pbh((__m512)x);
#else
  words rounded = (words)x + 0x7fff + ((words)x >> 16 & 1);
  return __builtin_convertvector((rounded | (words)(x != x)) >> 16, halves);
#endif
}

INLINE void store(void *array, i64 at, int bf16, floats x) {
  if (bf16) *(halves *)((half *)array + at) = narrow(x);
  else *(floats *)((float *)array + at) = x;
}

/* Loads a vector of the operand b. To widen, it takes the first or the second `part` of each word. */
INLINE floats load_b(Format format, const float *b, int part) {
  if (format != WIDEN) return *(floats *)b;
  static const uint32_t mask[LANES] = {[0 ... LANES - 1] = 0xffff0000};
  return part ? (floats)(*(words *)b & *(const IN_MEMORY words *)mask) : (floats)(*(words *)b << 16);
}

/* sum + a * b, for one word of a. */
INLINE floats multiply_add(Format format, floats sum, const float *a, floats b) {
#if HAS_DOT
  if (format == DOT) return (floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)b, (__m512bh)_mm512_set1_ps(*a));
#endif
  floats factor = *a - (floats){0};
  ADD_PRODUCT(sum, factor, b);
  return sum;
}

/* Two places to fetch from, `gap` bytes apart. Both advance by `step` bytes for each row of b.
 * The second is only for a tile of up to LOW_ROWS rows, or for a row of b that takes two cache lines. */
typedef struct {
  const char *at;
  i64 gap, step;
} Prefetch;

#define EACH_PART _Pragma("GCC unroll 2") for (int part = 0; part <= (format == WIDEN); part++)

/* sums += a[rows, :] @ b[depth, WIDTH]. The depth and the strides count words.
 * Meanwhile it fetches memory for later. */
INLINE void multiply(int rows, Format format, floats sums[ROWS][2], const float *a, i64 a_stride,
                     const float *b, i64 b_stride, i64 depth, Prefetch prefetch) {
  UNROLL for (i64 k = 0; k < depth; k++, b += b_stride, prefetch.at += prefetch.step) {
    __builtin_prefetch(prefetch.at, 0, 2);
    if (rows <= LOW_ROWS || 4 * WIDTH > CACHE_LINE) __builtin_prefetch(prefetch.at + prefetch.gap, 0, 2);
    EACH_PART {
      if (part) LOAD_AGAIN(b);
      floats left = load_b(format, b, part);
      floats right = load_b(format, b + LANES, part);
      EACH_ROW {
        sums[r][0] = multiply_add(format, sums[r][0], a + r * a_stride, left);
        sums[r][1] = multiply_add(format, sums[r][1], a + r * a_stride, right);
      }
      a++;
    }
  }
}

/* sums += a @ b[rows, depth, WIDTH]. */
INLINE void multiply_panels(int rows, Format format, floats sums[ROWS][2], const float *a, const float *b,
                            i64 depth) {
  for (i64 k = 0; k < depth; k++, b += WIDTH) EACH_PART {
    if (part) LOAD_AGAIN(b);
    EACH_ROW {
      sums[r][0] = multiply_add(format, sums[r][0], a, load_b(format, b + r * depth * WIDTH, part));
      sums[r][1] = multiply_add(format, sums[r][1], a, load_b(format, b + r * depth * WIDTH + LANES, part));
    }
    a++;
  }
}

INLINE void add_rows(int rows, floats sums[ROWS][2], const float *in, i64 in_stride) {
  EACH_ROW {
    sums[r][0] += *(floats *)(in + r * in_stride);
    sums[r][1] += *(floats *)(in + r * in_stride + LANES);
  }
}

INLINE void store_rows(int rows, floats sums[ROWS][2], float *out, i64 out_stride) {
  EACH_ROW {
    *(floats *)(out + r * out_stride) = sums[r][0];
    *(floats *)(out + r * out_stride + LANES) = sums[r][1];
  }
}

/* e^x for x <= 0, as 2^n times a Taylor series. It is 0 below -87, and NaN stays NaN. */
INLINE floats exponential(floats x) {
  floats shifted = x * 1.44269504f + 12582912.f;
  floats n = shifted - 12582912.f;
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

/* The larger value in each lane. A NaN in x is ignored. */
INLINE floats larger(floats maxima, floats x) {
  words higher = (words)(x > maxima);
  return (floats)(((words)x & higher) | ((words)maxima & ~higher));
}

/* The largest of `count` values. It is finite even if all are minus infinity, so that it can be subtracted. */
INLINE float max_of(const float *x, i64 count) {
  float max = -FLT_MAX;
  floats maxima = max + (floats){0};
  for (i64 i = 0; i < count; i += LANES) maxima = larger(maxima, load(x, i, 0));
  for (int lane = 0; lane < LANES; lane++) max = MAX(max, maxima[lane]);
  return max;
}
