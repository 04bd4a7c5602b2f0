/* Paged attention that reads the cache in place. A block has WIDTH slots; `attention.py` has its layout.
 * Neighbouring tokens that have the same block read it together: those of a chunk, and samples of one prompt. */

#define SHORT_LOOPS
#include "attention.h"

enum { MAX_GROUP_ROWS = 48 }; /* tokens in a group, times query heads for each key head */

/* The words that one block holds for one key head, of keys or of values. */
INLINE i64 head_words(const PagedLayer *layer) { return b_words(layer->format, WIDTH * layer->head_size); }

/* Stores the step's keys and values in their slots. */
static void write_cache(const BatchMetadata *batch, const PagedLayer *layer, const float *key,
                        const float *value) {
  i64 num_kv_heads = layer->num_kv_heads;
  i64 head_size = layer->head_size;
#pragma omp for
  for (i64 row = 0; row < batch->num_tokens * num_kv_heads; row++) {
    i64 token = row / num_kv_heads;
    i64 position = batch->positions[token];
    i64 block = batch->block_tables[batch->table_offsets[token] + position / WIDTH];
    i64 slot = position % WIDTH;
    i64 start = (block * num_kv_heads + row % num_kv_heads) * head_words(layer);
    float *keys = layer->keys + start + slot;
    if (layer->format == FLOAT32) {
      for (i64 d = 0; d < head_size; d++) keys[d * WIDTH] = key[row * head_size + d];
      memcpy(layer->values + start + slot * head_size, value + row * head_size, 4 * head_size);
      continue;
    }
    half *values = (half *)(layer->values + start + slot / 2 * head_size) + slot % 2;
    for (i64 d = 0; d < head_size; d += LANES) {
      halves new_keys = narrow(load(key, row * head_size + d, 0));
      halves new_values = narrow(load(value, row * head_size + d, 0));
      for (int i = 0; i < LANES; i += 2) memcpy(keys + (d + i) / 2 * WIDTH, (half *)&new_keys + i, 4);
      for (int i = 0; i < LANES; i++) values[2 * (d + i)] = new_values[i];
    }
  }
}

/* Fills the first slots of each forked sequence's new block. */
static void copy_blocks(const BatchMetadata *batch, const PagedLayer *layer) {
  i64 head_size = layer->head_size;
  for (const BlockCopy *copy = batch->copies; copy < batch->copies + batch->num_copies; copy++)
    for (i64 head = 0; head < layer->num_kv_heads; head++) {
      i64 from = (copy->source * layer->num_kv_heads + head) * head_words(layer);
      i64 to = (copy->target * layer->num_kv_heads + head) * head_words(layer);
      for (i64 i = 0; i < head_words(layer); i += WIDTH)
        memmove(layer->keys + to + i, layer->keys + from + i, 4 * copy->num_slots);
      i64 whole_words = b_words(layer->format, copy->num_slots) * head_size;
      memmove(layer->values + to, layer->values + from, 4 * whole_words);
      if (layer->format != FLOAT32 && copy->num_slots % 2) /* the other half of these words is the fork's own */
        for (i64 i = whole_words; i < whole_words + head_size; i++)
          *(half *)(layer->values + to + i) = *(half *)(layer->values + from + i);
    }
}

/* One reading of a block, for neighbouring rows. Its first `num_slots` positions are in use. */
typedef struct {
  i64 offset; /* of the block in the keys and in the values */
  i64 position, num_slots, first_row, num_rows;
} Visit;

/* What a group's row keeps between blocks. Only the positions [from, to) count for it. */
typedef struct {
  floats maxima, totals;
  i64 from, to;
} __attribute__((aligned(4 * LANES))) Row;

/* The work of a group of tokens on one key head. Each token has a row for each query head of that key head.
 * `scores` has WIDTH values for each row of each visit, in the order of the visits. */
typedef struct {
  const PagedLayer *layer;
  float *query, *sums, *scores;
  Row *rows;
  Visit *visits;
  i64 num_visits;
} Work;

/* Lists the visits of the tokens [first, end) by position, which is the order of the terms in a row's sums. */
static void plan_visits(Work *work, const BatchMetadata *batch, i64 head, i64 first, i64 end) {
  const PagedLayer *layer = work->layer;
  i64 from = batch->max_seq_len, to = 0;
  for (i64 row = 0; row < (end - first) * layer->queries_per_kv; row++) {
    i64 token = first + row / layer->queries_per_kv;
    i64 length = batch->last_keys[token] + 1;
    i64 start = layer->window ? MAX(0, batch->positions[token] + 1 - layer->window) : 0;
    work->rows[row] = (Row){.maxima = -FLT_MAX + (floats){0}, .from = start, .to = length};
    from = MIN(from, start), to = MAX(to, length);
  }
  work->num_visits = 0;
  for (i64 position = from / WIDTH * WIDTH; position < to; position += WIDTH) {
    Visit *visit = 0;
    for (i64 token = first, row = 0; token < end; token++, row += layer->queries_per_kv) {
      if (position >= work->rows[row].to || position + WIDTH <= work->rows[row].from) {
        visit = 0;
        continue;
      }
      i64 block = batch->block_tables[batch->table_offsets[token] + position / WIDTH];
      i64 offset = (block * layer->num_kv_heads + head) * head_words(layer);
      if (!visit || visit->offset != offset) {
        visit = work->visits + work->num_visits++;
        *visit = (Visit){offset, position, .first_row = row};
      }
      visit->num_rows += layer->queries_per_kv;
      visit->num_slots = MAX(visit->num_slots, MIN(WIDTH, work->rows[row].to - position));
    }
  }
}

/* Multiplies some queries by the keys of one block. */
INLINE void score_tile(int rows, Format format, float *scores, const float *query, const float *keys,
                       i64 head_size, Prefetch prefetch) {
  floats sums[ROWS][2] = {0};
  multiply(rows, format, sums, query, a_words(format, head_size), keys, WIDTH, b_words(format, head_size),
           prefetch);
  store_rows(rows, sums, scores, WIDTH);
}

/* Adds the first `num_slots` values of one block, weighted, to some rows of `out`. */
INLINE void value_tile(int rows, Format format, float *out, const float *weights, const float *values,
                       i64 head_size, i64 num_slots, Prefetch prefetch) {
  i64 depth = format == FLOAT32 ? num_slots : (num_slots + 1) / 2;
  for (i64 d = 0; d < head_size; d += WIDTH, prefetch.at += depth * prefetch.step) {
    floats sums[ROWS][2] = {0};
    multiply(rows, format, sums, weights, WIDTH, values + d, head_size, depth, prefetch);
    add_rows(rows, sums, out + d, head_size);
    store_rows(rows, sums, out + d, head_size);
  }
}

/* Copies a block's first bfloat16 values, without the slot that shares their last words: it may hold NaN. */
static const float *without_odd_slot(float *copy, const float *values, i64 num_slots, i64 head_size) {
  i64 whole_words = num_slots / 2 * head_size;
  memcpy(copy, values, 4 * whole_words);
  for (i64 i = whole_words; i < whole_words + head_size; i += LANES)
    *(words *)(copy + i) = *(words *)(values + i) & 0xffff;
  return copy;
}

/* tanh(x), from e^-2|x|, which cannot overflow. */
INLINE floats hyperbolic_tangent(floats x) {
  floats small = exponential((floats)((words)(2 * x) | 0x80000000));
  return (floats)((words)((1 - small) / (1 + small)) | ((words)x & 0x80000000));
}

/* Sets the scores that do not count for a row to minus infinity. The first is that of `position`. */
INLINE floats masked(floats scores, const Row *row, i64 position) {
  for (int lane = 0; lane < LANES; lane++)
    if (position + lane < row->from || position + lane >= row->to) scores[lane] = -INFINITY;
  return scores;
}

/* Scales, caps and masks a visit's scores, and notes the largest of each row. */
static void finish_scores(const Work *work, const Visit *visit, float *scores) {
  float scale = work->layer->scale, cap = work->layer->softcap;
  if (cap) {
    for (i64 i = 0; i < visit->num_rows * WIDTH; i += LANES)
      store(scores, i, 0, hyperbolic_tangent(load(scores, i, 0) * (scale / cap)));
    scale = cap;
  }
  i64 position = visit->position;
  for (Row *row = work->rows + visit->first_row, *end = row + visit->num_rows; row < end; row++, scores += WIDTH) {
    floats left = load(scores, 0, 0) * scale, right = load(scores, LANES, 0) * scale;
    if (position < row->from || position + WIDTH > row->to) {
      left = masked(left, row, position);
      right = masked(right, row, position + LANES);
    }
    store(scores, 0, 0, left);
    store(scores, LANES, 0, right);
    row->maxima = larger(larger(row->maxima, left), right);
  }
}

/* Turns a visit's scores into softmax numerators, in place and as the operand a, and adds them to the totals. */
static void exponentiate(const Work *work, const Visit *visit, float *scores) {
  int bf16 = HAS_DOT && work->layer->format == DOT;
  for (Row *row = work->rows + visit->first_row, *end = row + visit->num_rows; row < end; row++, scores += WIDTH) {
    floats left = exponential(load(scores, 0, 0) - row->maxima);
    floats right = exponential(load(scores, LANES, 0) - row->maxima);
    store(scores, 0, bf16, left);
    store(scores, LANES, bf16, right);
    row->totals = row->totals + left + right;
  }
}

typedef enum { SCORE_KEYS, SUM_VALUES } Phase;

/* Runs one phase of all the visits. A visit's tiles share the fetching of the block that comes next. */
static void visit_blocks(const Work *work, Phase phase) {
  const PagedLayer *layer = work->layer;
  const float *cache = phase == SUM_VALUES ? layer->values : layer->keys;
  i64 head_size = layer->head_size;
  float *scores = work->scores;
  float copy[WIDTH / 2 * head_size] __attribute__((aligned(CACHE_LINE)));
  for (const Visit *visit = work->visits, *end = visit + work->num_visits; visit < end; visit++) {
    const float *block = cache + visit->offset;
    const float *next = visit + 1 < end ? cache + visit[1].offset : layer->values + work->visits->offset;
    i64 num_tiles = (visit->num_rows + ROWS - 1) / ROWS;
    i64 step = (4 * WIDTH + num_tiles - 1) / num_tiles;
    if (phase == SUM_VALUES) exponentiate(work, visit, scores);
    if (phase == SUM_VALUES && layer->format != FLOAT32 && visit->num_slots % 2)
      block = without_odd_slot(copy, block, visit->num_slots, head_size);
    for (i64 tile = 0, done = 0; tile < num_tiles; tile++) {
      i64 rows = (visit->num_rows - done) / (num_tiles - tile);
      i64 at = (visit->first_row + done) * head_size;
      Prefetch prefetch = {(const char *)next + tile * b_words(layer->format, head_size) * step, step / 2, step};
      if (phase == SUM_VALUES)
        WITH_ROWS_AND_FORMAT(rows, layer->format, value_tile, work->sums + at, scores + done * WIDTH, block,
                             head_size, visit->num_slots, prefetch)
      else
        WITH_ROWS_AND_FORMAT(rows, layer->format, score_tile, scores + done * WIDTH,
                             work->query + a_words(layer->format, at), block, head_size, prefetch)
      done += rows;
    }
    if (phase == SCORE_KEYS) finish_scores(work, visit, scores);
    scores += visit->num_rows * WIDTH;
  }
}

/* Attends for the tokens [first, end) and one key head. */
static void attend_group(Work *work, const BatchMetadata *batch, i64 head, i64 first, i64 end, const float *query,
                         void *out) {
  const PagedLayer *layer = work->layer;
  i64 head_size = layer->head_size;
  i64 num_rows = (end - first) * layer->queries_per_kv;
  i64 size = layer->queries_per_kv * head_size; /* of one token's queries for this key head */
  int bf16 = HAS_DOT && layer->format == DOT;   /* of the queries and the output */

  plan_visits(work, batch, head, first, end);
  for (i64 t = first; t < end; t++)
    for (i64 i = 0; i < size; i += LANES)
      store(work->query, (t - first) * size + i, bf16, load(query, (t * layer->num_kv_heads + head) * size + i, 0));
  visit_blocks(work, SCORE_KEYS);

  for (Row *row = work->rows; row < work->rows + num_rows; row++)
    row->maxima = max_of((float *)&row->maxima, LANES) + (floats){0};
  memset(work->sums, 0, 4 * num_rows * head_size);
  visit_blocks(work, SUM_VALUES);

  for (i64 row = 0; row < num_rows; row++) {
    i64 token = first + row / layer->queries_per_kv;
    i64 at = (token * layer->num_kv_heads + head) * size + row % layer->queries_per_kv * head_size;
    float total = sum_of(work->rows[row].totals);
    for (i64 i = 0; i < head_size; i += LANES)
      store(out, at + i, bf16, load(work->sums, row * head_size + i, 0) / total);
  }
}

int attend(const BatchMetadata *batch, const PagedLayer *layer, const float *query, const float *key,
           const float *value, void *out) {
  i64 num_tokens = batch->num_tokens;
  i64 enough_for_all_threads = num_tokens * layer->num_kv_heads / (2 * batch->num_threads);
  i64 max_tokens = MAX(1, MIN(MAX_GROUP_ROWS / layer->queries_per_kv, enough_for_all_threads));
  i64 num_groups = (num_tokens + max_tokens - 1) / max_tokens;
  i64 max_rows = max_tokens * layer->queries_per_kv;
  int failed = 0;
#pragma omp parallel num_threads(batch->num_threads) reduction(| : failed)
  {
    write_cache(batch, layer, key, value);
    if (batch->num_copies) {
#pragma omp single
      copy_blocks(batch, layer);
    }
    Row rows[max_rows];
    Visit *visits = malloc(sizeof(Visit) * max_tokens * batch->max_seq_len / WIDTH);
    float *scratch = aligned_alloc(4 * WIDTH, 4 * max_rows * (2 * layer->head_size + batch->max_seq_len));
    failed = !visits || !scratch;
#pragma omp for schedule(dynamic) nowait
    for (i64 item = 0; item < layer->num_kv_heads * num_groups; item++) {
      if (failed) continue;
      i64 group = item % num_groups, size = max_rows * layer->head_size;
      Work work = {layer, scratch, scratch + size, scratch + 2 * size, rows, visits};
      attend_group(&work, batch, item / num_groups, group * num_tokens / num_groups,
                   (group + 1) * num_tokens / num_groups, query, out);
    }
    free(visits);
    free(scratch);
  }
  return failed;
}
