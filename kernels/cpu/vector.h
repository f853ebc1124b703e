// The widest float vector that the compiler targets, and the maths on it.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

// In place: left to choose the instruction's form, gcc shuffles a tile's sums among registers at every step.
INLINE vec multiply_add(vec sum, vec a, vec b) {
#if (LANES == 16 && defined(__AVX512F__)) || (LANES == 8 && defined(__FMA__))
  __asm__ volatile("vfmadd231ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

INLINE float sum_lanes(vec x) {
  float total = 0;
  for (int i = 0; i < LANES; i++) total += x[i];
  return total;
}

INLINE float max_lanes(vec x) {
  float best = x[0];
  for (int i = 1; i < LANES; i++) best = x[i] > best ? x[i] : best;
  return best;
}

// The first `count` floats at p, then `fill`.
INLINE vec load_some(const float *p, int count, float fill) {
  if (count >= LANES) return *(const vec *)p;
  vec x = splat(fill);
  for (int i = 0; i < count; i++) x[i] = p[i];
  return x;
}

INLINE void store_some(float *p, int count, vec x) {
  if (count >= LANES) *(vec *)p = x;
  else for (int i = 0; i < count; i++) p[i] = x[i];
}

INLINE vec load_int8(const char *p) { return __builtin_convertvector(__builtin_convertvector(*(const bytes *)p, ivec), vec); }

// To each lane, the dot product of its four unsigned bytes with the four signed ones of `word`.
#if LANES == 16 && defined(__AVX512VNNI__)
#define HAS_INTEGER_DOTS 1
INLINE ivec add_dots(ivec sums, uvec lanes, int32_t word) {
  __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(lanes), "v"(word + (ivec){0}));
  return sums;
}
#elif LANES == 8 && (defined(__AVXVNNI__) || (defined(__AVX512VNNI__) && defined(__AVX512VL__)))
#define HAS_INTEGER_DOTS 1
INLINE ivec add_dots(ivec sums, uvec lanes, int32_t word) {
  return (ivec)_mm256_dpbusd_epi32((__m256i)sums, (__m256i)lanes, _mm256_set1_epi32(word));
}
#else
#define HAS_INTEGER_DOTS 0
// Only dead code names it, but an unoptimised build keeps that code.
INLINE ivec add_dots(ivec sums, uvec lanes, int32_t word) { __builtin_trap(); }
#endif

// To each lane, the dot product of its two int16s with the two in the same lane of `b`. Sums wrap around.
#if (LANES == 16 && defined(__AVX512BW__)) || (LANES == 8 && defined(__AVX2__))
#define HAS_INT16_DOTS 1
INLINE ivec add_int16_dots(ivec sum, vec a, ivec b) {
#if HAS_INTEGER_DOTS && LANES == 16
  __asm__ volatile("vpdpwssd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  ivec products;
  __asm__ volatile("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#endif
  return sum;
}
INLINE vec widen_int8_pairs(const char *p) {
#if LANES == 16
  return (vec)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)p));
#else
  return (vec)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)p));
#endif
}
// Rounds to the nearest. The values fit.
INLINE ivec rounded_to_int16s(vec first, vec second) {
#if LANES == 16
  const __m256i low = _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(first));
  return (ivec)_mm512_inserti64x4(_mm512_castsi256_si512(low), _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(second)), 1);
#else
  return (ivec)_mm256_permute4x64_epi64(_mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second)), 0xd8);
#endif
}
#else
#define HAS_INT16_DOTS 0
INLINE ivec add_int16_dots(ivec sum, vec a, ivec b) { __builtin_trap(); }
INLINE vec widen_int8_pairs(const char *p) { __builtin_trap(); }
INLINE ivec rounded_to_int16s(vec first, vec second) { __builtin_trap(); }
#endif

// To each lane, the dot product of its two bfloat16s with the two in the same lane of `b`.
#if LANES == 16 && defined(__AVX512BF16__)
#define HAS_BFLOAT16_DOTS 1
INLINE vec add_pair_dots(vec sum, vec a, vec b) {
  __asm__ volatile("vdpbf16ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
INLINE vec rounded_to_pairs(vec first, vec second) { return (vec)_mm512_cvtne2ps_pbh(second, first); }
#else
#define HAS_BFLOAT16_DOTS 0
vec add_pair_dots(vec sum, vec a, vec b), rounded_to_pairs(vec first, vec second);  // only dead code names them
#endif

typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(1), may_alias));

INLINE vec load_bfloat16(const char *p) {
#if LANES == 16 && defined(__AVX512F__)
  return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)p)) << 16);
#elif LANES == 8 && defined(__AVX2__)
  return (vec)((uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)p)) << 16);
#else
  return (vec)(__builtin_convertvector(*(const halves *)p, uvec) << 16);
#endif
}

INLINE vec load_half(const char *p) {
#if LANES == 16 && defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)p));
#elif LANES == 8 && defined(__AVX2__) && defined(__F16C__)
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)p));
#else
  uvec bits = __builtin_convertvector(*(const halves *)p, uvec);
  vec size = (vec)((bits & 0x7fff) << 13) * 0x1p112f;  // re-biases the exponent, subnormals too
  return (vec)((uvec)size | (bits & 0x8000) << 16);
#endif
}

// Within 2 ulp; exactly 0 below -80, so masked scores add nothing and no subnormals appear.
INLINE vec vexp(vec x) {
  ivec tiny = x < -80.0f;
  x = choose(tiny, splat(0), choose(x > 87.0f, splat(87.0f), x));
  ivec n = __builtin_convertvector(x * 1.44269504f + 128.5f, ivec) - 128;
  vec whole = __builtin_convertvector(n, vec);
  vec r = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2 in two parts
  vec p = 1.0f / 720 + r * (1.0f / 5040);
  p = 1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * p)))));
  return choose(tiny, splat(0), p * (vec)((n + 127) << 23));
}

// For positive normal x: ln m = 2 atanh((m - 1) / (m + 1)), with m in [sqrt(1/2), sqrt(2)).
INLINE vec vlog(vec x) {
  ivec exponent = ((ivec)x - 0x3f3504f3) >> 23;
  vec m = (vec)((uvec)x - ((uvec)exponent << 23));
  vec s = (m - 1.0f) / (m + 1.0f), z = s * s;
  vec series = 2.0f + z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9))));
  return s * series + __builtin_convertvector(exponent, vec) * 0.69314718f;
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + vexp(-x)); }
INLINE vec silu(vec x) { return x / (1.0f + vexp(-x)); }

INLINE float sum_of_squares(const float *x, int size) {
  vec squares = splat(0);
  for (int i = 0; i < size; i += LANES) {
    vec part = load_some(x + i, size - i, 0);
    squares += part * part;
  }
  return sum_lanes(squares);
}

static void rms_norm(const float *x, const float *weight, int size, float eps, float *out) {
  float scale = 1 / sqrtf(sum_of_squares(x, size) / size + eps);
  for (int i = 0; i < size; i++) out[i] = x[i] * scale * weight[i];
}
