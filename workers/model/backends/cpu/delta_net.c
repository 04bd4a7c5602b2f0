/* A gated delta net, in place on its state slots. Prefill and decode run the same code a token at a time, and
 * one thread runs all of a key head's work on a chunk. So no bit depends on the batch, chunks or threads. */

#include "delta_net.h"

#include "matmul.h"

enum { QUERY, KEY, VALUE, GATE, BETA, DECAY, NUM_PARTS };
enum { STRIP = 4 }; /* vectors of a state's columns that are updated together, from the first-level cache */

typedef struct {
  i64 projection, offset, head_stride;
} Part;

struct DeltaNet {
  const Linear *in_proj[NUM_PARTS], *out_proj;
  Part parts[NUM_PARTS];
  const float *conv_weight, *norm_weight, *decay_rate, *dt_bias;
  char *windows;
  float *matrices;
  i64 num_projections, num_key_heads, values_per_key, key_size, value_size, conv_size, bf16, max_rank;
  double epsilon;
};

typedef struct {
  i64 first_row, start, size, read_slot, write_slot, save_slot;
} StateChunk;

struct StateBatch {
  const StateChunk *chunks;
  i64 num_chunks, num_tokens, num_threads;
};

/* The state of one key head and its value heads in one slot. */
typedef struct {
  char *window;
  float *matrices;
} HeadState;

INLINE i64 channels_of(const DeltaNet *net) { return 2 * net->key_size + net->values_per_key * net->value_size; }
INLINE i64 window_bytes(const DeltaNet *net) { return net->conv_size * channels_of(net) * (net->bf16 ? 2 : 4); }
INLINE i64 matrix_floats(const DeltaNet *net) { return net->values_per_key * net->key_size * net->value_size; }

static HeadState state_of(const DeltaNet *net, i64 slot, i64 head) {
  i64 index = slot * net->num_key_heads + head;
  return (HeadState){net->windows + index * window_bytes(net), net->matrices + index * matrix_floats(net)};
}

static void copy_state(const DeltaNet *net, i64 from_slot, i64 to_slot, i64 head) {
  if (from_slot == to_slot) return;
  HeadState from = state_of(net, from_slot, head), to = state_of(net, to_slot, head);
  memcpy(to.window, from.window, window_bytes(net));
  memcpy(to.matrices, from.matrices, 4 * matrix_floats(net));
}

static float dot(const float *a, const float *b, i64 size) {
  floats sums = {0};
  for (i64 i = 0; i < size; i += LANES) sums += load(a, i, 0) * load(b, i, 0);
  return sum_of(sums);
}

static void normalize(float *x, i64 size, float length) {
  float scale = length / sqrtf(dot(x, x, size) + 1e-6f);
  for (i64 i = 0; i < size; i += LANES) *(floats *)(x + i) *= scale;
}

/* Puts a token's channels x into the window, and replaces them by the SiLU of the causal convolution. */
static void convolve(const DeltaNet *net, const float *weight, char *window, i64 position, float *x) {
  i64 channels = channels_of(net), size = net->conv_size, newest = position % size;
  int bf16 = net->bf16;
  for (i64 i = 0; i < channels; i += LANES) {
    store(window, newest * channels + i, bf16, load(x, i, 0));
    floats sum = {0};
    for (i64 tap = 0, row = newest; tap < size; tap++) {
      row = row + 1 == size ? 0 : row + 1;
      sum += load(weight, tap * channels + i, 0) * load(window, row * channels + i, bf16);
    }
    store(x, i, 0, times_sigmoid(sum, sum));
  }
}

/* What one token does to a value head. `overlap` is the product of the query and the key. */
typedef struct {
  const float *query, *key;
  i64 key_size;
  float overlap, decay, beta;
} Update;

/* Applies the delta rule to a strip S of `rows` vectors by `key_size`, and replaces `value` by the output:
 * S = decay * S + key * beta * (value - key @ (decay * S)), and output = query @ S.
 * Meanwhile it fetches the next strip, half of it in each pass. */
INLINE void delta_rule(int rows, Update u, floats *strip, floats *value) {
  floats recalled[STRIP] = {0}, read[STRIP] = {0}, delta[STRIP];
  const char *next = (const char *)(strip + u.key_size * rows);
  for (i64 k = 0; k < u.key_size; k++, next += 2 * LANES * rows) {
    for (int i = 0; i < 2 * LANES * rows; i += CACHE_LINE) __builtin_prefetch(next + i, 0, 2);
    EACH_ROW {
      recalled[r] += u.key[k] * strip[k * rows + r];
      read[r] += u.query[k] * strip[k * rows + r];
    }
  }
  EACH_ROW {
    delta[r] = u.beta * (value[r] - u.decay * recalled[r]);
    value[r] = u.decay * read[r] + u.overlap * delta[r];
  }
  for (i64 k = 0; k < u.key_size; k++, next += 2 * LANES * rows) {
    for (int i = 0; i < 2 * LANES * rows; i += CACHE_LINE) __builtin_prefetch(next + i, 0, 2);
    float key = u.key[k];
    EACH_ROW strip[k * rows + r] = u.decay * strip[k * rows + r] + key * delta[r];
  }
}

/* Runs one token through a key head and its value heads. Writes their gated outputs from the index `at` on. */
static void run_token(const DeltaNet *net, i64 head, HeadState state, i64 position,
                      const float *const parts[NUM_PARTS], void *out, i64 at) {
  i64 key_size = net->key_size, value_size = net->value_size, channels = channels_of(net);
  float query[channels] __attribute__((aligned(4 * LANES)));
  float *key = query + key_size, *value = key + key_size;
  memcpy(query, parts[QUERY], 4 * key_size);
  memcpy(key, parts[KEY], 4 * key_size);
  memcpy(value, parts[VALUE], 4 * net->values_per_key * value_size);
  convolve(net, net->conv_weight + head * net->conv_size * channels, state.window, position, query);
  normalize(query, key_size, 1 / sqrtf(key_size));
  normalize(key, key_size, 1);

  Update update = {query, key, key_size, dot(query, key, key_size)};
  int out_bf16 = net->out_proj->weight->format == DOT;
  for (i64 v = 0; v < net->values_per_key; v++, value += value_size) {
    i64 value_head = head * net->values_per_key + v;
    float dt = parts[DECAY][v] + net->dt_bias[value_head];
    update.decay = expf(-net->decay_rate[value_head] * (dt > 20 ? dt : log1pf(expf(dt))));
    update.beta = 1 / (1 + expf(-parts[BETA][v]));
    float *matrix = state.matrices + v * key_size * value_size;
    i64 i = 0;
    for (; i + STRIP * LANES <= value_size; i += STRIP * LANES)
      delta_rule(STRIP, update, (floats *)(matrix + i * key_size), (floats *)(value + i));
    for (; i < value_size; i += LANES)
      delta_rule(1, update, (floats *)(matrix + i * key_size), (floats *)(value + i));

    float scale = 1 / sqrtf(dot(value, value, value_size) / value_size + net->epsilon);
    for (i = 0; i < value_size; i += LANES) {
      floats normed = load(value, i, 0) * scale * load(net->norm_weight, i, 0);
      floats gate = load(parts[GATE], v * value_size + i, 0);
      store(out, at + v * value_size + i, out_bf16, normed * times_sigmoid(gate, gate));
    }
  }
}

static void run_chunk(const DeltaNet *net, const StateChunk *chunk, i64 head, float *const *projected,
                      void *out) {
  copy_state(net, chunk->read_slot, chunk->write_slot, head);
  HeadState state = state_of(net, chunk->write_slot, head);
  for (i64 t = 0; t < chunk->size; t++) {
    i64 row = chunk->first_row + t;
    const float *parts[NUM_PARTS];
    for (int i = 0; i < NUM_PARTS; i++) {
      Part part = net->parts[i];
      i64 row_floats = net->in_proj[part.projection]->weight->out_features;
      parts[i] = projected[part.projection] + row * row_floats + part.offset + head * part.head_stride;
    }
    i64 at = (row * net->num_key_heads + head) * net->values_per_key * net->value_size;
    run_token(net, head, state, chunk->start + t, parts, out, at);
  }
  copy_state(net, chunk->write_slot, chunk->save_slot, head);
}

int delta_net(const DeltaNet *net, const StateBatch *batch, const float *x, float *y, const float *residual) {
  i64 num_tokens = batch->num_tokens;
  i64 row_floats = net->max_rank + net->out_proj->weight->in_features;
  for (i64 i = 0; i < net->num_projections; i++) row_floats += net->in_proj[i]->weight->out_features;
  float *low = aligned_alloc(4 * LANES, 4 * num_tokens * row_floats);
  if (!low) return 1;
  float *gated = low + num_tokens * net->max_rank;
  float *projected[NUM_PARTS] = {gated + num_tokens * net->out_proj->weight->in_features};
  for (i64 i = 1; i < net->num_projections; i++)
    projected[i] = projected[i - 1] + num_tokens * net->in_proj[i - 1]->weight->out_features;

#pragma omp parallel num_threads(batch->num_threads)
  {
    for (i64 i = 0; i < net->num_projections; i++) project(net->in_proj[i], x, projected[i], 0, low, num_tokens);
#pragma omp barrier
    /* Chunks differ in size, so the threads take heads as they come: two, which lie side by side in memory. */
#pragma omp for collapse(2) schedule(dynamic, 2)
    for (i64 chunk = 0; chunk < batch->num_chunks; chunk++)
      for (i64 head = 0; head < net->num_key_heads; head++)
        run_chunk(net, batch->chunks + chunk, head, projected, gated);
    project(net->out_proj, gated, y, residual, low, num_tokens);
  }
  free(low);
  return 0;
}
