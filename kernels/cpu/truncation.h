// Top-k and top-p without a sort: bisect for the least score that is kept, dropping the scores that are
// settled, so that each step reads fewer than the one before.
#pragma once
#include <stdlib.h>

#include "vector.h"

// The greatest of `scores` at which the `weights` of it and all above it reach `needed`. Both are overwritten.
static float least_kept(float *scores, float *weights, int count, double needed) {
  for (;;) {
    float low = INFINITY, high = -INFINITY;
    for (int i = 0; i < count; i++) low = MIN(scores[i], low), high = scores[i] > high ? scores[i] : high;
    if (!(low < high)) return low;
    float middle = 0.5f * low + 0.5f * high, pivot = middle > low ? middle : high;
    double above = 0;
    for (int i = 0; i < count; i++) above += scores[i] >= pivot ? weights[i] : 0;
    int is_enough = above >= needed, kept = 0;
    if (!is_enough) needed -= above;
    for (int i = 0; i < count; i++) {
      scores[kept] = scores[i], weights[kept] = weights[i];
      kept += (scores[i] >= pivot) == is_enough;
    }
    count = kept;
  }
}

static void keep_likeliest_in(float *row, int vocab, int64_t top_k, float top_p) {
  float *scores = malloc(2 * sizeof(float) * (vocab + LANES)), *weights = scores + vocab + LANES;
  float least = -INFINITY;
  int count = 0;
  if (top_k && top_k < vocab) {
    for (int i = 0; i < vocab; i++) scores[count] = row[i], weights[count] = 1, count += row[i] > -INFINITY;
    least = least_kept(scores, weights, count, top_k);
  }
  if (top_p < 1) {
    vec best = splat(-INFINITY);
    for (int i = 0; i < vocab; i += LANES) {
      vec part = load_some(row + i, vocab - i, -INFINITY);
      best = choose(part > best, part, best);
    }
    float top = max_lanes(best);
    vec total = splat(0);
    for (int i = 0; i < vocab; i += LANES) {
      vec part = load_some(row + i, vocab - i, -INFINITY);
      total += *(vec *)(weights + i) = choose(part >= least, vexp(part - top), splat(0));
    }
    // The tokens that this leaves out hold at most half of what the nucleus can spare.
    float mass = sum_lanes(total), slight = 0.5f * (1 - top_p) * mass / vocab;
    count = 0;
    for (int i = 0; i < vocab; i++)
      if (weights[i] > slight) scores[count] = row[i], weights[count++] = weights[i];
    if (count) least = least_kept(scores, weights, count, (double)top_p * mass);
  }
  for (int i = 0; i < vocab; i++) row[i] = row[i] < least ? -INFINITY : row[i];
  free(scores);
}
