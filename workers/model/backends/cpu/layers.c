/* RMS norm, and whole decoder layers. `layers.py` and `fused.py` have the same structures, and describe them.
 *
 * A layer has two blocks: attention or a delta net, then an MLP or a mixture of experts. Each block computes
 * y = residual + block(x), where x is a linear layer's input and `residual` may be null or y.
 * A function that returns an int returns 1 if memory ran out. */

#include "attention.h"
#include "delta_net.h"
#include "experts.h"
#include "matmul.h"

enum { FEW_ROWS = 16 }; /* are not worth sharing among threads */

typedef struct {
  const float *weight;
  i64 size;
  double epsilon;
} Norm;

typedef struct {
  const float *cos, *sin;
  i64 size;
} RotaryTable;

typedef struct {
  const Linear *q_proj, *k_proj, *v_proj, *o_proj;
  const Norm *q_norm, *k_norm;
  const RotaryTable *rotary;
  const PagedLayer *paged;
} Attention;

typedef struct {
  const Linear *gate_proj, *up_proj, *down_proj;
  i64 gelu;
} Mlp;

typedef struct {
  const Panels *router;
  const Experts *experts;
  const Mlp *shared_expert;
  const Linear *shared_gate;
  i64 top_k, normalise;
} Mixture;

typedef struct {
  const Norm *before_attention, *after_attention, *before_mlp, *after_mlp;
  const Attention *attention;
  const DeltaNet *recurrent;
  const Mlp *mlp;
  const Mixture *mixture;
} Layer;

/* What all blocks of a step share. With `bf16`, the inputs of linear layers are bfloat16. */
typedef struct {
  const BatchMetadata *batch;
  const StateBatch *states;
  float *low;
  i64 num_tokens, hidden_size, bf16, num_threads;
} Step;

/* y = residual + norm(x) for the row that begins at the index `at`. `residual` may be null. */
INLINE void norm_row(const Norm *norm, const void *x, int x_bf16, void *y, int y_bf16, const float *residual,
                     i64 at) {
  floats sums = {0};
  for (i64 i = 0; i < norm->size; i += LANES) sums += load(x, at + i, x_bf16) * load(x, at + i, x_bf16);
  float scale = 1 / sqrtf(sum_of(sums) / norm->size + norm->epsilon);
  for (i64 i = 0; i < norm->size; i += LANES) {
    floats normed = load(x, at + i, x_bf16) * scale * load(norm->weight, i, 0);
    if (residual) normed += load(residual, at + i, 0);
    store(y, at + i, y_bf16, normed);
  }
}

void rms_norm(const Norm *norm, const void *x, void *y, i64 num_rows, i64 bf16) {
#pragma omp parallel for if (num_rows > FEW_ROWS)
  for (i64 row = 0; row < num_rows; row++) norm_row(norm, x, bf16, y, bf16, 0, row * norm->size);
}

/* Applies any norm, of each head or of all together, and then the rotary embedding to one token's heads.
 * That turns the first `rotary->size` values of a head, and pairs their halves. */
static void rotate(const Norm *norm, const RotaryTable *rotary, i64 row, float *x, i64 size, i64 head_size) {
  const float *cos = rotary->cos + row * rotary->size;
  const float *sin = rotary->sin + row * rotary->size;
  for (i64 at = 0; norm && at < size; at += norm->size) norm_row(norm, x, 0, x, 0, 0, at);
  for (float *head = x; head < x + size; head += head_size) {
    i64 i = 0, j = rotary->size / 2;
    for (; j + LANES <= rotary->size; i += LANES, j += LANES) {
      floats first = load(head, i, 0), second = load(head, j, 0);
      store(head, i, 0, first * load(cos, i, 0) - second * load(sin, i, 0));
      store(head, j, 0, second * load(cos, j, 0) + first * load(sin, j, 0));
    }
    for (; j < rotary->size; i++, j++) {
      float first = head[i], second = head[j];
      head[i] = first * cos[i] - second * sin[i];
      head[j] = second * cos[j] + first * sin[j];
    }
  }
}

/* If `q_proj` has twice the outputs, each head's query is followed by a gate for that head's output. */
static int run_attention(const Attention *a, const Step *step, const float *x, float *y, const float *residual) {
  i64 num_tokens = step->num_tokens;
  i64 head_size = a->paged->head_size;
  i64 kv_size = a->paged->num_kv_heads * head_size;
  i64 q_size = a->paged->queries_per_kv * kv_size;
  int gated = a->q_proj->weight->out_features > q_size;
  float *query = allocate(num_tokens * ((gated ? 4 : 2) * q_size + 2 * kv_size));
  if (!query) return 1;
  float *key = query + num_tokens * q_size;
  float *value = key + num_tokens * kv_size;
  float *attended = value + num_tokens * kv_size;
  float *projected = gated ? attended + num_tokens * q_size : query;
#pragma omp parallel num_threads(step->num_threads)
  {
    project(a->q_proj, x, projected, 0, step->low, num_tokens);
    project(a->k_proj, x, key, 0, step->low, num_tokens);
    project(a->v_proj, x, value, 0, step->low, num_tokens);
#pragma omp barrier
#pragma omp for nowait
    for (i64 t = 0; t < num_tokens; t++) {
      for (i64 at = t * q_size; gated && at < (t + 1) * q_size; at += head_size)
        memcpy(query + at, projected + 2 * at, 4 * head_size);
      rotate(a->q_norm, a->rotary, step->batch->rotary_rows[t], query + t * q_size, q_size, head_size);
      rotate(a->k_norm, a->rotary, step->batch->rotary_rows[t], key + t * kv_size, kv_size, head_size);
    }
  }
  int failed = attend(step->batch, a->paged, query, key, value, attended);
#pragma omp parallel num_threads(step->num_threads)
  {
    if (gated) {
#pragma omp for
      for (i64 at = 0; at < num_tokens * q_size; at += head_size)
        for (i64 i = 0; i < head_size; i += LANES) {
          floats gate = load(projected, 2 * at + head_size + i, 0);
          store(attended, at + i, step->bf16, times_sigmoid(load(attended, at + i, step->bf16), gate));
        }
    }
    project(a->o_proj, attended, y, residual, step->low, num_tokens);
  }
  free(query);
  return failed;
}

static int run_mlp(const Mlp *mlp, const Step *step, const float *x, float *y, const float *residual) {
  i64 inner_size = mlp->up_proj->weight->out_features;
  float *gated = allocate(step->num_tokens * inner_size);
  if (!gated) return 1;
  Product up = {mlp->up_proj, mlp->gate_proj, .x = x, .x_stride = step->hidden_size, .y = gated,
                .y_bf16 = step->bf16, .low = step->low, .gelu = mlp->gelu};
  Product down = {mlp->down_proj, .x = gated, .x_stride = inner_size, .y = y, .residual = residual,
                  .low = step->low};
#pragma omp parallel num_threads(step->num_threads)
  {
    matmul(&up, step->num_tokens);
#pragma omp barrier
    matmul(&down, step->num_tokens);
  }
  free(gated);
  return 0;
}

static int run_mixture(const Mixture *m, const Step *step, const float *x, float *y, const float *residual) {
  i64 num_tokens = step->num_tokens;
  i64 hidden_size = step->hidden_size;
  i64 num_logits = m->router->out_features;
  float *shared = allocate(num_tokens * (hidden_size + WIDTH + num_logits + 3 * m->top_k));
  if (!shared) return 1;
  float *shared_gates = shared + num_tokens * hidden_size; /* the one output is padded to a panel */
  float *logits = shared_gates + num_tokens * WIDTH;
  i64 *chosen = (i64 *)(logits + num_tokens * num_logits);
  float *weights = (float *)(chosen + num_tokens * m->top_k);
  int failed = m->shared_expert && run_mlp(m->shared_expert, step, x, shared, 0);
#pragma omp parallel num_threads(step->num_threads)
  {
    project(&(Linear){m->router}, x, logits, 0, 0, num_tokens);
    if (m->shared_expert) project(m->shared_gate, x, shared_gates, 0, step->low, num_tokens);
#pragma omp barrier
#pragma omp for nowait
    for (i64 t = 0; t < num_tokens; t++) {
      route(logits + t * num_logits, m->experts->num_experts, m->top_k, m->normalise, chosen + t * m->top_k,
            weights + t * m->top_k);
      for (i64 at = t * hidden_size; m->shared_expert && at < (t + 1) * hidden_size; at += LANES) {
        floats sum = times_sigmoid(load(shared, at, 0), shared_gates[t * WIDTH] + (floats){0});
        if (residual) sum += load(residual, at, 0);
        store(shared, at, 0, sum);
      }
    }
  }
  failed |= run_experts(m->experts, x, chosen, weights, y, m->shared_expert ? shared : residual, num_tokens,
                        m->top_k, step->num_threads);
  free(shared);
  return failed;
}

/* y = residual + norm(x) for a step's hidden states. Without a norm, it only converts x. */
static void norm_step(const Norm *norm, const Step *step, const float *x, void *y, int y_bf16,
                      const float *residual) {
#pragma omp parallel for num_threads(step->num_threads) if (step->num_tokens > FEW_ROWS)
  for (i64 at = 0; at < step->num_tokens * step->hidden_size; at += step->hidden_size)
    if (norm) norm_row(norm, x, 0, y, y_bf16, residual, at);
    else
      for (i64 i = at; i < at + step->hidden_size; i += LANES) store(y, i, y_bf16, load(x, i, 0));
}

/* hidden += after(block(before(hidden))), for a layer's first or second block. x and y are scratch. */
static int add_block(const Layer *layer, int second, const Step *step, float *hidden, float *x, float *y) {
  const Norm *after = second ? layer->after_mlp : layer->after_attention;
  const float *residual = after ? 0 : hidden;
  if (!after) y = hidden;
  norm_step(second ? layer->before_mlp : layer->before_attention, step, hidden, x, step->bf16, 0);
  int failed;
  if (second && layer->mlp) failed = run_mlp(layer->mlp, step, x, y, residual);
  else if (second) failed = run_mixture(layer->mixture, step, x, y, residual);
  else if (layer->recurrent) failed = delta_net(layer->recurrent, step->states, x, y, residual);
  else failed = run_attention(layer->attention, step, x, y, residual);
  if (after) norm_step(after, step, y, hidden, 0, hidden);
  return failed;
}

/* Runs layers on float32 hidden states, in place. `max_rank` is the largest rank of their adapters. */
int run_layers(const Layer *layers, const BatchMetadata *batch, const StateBatch *states, float *hidden,
               i64 num_layers, i64 num_tokens, i64 hidden_size, i64 max_rank, i64 format, i64 num_threads) {
  float *x = allocate(2 * num_tokens * (hidden_size + max_rank));
  if (!x) return 1;
  float *y = x + num_tokens * hidden_size;
  Step step = {batch, states, y + num_tokens * hidden_size, num_tokens, hidden_size, format == DOT, num_threads};
  int failed = 0;
  for (i64 i = 0; i < 2 * num_layers && !failed; i++)
    failed = add_block(layers + i / 2, i % 2, &step, hidden, x, y);
  free(x);
  return failed;
}
