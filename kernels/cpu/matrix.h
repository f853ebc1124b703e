// Weights in panels of output columns. A line holds what a panel needs for one word of activations.
//
// A panel's lines are dealt in turn to planes that lie far apart. The hardware prefetches only a few cache lines
// of each sequential stream, so one stream cannot keep the memory busy.
#pragma once
#include "vector.h"

#define PANEL (2 * LANES)  // output columns stored together
#define BLOCK 16           // lines; a matrix is padded with zeros to whole blocks
#define SPAN 8             // blocks whose int16 products are summed as integers
#define PLANES 8
#define CACHE_LINE 64

// INT8 is widened to float32. INT8_DOT holds each weight plus 128, four inputs to a lane, for integer dot products.
// INT8_PAIRS and INT16_PAIRS hold two inputs to a lane, for dot products with activations that are rounded to int16.
// BFLOAT16_DOT holds two inputs to a lane, and rounds the activations too. Scaled, all its exponents begin with the
// same four bits, so a weight takes 12: a word of the line's first half has another's exponent in that place, and
// the second half is bytes of sign and mantissa.
// The AMX formats hold plain pairs. AMX_SPLIT cuts each activation into three bfloat16s that sum to it exactly.
// AMX_INT8 holds signed weights, four inputs to a lane.
enum { FLOAT32, BFLOAT16, FLOAT16, INT8, INT8_DOT, INT8_PAIRS, INT16_PAIRS, BFLOAT16_DOT, AMX_ROUNDED, AMX_SPLIT, AMX_INT8 };

typedef struct {
  const char *data;    // [planes, panels (even), lines / planes, PANEL]; BFLOAT16 interleaves the panel's halves
  const float *scale;  // [panels * PANEL], or null
  const float *bias;   // [panels * PANEL], or null
  int64_t plane_bytes;
  int32_t inputs, outputs, format;
} Matrix;

INLINE int is_amx(int format) { return format >= AMX_ROUNDED; }
INLINE int has_fours(int format) { return format == INT8_DOT || format == AMX_INT8; }
INLINE int has_pairs(int format) { return format >= INT8_PAIRS && !has_fours(format); }
INLINE int takes_int16s(int format) { return HAS_INT16_DOTS && (format == INT8_PAIRS || format == INT16_PAIRS); }
INLINE int planes_of(int format) { return is_amx(format) ? BLOCK : PLANES; }  // AMX loads a block at one stride
INLINE int line_bytes(int format) {
  if (format == BFLOAT16_DOT) return PANEL * 3;
  return PANEL * (format == INT8 ? 1 : format == BFLOAT16 || format == FLOAT16 || format == INT8_PAIRS ? 2 : 4);
}
INLINE int block_inputs(int format) { return BLOCK * (has_fours(format) ? 4 : has_pairs(format) ? 2 : 1); }
INLINE int blocks_of(const Matrix *w) { return CEIL_DIV(w->inputs, block_inputs(w->format)); }

INLINE void load_line(const char *p, const int format, vec *low, vec *high) {
  if (format == BFLOAT16) {
    uvec pairs = *(const uvec *)p;
    *low = (vec)(pairs << 16), *high = (vec)(pairs & 0xffff0000u);
  } else if (format == BFLOAT16_DOT) {
    const uvec words = *(const uvec *)p, rest = (uvec)widen_int8_pairs(p + 4 * LANES);
    *low = (vec)((words & 0x87ff87ffu) | 0x38003800u);
    *high = (vec)((rest & 0x807f807fu) | ((words >> 4 & 0x07800780u) | 0x38003800u));
  } else if (format == INT8) {
    *low = load_int8(p), *high = load_int8(p + LANES);
  } else if (format == INT8_PAIRS) {
    *low = widen_int8_pairs(p), *high = widen_int8_pairs(p + 2 * LANES);
  } else if (format == FLOAT16) {
    *low = load_half(p), *high = load_half(p + 2 * LANES);
  } else {
    *low = *(const vec *)p, *high = *(const vec *)(p + 4 * LANES);
  }
}
