// Weights in panels of output columns. A line holds what a panel needs for one word of activations.
//
// A panel's lines are dealt in turn to planes that lie far apart. The hardware prefetches only a few cache lines
// of each sequential stream, so one stream cannot keep the memory busy.
#pragma once
#include "vector.h"

#define PANEL (2 * LANES)  // output columns stored together
#define BLOCK 16           // lines; a matrix is padded with zeros to whole blocks
#define PLANES 8
#define CACHE_LINE 64

// INT8 is widened to float32. INT8_DOT holds each weight plus 128, four inputs to a lane, for integer dot products.
// BFLOAT16_DOT holds two inputs to a lane, and rounds the activations too.
// The AMX formats hold the same lines. AMX_SPLIT cuts each activation into three bfloat16s that sum to it exactly.
enum { FLOAT32, BFLOAT16, FLOAT16, INT8, INT8_DOT, BFLOAT16_DOT, AMX_ROUNDED, AMX_SPLIT };

typedef struct {
  const char *data;    // [planes, panels (even), lines / planes, PANEL]; BFLOAT16 interleaves the panel's halves
  const float *scale;  // [panels * PANEL], 8-bit formats only
  const float *bias;   // [panels * PANEL], or null
  int64_t plane_bytes;
  int32_t inputs, outputs, format;
} Matrix;

INLINE int is_amx(int format) { return format >= AMX_ROUNDED; }
INLINE int has_pairs(int format) { return format >= BFLOAT16_DOT; }
INLINE int planes_of(int format) { return is_amx(format) ? BLOCK : PLANES; }  // AMX loads a block at one stride
INLINE int line_bytes(int format) { return PANEL * (format == INT8 ? 1 : format == BFLOAT16 || format == FLOAT16 ? 2 : 4); }
INLINE int block_inputs(int format) { return BLOCK * (format == INT8_DOT ? 4 : has_pairs(format) ? 2 : 1); }
INLINE int blocks_of(const Matrix *w) { return CEIL_DIV(w->inputs, block_inputs(w->format)); }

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
