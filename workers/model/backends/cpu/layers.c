/* RMS norm, and whole decoder layers. `layers.py` and `backend.py` have the same structures.
 * A static function shares its work among the threads that call it. */

#include "attention.h"
#include "matmul.h"

typedef struct {
  const void *weight;
  i64 size, bf16;
  double epsilon;
} Norm;

typedef struct {
  const Norm *input_norm, *mlp_norm, *q_norm, *k_norm;
  const Linear *q_proj, *k_proj, *v_proj, *o_proj, *gate_proj, *up_proj, *down_proj;
} Layer;

/* Normalises the row that begins at the index `at` of x and of y. */
INLINE void norm_row(const Norm *norm, const void *x, int x_bf16, void *y, int y_bf16, i64 at) {
  floats sums = {0};
  for (i64 i = 0; i < norm->size; i += LANES) sums += load(x, at + i, x_bf16) * load(x, at + i, x_bf16);
  float scale = 1 / sqrtf(sum_of(sums) / norm->size + norm->epsilon);
  for (i64 i = 0; i < norm->size; i += LANES)
    store(y, at + i, y_bf16, load(x, at + i, x_bf16) * scale * load(norm->weight, i, norm->bf16));
}

static void norm_rows(const Norm *norm, const void *x, int x_bf16, void *y, int y_bf16, i64 num_rows) {
#pragma omp for
  for (i64 row = 0; row < num_rows; row++) norm_row(norm, x, x_bf16, y, y_bf16, row * norm->size);
}

/* Applies any norm and then the rotary embedding to one token's heads. It pairs the halves of each head. */
static void rotate(const Norm *norm, float *x, i64 num_heads, i64 head_size, const float *cos,
                   const float *sin) {
  for (; num_heads--; x += head_size) {
    if (norm) norm_row(norm, x, 0, x, 0, 0);
    for (i64 i = 0, j = head_size / 2; j < head_size; i += LANES, j += LANES) {
      floats first = *(floats *)(x + i);
      floats second = *(floats *)(x + j);
      *(floats *)(x + i) = first * *(floats *)(cos + i) - second * *(floats *)(sin + i);
      *(floats *)(x + j) = second * *(floats *)(cos + j) + first * *(floats *)(sin + j);
    }
  }
}

/* x and y have the dtype of the norm's weight. */
void rms_norm(const Norm *norm, const void *x, void *y, i64 num_rows) {
#pragma omp parallel if (num_rows > 16)
  norm_rows(norm, x, norm->bf16, y, norm->bf16, num_rows);
}

void logsumexp(const float *x, float *y, i64 num_rows, i64 size) {
#pragma omp parallel for
  for (i64 row = 0; row < num_rows; row++) {
    float max = max_of(x + row * size, size);
    floats sums = {0};
    for (i64 i = 0; i < size; i += LANES) sums += exponential(*(floats *)(x + row * size + i) - max);
    y[row] = max + logf(sum_of(sums));
  }
}

/* The activations within a layer, each with a row for each token. The last three are the inputs of linear
 * layers, so they hold bfloat16 if the format is DOT. */
typedef struct {
  float *low, *query, *key, *value, *attended, *normed, *gated;
} Scratch;

/* Computes the rotated queries and keys, and the values. */
static void before_attention(const Layer *layer, const PagedLayer *paged, const BatchMetadata *batch,
                             const Scratch *scratch, const float *x, const float *cos, const float *sin) {
  i64 head_size = paged->head_size;
  i64 num_kv_heads = paged->num_kv_heads;
  i64 num_heads = paged->queries_per_kv * num_kv_heads;
  norm_rows(layer->input_norm, x, 0, scratch->normed, paged->format == DOT, batch->num_tokens);
  project(layer->q_proj, scratch->normed, scratch->query, 0, scratch->low, batch->num_tokens);
  project(layer->k_proj, scratch->normed, scratch->key, 0, scratch->low, batch->num_tokens);
  project(layer->v_proj, scratch->normed, scratch->value, 0, scratch->low, batch->num_tokens);
#pragma omp barrier
#pragma omp for nowait
  for (i64 t = 0; t < batch->num_tokens; t++) {
    const float *cos_row = cos + batch->positions[t] * head_size;
    const float *sin_row = sin + batch->positions[t] * head_size;
    rotate(layer->q_norm, scratch->query + t * num_heads * head_size, num_heads, head_size, cos_row, sin_row);
    rotate(layer->k_norm, scratch->key + t * num_kv_heads * head_size, num_kv_heads, head_size, cos_row,
           sin_row);
  }
}

/* Runs the output projection and the MLP, each with its residual. */
static void after_attention(const Layer *layer, const Scratch *scratch, const float *x, float *y,
                            i64 num_tokens) {
  const Panels *up_weight = layer->up_proj->weight;
  int bf16 = up_weight->format == DOT;
  Product up = {layer->up_proj, layer->gate_proj, .x = scratch->normed, .x_stride = up_weight->in_features,
                .y = scratch->gated, .y_bf16 = bf16, .low = scratch->low};
  Product down = {layer->down_proj, .x = scratch->gated, .x_stride = up_weight->out_features, .y = y,
                  .residual = y, .low = scratch->low};
  project(layer->o_proj, scratch->attended, y, x, scratch->low, num_tokens);
#pragma omp barrier
  norm_rows(layer->mlp_norm, y, 0, scratch->normed, bf16, num_tokens);
  matmul(&up, num_tokens);
#pragma omp barrier
  matmul(&down, num_tokens);
}

/* Runs layers of one shape from x to y, both float32. `cos` and `sin` have a row for each position.
 * `max_rank` is the largest `rank_of` their linear layers. Returns 1 if memory ran out. */
int run_layers(const Layer *layers, const PagedLayer *paged, const BatchMetadata *batch, const float *x,
               const float *cos, const float *sin, float *y, i64 num_layers, i64 max_rank) {
  i64 num_tokens = batch->num_tokens;
  i64 kv_floats = num_tokens * paged->num_kv_heads * paged->head_size;
  i64 q_floats = paged->queries_per_kv * kv_floats;
  i64 normed_floats = num_tokens * layers->input_norm->size;
  i64 gated_floats = num_tokens * layers->up_proj->weight->out_features;
  i64 all_floats = 2 * q_floats + 2 * kv_floats + normed_floats + gated_floats + 2 * num_tokens * max_rank;
  float *memory = aligned_alloc(4 * LANES, 4 * all_floats);
  if (!memory) return 1;
  Scratch scratch = {.query = memory};
  scratch.attended = scratch.query + q_floats;
  scratch.key = scratch.attended + q_floats;
  scratch.value = scratch.key + kv_floats;
  scratch.normed = scratch.value + kv_floats;
  scratch.gated = scratch.normed + normed_floats;
  scratch.low = scratch.gated + gated_floats;

  int failed = 0;
  for (i64 i = 0; i < num_layers; i++) {
#pragma omp parallel num_threads(batch->num_threads)
    before_attention(layers + i, paged + i, batch, &scratch, x, cos, sin);
    failed = attend(batch, paged + i, scratch.query, scratch.key, scratch.value, scratch.attended);
    if (failed) break;
#pragma omp parallel num_threads(batch->num_threads)
    after_attention(layers + i, &scratch, x, y, num_tokens);
    x = y;
  }
  free(memory);
  return failed;
}
