// Ragged causal attention that reads cache pages in place.
//
// A head's key page is [head_dim, PAGE], so one vector scores LANES keys; its value page is
// [PAGE, head_dim]. head_dim is a multiple of 16.
#pragma once
#include <stdlib.h>

#include "vector.h"

#define PAGE 16
#define PAGE_VECS (PAGE / LANES)
#define QUERY_TILE (LANES == 4 ? 2 : 4)  // rows that share each load of a key or value
#define QUERY_BLOCK 32                   // rows that one thread takes, reusing a head's pages from L2

typedef struct {
  const int32_t *positions, *slots, *query_starts, *context_lengths, *page_table;
  int32_t tokens, sequences, max_pages, max_query;
} Batch;

typedef struct {
  const float *q;  // [tokens, heads, head_dim], `q_stride` floats between tokens
  float *keys, *values, *out;
  int32_t q_stride, heads, kv_heads, head_dim, window;
  float scale;
} Attention;

// Turns scores into unnormalised weights, 0 outside [first, last]; returns their sum.
static float soften(float *scores, int begin, int end, int first, int last) {
  for (int i = begin; i < first; i++) scores[i] = -INFINITY;
  for (int i = last + 1; i < end; i++) scores[i] = -INFINITY;
  vec best = splat(-INFINITY), total = splat(0);
  for (int i = begin; i < end; i += LANES) best = choose(*(vec *)(scores + i) > best, *(vec *)(scores + i), best);
  float top = max_lanes(best);
  for (int i = begin; i < end; i += LANES) total += *(vec *)(scores + i) = vexp(*(vec *)(scores + i) - top);
  return sum_lanes(total);
}

// Rows count a sequence's (token, head in group) pairs for one key head.
INLINE void attend_tile(const Attention *a, const Batch *b, int sequence, int kv_head, int row, const int rows,
                        float *scores) {
  const int group = a->heads / a->kv_heads, dim = a->head_dim;
  const int64_t width = b->max_pages * PAGE, page_size = (int64_t)a->kv_heads * PAGE * dim;
  const int32_t *pages = b->page_table + (int64_t)sequence * b->max_pages;
  const float *keys = a->keys + kv_head * PAGE * dim, *values = a->values + kv_head * PAGE * dim;
  const float *q[QUERY_TILE];
  float *out[QUERY_TILE], totals[QUERY_TILE];
  int first[QUERY_TILE], last[QUERY_TILE];
  for (int r = 0; r < rows; r++) {
    int64_t token = b->query_starts[sequence] + (row + r) / group, head = kv_head * group + (row + r) % group;
    q[r] = a->q + token * a->q_stride + head * dim;
    out[r] = a->out + (token * a->heads + head) * dim;
    last[r] = b->positions[token];
    first[r] = a->window && last[r] >= a->window ? last[r] - a->window + 1 : 0;
    memset(out[r], 0, dim * sizeof(float));
  }
  const int begin = first[0] / PAGE, end = last[rows - 1] / PAGE + 1;

  for (int page = begin; page < end; page++) {
    const float *k = keys + pages[page] * page_size;
    const float *next = page + 1 < end ? keys + pages[page + 1] * page_size : values + pages[begin] * page_size;
    vec sums[QUERY_TILE][PAGE_VECS] = {0};
    for (int d = 0; d < dim; d++) {
      __builtin_prefetch(next + d * PAGE);
      UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int c = 0; c < PAGE_VECS; c++) sums[r][c] += q[r][d] * *(const vec *)(k + d * PAGE + c * LANES);
    }
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int c = 0; c < PAGE_VECS; c++)
        *(vec *)(scores + r * width + page * PAGE + c * LANES) = sums[r][c] * a->scale;
  }
  for (int r = 0; r < rows; r++) totals[r] = soften(scores + r * width, begin * PAGE, end * PAGE, first[r], last[r]);

  for (int page = begin; page < end; page++) {
    const float *v = values + pages[page] * page_size, *next = values + pages[MIN(page + 1, end - 1)] * page_size;
    const int filled = MIN(PAGE, last[rows - 1] + 1 - page * PAGE);
    for (int d = 0; d < dim; d += PAGE) {
      vec sums[QUERY_TILE][PAGE_VECS];
      UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int c = 0; c < PAGE_VECS; c++) sums[r][c] = *(vec *)(out[r] + d + c * LANES);
      for (int i = 0; i < filled; i++) {
        __builtin_prefetch(next + (d + i) * PAGE);
        UNROLL for (int r = 0; r < rows; r++)
          UNROLL for (int c = 0; c < PAGE_VECS; c++)
            sums[r][c] += scores[r * width + page * PAGE + i] * *(const vec *)(v + i * dim + d + c * LANES);
      }
      UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int c = 0; c < PAGE_VECS; c++) *(vec *)(out[r] + d + c * LANES) = sums[r][c];
    }
  }
  for (int r = 0; r < rows; r++)
    for (int d = 0; d < dim; d += LANES) *(vec *)(out[r] + d) /= totals[r];
}

// Every thread of a team calls it, then waits.
static void team_attention(const Attention *a, const Batch *b) {
  const int group = a->heads / a->kv_heads, blocks = (b->max_query * group + QUERY_BLOCK - 1) / QUERY_BLOCK;
  float *scores = malloc(sizeof(float) * QUERY_TILE * b->max_pages * PAGE);
#pragma omp for collapse(3) schedule(dynamic) nowait
  for (int sequence = 0; sequence < b->sequences; sequence++)
    for (int kv_head = 0; kv_head < a->kv_heads; kv_head++)
      for (int block = 0; block < blocks; block++) {
        int rows = (b->query_starts[sequence + 1] - b->query_starts[sequence]) * group;
        int end = MIN(rows, (block + 1) * QUERY_BLOCK);
        for (int row = block * QUERY_BLOCK; row < end; row += QUERY_TILE) switch (MIN(QUERY_TILE, end - row)) {
          case 1: attend_tile(a, b, sequence, kv_head, row, 1, scores); break;
          case 2: attend_tile(a, b, sequence, kv_head, row, 2, scores); break;
          case 3: attend_tile(a, b, sequence, kv_head, row, MIN(3, QUERY_TILE), scores); break;
          default: attend_tile(a, b, sequence, kv_head, row, QUERY_TILE, scores);
        }
      }
  free(scores);
}
