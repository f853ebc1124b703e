// Activations times packed narrow weights.
//
// Every output is summed in one order, whatever the number of rows or
// threads. A token's logits are therefore the same bits alone, in a batch, or inside a draft.
#pragma once
#include <stdlib.h>

#include "amx.h"
#include "team.h"
#include "tile.h"

#define STREAM_AHEAD 512  // bytes, in each plane

INLINE vec add_products(vec sum, vec a, vec b, const int format) {
  return HAS_BFLOAT16_DOTS && format == BFLOAT16_DOT ? add_pair_dots(sum, a, b) : multiply_add(sum, a, b);
}

#define EACH_SUM UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < 2 * panels; c++)

INLINE void multiply_tile(const Tile *t, const int format, const int rows, const int panels) {
  const int64_t panel_bytes = t->panel_bytes, plane_bytes = t->plane_bytes, step = t->ahead_step;
  const int width = line_bytes(format);
  const int may_be_one_of_several = 2 * rows >= max_rows(format);
  const char *line = t->line, *x = t->x, *next_x = t->next_x;
  int64_t ahead = t->ahead;
  vec sums[MAX_ROWS][4];
  ivec dots[MAX_ROWS][4];
  // Integer sums take all the registers, and the float ones then stay in memory.
  const int has_dots = takes_int16s(format) || format == INT8_DOT;
  if (has_dots) {
    EACH_SUM dots[r][c] = (ivec){0};
    if (t->is_first) EACH_SUM t->sums[r * GROUP * 2 + c] = splat(0);
  } else {
    EACH_SUM sums[r][c] = t->is_first ? splat(0) : t->sums[r * GROUP * 2 + c];
  }

  for (int block = t->blocks; block; block--, x += rows * packed_bytes(format)) {
    const Floats *floats = (const Floats *)x;
    const Integers *integers = (const Integers *)x;
    if (format == INT8_DOT) EACH_SUM dots[r][c] = integers[r].start + (ivec){0};
    if (may_be_one_of_several)
      UNROLL for (int i = 0; i < share_of_block(rows, format); i += CACHE_LINE, next_x += CACHE_LINE) __builtin_prefetch(next_x, 0, 2);
    for (int first = 0; first < BLOCK; first += PLANES, line += width - PLANES * plane_bytes, ahead += step - width)
      UNROLL for (int plane = 0; plane < PLANES; plane++, line += plane_bytes)
        UNROLL for (int p = 0; p < panels; p++) {
          __asm__ volatile("" : "+r"(line));  // or gcc issues all the planes' prefetches in one burst, which stalls
          const char *place = line + p * panel_bytes;
          UNROLL for (int byte = 0; byte < width; byte += CACHE_LINE) __builtin_prefetch(place + byte + STREAM_AHEAD);
          if (may_be_one_of_several) __builtin_prefetch(place + ahead, 0, 2);
          vec low, high;
          load_line(place, format, &low, &high);
          UNROLL for (int r = 0; r < rows; r++)
            if (format == INT8_DOT) {
              const int32_t word = integers[r].words[first + plane];
              dots[r][2 * p] = add_dots(dots[r][2 * p], (uvec)low, word);
              dots[r][2 * p + 1] = add_dots(dots[r][2 * p + 1], (uvec)high, word);
            } else if (takes_int16s(format)) {
              const ivec pair = integers[r].words[first + plane] + (ivec){0};
              dots[r][2 * p] = add_int16_dots(dots[r][2 * p], low, pair);
              dots[r][2 * p + 1] = add_int16_dots(dots[r][2 * p + 1], high, pair);
            } else {
              const vec value = splat(floats[r].words[first + plane]);
              sums[r][2 * p] = add_products(sums[r][2 * p], value, low, format);
              sums[r][2 * p + 1] = add_products(sums[r][2 * p + 1], value, high, format);
            }
        }
    if (format == INT8_DOT || (has_dots && (block == 1 || (t->blocks - block) % SPAN == SPAN - 1)))
      EACH_SUM {
        vec *sum = t->sums + r * GROUP * 2 + c;
        *sum = multiply_add(*sum, __builtin_convertvector(dots[r][c], vec), splat(integers[r].scale));
        dots[r][c] = (ivec){0};
      }
  }
  if (!has_dots) EACH_SUM t->sums[r * GROUP * 2 + c] = sums[r][c];
}

// With short lines, one or two rows take two panels at once, or the FMA latency would hold back the stream.
// Those of 32 bytes keep up without, and twice the streams are a tenth slower on AMD's processors.
INLINE int panels_at_once(int rows, int format) { return rows <= 2 && line_bytes(format) < 32 ? 2 : 1; }

#define ROWS_CASE(n) case n: if (n <= max_rows(format)) multiply_tile(t, format, MIN(n, MAX_ROWS), panels_at_once(n, format)); break;
INLINE void multiply_rows(const Tile *t, const int format, int rows) {
  switch (rows) {
    ROWS_CASE(1) ROWS_CASE(2) ROWS_CASE(3) ROWS_CASE(4) ROWS_CASE(5) ROWS_CASE(6)
    ROWS_CASE(7) ROWS_CASE(8) ROWS_CASE(9) ROWS_CASE(10) ROWS_CASE(11) ROWS_CASE(12)
  }
}

static __attribute__((noinline)) void multiply(const Tile *t, int format, int rows) {
  switch (format) {
    case FLOAT32: multiply_rows(t, FLOAT32, rows); break;
    case BFLOAT16: multiply_rows(t, BFLOAT16, rows); break;
    case FLOAT16: multiply_rows(t, FLOAT16, rows); break;
    case BFLOAT16_DOT: if (HAS_BFLOAT16_DOTS) multiply_rows(t, BFLOAT16_DOT, rows); break;
    case AMX_ROUNDED: if (HAS_AMX) amx_multiply(t, AMX_ROUNDED, rows); break;
    case AMX_SPLIT: if (HAS_AMX) amx_multiply(t, AMX_SPLIT, rows); break;
    case AMX_INT8: if (HAS_AMX) amx_multiply(t, AMX_INT8, rows); break;
    case INT16_PAIRS: if (HAS_INT16_DOTS) multiply_rows(t, INT16_PAIRS, rows); break;
    default: multiply_rows(t, HAS_INTEGER_DOTS ? INT8_DOT : HAS_INT16_DOTS ? INT8_PAIRS : INT8, rows);
  }
}

static void write_columns(const Matrix *w, const vec *sums, int rows, int first, int end, float *out, int add) {
  for (int64_t r = 0; r < rows; r++)
    for (int column = first, c = 0; column < MIN(end, w->outputs); column += LANES, c++) {
      float *place = out + r * w->outputs + column;
      vec y = sums[r * GROUP * 2 + c];
      if (w->scale) y *= *(const vec *)(w->scale + column);
      if (w->bias) y += *(const vec *)(w->bias + column);
      if (add) y += load_some(place, w->outputs - column, 0);
      store_some(place, w->outputs - column, y);
    }
}

// out [rows, outputs] = x [rows, inputs] times w, plus out if `add`. Every thread of a team calls it, then waits.
static void team_matmul(Team *team, const Matrix *w, const float *x, int rows, char *packed, float *out, int add) {
  const int format = w->format, line = line_bytes(format), blocks = blocks_of(w);
  const int tiles = CEIL_DIV(rows, max_rows(format)), panels = CEIL_DIV(w->outputs, PANEL);
  const int unit = takes_int16s(format) ? SPAN : 1;  // spans must lie alike for any number of rows
  const int chunk = tiles == 1 ? blocks : unit * CEIL_DIV(blocks, unit * CEIL_DIV(blocks, CHUNK)), group = tiles == 1 ? 2 : GROUP;
  const int64_t block_bytes = BLOCK / planes_of(format) * line, panel_bytes = blocks * block_bytes;  // in one plane
  vec *sums = aligned_alloc(sizeof(vec), sizeof(vec) * rows * GROUP * 2);
  team_pack(w, x, rows, packed), team_wait(team);
  // In small shares, so that a thread that shares its core takes less.
#pragma omp for schedule(dynamic, CEIL_DIV(panels, 8 * group * omp_get_num_threads())) nowait
  for (int first = 0; first < panels; first += group) {
    const int end = MIN(first + group, panels);
    for (int block = 0; block < blocks; block += chunk) {
      const int length = MIN(chunk, blocks - block);
      const int64_t to_next = block + length < blocks ? length * block_bytes : group * panel_bytes - block * block_bytes;
      for (int index = 0; index < tiles; index++) {
        const int64_t row = first_row(index, tiles, rows), count = first_row(index + 1, tiles, rows) - row;
        const char *own_x = packed_at(w, packed, rows, index, block);
        const char *next_x = packed_at(w, packed, rows, (index + 1) % tiles, index + 1 < tiles ? block : (block + length) % blocks);
        if (HAS_AMX && is_amx(format)) amx_begin(count);
        for (int panel = first; panel < end; panel += panels_at_once(count, format)) {
          Tile tile = {own_x, w->data + panel * panel_bytes + block * block_bytes, sums + (row * GROUP + panel - first) * 2,
                       panel_bytes, w->plane_bytes, length, block == 0};
          // Each of several tiles fetches its share of the next chunk, so that memory and arithmetic overlap.
          tile.ahead = tiles == 1 ? 0 : to_next + index * chunk * block_bytes / tiles;
          tile.ahead_step = tiles == 1 ? line : CEIL_DIV(line, tiles);
          tile.next_x = next_x + (panel - first) * length * share_of_block(count, format);
          multiply(&tile, format, count);
        }
      }
    }
    write_columns(w, sums, rows, first * PANEL, end * PANEL, out, add);
  }
  if (HAS_AMX && is_amx(format)) amx_end();
  free(sums);
}
