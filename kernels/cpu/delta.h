// The gated delta net. recurrence.py is the specification, and layout.py describes the state plan.
//
// A prompt's token, a draft and a replayed token all take the same instructions, and so give the same bits.
#pragma once
#include <stdlib.h>

#include "attention.h"
#include "team.h"

#define STATE_VECS (LANES == 16 ? 1 : 16 / LANES)  // 16 columns of a head's state: they stay in the first-level cache
#define COLUMNS (STATE_VECS * LANES)
#define L2_EPS 1e-6f

typedef struct {
  const float *convolution, *decay_rate, *decay_bias, *norm;
  int32_t key_heads, value_heads, key_dim, value_dim, taps;  // both dimensions are multiples of 16
} DeltaNet;

typedef struct {
  int32_t entry, replayed, committed, saved, saved_entry;
} StatePlan;

typedef struct {
  const DeltaNet *net;
  const Batch *batch;
  const int32_t *plan;
  const float *projected;  // [tokens, kept + the gate]
  float *prepared;         // [rows, kept]: unit queries and keys, values, strengths and decays
  float *states, *recent;  // one layer's
  int32_t ring;
} Recurrence;

INLINE int channels_of(const DeltaNet *n) { return 2 * n->key_heads * n->key_dim + n->value_heads * n->value_dim; }
INLINE int kept_of(const DeltaNet *n) { return channels_of(n) + 2 * n->value_heads; }

// A sequence's rows of `prepared` lie together, after those of the sequences before it and room for their replays.
static float *new_prepared(const DeltaNet *n, const Batch *b, int ring) {
  return malloc(sizeof(float) * kept_of(n) * (b->tokens + (int64_t)b->sequences * ring));
}

INLINE float *prepared_at(const Recurrence *r, int sequence, int row) {
  return r->prepared + ((int64_t)r->batch->query_starts[sequence] + sequence * r->ring + row) * kept_of(r->net);
}

INLINE const StatePlan *plan_of(const Recurrence *r, int sequence) { return (const StatePlan *)r->plan + sequence; }
INLINE int count_of(const Batch *b, int sequence) { return b->query_starts[sequence + 1] - b->query_starts[sequence]; }

INLINE float *recent_at(const Recurrence *r, int64_t entry, int position) {
  return r->recent + (entry * r->ring + position % r->ring) * kept_of(r->net);
}

// The projections of the token at a position: the pass's own, or the ring's for an earlier one.
INLINE const float *projections_at(const Recurrence *r, int sequence, int position) {
  const Batch *b = r->batch;
  const int64_t token = b->query_starts[sequence + 1] - (b->context_lengths[sequence] - position);
  if (token < b->query_starts[sequence]) return recent_at(r, plan_of(r, sequence)->entry, position);
  return r->projected + token * (kept_of(r->net) + r->net->value_heads * r->net->value_dim);
}

INLINE int position_of(const Recurrence *r, int sequence, int row) {
  return r->batch->context_lengths[sequence] - count_of(r->batch, sequence) - plan_of(r, sequence)->replayed + row;
}

static void prepare_row(const Recurrence *r, int sequence, int row) {
  const DeltaNet *n = r->net;
  const int channels = channels_of(n), position = position_of(r, sequence, row), taps = MIN(n->taps, position + 1);
  const float *window[taps];
  float *out = prepared_at(r, sequence, row);
  for (int tap = 0; tap < taps; tap++) window[tap] = projections_at(r, sequence, position - tap);
  for (int i = 0; i < channels; i += LANES) {
    vec sum = splat(0);
    for (int tap = 0; tap < taps; tap++)
      sum = multiply_add(sum, *(const vec *)(window[tap] + i), *(const vec *)(n->convolution + tap * channels + i));
    *(vec *)(out + i) = silu(sum);
  }
  for (int head = 0; head < 2 * n->key_heads; head++) {
    float *x = out + head * n->key_dim, scale = 1 / sqrtf(sum_of_squares(x, n->key_dim) + L2_EPS);
    if (head < n->key_heads) scale /= sqrtf(n->key_dim);
    for (int i = 0; i < n->key_dim; i += LANES) *(vec *)(x + i) *= scale;
  }
  for (int head = 0; head < n->value_heads; head++) {
    const float a = window[0][channels + n->value_heads + head] + n->decay_bias[head];
    out[channels + head] = 1 / (1 + expf(-window[0][channels + head]));
    out[channels + n->value_heads + head] = expf(-n->decay_rate[head] * (MAX(a, 0) + log1pf(expf(-fabsf(a)))));
  }
  const StatePlan *plan = plan_of(r, sequence);
  if (row + 1 == plan->saved)
    for (int tap = 0; tap < MIN(taps, n->taps - 1); tap++)
      memcpy(recent_at(r, plan->saved_entry, position - tap), window[tap], sizeof(float) * kept_of(n));
}

// One token's step on some columns of a head's state, [key_dim, COLUMNS]. Columns do not mix.
static __attribute__((noinline)) void advance(vec *state, int key_dim, const float *q, const float *k, const float *v,
                                              float strength, float decay, float *out) {
  // Four sums for each vector, or each multiply-add would wait for the last.
  vec sums[4][STATE_VECS] = {0}, change[STATE_VECS];
#define EACH_ENTRY for (int i = 0; i < key_dim; i += 4) UNROLL for (int j = 0; j < 4; j++) UNROLL for (int c = 0; c < STATE_VECS; c++)
#define TOTAL(c) ((sums[0][c] + sums[1][c]) + (sums[2][c] + sums[3][c]))
  EACH_ENTRY sums[j][c] += state[(i + j) * STATE_VECS + c] * k[i + j];
  for (int c = 0; c < STATE_VECS; c++) change[c] = strength * (*(const vec *)(v + c * LANES) - decay * TOTAL(c));
  memset(sums, 0, sizeof(sums));
  EACH_ENTRY {
    vec *entry = state + (i + j) * STATE_VECS + c;
    *entry = *entry * decay + change[c] * k[i + j];
    sums[j][c] += *entry * q[i + j];
  }
  for (int c = 0; c < STATE_VECS; c++) *(vec *)(out + c * LANES) = TOTAL(c);
}

// A head's state is stored as [value_dim / COLUMNS, key_dim, COLUMNS], so that each part is one run of memory.
static void recur(const Recurrence *r, int sequence, int head, float *out) {
  const DeltaNet *n = r->net;
  const StatePlan *plan = plan_of(r, sequence);
  const int rows = plan->replayed + count_of(r->batch, sequence), size = n->key_dim * COLUMNS, keys = n->key_heads * n->key_dim;
  const int64_t entry_size = (int64_t)n->value_heads * n->key_dim * n->value_dim;
  const int key_head = head / (n->value_heads / n->key_heads), width = n->value_heads * n->value_dim;
  vec state[n->key_dim * STATE_VECS];
  float unused[COLUMNS];
  for (int column = head * n->value_dim; column < (head + 1) * n->value_dim; column += COLUMNS) {
    float *stored = r->states + (int64_t)column * n->key_dim;
    if (position_of(r, sequence, 0)) memcpy(state, stored + plan->entry * entry_size, sizeof(float) * size);
    else memset(state, 0, sizeof(float) * size);
    for (int row = 0; row < rows; row++) {
      const float *x = prepared_at(r, sequence, row), *gates = x + channels_of(n) + head;
      const int64_t token = r->batch->query_starts[sequence] + row - plan->replayed;
      advance(state, n->key_dim, x + key_head * n->key_dim, x + keys + key_head * n->key_dim, x + 2 * keys + column,
              gates[0], gates[n->value_heads], row < plan->replayed ? unused : out + token * width + column);
      if (row + 1 == plan->committed) memcpy(stored + plan->entry * entry_size, state, sizeof(float) * size);
      if (row + 1 == plan->saved) memcpy(stored + plan->saved_entry * entry_size, state, sizeof(float) * size);
    }
  }
}

// `out` is [tokens, value_heads * value_dim]. Every thread of a team calls it.
static void team_delta_net(Team *team, const Recurrence *r, float eps, float *out) {
  const DeltaNet *n = r->net;
  const Batch *b = r->batch;
  const int width = n->value_heads * n->value_dim;
#pragma omp for collapse(2) schedule(static, 1) nowait
  for (int sequence = 0; sequence < b->sequences; sequence++)
    for (int row = 0; row < b->max_query + r->ring; row++)
      if (row < plan_of(r, sequence)->replayed + count_of(b, sequence)) prepare_row(r, sequence, row);
  team_wait(team);
#pragma omp for collapse(2) schedule(dynamic) nowait
  for (int sequence = 0; sequence < b->sequences; sequence++)
    for (int head = 0; head < n->value_heads; head++) recur(r, sequence, head, out);
  team_wait(team);
#pragma omp for collapse(2) schedule(static, 1) nowait
  for (int sequence = 0; sequence < b->sequences; sequence++)
    for (int left = 1; left <= b->max_query; left++) {
      if (left > count_of(b, sequence)) continue;
      const int position = b->context_lengths[sequence] - left;
      const float *own = projections_at(r, sequence, position);
      float *y = out + (int64_t)(b->query_starts[sequence + 1] - left) * width;
      for (int i = 0; i < width; i += n->value_dim) rms_norm(y + i, n->norm, n->value_dim, eps, y + i);
      for (int i = 0; i < width; i += LANES) *(vec *)(y + i) *= silu(*(const vec *)(own + kept_of(n) + i));
      if (left <= r->ring) memcpy(recent_at(r, plan_of(r, sequence)->entry, position), own, sizeof(float) * kept_of(n));
    }
  team_wait(team);
}
