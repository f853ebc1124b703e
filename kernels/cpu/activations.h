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
  int32_t words[BLOCK];  // four signed bytes each
  float scale;
  int32_t start;         // of the integer sum, which cancels the 128 that was added to each weight
} Bytes;

INLINE int parts_of(int format) { return format == AMX_SPLIT ? 3 : 1; }
INLINE int packed_bytes(int format) { return format == INT8_DOT ? sizeof(Bytes) : parts_of(format) * sizeof(Floats); }

// Room for any format, which the caller frees.
static char *new_packed(int rows, int inputs) {
  return aligned_alloc(sizeof(Floats), 3 * sizeof(Floats) * rows * CEIL_DIV(inputs, 2 * BLOCK));
}

// Integer sums need registers beside the float ones.
INLINE int max_rows(int format) { return is_amx(format) ? 2 * LANES : format == INT8_DOT ? MAX_ROWS / 2 : MAX_ROWS; }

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

// Each block has its own scale, since a few channels of a language model are far larger than the rest.
static void pack_bytes(const float *x, int count, Bytes *out) {
  vec parts[4 * BLOCK / LANES], largest = splat(1e-30f);
  for (int i = 0; i < 4 * BLOCK / LANES; i++) {
    parts[i] = load_some(x + i * LANES, count - i * LANES, 0);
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

// x is [rows, w's inputs]. Every thread of a team calls it, then waits.
static void team_pack(const Matrix *w, const float *x, int rows, char *packed) {
  const int tiles = CEIL_DIV(rows, max_rows(w->format)), blocks = blocks_of(w), width = block_inputs(w->format);
#pragma omp for collapse(2) nowait
  for (int tile = 0; tile < tiles; tile++)
    for (int block = 0; block < blocks; block++) {
      const int64_t first = first_row(tile, tiles, rows), count = first_row(tile + 1, tiles, rows) - first;
      char *place = packed_at(w, packed, rows, tile, block);
      for (int r = 0; r < count; r++) {
        const float *from = x + (first + r) * w->inputs + block * width;
        if (w->format == INT8_DOT) pack_bytes(from, w->inputs - block * width, (Bytes *)place + r);
        else if (HAS_BFLOAT16_DOTS && w->format == AMX_SPLIT) pack_thirds(from, w->inputs - block * width, (Floats *)place + 3 * r);
        else if (HAS_BFLOAT16_DOTS && has_pairs(w->format)) pack_pairs(from, w->inputs - block * width, (Floats *)place + r);
        else pack_floats(from, w->inputs - block * width, (Floats *)place + r);
      }
    }
}
