// Intel's AMX, which multiplies 16 by 32 bfloat16s with 32 by 16 in one instruction, and sums in float32.
//
// Rows do not mix, and one row takes the same instructions as many, so its bits are the same at every batch size.
#pragma once
#include "tile.h"

#if HAS_BFLOAT16_DOTS && defined(__AMX_BF16__) && defined(__AMX_INT8__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#define HAS_AMX 1
#define AMX_AHEAD 256  // bytes, in each plane

// Linux keeps the registers' 8 KB only for a process that asks: ARCH_REQ_XCOMP_PERM, for XFEATURE_XTILEDATA.
static int may_use_amx(void) { return !syscall(SYS_arch_prctl, 0x1023, 18); }

// Registers 0 and 1 hold the sums of the upper rows, 2 and 3 of the lower, 4 and 5 their activations, 6 and 7 weights.
static void amx_begin(int rows) {
  const int upper = MIN(rows, LANES), lower = MAX(rows - LANES, 1);
  const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {upper, upper, lower, lower, upper, lower, BLOCK, BLOCK}};
  __asm__ volatile("ldtilecfg %0" : : "m"(shapes) : "memory");  // gcc 12's intrinsic names only the first 8 bytes
}

INLINE void amx_end(void) { _tile_release(); }

INLINE void fetch_planes(const Tile *t, const char *line, int64_t ahead, int first, int end) {
  for (const char *place = line + first * t->plane_bytes; first < end; first++, place += t->plane_bytes)
    if (t->ahead) __builtin_prefetch(place + ahead, 0, 2);
    else __builtin_prefetch(place + AMX_AHEAD, 0, 2), __builtin_prefetch(place + AMX_AHEAD + CACHE_LINE, 0, 2);
}

// Each block has its own scales, so its integer sums leave the registers. They are added while the next block's run.
static void amx_multiply_bytes(const Tile *t, int rows) {
  const int64_t x_stride = packed_bytes(AMX_INT8), dots_stride = 2 * sizeof(vec), width = line_bytes(AMX_INT8);
  ivec dots[2][2 * LANES][2] __attribute__((aligned(CACHE_LINE)));
  vec *sums = t->sums;
  for (int r = 0; t->is_first && r < rows; r++) sums[r * GROUP * 2] = sums[r * GROUP * 2 + 1] = splat(0);
  for (int block = 0; block <= t->blocks; block++) {
    const char *line = t->line + block * width, *x = t->x + block * rows * x_stride;
    if (block < t->blocks) {
      _tile_zero(0); _tile_zero(1);
      _tile_loadd(6, line, t->plane_bytes); _tile_loadd(7, line + CACHE_LINE, t->plane_bytes); _tile_loadd(4, x, x_stride);
      _tile_dpbssd(0, 4, 6); _tile_dpbssd(1, 4, 7);
      if (rows > LANES) {
        _tile_zero(2); _tile_zero(3); _tile_loadd(5, x + LANES * x_stride, x_stride);
        _tile_dpbssd(2, 5, 6); _tile_dpbssd(3, 5, 7);
      }
      fetch_planes(t, line, t->ahead + block * (t->ahead_step - width), 0, BLOCK);
    }
    for (int r = 0; block && r < rows; r++) {
      const vec scale = splat(((const Integers *)(x + (r - rows) * x_stride))->scale);
      UNROLL for (int c = 0; c < 2; c++)
        sums[r * GROUP * 2 + c] = multiply_add(sums[r * GROUP * 2 + c], __builtin_convertvector(dots[~block & 1][r][c], vec), scale);
    }
    if (block == t->blocks) return;
    ivec(*own)[2] = dots[block & 1];
    _tile_stored(0, own[0], dots_stride); _tile_stored(1, own[0] + 1, dots_stride);
    if (rows > LANES) { _tile_stored(2, own[LANES], dots_stride); _tile_stored(3, own[LANES] + 1, dots_stride); }
    __asm__ volatile("" : : : "memory");
  }
}

INLINE void amx_multiply_parts(const Tile *t, const int format, int rows, const int has_lower) {
  const int64_t x_stride = packed_bytes(format), sums_stride = GROUP * 2 * sizeof(vec), plane_bytes = t->plane_bytes;
  const int fetched = share_of_block(rows, format);
  const char *line = t->line, *x = t->x, *next_x = t->next_x;
  vec *upper = t->sums, *lower = upper + LANES * GROUP * 2;
  int64_t ahead = t->ahead;
  if (t->is_first) {
    _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
  } else {
    _tile_loadd(0, upper, sums_stride); _tile_loadd(1, upper + 1, sums_stride);
    if (has_lower) { _tile_loadd(2, lower, sums_stride); _tile_loadd(3, lower + 1, sums_stride); }
  }
  for (int block = t->blocks; block; block--, x += rows * x_stride, line += line_bytes(format), ahead += t->ahead_step - line_bytes(format)) {
    _tile_loadd(6, line, plane_bytes); _tile_loadd(7, line + CACHE_LINE, plane_bytes);
    UNROLL for (int part = 0; part < parts_of(format); part++) {
      _tile_loadd(4, x + part * sizeof(Floats), x_stride);
      _tile_dpbf16ps(0, 4, 6); _tile_dpbf16ps(1, 4, 7);
      if (has_lower) {
        _tile_loadd(5, x + LANES * x_stride + part * sizeof(Floats), x_stride);
        _tile_dpbf16ps(2, 5, 6); _tile_dpbf16ps(3, 5, 7);
      }
      fetch_planes(t, line, ahead, part * BLOCK / parts_of(format), (part + 1) * BLOCK / parts_of(format));
    }
    if (t->ahead)
      for (int i = 0; i < fetched; i += CACHE_LINE, next_x += CACHE_LINE) __builtin_prefetch(next_x, 0, 2);
  }
  _tile_stored(0, upper, sums_stride); _tile_stored(1, upper + 1, sums_stride);
  if (has_lower) { _tile_stored(2, lower, sums_stride); _tile_stored(3, lower + 1, sums_stride); }
}

INLINE void amx_multiply(const Tile *t, const int format, int rows) {
  if (format == AMX_INT8) amx_multiply_bytes(t, rows);
  else if (rows > LANES) amx_multiply_parts(t, format, rows, 1);
  else amx_multiply_parts(t, format, rows, 0);
  __asm__ volatile("" : : : "memory");
}
#else
#define HAS_AMX 0
int may_use_amx(void);  // only dead code names them
void amx_begin(int rows), amx_end(void), amx_multiply(const Tile *t, int format, int rows);
#endif
