// Float32 activations times packed narrow weights.
//
// Every output is one chain of multiply-adds in input order, whatever the number of rows or
// threads. A token's logits are therefore the same bits alone, in a batch, or inside a draft.
#pragma once
#include <omp.h>

#include "vector.h"

#define PANEL (2 * LANES)                 // output columns stored together
#define MAX_ROWS (LANES == 16 ? 12 : 6)   // two accumulators a row fill the register file
#define STREAM_AHEAD 2048                 // bytes

enum { FLOAT32, BFLOAT16, FLOAT16, INT8 };

typedef struct {
  const char *data;    // [panels (even), inputs, PANEL]; bfloat16 interleaves the panel's halves
  const float *scale;  // [panels * PANEL], int8 only
  const float *bias;   // [panels * PANEL], or null
  int32_t inputs, outputs, format;
} Matrix;

INLINE int line_bytes(int format) { return PANEL * (format == FLOAT32 ? 4 : format == INT8 ? 1 : 2); }

INLINE void load_line(const char *p, const int format, vec *low, vec *high) {
  if (format == BFLOAT16) {
    uvec pairs = *(const uvec *)p;
    *low = (vec)(pairs << 16), *high = (vec)(pairs & 0xffff0000u);
  } else if (format == INT8) {
    *low = load_int8(p), *high = load_int8(p + LANES);
  } else if (format == FLOAT16) {
    *low = load_half(p), *high = load_half(p + 2 * LANES);
  } else {
    *low = *(const vec *)p, *high = *(const vec *)(p + 4 * LANES);
  }
}

typedef struct {
  const Matrix *w;
  const float *x;
  float *out;
  int panel, add;
  const char *ahead;  // weights to prefetch, `ahead_step` bytes further for each input
  int ahead_step;
} Tile;

INLINE void multiply_tile(const Tile *t, const int format, const int rows, const int panels) {
  const Matrix *w = t->w;
  const int64_t inputs = w->inputs, panel_bytes = inputs * line_bytes(format), step = t->ahead_step;
  const char *line = w->data + t->panel * panel_bytes, *ahead = t->ahead;
  vec sums[MAX_ROWS][4];
  UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < 2 * panels; c++) sums[r][c] = splat(0);

  for (const float *x = t->x, *end = x + inputs; x < end; x++, line += line_bytes(format), ahead += step) {
    UNROLL for (int p = 0; p < panels; p++) {
      vec low, high;
      if (panels == 1) __builtin_prefetch(ahead);  // with two streams, the hardware alone is 15% faster
      load_line(line + p * panel_bytes, format, &low, &high);
      UNROLL for (int r = 0; r < rows; r++) {
        vec value = splat(x[r * inputs]);
        sums[r][2 * p] += value * low;
        sums[r][2 * p + 1] += value * high;
      }
    }
  }
  vec results[MAX_ROWS][4];  // a copy, so that the loops below do not pull `sums` out of registers
  UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < 2 * panels; c++) results[r][c] = sums[r][c];
  for (int r = 0; r < rows; r++)
    for (int c = 0; c < 2 * panels; c++) {
      int column = t->panel * PANEL + c * LANES, count = w->outputs - column;
      float *out = t->out + (int64_t)r * w->outputs + column;
      vec y = results[r][c];
      if (format == INT8) y *= *(const vec *)(w->scale + column);
      if (w->bias) y += *(const vec *)(w->bias + column);
      if (t->add) y += load_some(out, count, 0);
      store_some(out, count, y);
    }
}

// One or two rows take two panels at once, or there would be too few sums to hide the FMA latency.
#define ROWS_CASE(n) case n: if (n <= MAX_ROWS) multiply_tile(t, format, MIN(n, MAX_ROWS), n <= 2 ? 2 : 1); break;
INLINE void multiply_rows(const Tile *t, const int format, int rows) {
  switch (rows) {
    ROWS_CASE(1) ROWS_CASE(2) ROWS_CASE(3) ROWS_CASE(4) ROWS_CASE(5) ROWS_CASE(6)
    ROWS_CASE(7) ROWS_CASE(8) ROWS_CASE(9) ROWS_CASE(10) ROWS_CASE(11) ROWS_CASE(12)
  }
}

static __attribute__((noinline)) void multiply(const Tile *t, int rows) {
  switch (t->w->format) {
    case FLOAT32: multiply_rows(t, FLOAT32, rows); break;
    case BFLOAT16: multiply_rows(t, BFLOAT16, rows); break;
    case FLOAT16: multiply_rows(t, FLOAT16, rows); break;
    default: multiply_rows(t, INT8, rows);
  }
}

// out [rows, outputs] = x [rows, inputs] times w, plus out if `add`. Every thread of a team calls it, then waits.
static void team_matmul(const Matrix *w, const float *x, int rows, float *out, int add) {
  const int line = line_bytes(w->format), tiles = (rows + MAX_ROWS - 1) / MAX_ROWS;
  const int64_t panel_bytes = (int64_t)w->inputs * line;
  const int panels = (w->outputs + PANEL - 1) / PANEL, stride = rows <= 2 ? 2 : 1;
#pragma omp for schedule(guided, 2) nowait  // a thread that shares its core takes less
  for (int panel = 0; panel < panels; panel += stride)
    for (int index = 0, row = 0; index < tiles; index++) {
      int count = (rows - row) / (tiles - index);  // even tiles: 7 rows are 3 + 4, never 6 + 1
      Tile tile = {w, x + (int64_t)row * w->inputs, out + (int64_t)row * w->outputs, panel, add};
      // Each pass over this panel fetches its share of the next, so memory and arithmetic overlap.
      tile.ahead_step = (line + tiles - 1) / tiles;
      tile.ahead = w->data + panel * panel_bytes
                   + (tiles == 1 ? STREAM_AHEAD : panel_bytes + index * panel_bytes / tiles);
      multiply(&tile, count);
      row += count;
    }
}
