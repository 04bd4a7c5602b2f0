/* The matrix product of linear layers on packed weights. */

#include "matmul.h"

#include <omp.h>

enum { CACHED_WORDS = 1 << 16 }; /* how much of a linear layer's input stays in the processor's cache */
const int width = WIDTH;
const int has_dot = HAS_DOT;

/* Sums for several tokens and one panel, or for one token and several panels. */
typedef float Tile[ROWS][WIDTH] __attribute__((aligned(4 * LANES)));

/* SiLU, or GELU in its tanh form: (1 + tanh z) / 2 is sigmoid(2 z). */
INLINE floats activate(floats x, int gelu) {
  if (gelu) return times_sigmoid(x, x * (1.5957691216f + 0.0713548163f * x * x));
  return times_sigmoid(x, x);
}

INLINE floats with_bias(const Linear *linear, const float *sums, i64 column) {
  if (!linear->bias) return load(sums, 0, 0);
  return load(sums, 0, 0) + load(linear->bias, column, 0);
}

/* Applies the bias, the gate and the residual to one token's sums for one panel, and stores the result. */
static void epilogue(const Product *p, i64 token, i64 column, const float *sums, const float *gate_sums) {
  i64 at = token * p->linear->weight->out_features + column;
  for (int i = 0; i < WIDTH; i += LANES) {
    floats y = with_bias(p->linear, sums + i, column + i);
    if (p->gate) y *= activate(with_bias(p->gate, gate_sums + i, column + i), p->gelu);
    if (p->residual) y += load(p->residual, at + i, 0);
    store(p->y, at + i, p->y_bf16, y);
  }
}

INLINE void tokens_by_panel(int rows, Format format, Tile out, const float *x, i64 x_stride,
                            const float *panel, i64 depth, Prefetch prefetch) {
  floats sums[ROWS][2] = {0};
  multiply(rows, format, sums, x, x_stride, panel, WIDTH, depth, prefetch);
  store_rows(rows, sums, out[0], WIDTH);
}

INLINE void token_by_panels(int rows, Format format, Tile out, const float *x, const float *panels, i64 depth) {
  floats sums[ROWS][2] = {0};
  multiply_panels(rows, format, sums, x, panels, depth);
  store_rows(rows, sums, out[0], WIDTH);
}

/* Multiplies several tokens by one panel. As one of `num_tiles`, it fetches its share of the next panel.
 * A lone, low tile fetches both halves of it at once, which memory serves faster. */
static void matmul_tile(const Product *p, const Panels *w, i64 token, i64 rows, i64 column, i64 tile,
                        i64 num_tiles, Tile out) {
  i64 depth = b_words(w->format, w->in_features);
  i64 x_stride = a_words(w->format, p->x_stride);
  const float *panel = w->words + column * depth;
  i64 step = (4 * WIDTH + num_tiles - 1) / num_tiles;
  Prefetch prefetch = {(const char *)(panel + depth * WIDTH) + tile * depth * step, step / 2, step};
  if (num_tiles == 1 && rows <= LOW_ROWS) prefetch = (Prefetch){prefetch.at, depth * step / 2, step / 2};
  WITH_ROWS_AND_FORMAT(rows, w->format, tokens_by_panel, out, p->x + token * x_stride, x_stride, panel, depth,
                       prefetch)
}

/* Multiplies one token by several panels. */
static void matvec_tile(const Product *p, const Panels *w, i64 rows, i64 column, Tile out) {
  i64 depth = b_words(w->format, w->in_features);
  WITH_ROWS_AND_FORMAT(rows, w->format, token_by_panels, out, p->x, w->words + column * depth, depth)
}

INLINE i64 rank_of(const Linear *linear) { return linear && linear->lora_a ? linear->lora_a->out_features : 0; }

/* Where lora_a(x) lies for one of a product's layers. A token's row has the linear layer's, then the gate's. */
INLINE Product low_rank(const Product *p, const Linear *linear) {
  float *low = p->low + (linear == p->gate ? rank_of(p->linear) : 0);
  return (Product){.x = low, .low = low, .x_stride = rank_of(p->linear) + rank_of(p->gate)};
}

/* Computes lora_a(x). It has few panels, so the threads share the tokens too. */
static void shrink(const Product *p, const Linear *linear, i64 num_tokens) {
  i64 rank = rank_of(linear);
  if (!rank) return;
  Product low = low_rank(p, linear);
#pragma omp barrier /* the product before this one may still read `low` */
#pragma omp for collapse(2)
  for (i64 token = 0; token < num_tokens; token += ROWS)
    for (i64 column = 0; column < rank; column += WIDTH) {
      i64 rows = MIN(ROWS, num_tokens - token);
      Tile sums;
      matmul_tile(p, linear->lora_a, token, rows, column, 0, ROWS, sums);
      for (i64 r = 0; r < rows; r++) memcpy(low.low + (token + r) * low.x_stride + column, sums[r], 4 * WIDTH);
    }
}

static void add_tile(Tile sums, Tile term, i64 rows) {
  for (i64 r = 0; r < rows; r++)
    for (int i = 0; i < WIDTH; i += LANES) *(floats *)(sums[r] + i) += *(floats *)(term[r] + i);
}

/* `matmul_tile` for a layer with its adapter. */
INLINE void layer_matmul_tile(const Product *p, const Linear *linear, i64 token, i64 rows, i64 column, i64 tile,
                              i64 num_tiles, Tile out) {
  matmul_tile(p, linear->weight, token, rows, column, tile, num_tiles, out);
  if (!linear->lora_b) return;
  Product low = low_rank(p, linear);
  Tile term;
  matmul_tile(&low, linear->lora_b, token, rows, column, tile, num_tiles, term);
  add_tile(out, term, rows);
}

/* `matvec_tile` for a layer with its adapter. */
INLINE void layer_matvec_tile(const Product *p, const Linear *linear, i64 rows, i64 column, Tile out) {
  matvec_tile(p, linear->weight, rows, column, out);
  if (!linear->lora_b) return;
  Product low = low_rank(p, linear);
  Tile term;
  matvec_tile(&low, linear->lora_b, rows, column, term);
  add_tile(out, term, rows);
}

/* Computes up to ROWS panels of a product for a lone token. */
static void matvec_panels(const Product *p, i64 panel, i64 rows) {
  Tile sums, gate_sums;
  if (p->gate) layer_matvec_tile(p, p->gate, rows, panel * WIDTH, gate_sums);
  layer_matvec_tile(p, p->linear, rows, panel * WIDTH, sums);
  for (i64 r = 0; r < rows; r++) epilogue(p, 0, (panel + r) * WIDTH, sums[r], gate_sums[r]);
}

/* Computes one panel of a product for a slab: `slab_tiles` of the `num_tiles` that the tokens are split into. */
static void matmul_panel(const Product *p, i64 column, i64 num_tokens, i64 num_tiles, i64 first_tile,
                         i64 slab_tiles) {
  for (i64 tile = 0; tile < slab_tiles; tile++) {
    i64 token = (first_tile + tile) * num_tokens / num_tiles;
    i64 rows = (first_tile + tile + 1) * num_tokens / num_tiles - token;
    Tile sums, gate_sums;
    if (p->gate) layer_matmul_tile(p, p->gate, token, rows, column, tile, slab_tiles, gate_sums);
    layer_matmul_tile(p, p->linear, token, rows, column, tile, slab_tiles, sums);
    for (i64 r = 0; r < rows; r++) epilogue(p, token + r, column, sums[r], gate_sums[r]);
  }
}

/* `matmul` for a lone token. It waits for memory, which serves a core faster from several places at once. */
static void matvec(const Product *p) {
  i64 num_panels = p->linear->weight->out_features / WIDTH;
  i64 at_once = MAX(1, MIN(ROWS, num_panels / omp_get_num_threads()));
#pragma omp for schedule(guided) nowait
  for (i64 panel = 0; panel < num_panels; panel += at_once)
    matvec_panels(p, panel, MIN(at_once, num_panels - panel));
}

/* It takes a slab of x at a time, so that the slab stays in the cache. */
void matmul(const Product *p, i64 num_tokens) {
  shrink(p, p->linear, num_tokens);
  shrink(p, p->gate, num_tokens);
  if (num_tokens == 1) {
    matvec(p);
    return;
  }
  const Panels *w = p->linear->weight;
  i64 slab_tokens = CACHED_WORDS / a_words(w->format, w->in_features) + 4 * ROWS;
  i64 num_slabs = (num_tokens + slab_tokens - 1) / slab_tokens;
  i64 num_tiles = (num_tokens + ROWS - 1) / ROWS;
  for (i64 slab = 0; slab < num_slabs; slab++) {
    i64 first_tile = slab * num_tiles / num_slabs;
    i64 slab_tiles = (slab + 1) * num_tiles / num_slabs - first_tile;
#pragma omp for schedule(guided, 2) nowait
    for (i64 column = 0; column < w->out_features; column += WIDTH)
      matmul_panel(p, column, num_tokens, num_tiles, first_tile, slab_tiles);
  }
}

void matmul_alone(const Product *p, i64 num_tokens, i64 first_panel, i64 end_panel) {
  i64 num_tiles = (num_tokens + ROWS - 1) / ROWS;
  if (num_tokens == 1)
    for (i64 panel = first_panel; panel < end_panel; panel += ROWS)
      matvec_panels(p, panel, MIN(ROWS, end_panel - panel));
  else
    for (i64 panel = first_panel; panel < end_panel; panel++)
      matmul_panel(p, panel * WIDTH, num_tokens, num_tiles, 0, num_tiles);
}

void project(const Linear *linear, const float *x, float *y, const float *residual, float *low, i64 num_tokens) {
  Product product = {linear, .x = x, .x_stride = linear->weight->in_features, .y = y, .residual = residual,
                     .low = low};
  matmul(&product, num_tokens);
}

void linear(const Linear *layer, const float *x, void *y, float *low, i64 num_rows, i64 y_bf16) {
  Product product = {layer, .x = x, .x_stride = layer->weight->in_features, .y = y, .y_bf16 = y_bf16,
                     .low = low};
#pragma omp parallel
  matmul(&product, num_rows);
}
