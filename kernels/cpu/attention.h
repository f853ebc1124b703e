// Ragged causal attention that reads cache pages in place.
//
// A head's key page is [head_dim, PAGE], so one vector scores LANES keys; its value page is
// [PAGE, head_dim]. head_dim is a multiple of 16. Pages hold float32s, or bfloat16s if `is_half`.
#pragma once
#include <stdlib.h>

#include "vector.h"

#define PAGE 16
#define PAGE_VECS (PAGE / LANES)
#define QUERY_TILE (LANES / 2)           // rows that share each load of a key or value
#define QUERY_BLOCK 32                   // rows that one thread takes, reusing a head's pages from L2

typedef struct {
  const int32_t *positions, *slots, *query_starts, *context_lengths, *page_table;
  int32_t tokens, sequences, max_pages, max_query;
} Batch;

typedef struct {
  const float *q;  // [tokens, heads, head_dim], `q_stride` floats between tokens
  char *keys, *values;
  float *out;
  int32_t q_stride, heads, kv_heads, head_dim, window, is_half;
  float scale;
} Attention;

INLINE int cached_bytes(int is_half) { return is_half ? 2 : 4; }

INLINE vec load_cached(const char *pages, int index, const int is_half) {
  return is_half ? load_bfloat16(pages + 2 * index) : *(const vec *)(pages + 4 * index);
}

// Rounds to the nearest, and ties to even.
INLINE void store_cached(char *pages, int64_t index, float x, int is_half) {
  uint32_t bits;
  memcpy(&bits, &x, 4);
  if (is_half) ((uint16_t *)pages)[index] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  else ((float *)pages)[index] = x;
}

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
                        const int is_half, float *scores) {
  const int group = a->heads / a->kv_heads, dim = a->head_dim, size = cached_bytes(is_half);
  const int64_t width = b->max_pages * PAGE, page_size = (int64_t)a->kv_heads * PAGE * dim * size;
  const int32_t *pages = b->page_table + (int64_t)sequence * b->max_pages;
  const char *keys = a->keys + kv_head * PAGE * dim * size, *values = a->values + kv_head * PAGE * dim * size;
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
    const char *k = keys + pages[page] * page_size;
    const char *next = page + 1 < end ? keys + pages[page + 1] * page_size : values + pages[begin] * page_size;
    vec sums[QUERY_TILE][PAGE_VECS] = {0};
    for (int d = 0; d < dim; d++) {
      __builtin_prefetch(next + d * PAGE * size);
      UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int c = 0; c < PAGE_VECS; c++) sums[r][c] += q[r][d] * load_cached(k, d * PAGE + c * LANES, is_half);
    }
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int c = 0; c < PAGE_VECS; c++)
        *(vec *)(scores + r * width + page * PAGE + c * LANES) = sums[r][c] * a->scale;
  }
  for (int r = 0; r < rows; r++) totals[r] = soften(scores + r * width, begin * PAGE, end * PAGE, first[r], last[r]);

  for (int page = begin; page < end; page++) {
    const char *v = values + pages[page] * page_size, *next = values + pages[MIN(page + 1, end - 1)] * page_size;
    const int filled = MIN(PAGE, last[rows - 1] + 1 - page * PAGE);
    for (int d = 0; d < dim; d += PAGE) {
      vec sums[QUERY_TILE][PAGE_VECS];
      UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int c = 0; c < PAGE_VECS; c++) sums[r][c] = *(vec *)(out[r] + d + c * LANES);
      for (int i = 0; i < filled; i++) {
        __builtin_prefetch(next + (d + i) * PAGE * size);
        UNROLL for (int r = 0; r < rows; r++)
          UNROLL for (int c = 0; c < PAGE_VECS; c++)
            sums[r][c] += scores[r * width + page * PAGE + i] * load_cached(v, i * dim + d + c * LANES, is_half);
      }
      UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int c = 0; c < PAGE_VECS; c++) *(vec *)(out[r] + d + c * LANES) = sums[r][c];
    }
  }
  for (int r = 0; r < rows; r++)
    for (int d = 0; d < dim; d += LANES) *(vec *)(out[r] + d) /= totals[r];
}

#define ATTEND_CASE(n) case n: if (n <= QUERY_TILE) attend_tile(a, b, sequence, kv_head, row, MIN(n, QUERY_TILE), is_half, scores); break;
INLINE void attend_rows(const Attention *a, const Batch *b, int sequence, int kv_head, int row, int rows, const int is_half,
                        float *scores) {
  switch (rows) {
    ATTEND_CASE(1) ATTEND_CASE(2) ATTEND_CASE(3) ATTEND_CASE(4) ATTEND_CASE(5) ATTEND_CASE(6) ATTEND_CASE(7) ATTEND_CASE(8)
  }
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
        for (int row = block * QUERY_BLOCK; row < end; row += QUERY_TILE)
          if (a->is_half) attend_rows(a, b, sequence, kv_head, row, MIN(QUERY_TILE, end - row), 1, scores);
          else attend_rows(a, b, sequence, kv_head, row, MIN(QUERY_TILE, end - row), 0, scores);
      }
  free(scores);
}
