// A matmul's input, copied into the order in which a tile of rows reads it.
//
// As they come, rows lie a power of two apart, and so compete for one set of the first-level cache.
#pragma once
#include <stdlib.h>

#include "matrix.h"

#define MAX_ROWS (LANES == 16 ? 12 : 6)  // two sums a row fill the register file

// One row's part of a block. Packed activations are [tiles, blocks, the tile's rows] of these.
typedef struct {
  float words[BLOCK];  // with pairs, two inputs each
} Floats;

typedef struct {
  int32_t words[BLOCK];  // four signed bytes each, or two int16s
  float scale;
  int32_t start;         // of the integer sum, which cancels the 128 that was added to each weight
} Integers;

// In cache lines, on which AMX's rows must begin. AMX_INT8's second has the scale.
INLINE int parts_of(int format) { return format == AMX_SPLIT ? 3 : format == AMX_INT8 ? 2 : 1; }
INLINE int packed_bytes(int format) {
  return format == INT8_DOT || takes_int16s(format) ? sizeof(Integers) : parts_of(format) * sizeof(Floats);
}

// Room for any format, which the caller frees.
static char *new_packed(int rows, int inputs) {
  return aligned_alloc(sizeof(Floats), 3 * sizeof(Floats) * rows * CEIL_DIV(inputs, 2 * BLOCK));
}

INLINE int max_rows(int format) { return is_amx(format) ? 2 * LANES : MAX_ROWS; }

// Tiles are even: 7 rows are 3 + 4, never 6 + 1.
INLINE int first_row(int tile, int tiles, int rows) { return (int64_t)tile * rows / tiles; }

// Where a tile's rows of a block begin.
INLINE char *packed_at(const Matrix *w, char *packed, int rows, int tile, int block) {
  const int tiles = CEIL_DIV(rows, max_rows(w->format));
  const int64_t first = first_row(tile, tiles, rows), count = first_row(tile + 1, tiles, rows) - first;
  return packed + (first * blocks_of(w) + block * count) * packed_bytes(w->format);
}

static void pack_floats(const float *x, int count, Floats *out) {
  for (int i = 0; i < BLOCK; i += LANES) *(vec *)(out->words + i) = load_some(x + i, count - i, 0);
}

INLINE void pack_pairs(const float *x, int count, Floats *out) {
  *(vec *)out->words = rounded_to_pairs(load_some(x, count, 0), load_some(x + LANES, count - LANES, 0));
}

// A float32 has 24 significant bits, and a bfloat16 holds 8 of them.
INLINE void pack_thirds(const float *x, int count, Floats out[3]) {
  vec first = load_some(x, count, 0), second = load_some(x + LANES, count - LANES, 0);
  for (int part = 0; part < 3; part++) {
    const vec first_top = (vec)((uvec)first & 0xffff0000u), second_top = (vec)((uvec)second & 0xffff0000u);
    *(vec *)out[part].words = rounded_to_pairs(first_top, second_top);
    first -= first_top, second -= second_top;
  }
}

// The Walsh-Hadamard transform of 64 values, not normalised.
INLINE void hadamard(vec parts[4 * BLOCK / LANES]) {
  UNROLL for (int stride = 1; stride < LANES; stride *= 2)
    UNROLL for (int i = 0; i < 4 * BLOCK / LANES; i++) {
      vec other, sign;
      UNROLL for (int lane = 0; lane < LANES; lane++) other[lane] = parts[i][lane ^ stride], sign[lane] = lane & stride ? -1 : 1;
      parts[i] = other + sign * parts[i];
    }
  UNROLL for (int stride = 1; stride < 4 * BLOCK / LANES; stride *= 2)
    UNROLL for (int i = 0; i < 4 * BLOCK / LANES; i++)
      if (!(i & stride)) {
        const vec low = parts[i], high = parts[i + stride];
        parts[i] = low + high, parts[i + stride] = low - high;
      }
}

// A few channels of a language model are far larger than the rest. So each block has its own scale, and a transform
// spreads such a channel over its block. The weights hold the inverse.
static void pack_bytes(const float *x, int count, Integers *out) {
  vec parts[4 * BLOCK / LANES], largest = splat(1e-30f);
  for (int i = 0; i < 4 * BLOCK / LANES; i++) parts[i] = load_some(x + i * LANES, count - i * LANES, 0);
  hadamard(parts);
  for (int i = 0; i < 4 * BLOCK / LANES; i++) {
    vec size = (vec)((uvec)parts[i] & 0x7fffffffu);
    largest = choose(size > largest, size, largest);
  }
  out->scale = max_lanes(largest) / 127;
  ivec total = {0};
  for (int i = 0; i < 4 * BLOCK / LANES; i++) {
    ivec rounded = __builtin_convertvector(parts[i] * (1 / out->scale) + 128.5f, ivec) - 128;
    ((bytes *)out->words)[i] = __builtin_convertvector(rounded, bytes);
    total += rounded;
  }
  out->start = 0;
  for (int i = 0; i < LANES; i++) out->start -= 128 * total[i];
}

// A span's norm becomes 2^15, and native.py keeps the weights' under 2^16. So no dot product overflows 32 bits, and an
// ordinary activation keeps 12 bits, where a bfloat16 has 8. `stride` is the distance between a row's blocks.
static void pack_int16s(const float *x, int count, int stride, Integers *out) {
  count = MIN(count, SPAN * 2 * BLOCK);
  const float scale = (sqrtf(sum_of_squares(x, count)) + 1e-20f) / 32700, factor = 1 / scale;
  for (; count > 0; x += 2 * BLOCK, count -= 2 * BLOCK, out += stride) {
    out->scale = scale;
    for (int i = 0; i < 2 * BLOCK; i += 2 * LANES)
      *(ivec *)(out->words + i / 2) =
          rounded_to_int16s(load_some(x + i, count - i, 0) * factor, load_some(x + i + LANES, count - i - LANES, 0) * factor);
  }
}

// x is [rows, w's inputs]. Every thread of a team calls it, then waits.
static void team_pack(const Matrix *w, const float *x, int rows, char *packed) {
  const int tiles = CEIL_DIV(rows, max_rows(w->format)), blocks = blocks_of(w), width = block_inputs(w->format);
  const int step = takes_int16s(w->format) ? SPAN : 1;
#pragma omp for collapse(2) nowait
  for (int tile = 0; tile < tiles; tile++)
    for (int block = 0; block < blocks; block += step) {
      const int64_t first = first_row(tile, tiles, rows), count = first_row(tile + 1, tiles, rows) - first;
      char *place = packed_at(w, packed, rows, tile, block);
      for (int r = 0; r < count; r++) {
        const float *from = x + (first + r) * w->inputs + block * width;
        if (has_fours(w->format)) pack_bytes(from, w->inputs - block * width, (Integers *)(place + r * packed_bytes(w->format)));
        else if (takes_int16s(w->format)) pack_int16s(from, w->inputs - block * width, count, (Integers *)place + r);
        else if (HAS_BFLOAT16_DOTS && w->format == AMX_SPLIT) pack_thirds(from, w->inputs - block * width, (Floats *)place + 3 * r);
        else if (HAS_BFLOAT16_DOTS && has_pairs(w->format)) pack_pairs(from, w->inputs - block * width, (Floats *)place + r);
        else pack_floats(from, w->inputs - block * width, (Floats *)place + r);
      }
    }
}
