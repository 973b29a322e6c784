// Vectors of 8 lanes. scalar.h says what each operation does.
#pragma once

#include <immintrin.h>

#include "simd/common.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kLanes = 8;

struct Floats {
  __m256 v;
};
struct Ints {
  __m256i v;
};
struct Mask {
  __m256i v;
};

BITLEAN_INLINE Floats splat(float x) { return {_mm256_set1_ps(x)}; }
BITLEAN_INLINE Ints splat(uint32_t x) { return {_mm256_set1_epi32(int32_t(x))}; }

BITLEAN_INLINE Floats operator+(Floats a, Floats b) { return {_mm256_add_ps(a.v, b.v)}; }
BITLEAN_INLINE Floats operator-(Floats a, Floats b) { return {_mm256_sub_ps(a.v, b.v)}; }
BITLEAN_INLINE Floats operator*(Floats a, Floats b) { return {_mm256_mul_ps(a.v, b.v)}; }
BITLEAN_INLINE Floats operator/(Floats a, Floats b) { return {_mm256_div_ps(a.v, b.v)}; }
BITLEAN_INLINE Floats sqrt(Floats a) { return {_mm256_sqrt_ps(a.v)}; }
BITLEAN_INLINE Floats max(Floats a, Floats b) { return {_mm256_max_ps(a.v, b.v)}; }
BITLEAN_INLINE Floats min(Floats a, Floats b) { return {_mm256_min_ps(a.v, b.v)}; }

BITLEAN_INLINE Ints operator+(Ints a, Ints b) { return {_mm256_add_epi32(a.v, b.v)}; }
BITLEAN_INLINE Ints operator-(Ints a, Ints b) { return {_mm256_sub_epi32(a.v, b.v)}; }
BITLEAN_INLINE Ints operator*(Ints a, Ints b) { return {_mm256_mullo_epi32(a.v, b.v)}; }
BITLEAN_INLINE Ints operator&(Ints a, Ints b) { return {_mm256_and_si256(a.v, b.v)}; }
BITLEAN_INLINE Ints operator|(Ints a, Ints b) { return {_mm256_or_si256(a.v, b.v)}; }
BITLEAN_INLINE Ints operator^(Ints a, Ints b) { return {_mm256_xor_si256(a.v, b.v)}; }
BITLEAN_INLINE Ints operator<<(Ints a, int n) { return {_mm256_slli_epi32(a.v, n)}; }
BITLEAN_INLINE Ints operator>>(Ints a, int n) { return {_mm256_srli_epi32(a.v, n)}; }
BITLEAN_INLINE Ints operator<<(Ints a, Ints n) { return {_mm256_sllv_epi32(a.v, n.v)}; }
BITLEAN_INLINE Ints operator>>(Ints a, Ints n) { return {_mm256_srlv_epi32(a.v, n.v)}; }
BITLEAN_INLINE Ints signed_shift(Ints a, int n) { return {_mm256_srai_epi32(a.v, n)}; }
BITLEAN_INLINE Ints signed_shift(Ints a, Ints n) { return {_mm256_srav_epi32(a.v, n.v)}; }
BITLEAN_INLINE Ints signed_abs(Ints a) { return {_mm256_abs_epi32(a.v)}; }
BITLEAN_INLINE Ints max(Ints a, Ints b) { return {_mm256_max_epu32(a.v, b.v)}; }
BITLEAN_INLINE Ints min(Ints a, Ints b) { return {_mm256_min_epu32(a.v, b.v)}; }

template <class Combine>
BITLEAN_INLINE uint32_t reduce(Ints a, Combine combine) {
  a = combine(a, Ints{_mm256_permute2x128_si256(a.v, a.v, 1)});
  a = combine(a, Ints{_mm256_shuffle_epi32(a.v, 0x4E)});
  a = combine(a, Ints{_mm256_shuffle_epi32(a.v, 0xB1)});
  return _mm256_cvtsi256_si32(a.v);
}
BITLEAN_INLINE uint32_t reduce_max(Ints a) {
  return reduce(a, [](Ints x, Ints y) { return max(x, y); });
}
BITLEAN_INLINE uint32_t reduce_min(Ints a) {
  return reduce(a, [](Ints x, Ints y) { return min(x, y); });
}
BITLEAN_INLINE uint32_t reduce_sum(Ints a) {
  return reduce(a, [](Ints x, Ints y) { return x + y; });
}

BITLEAN_INLINE Ints bits_of(Floats a) { return {_mm256_castps_si256(a.v)}; }
BITLEAN_INLINE Floats from_bits(Ints a) { return {_mm256_castsi256_ps(a.v)}; }
BITLEAN_INLINE Floats signed_to_float(Ints a) { return {_mm256_cvtepi32_ps(a.v)}; }
BITLEAN_INLINE Ints truncate_to_signed(Floats a) { return {_mm256_cvttps_epi32(a.v)}; }

BITLEAN_INLINE Mask operator==(Floats a, Floats b) {
  return {_mm256_castps_si256(_mm256_cmp_ps(a.v, b.v, _CMP_EQ_OQ))};
}
BITLEAN_INLINE Mask is_nan(Floats a) {
  return {_mm256_castps_si256(_mm256_cmp_ps(a.v, a.v, _CMP_UNORD_Q))};
}
BITLEAN_INLINE Mask operator==(Ints a, Ints b) { return {_mm256_cmpeq_epi32(a.v, b.v)}; }
BITLEAN_INLINE Mask signed_less(Ints a, Ints b) { return {_mm256_cmpgt_epi32(b.v, a.v)}; }
BITLEAN_INLINE Floats select(Mask m, Floats yes, Floats no) {
  return {_mm256_blendv_ps(no.v, yes.v, _mm256_castsi256_ps(m.v))};
}
BITLEAN_INLINE Ints zero_where(Mask m, Ints a) { return {_mm256_andnot_si256(m.v, a.v)}; }
BITLEAN_INLINE Ints increment_where(Mask m, Ints a) { return {_mm256_sub_epi32(a.v, m.v)}; }

BITLEAN_INLINE __m128i load_8_bytes(const void* p) { return _mm_loadl_epi64((const __m128i*)p); }
BITLEAN_INLINE __m128i load_16_bytes(const void* p) { return _mm_loadu_si128((const __m128i*)p); }

BITLEAN_INLINE Floats load(const float* p) { return {_mm256_loadu_ps(p)}; }
BITLEAN_INLINE Ints load(const uint32_t* p) { return {_mm256_loadu_si256((const __m256i*)p)}; }
BITLEAN_INLINE Ints load(const uint8_t* p) { return {_mm256_cvtepu8_epi32(load_8_bytes(p))}; }
BITLEAN_INLINE Ints load(const int8_t* p) { return {_mm256_cvtepi8_epi32(load_8_bytes(p))}; }
BITLEAN_INLINE Ints load(const int16_t* p) { return {_mm256_cvtepi16_epi32(load_16_bytes(p))}; }
BITLEAN_INLINE Floats load(const BFloat16* p) {
  // A broadcast load and one in-lane shuffle are cheaper than widening and shifting.
  const __m256i spread = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,  //
                                           -1, 0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
  return from_bits({_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16_bytes(p)), spread)});
}
BITLEAN_INLINE Floats load(const Float16* p) { return {_mm256_cvtph_ps(load_16_bytes(p))}; }

BITLEAN_INLINE void store(float* p, Floats a) { _mm256_storeu_ps(p, a.v); }
BITLEAN_INLINE void store_truncated(BFloat16* p, Floats a) {
  const __m256i upper = (bits_of(a) >> 16).v;
  _mm_storeu_si128((__m128i*)p, _mm_packus_epi32(_mm256_castsi256_si128(upper),
                                                 _mm256_extracti128_si256(upper, 1)));
}
BITLEAN_INLINE void store(Float16* p, Floats a) {
  _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(a.v, _MM_FROUND_TO_NEAREST_INT));
}

// Packing works within 128-bit halves, so each store puts the pieces back in order.
BITLEAN_INLINE void store_packed_bytes(void* p, __m256i bytes) {
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  _mm256_storeu_si256((__m256i*)p, _mm256_permutevar8x32_epi32(bytes, order));
}
BITLEAN_INLINE __m256i pack_pair(const Ints* a) { return _mm256_packs_epi32(a[0].v, a[1].v); }
BITLEAN_INLINE void store_group(uint8_t* p, const Ints* a) {
  store_packed_bytes(p, _mm256_packus_epi16(pack_pair(a), pack_pair(a + 2)));
}
BITLEAN_INLINE void store_group(int8_t* p, const Ints* a) {
  store_packed_bytes(p, _mm256_packs_epi16(pack_pair(a), pack_pair(a + 2)));
}
BITLEAN_INLINE void store_group(int16_t* p, const Ints* a) {
  _mm256_storeu_si256((__m256i*)p, _mm256_permute4x64_epi64(pack_pair(a), 0xD8));
  _mm256_storeu_si256((__m256i*)p + 1, _mm256_permute4x64_epi64(pack_pair(a + 2), 0xD8));
}

constexpr int kTileVectors = 2;

BITLEAN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return {_mm256_fmadd_ps(a.v, b.v, c.v)};
}
BITLEAN_INLINE Ints round_to_signed(Floats a) { return {_mm256_cvtps_epi32(a.v)}; }

template <int kDistance>
BITLEAN_INLINE Floats exchange(Floats a) {
  if constexpr (kDistance == 4) return {_mm256_permute2f128_ps(a.v, a.v, 1)};
  return {_mm256_shuffle_ps(a.v, a.v, kDistance == 2 ? 0x4E : 0xB1)};
}

BITLEAN_INLINE void transpose(Floats* rows) {
  __m256 pairs[8], quads[8];
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i].v, rows[i + 1].v);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i].v, rows[i + 1].v);
  }
  for (int i = 0; i < 4; ++i) {
    const int first = i / 2 * 4 + i % 2;
    quads[2 * i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
    quads[2 * i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xEE);
  }
  for (int i = 0; i < 4; ++i) {
    rows[i] = {_mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20)};
    rows[i + 4] = {_mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31)};
  }
}

BITLEAN_INLINE Ints load_quads(const void* p) { return {_mm256_loadu_si256((const __m256i*)p)}; }

constexpr bool kSumsHaveOffset = true, kBytesAreFast = true;
#ifdef BITLEAN_VNNI
constexpr bool kNarrowSums = false;
BITLEAN_INLINE Ints add_products(Ints sums, Ints unsigned_quads, Ints signed_quads) {
  sums.v = _mm256_dpbusd_avx_epi32(sums.v, unsigned_quads.v, signed_quads.v);
  BITLEAN_KEEP_IN_REGISTER(sums.v);
  return sums;
}
BITLEAN_INLINE Ints widen_sums(Ints sums) { return sums; }
#else
constexpr bool kNarrowSums = true;
BITLEAN_INLINE Ints add_products(Ints sums, Ints unsigned_quads, Ints signed_quads) {
  sums.v = _mm256_add_epi16(sums.v, _mm256_maddubs_epi16(unsigned_quads.v, signed_quads.v));
  BITLEAN_KEEP_IN_REGISTER(sums.v);
  return sums;
}
BITLEAN_INLINE Ints widen_sums(Ints sums) {
  return {_mm256_madd_epi16(sums.v, _mm256_set1_epi16(1))};
}
#endif

BITLEAN_INLINE Ints load_shorts(const int16_t* p) { return load_quads(p); }
BITLEAN_INLINE Ints load_shorts(const int8_t* p) {
  return {_mm256_cvtepi8_epi16(load_16_bytes(p))};
}
BITLEAN_INLINE Ints to_shorts(Ints first, Ints second) {
  return {_mm256_permute4x64_epi64(_mm256_packs_epi32(first.v, second.v), 0xD8)};
}
BITLEAN_INLINE Ints multiply_shorts(Ints a, Ints b) { return {_mm256_madd_epi16(a.v, b.v)}; }
BITLEAN_INLINE Ints add_short_products(Ints sums, Ints a, Ints b) {
#ifdef BITLEAN_EMULATED
  sums.v = _mm256_add_epi32(sums.v, _mm256_madd_epi16(a.v, b.v));
#elif defined(BITLEAN_VNNI)
  // Around the intrinsics, GCC copies sums from register to register, and spills them.
  asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums.v) : "x"(a.v), "x"(b.v));
#else
  asm volatile("vpaddd %1, %0, %0" : "+x"(sums.v) : "x"(_mm256_madd_epi16(a.v, b.v)));
#endif
  return sums;
}

template <int kShift, uint16_t kMask>
BITLEAN_INLINE Floats load_short_half(const int8_t* p) {
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(load_8_bytes(p)), kShift);
  return {_mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16(int16_t(kMask))))};
}

// No shuffle picks among 16 floats, so each of their four bytes is looked up on its own.
class NibbleTable {
 public:
  explicit NibbleTable(const float* values) {
    uint8_t planes[4][16];
    for (int i = 0; i < 64; ++i) planes[i % 4][i / 4] = ((const uint8_t*)values)[i];
    for (int i = 0; i < 4; ++i) planes_[i] = _mm256_broadcastsi128_si256(load_16_bytes(planes[i]));
  }

  BITLEAN_INLINE void look_up(const uint8_t* codes, Floats* result) const {
    // In this order, interleaving within 128-bit halves leaves the floats in sequence.
    const __m256i order =
        _mm256_setr_epi8(0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1,  //
                         2, -1, 3, -1, 6, -1, 7, -1, 10, -1, 11, -1, 14, -1, 15, -1);
    const __m256i words =
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16_bytes(codes)), order);
    floats_of(_mm256_srli_epi16(_mm256_or_si256(words, _mm256_slli_epi16(words, 12)), 4), result);
  }
  // High nibbles go to the lower half, and low nibbles to the upper.
  BITLEAN_INLINE void look_up_shuffled(const uint8_t* codes, Floats* result) const {
    const Ints twice{_mm256_broadcastsi128_si256(load_16_bytes(codes))};
    const Ints shifts{_mm256_setr_epi32(4, 4, 4, 4, 0, 0, 0, 0)};
    floats_of(((twice >> shifts) & splat(0x0F0F0F0Fu)).v, result);
  }
  BITLEAN_INLINE static Floats shuffle(Floats a) {
    return {_mm256_permutevar8x32_ps(a.v, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7))};
  }

 private:
  BITLEAN_INLINE void floats_of(__m256i nibbles, Floats* result) const {
    __m256i bytes[4];
    for (int i = 0; i < 4; ++i) bytes[i] = _mm256_shuffle_epi8(planes_[i], nibbles);
    const __m256i lower[] = {_mm256_unpacklo_epi8(bytes[0], bytes[1]),
                             _mm256_unpackhi_epi8(bytes[0], bytes[1])};
    const __m256i upper[] = {_mm256_unpacklo_epi8(bytes[2], bytes[3]),
                             _mm256_unpackhi_epi8(bytes[2], bytes[3])};
    for (int i = 0; i < 2; ++i) {
      result[2 * i] = from_bits({_mm256_unpacklo_epi16(lower[i], upper[i])});
      result[2 * i + 1] = from_bits({_mm256_unpackhi_epi16(lower[i], upper[i])});
    }
  }

  __m256i planes_[4];
};

class ByteTable {
 public:
  explicit ByteTable(const uint8_t* values)
      : values_(_mm256_broadcastsi128_si256(load_16_bytes(values))) {}

  BITLEAN_INLINE Ints look_up(Ints codes) const { return {_mm256_shuffle_epi8(values_, codes.v)}; }

 private:
  __m256i values_;
};

}  // namespace bitlean::BITLEAN_ISA
