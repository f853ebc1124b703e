// One step of a matmul: a few rows of activations across a chunk of one panel's weights.
#pragma once
#include "activations.h"

// With several tiles, a thread takes GROUP panels and crosses them CHUNK blocks at a time. So a tile's activations
// stay in the first-level cache from panel to panel, and the weights in the second from tile to tile.
#define GROUP 4
#define CHUNK 32

typedef struct {
  const char *x, *line;  // the first block of packed activations, and of weights
  vec *sums;             // [rows, GROUP * 2], carried from chunk to chunk
  int64_t panel_bytes, plane_bytes;
  int blocks, is_first;
  // For the second-level cache: weights, `ahead` bytes on and `ahead_step` more for each line of a plane; and activations
  int64_t ahead, ahead_step;
  const char *next_x;
} Tile;

// Bytes of a block's activations, for each panel to fetch.
INLINE int share_of_block(int rows, int format) { return CEIL_DIV(rows, GROUP) * parts_of(format) * CACHE_LINE; }
