/* A mixture's experts. Each choice of an expert is a row, and the rows are sorted so that an expert multiplies
 * its own together. A token sums its rows in the order of its choices, so its bits do not depend on the batch. */

#include "experts.h"

#include <omp.h>

enum {
  GROUP_ROWS = 10 * ROWS, /* at most, so that they stay in the cache and a busy expert is shared */
  TASKS_PER_THREAD = 8,   /* at least, so that the threads finish together */
};

/* Neighbouring rows of one expert. */
typedef struct {
  i64 expert, first_row, num_rows;
} Group;

void route(float *logits, i64 num_experts, i64 top_k, int normalise, i64 *chosen, float *weights) {
  i64 size = num_experts;
  while (size % LANES) logits[size++] = -INFINITY;
  float max = max_of(logits, size);
  floats sums = {0};
  for (i64 i = 0; i < size; i += LANES) sums += *(floats *)(logits + i) = exponential(load(logits, i, 0) - max);
  float total = sum_of(sums), chosen_total = 0;
  for (i64 k = 0; k < top_k; k++) {
    i64 best = 0;
    for (i64 expert = 1; expert < num_experts; expert++)
      if (logits[expert] > logits[best]) best = expert;
    chosen[k] = best;
    chosen_total += weights[k] = logits[best] / total;
    logits[best] = -1;
  }
  for (i64 k = 0; normalise && k < top_k; k++) weights[k] /= chosen_total;
}

/* Gives each choice its row, and cuts each expert's rows into even groups. Returns the number of groups. */
static i64 sort_by_expert(const i64 *chosen, i64 num_choices, i64 num_experts, i64 *row_of, Group *groups) {
  i64 counts[num_experts], next_rows[num_experts], num_groups = 0;
  memset(counts, 0, sizeof counts);
  for (i64 i = 0; i < num_choices; i++) counts[chosen[i]]++;
  for (i64 expert = 0, row = 0; expert < num_experts; expert++) {
    next_rows[expert] = row;
    i64 end = row + counts[expert];
    for (i64 left = (counts[expert] + GROUP_ROWS - 1) / GROUP_ROWS; left; left--) {
      groups[num_groups] = (Group){expert, row, (end - row) / left};
      row += groups[num_groups++].num_rows;
    }
  }
  for (i64 i = 0; i < num_choices; i++) row_of[i] = next_rows[chosen[i]]++;
  return num_groups;
}

/* One of the matrices in a stack, each of which has `size` outputs. */
static Panels matrix_at(const Panels *stack, i64 index, i64 size) {
  Panels matrix = *stack;
  matrix.words += index * size * b_words(stack->format, stack->in_features);
  matrix.out_features = size;
  return matrix;
}

/* Multiplies each group by its expert's matrix, or with `gated` by its two, for `size` outputs.
 * The threads that call it take whole groups or, where those are few, some panels of one. */
static void grouped_matmul(const Experts *experts, int gated, const Group *groups, i64 num_groups, const float *x,
                           float *y, i64 size) {
  const Panels *stack = gated ? experts->gate_up : experts->down;
  i64 num_panels = size / WIDTH;
  i64 parts = MIN(num_panels, (TASKS_PER_THREAD * omp_get_num_threads() + num_groups - 1) / num_groups);
#pragma omp for schedule(dynamic)
  for (i64 task = 0; task < num_groups * parts; task++) {
    Group group = groups[task / parts];
    Panels weight = matrix_at(stack, gated ? 2 * group.expert + 1 : group.expert, size);
    Panels gate_weight = gated ? matrix_at(stack, 2 * group.expert, size) : weight;
    Linear linear = {&weight}, gate = {&gate_weight};
    Product product = {&linear, gated ? &gate : 0,
                       .x = x + group.first_row * a_words(stack->format, stack->in_features),
                       .x_stride = stack->in_features,
                       .y = y + group.first_row * (gated ? a_words(stack->format, size) : size),
                       .y_bf16 = gated && stack->format == DOT,
                       .gelu = experts->gelu};
    i64 part = task % parts;
    matmul_alone(&product, group.num_rows, part * num_panels / parts, (part + 1) * num_panels / parts);
  }
}

int run_experts(const Experts *experts, const float *x, const i64 *chosen, const float *weights, float *y,
                const float *residual, i64 num_tokens, i64 top_k, i64 num_threads) {
  i64 num_rows = num_tokens * top_k;
  if (!num_rows) return 0;
  i64 hidden_size = experts->gate_up->in_features;
  i64 inner_size = experts->down->in_features;
  i64 x_words = a_words(experts->gate_up->format, hidden_size);
  float *rows = allocate(num_rows * (hidden_size + inner_size + (sizeof(i64) + sizeof(Group)) / 4));
  if (!rows) return 1;
  float *gated = rows + num_rows * hidden_size; /* `rows` holds the experts' inputs, and later their outputs */
  i64 *row_of = (i64 *)(gated + num_rows * inner_size);
  Group *groups = (Group *)(row_of + num_rows);
  i64 num_groups = sort_by_expert(chosen, num_rows, experts->num_experts, row_of, groups);
#pragma omp parallel num_threads(num_threads)
  {
#pragma omp for
    for (i64 i = 0; i < num_rows; i++) memcpy(rows + row_of[i] * x_words, x + i / top_k * x_words, 4 * x_words);
    grouped_matmul(experts, 1, groups, num_groups, rows, gated, inner_size);
    grouped_matmul(experts, 0, groups, num_groups, gated, rows, hidden_size);
#pragma omp for nowait
    for (i64 t = 0; t < num_tokens; t++)
      for (i64 i = 0; i < hidden_size; i += LANES) {
        floats sum = {0};
        for (i64 k = t * top_k; k < (t + 1) * top_k; k++)
          sum += weights[k] * load(rows, row_of[k] * hidden_size + i, 0);
        if (residual) sum += load(residual, t * hidden_size + i, 0);
        store(y, t * hidden_size + i, 0, sum);
      }
  }
  free(rows);
  return 0;
}
