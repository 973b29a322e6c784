// Vectors of 16 lanes. scalar.h says what each operation does.
#pragma once

// GCC 12 takes the "undefined" registers of its own intrinsics for uninitialised variables.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "simd/common.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kLanes = 16;

struct Floats {
  __m512 v;
};
struct Ints {
  __m512i v;
};
struct Mask {
  __mmask16 v;
};

BITLEAN_INLINE Floats splat(float x) { return {_mm512_set1_ps(x)}; }
BITLEAN_INLINE Ints splat(uint32_t x) { return {_mm512_set1_epi32(int32_t(x))}; }

BITLEAN_INLINE Floats operator+(Floats a, Floats b) { return {_mm512_add_ps(a.v, b.v)}; }
BITLEAN_INLINE Floats operator-(Floats a, Floats b) { return {_mm512_sub_ps(a.v, b.v)}; }
BITLEAN_INLINE Floats operator*(Floats a, Floats b) { return {_mm512_mul_ps(a.v, b.v)}; }
BITLEAN_INLINE Floats operator/(Floats a, Floats b) { return {_mm512_div_ps(a.v, b.v)}; }
BITLEAN_INLINE Floats sqrt(Floats a) { return {_mm512_sqrt_ps(a.v)}; }
BITLEAN_INLINE Floats max(Floats a, Floats b) { return {_mm512_max_ps(a.v, b.v)}; }
BITLEAN_INLINE Floats min(Floats a, Floats b) { return {_mm512_min_ps(a.v, b.v)}; }

BITLEAN_INLINE Ints operator+(Ints a, Ints b) { return {_mm512_add_epi32(a.v, b.v)}; }
BITLEAN_INLINE Ints operator-(Ints a, Ints b) { return {_mm512_sub_epi32(a.v, b.v)}; }
BITLEAN_INLINE Ints operator*(Ints a, Ints b) { return {_mm512_mullo_epi32(a.v, b.v)}; }
BITLEAN_INLINE Ints operator&(Ints a, Ints b) { return {_mm512_and_si512(a.v, b.v)}; }
BITLEAN_INLINE Ints operator|(Ints a, Ints b) { return {_mm512_or_si512(a.v, b.v)}; }
BITLEAN_INLINE Ints operator^(Ints a, Ints b) { return {_mm512_xor_si512(a.v, b.v)}; }
BITLEAN_INLINE Ints operator<<(Ints a, int n) { return {_mm512_slli_epi32(a.v, n)}; }
BITLEAN_INLINE Ints operator>>(Ints a, int n) { return {_mm512_srli_epi32(a.v, n)}; }
BITLEAN_INLINE Ints operator<<(Ints a, Ints n) { return {_mm512_sllv_epi32(a.v, n.v)}; }
BITLEAN_INLINE Ints operator>>(Ints a, Ints n) { return {_mm512_srlv_epi32(a.v, n.v)}; }
BITLEAN_INLINE Ints signed_shift(Ints a, int n) { return {_mm512_srai_epi32(a.v, n)}; }
BITLEAN_INLINE Ints signed_shift(Ints a, Ints n) { return {_mm512_srav_epi32(a.v, n.v)}; }
BITLEAN_INLINE Ints signed_abs(Ints a) { return {_mm512_abs_epi32(a.v)}; }
BITLEAN_INLINE Ints max(Ints a, Ints b) { return {_mm512_max_epu32(a.v, b.v)}; }
BITLEAN_INLINE Ints min(Ints a, Ints b) { return {_mm512_min_epu32(a.v, b.v)}; }
BITLEAN_INLINE uint32_t reduce_max(Ints a) { return _mm512_reduce_max_epu32(a.v); }
BITLEAN_INLINE uint32_t reduce_min(Ints a) { return _mm512_reduce_min_epu32(a.v); }
BITLEAN_INLINE uint32_t reduce_sum(Ints a) { return _mm512_reduce_add_epi32(a.v); }

BITLEAN_INLINE Ints bits_of(Floats a) { return {_mm512_castps_si512(a.v)}; }
BITLEAN_INLINE Floats from_bits(Ints a) { return {_mm512_castsi512_ps(a.v)}; }
BITLEAN_INLINE Floats signed_to_float(Ints a) { return {_mm512_cvtepi32_ps(a.v)}; }
BITLEAN_INLINE Ints truncate_to_signed(Floats a) { return {_mm512_cvttps_epi32(a.v)}; }

BITLEAN_INLINE Mask operator==(Floats a, Floats b) {
  return {_mm512_cmp_ps_mask(a.v, b.v, _CMP_EQ_OQ)};
}
BITLEAN_INLINE Mask is_nan(Floats a) { return {_mm512_cmp_ps_mask(a.v, a.v, _CMP_UNORD_Q)}; }
BITLEAN_INLINE Mask operator==(Ints a, Ints b) { return {_mm512_cmpeq_epi32_mask(a.v, b.v)}; }
BITLEAN_INLINE Mask signed_less(Ints a, Ints b) { return {_mm512_cmpgt_epi32_mask(b.v, a.v)}; }
BITLEAN_INLINE Floats select(Mask m, Floats yes, Floats no) {
  return {_mm512_mask_blend_ps(m.v, no.v, yes.v)};
}
BITLEAN_INLINE Ints zero_where(Mask m, Ints a) {
  return {_mm512_mask_mov_epi32(a.v, m.v, _mm512_setzero_si512())};
}
BITLEAN_INLINE Ints increment_where(Mask m, Ints a) {
  return {_mm512_mask_add_epi32(a.v, m.v, a.v, _mm512_set1_epi32(1))};
}

BITLEAN_INLINE __m128i load_16_bytes(const void* p) { return _mm_loadu_si128((const __m128i*)p); }
BITLEAN_INLINE __m256i load_32_bytes(const void* p) {
  return _mm256_loadu_si256((const __m256i*)p);
}
BITLEAN_INLINE void store_32_bytes(void* p, __m256i a) { _mm256_storeu_si256((__m256i*)p, a); }

BITLEAN_INLINE Floats load(const float* p) { return {_mm512_loadu_ps(p)}; }
BITLEAN_INLINE Ints load(const uint32_t* p) { return {_mm512_loadu_si512(p)}; }
BITLEAN_INLINE Ints load(const uint8_t* p) { return {_mm512_cvtepu8_epi32(load_16_bytes(p))}; }
BITLEAN_INLINE Ints load(const int8_t* p) { return {_mm512_cvtepi8_epi32(load_16_bytes(p))}; }
BITLEAN_INLINE Ints load(const int16_t* p) { return {_mm512_cvtepi16_epi32(load_32_bytes(p))}; }
BITLEAN_INLINE Floats load(const BFloat16* p) {
  return from_bits(Ints{_mm512_cvtepu16_epi32(load_32_bytes(p))} << 16);
}
BITLEAN_INLINE Floats load(const Float16* p) { return {_mm512_cvtph_ps(load_32_bytes(p))}; }

BITLEAN_INLINE void store(float* p, Floats a) { _mm512_storeu_ps(p, a.v); }
BITLEAN_INLINE void store_truncated(BFloat16* p, Floats a) {
  store_32_bytes(p, _mm512_cvtepi32_epi16((bits_of(a) >> 16).v));
}
BITLEAN_INLINE void store(Float16* p, Floats a) {
  store_32_bytes(p, _mm512_cvtps_ph(a.v, _MM_FROUND_TO_NEAREST_INT));
}

// Packing works within quarters of a register, so a shuffle puts the bytes in order.
BITLEAN_INLINE void store_packed_bytes(void* p, __m512i bytes) {
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 0, 0, 0, 0, 0, 0, 0, 0);
  store_32_bytes(p, _mm512_castsi512_si256(_mm512_permutexvar_epi32(order, bytes)));
}
BITLEAN_INLINE void store_group(int8_t* p, const Ints* a) {
  const __m512i words = _mm512_packs_epi32(a[0].v, a[1].v);
  store_packed_bytes(p, _mm512_packs_epi16(words, words));
}
BITLEAN_INLINE void store_group(uint8_t* p, const Ints* a) {
  const __m512i words = _mm512_packs_epi32(a[0].v, a[1].v);
  store_packed_bytes(p, _mm512_packus_epi16(words, words));
}
BITLEAN_INLINE void store_group(int16_t* p, const Ints* a) {
  store_32_bytes(p, _mm512_cvtepi32_epi16(a[0].v));
  store_32_bytes(p + kLanes, _mm512_cvtepi32_epi16(a[1].v));
}

constexpr int kTileVectors = 4;

BITLEAN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return {_mm512_fmadd_ps(a.v, b.v, c.v)};
}
BITLEAN_INLINE Ints round_to_signed(Floats a) { return {_mm512_cvtps_epi32(a.v)}; }

template <int kDistance>
BITLEAN_INLINE Floats exchange(Floats a) {
  if constexpr (kDistance < 4) return {_mm512_shuffle_ps(a.v, a.v, kDistance == 2 ? 0x4E : 0xB1)};
  const Ints lanes{_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)};
  return {_mm512_permutexvar_ps((lanes ^ splat(uint32_t(kDistance))).v, a.v)};
}

// Four perfect shuffles of 256 values transpose them.
BITLEAN_INLINE void transpose(Floats* rows) {
  const Ints lower{_mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23)};
  const Ints upper = lower + splat(8u);
  BITLEAN_UNROLL for (int round = 0; round < 4; ++round) {
    Floats mixed[16];
    BITLEAN_UNROLL for (int i = 0; i < 8; ++i) {
      mixed[2 * i] = {_mm512_permutex2var_ps(rows[i].v, lower.v, rows[i + 8].v)};
      mixed[2 * i + 1] = {_mm512_permutex2var_ps(rows[i].v, upper.v, rows[i + 8].v)};
    }
    BITLEAN_UNROLL for (int i = 0; i < 16; ++i) rows[i] = mixed[i];
  }
}

BITLEAN_INLINE Ints load_quads(const void* p) { return {_mm512_loadu_si512(p)}; }

constexpr bool kSumsHaveOffset = true, kBytesAreFast = true;
#ifdef BITLEAN_VNNI
constexpr bool kNarrowSums = false;
BITLEAN_INLINE Ints add_products(Ints sums, Ints unsigned_quads, Ints signed_quads) {
#ifdef BITLEAN_EMULATED
  sums.v = _mm512_dpbusd_epi32(sums.v, unsigned_quads.v, signed_quads.v);
#else
  // Around the intrinsic, GCC copies sums from register to register, and spills them.
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums.v) : "v"(unsigned_quads.v), "v"(signed_quads.v));
#endif
  return sums;
}
BITLEAN_INLINE Ints widen_sums(Ints sums) { return sums; }
#else
constexpr bool kNarrowSums = true;
BITLEAN_INLINE Ints add_products(Ints sums, Ints unsigned_quads, Ints signed_quads) {
  sums.v = _mm512_add_epi16(sums.v, _mm512_maddubs_epi16(unsigned_quads.v, signed_quads.v));
  BITLEAN_KEEP_IN_REGISTER(sums.v);
  return sums;
}
BITLEAN_INLINE Ints widen_sums(Ints sums) {
  return {_mm512_madd_epi16(sums.v, _mm512_set1_epi16(1))};
}
#endif

#ifdef BITLEAN_BF16
// These hold 32 bfloat16s in Floats, and take subnormal ones for zero.
BITLEAN_INLINE Floats to_bfloat16(Floats first, Floats second) {
  return {(__m512)_mm512_cvtne2ps_pbh(second.v, first.v)};
}
// Lane i gets values i and i + 16.
BITLEAN_INLINE Floats interleave_halves(Floats a) {
  const Ints lanes{_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)};
  const Ints sources = lanes | (lanes + splat(16u)) << 16;
  return from_bits({_mm512_permutexvar_epi16(sources.v, bits_of(a).v)});
}
BITLEAN_INLINE Floats add_pair_products(Floats a, Floats b, Floats sums) {
  sums.v = _mm512_dpbf16_ps(sums.v, (__m512bh)a.v, (__m512bh)b.v);
  BITLEAN_KEEP_IN_REGISTER(sums.v);
  return sums;
}
#endif

BITLEAN_INLINE Ints load_shorts(const int16_t* p) { return load_quads(p); }
BITLEAN_INLINE Ints load_shorts(const int8_t* p) {
  return {_mm512_cvtepi8_epi16(load_32_bytes(p))};
}
BITLEAN_INLINE Ints to_shorts(Ints first, Ints second) {
  const __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
  return {_mm512_permutexvar_epi64(order, _mm512_packs_epi32(first.v, second.v))};
}
BITLEAN_INLINE Ints multiply_shorts(Ints a, Ints b) { return {_mm512_madd_epi16(a.v, b.v)}; }
BITLEAN_INLINE Ints add_short_products(Ints sums, Ints a, Ints b) {
#ifdef BITLEAN_EMULATED
  sums.v = _mm512_add_epi32(sums.v, _mm512_madd_epi16(a.v, b.v));
#elif defined(BITLEAN_VNNI)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums.v) : "v"(a.v), "v"(b.v));
#else
  asm volatile("vpaddd %1, %0, %0" : "+v"(sums.v) : "v"(_mm512_madd_epi16(a.v, b.v)));
#endif
  return sums;
}

template <int kShift, uint16_t kMask>
BITLEAN_INLINE Floats load_short_half(const int8_t* p) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16_bytes(p)), kShift);
  return {_mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(int16_t(kMask))))};
}

class NibbleTable {
 public:
  explicit NibbleTable(const float* values) : values_(load(values)) {}

  BITLEAN_INLINE void look_up(const uint8_t* codes, Floats* result) const {
    // Eight lanes share four bytes and shift their own nibble down; the look-up reads only that.
    const __m512i owners = _mm512_setr_epi32(0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1);
    const Ints shifts{_mm512_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24, 4, 0, 12, 8, 20, 16, 28, 24)};
    const __m512i quads = _mm512_castsi128_si512(load_16_bytes(codes));
    for (uint32_t i = 0; i < 2; ++i) {
      const Ints spread{_mm512_permutexvar_epi32((Ints{owners} + splat(2 * i)).v, quads)};
      result[i] = {_mm512_permutexvar_ps((spread >> shifts).v, values_.v)};
    }
  }
  // Here the load alone spreads the bytes.
  BITLEAN_INLINE void look_up_shuffled(const uint8_t* codes, Floats* result) const {
    const Ints shifts{_mm512_setr_epi32(4, 4, 0, 0, 12, 12, 8, 8, 20, 20, 16, 16, 28, 28, 24, 24)};
    for (int i = 0; i < 2; ++i) {
      int64_t bytes;
      memcpy(&bytes, codes + 8 * i, 8);
      result[i] = {_mm512_permutexvar_ps((Ints{_mm512_set1_epi64(bytes)} >> shifts).v, values_.v)};
    }
  }
  BITLEAN_INLINE static Floats shuffle(Floats a) {
    const __m512i order = _mm512_setr_epi32(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
    return {_mm512_permutexvar_ps(order, a.v)};
  }

 private:
  Floats values_;
};

class ByteTable {
 public:
  explicit ByteTable(const uint8_t* values)
      : values_(_mm512_broadcast_i32x4(load_16_bytes(values))) {}

  BITLEAN_INLINE Ints look_up(Ints codes) const { return {_mm512_shuffle_epi8(values_, codes.v)}; }

 private:
  __m512i values_;
};

}  // namespace bitlean::BITLEAN_ISA
