// The gated MLP, and mixtures of them. Every thread of a team calls each `team_` function.
#pragma once
#include <stdlib.h>

#include "matmul.h"

typedef struct {
  Matrix gate_up, down;
} Mlp;

typedef struct {
  Matrix router;
  const Mlp *each;
  int32_t count, top_k, normalises;
} Experts;

typedef struct {
  float *wide, *narrow;  // for a matmul's output and its input
  char *packed;
} Scratch;

// out [tokens, hidden] = the MLP of x, plus out if `add`.
static void team_mlp(Team *team, const Mlp *mlp, const float *x, int tokens, const Scratch *s, float *out, int add) {
  const int width = mlp->down.inputs;
  team_matmul(team, &mlp->gate_up, x, tokens, s->packed, s->wide, 0), team_wait(team);
#pragma omp for collapse(2) nowait
  for (int64_t t = 0; t < tokens; t++)
    for (int i = 0; i < width; i += LANES) {
      const float *row = s->wide + t * 2 * width;
      vec gate = load_some(row + i, width - i, 0), up = load_some(row + width + i, width - i, 0);
      store_some(s->narrow + t * width + i, width - i, silu(gate) * up);
    }
  team_wait(team);
  team_matmul(team, &mlp->down, s->narrow, tokens, s->packed, out, add), team_wait(team);
}

typedef struct {
  float *weights;  // [tokens, the router's outputs]: logits, then each expert's weight or NOT_CHOSEN
  float *rows;     // [tokens, hidden]: one expert's inputs, then its outputs
} Routing;

#define NOT_CHOSEN (-1.0f)

static Routing new_routing(const Experts *e, int64_t tokens) {
  return (Routing){malloc(sizeof(float) * tokens * e->router.outputs), malloc(sizeof(float) * tokens * e->router.inputs)};
}

static void free_routing(Routing *routing) { free(routing->weights), free(routing->rows); }

// In place, from one token's logits to its weights. Of equal logits the first is chosen.
static void route(const Experts *e, float *x) {
  int chosen[e->top_k];
  float shares[e->top_k], all = 0, total = 0, top = x[0];
  for (int i = 0; i < e->count; i++) top = MAX(top, x[i]);
  for (int i = 0; i < e->count; i++) all += expf(x[i] - top);
  for (int rank = 0; rank < e->top_k; rank++) {
    int best = 0;
    for (int i = 1; i < e->count; i++) best = x[i] > x[best] ? i : best;
    chosen[rank] = best, total += shares[rank] = expf(x[best] - top), x[best] = -INFINITY;
  }
  for (int i = 0; i < e->count; i++) x[i] = NOT_CHOSEN;
  for (int rank = 0; rank < e->top_k; rank++) x[chosen[rank]] = shares[rank] / (e->normalises ? total : all);
  if (e->router.outputs > e->count) x[e->count] = 1 / (1 + expf(-x[e->count]));
}

// Adds to `out`. Each expert's weights are read once for all its tokens, and a token's experts add up in their order.
static void team_experts(Team *team, const Experts *e, const Mlp *shared, const float *x, int tokens,
                         const Routing *routing, const Scratch *s, float *out) {
  const int64_t hidden = e->router.inputs, stride = e->router.outputs;
  int *own = malloc(sizeof(int) * tokens);
  team_matmul(team, &e->router, x, tokens, s->packed, routing->weights, 0), team_wait(team);
#pragma omp for nowait
  for (int t = 0; t < tokens; t++) route(e, routing->weights + t * stride);
  team_wait(team);
  for (int expert = 0; expert < stride; expert++) {
    int count = 0;
    for (int t = 0; t < tokens; t++)
      if (routing->weights[t * stride + expert] != NOT_CHOSEN) own[count++] = t;
    if (!count) continue;
#pragma omp for nowait
    for (int row = 0; row < count; row++) memcpy(routing->rows + row * hidden, x + own[row] * hidden, sizeof(float) * hidden);
    team_wait(team);
    team_mlp(team, expert < e->count ? e->each + expert : shared, routing->rows, count, s, routing->rows, 0);
#pragma omp for nowait
    for (int row = 0; row < count; row++) {
      const vec weight = splat(routing->weights[own[row] * stride + expert]);
      float *sum = out + own[row] * hidden;
      for (int i = 0; i < hidden; i += LANES) {
        const vec y = load_some(routing->rows + row * hidden + i, hidden - i, 0);
        store_some(sum + i, hidden - i, multiply_add(load_some(sum + i, hidden - i, 0), weight, y));
      }
    }
    team_wait(team);
  }
  free(own);
}
