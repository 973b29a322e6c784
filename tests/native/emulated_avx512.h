// Lets csrc/simd/avx512.h run on a CPU that has only AVX2: SIMDe emulates the intrinsics, and the
// few that its 0.7 releases lack are written out here, lane by lane.
#pragma once

#define BITLEAN_EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <string.h>

#include "emulated_amx.h"

namespace emulated {

// Result lane i is function(lane i, i).
template <class Result, class To, class From, class Vector, class Function>
Result map_lanes(Vector vector, Function function) {
  static_assert(sizeof(Vector) == 16 * sizeof(From) && sizeof(Result) == 16 * sizeof(To));
  From in[16];
  To out[16];
  memcpy(in, &vector, sizeof in);
  for (int i = 0; i < 16; ++i) out[i] = To(function(in[i], i));
  Result result;
  memcpy(&result, out, sizeof out);
  return result;
}

template <class Result, class To, class From, class Vector>
Result convert(Vector vector) {
  return map_lanes<Result, To, From>(vector, [](From x, int) { return x; });
}

inline uint32_t lane(__m512i vector, int i) {
  uint32_t lanes[16];
  memcpy(lanes, &vector, sizeof lanes);
  return lanes[i];
}

template <class Combine>
uint32_t reduce(__m512i vector, Combine combine) {
  uint32_t result = lane(vector, 0);
  for (int i = 1; i < 16; ++i) result = combine(result, lane(vector, i));
  return result;
}

inline __m512i shift_signed(__m512i a, __m512i counts) {
  return map_lanes<__m512i, int32_t, int32_t>(
      a, [&](int32_t x, int i) { return x >> lane(counts, i); });
}
inline __m512 from_halves(__m256i a) {
  return map_lanes<__m512, float, uint16_t>(a, [](uint16_t x, int) { return _cvtsh_ss(x); });
}
template <int kRounding>
__m256i to_halves(__m512 a) {
  return map_lanes<__m256i, uint16_t, float>(a,
                                             [](float x, int) { return _cvtss_sh(x, kRounding); });
}

inline __m256i add_quad_products(__m256i sums, __m256i a, __m256i b) {
  const auto wide = [](__m256i half) { return _mm512_castsi256_si512(half); };
  return _mm512_castsi512_si256(_mm512_dpbusd_epi32(wide(sums), wide(a), wide(b)));
}

inline __m512i to_bfloat16(__m512 second, __m512 first) {
  uint32_t in[32];
  uint16_t out[32];
  memcpy(in, &first, 64), memcpy(in + 16, &second, 64);
  for (int i = 0; i < 32; ++i) out[i] = (in[i] + 0x7FFF + (in[i] >> 16 & 1)) >> 16;
  return _mm512_loadu_si512(out);
}

inline __m512 add_pair_products(__m512 sums, __m512i a, __m512i b) {
  auto upper = [](__m512i x) { return _mm512_castsi512_ps(x & _mm512_set1_epi32(~0xFFFF)); };
  auto lower = [](__m512i x) { return _mm512_castsi512_ps(_mm512_slli_epi32(x, 16)); };
  return _mm512_fmadd_ps(lower(a), lower(b), _mm512_fmadd_ps(upper(a), upper(b), sums));
}

}  // namespace emulated

#define _mm512_cvtepi8_epi32 emulated::convert<__m512i, int32_t, int8_t>
#define _mm512_cvtepu8_epi32 emulated::convert<__m512i, int32_t, uint8_t>
#define _mm512_cvtepi16_epi32 emulated::convert<__m512i, int32_t, int16_t>
#define _mm512_cvtepu16_epi32 emulated::convert<__m512i, int32_t, uint16_t>
#define _mm512_cvtepi32_epi8 emulated::convert<__m128i, uint8_t, uint32_t>
#define _mm512_cvtepi32_epi16 emulated::convert<__m256i, uint16_t, uint32_t>
#define _mm512_cvtepi32_ps emulated::convert<__m512, float, int32_t>
#define _mm512_cvttps_epi32 emulated::convert<__m512i, int32_t, float>
#define _mm512_cvtps_epi32(a) \
  emulated::map_lanes<__m512i, int32_t, float>(a, [](float x, int) { return __builtin_lrintf(x); })
#define _mm256_dpbusd_avx_epi32 emulated::add_quad_products
#define _mm512_cvtne2ps_pbh emulated::to_bfloat16
#undef _mm512_dpbf16_ps
#define _mm512_dpbf16_ps(sums, a, b) emulated::add_pair_products(sums, (__m512i)a, (__m512i)b)
#define _mm512_cvtph_ps emulated::from_halves
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(a, rounding) emulated::to_halves<rounding>(a)
#define _mm512_srav_epi32 emulated::shift_signed
#undef _mm512_srai_epi32
#define _mm512_srai_epi32(a, n) emulated::shift_signed(a, _mm512_set1_epi32(n))
#define _mm512_reduce_add_epi32(a) emulated::reduce(a, [](auto x, auto y) { return x + y; })
#define _mm512_reduce_max_epu32(a) emulated::reduce(a, [](auto x, auto y) { return x > y ? x : y; })
#define _mm512_reduce_min_epu32(a) emulated::reduce(a, [](auto x, auto y) { return x < y ? x : y; })
// SIMDe 0.7 gives this alias the arguments of the masked form.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
