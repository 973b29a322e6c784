// Vectors of 4 lanes, on 64-bit Arm. scalar.h says what each operation does.
#pragma once

#include <arm_neon.h>
#include "simd/common.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kLanes = 4;

struct Floats {
  float32x4_t v;
};
struct Ints {
  uint32x4_t v;
};
struct Mask {
  uint32x4_t v;
};

BITLEAN_INLINE int32x4_t as_signed(Ints a) { return vreinterpretq_s32_u32(a.v); }
BITLEAN_INLINE Ints from_signed(int32x4_t a) { return {vreinterpretq_u32_s32(a)}; }

BITLEAN_INLINE Floats splat(float x) { return {vdupq_n_f32(x)}; }
BITLEAN_INLINE Ints splat(uint32_t x) { return {vdupq_n_u32(x)}; }

BITLEAN_INLINE Floats operator+(Floats a, Floats b) { return {vaddq_f32(a.v, b.v)}; }
BITLEAN_INLINE Floats operator-(Floats a, Floats b) { return {vsubq_f32(a.v, b.v)}; }
BITLEAN_INLINE Floats operator*(Floats a, Floats b) { return {vmulq_f32(a.v, b.v)}; }
BITLEAN_INLINE Floats operator/(Floats a, Floats b) { return {vdivq_f32(a.v, b.v)}; }
BITLEAN_INLINE Floats sqrt(Floats a) { return {vsqrtq_f32(a.v)}; }
// Arm's own maximum and minimum treat NaN otherwise.
BITLEAN_INLINE Floats max(Floats a, Floats b) { return {vbslq_f32(vcgtq_f32(a.v, b.v), a.v, b.v)}; }
BITLEAN_INLINE Floats min(Floats a, Floats b) { return {vbslq_f32(vcltq_f32(a.v, b.v), a.v, b.v)}; }

BITLEAN_INLINE Ints operator+(Ints a, Ints b) { return {vaddq_u32(a.v, b.v)}; }
BITLEAN_INLINE Ints operator-(Ints a, Ints b) { return {vsubq_u32(a.v, b.v)}; }
BITLEAN_INLINE Ints operator*(Ints a, Ints b) { return {vmulq_u32(a.v, b.v)}; }
BITLEAN_INLINE Ints operator&(Ints a, Ints b) { return {vandq_u32(a.v, b.v)}; }
BITLEAN_INLINE Ints operator|(Ints a, Ints b) { return {vorrq_u32(a.v, b.v)}; }
BITLEAN_INLINE Ints operator^(Ints a, Ints b) { return {veorq_u32(a.v, b.v)}; }
BITLEAN_INLINE Ints operator<<(Ints a, int n) { return {a.v << n}; }
BITLEAN_INLINE Ints operator>>(Ints a, int n) { return {a.v >> n}; }
BITLEAN_INLINE Ints operator<<(Ints a, Ints n) { return {vshlq_u32(a.v, as_signed(n))}; }
BITLEAN_INLINE Ints operator>>(Ints a, Ints n) { return {vshlq_u32(a.v, vnegq_s32(as_signed(n)))}; }
BITLEAN_INLINE Ints signed_shift(Ints a, int n) { return from_signed(as_signed(a) >> n); }
BITLEAN_INLINE Ints signed_shift(Ints a, Ints n) {
  return from_signed(vshlq_s32(as_signed(a), vnegq_s32(as_signed(n))));
}
BITLEAN_INLINE Ints signed_abs(Ints a) { return from_signed(vabsq_s32(as_signed(a))); }
BITLEAN_INLINE Ints max(Ints a, Ints b) { return {vmaxq_u32(a.v, b.v)}; }
BITLEAN_INLINE Ints min(Ints a, Ints b) { return {vminq_u32(a.v, b.v)}; }
BITLEAN_INLINE uint32_t reduce_max(Ints a) { return vmaxvq_u32(a.v); }
BITLEAN_INLINE uint32_t reduce_min(Ints a) { return vminvq_u32(a.v); }
BITLEAN_INLINE uint32_t reduce_sum(Ints a) { return vaddvq_u32(a.v); }

BITLEAN_INLINE Ints bits_of(Floats a) { return {vreinterpretq_u32_f32(a.v)}; }
BITLEAN_INLINE Floats from_bits(Ints a) { return {vreinterpretq_f32_u32(a.v)}; }
BITLEAN_INLINE Floats signed_to_float(Ints a) { return {vcvtq_f32_s32(as_signed(a))}; }
BITLEAN_INLINE Ints truncate_to_signed(Floats a) { return from_signed(vcvtq_s32_f32(a.v)); }

BITLEAN_INLINE Mask operator==(Floats a, Floats b) { return {vceqq_f32(a.v, b.v)}; }
BITLEAN_INLINE Mask is_nan(Floats a) { return {vmvnq_u32(vceqq_f32(a.v, a.v))}; }
BITLEAN_INLINE Mask operator==(Ints a, Ints b) { return {vceqq_u32(a.v, b.v)}; }
BITLEAN_INLINE Mask signed_less(Ints a, Ints b) { return {vcltq_s32(as_signed(a), as_signed(b))}; }
BITLEAN_INLINE Floats select(Mask m, Floats yes, Floats no) {
  return {vbslq_f32(m.v, yes.v, no.v)};
}
BITLEAN_INLINE Ints zero_where(Mask m, Ints a) { return {vbicq_u32(a.v, m.v)}; }
BITLEAN_INLINE Ints increment_where(Mask m, Ints a) { return {vsubq_u32(a.v, m.v)}; }

BITLEAN_INLINE uint8x8_t load_4_bytes(const void* p) {
  uint32_t bytes;
  memcpy(&bytes, p, sizeof bytes);
  return vreinterpret_u8_u32(vdup_n_u32(bytes));
}
BITLEAN_INLINE int16x4_t load_widened(const int8_t* p) {
  return vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_4_bytes(p))));
}
BITLEAN_INLINE Floats from_halves(uint16x4_t bits) {
  return {vcvt_f32_f16(vreinterpret_f16_u16(bits))};
}

BITLEAN_INLINE Floats load(const float* p) { return {vld1q_f32(p)}; }
BITLEAN_INLINE Ints load(const uint32_t* p) { return {vld1q_u32(p)}; }
BITLEAN_INLINE Ints load(const uint8_t* p) {
  return {vmovl_u16(vget_low_u16(vmovl_u8(load_4_bytes(p))))};
}
BITLEAN_INLINE Ints load(const int8_t* p) { return from_signed(vmovl_s16(load_widened(p))); }
BITLEAN_INLINE Ints load(const int16_t* p) { return from_signed(vmovl_s16(vld1_s16(p))); }
BITLEAN_INLINE Floats load(const BFloat16* p) {
  return from_bits({vshll_n_u16(vld1_u16(&p->bits), 16)});
}
BITLEAN_INLINE Floats load(const Float16* p) { return from_halves(vld1_u16(&p->bits)); }

BITLEAN_INLINE void store(float* p, Floats a) { vst1q_f32(p, a.v); }
BITLEAN_INLINE void store_truncated(BFloat16* p, Floats a) {
  vst1_u16(&p->bits, vshrn_n_u32(bits_of(a).v, 16));
}
BITLEAN_INLINE void store(Float16* p, Floats a) {
  vst1_u16(&p->bits, vreinterpret_u16_f16(vcvt_f16_f32(a.v)));
}

BITLEAN_INLINE int16x8_t pack_pair(const Ints* a) {
  return vqmovn_high_s32(vqmovn_s32(as_signed(a[0])), as_signed(a[1]));
}
BITLEAN_INLINE void store_group(uint8_t* p, const Ints* a) {
  for (int i = 0; i < kGroup; i += 16, a += 4) {
    vst1q_u8(p + i, vqmovun_high_s16(vqmovun_s16(pack_pair(a)), pack_pair(a + 2)));
  }
}
BITLEAN_INLINE void store_group(int8_t* p, const Ints* a) {
  for (int i = 0; i < kGroup; i += 16, a += 4) {
    vst1q_s8(p + i, vqmovn_high_s16(vqmovn_s16(pack_pair(a)), pack_pair(a + 2)));
  }
}
BITLEAN_INLINE void store_group(int16_t* p, const Ints* a) {
  for (int i = 0; i < kGroup; i += 8, a += 2) vst1q_s16(p + i, pack_pair(a));
}

constexpr int kTileVectors = 4;

BITLEAN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return {vfmaq_f32(c.v, a.v, b.v)};
}
BITLEAN_INLINE Ints round_to_signed(Floats a) { return from_signed(vcvtnq_s32_f32(a.v)); }

template <int kDistance>
BITLEAN_INLINE Floats exchange(Floats a) {
  return {kDistance == 2 ? vextq_f32(a.v, a.v, 2) : vrev64q_f32(a.v)};
}

// Two perfect shuffles of 16 values transpose them.
BITLEAN_INLINE void transpose(Floats* rows) {
  BITLEAN_UNROLL for (int round = 0; round < 2; ++round) {
    const float32x4x2_t even = vzipq_f32(rows[0].v, rows[2].v),
                        odd = vzipq_f32(rows[1].v, rows[3].v);
    rows[0].v = even.val[0], rows[1].v = even.val[1], rows[2].v = odd.val[0],
    rows[3].v = odd.val[1];
  }
}

BITLEAN_INLINE Ints load_quads(const void* p) {
  return {vreinterpretq_u32_u8(vld1q_u8((const uint8_t*)p))};
}

constexpr bool kNarrowSums = false, kBytesAreFast = false;
#ifdef BITLEAN_I8MM
constexpr bool kSumsHaveOffset = true;
BITLEAN_INLINE Ints add_products(Ints sums, Ints unsigned_quads, Ints signed_quads) {
  return from_signed(vusdotq_s32(as_signed(sums), vreinterpretq_u8_u32(unsigned_quads.v),
                                 vreinterpretq_s8_u32(signed_quads.v)));
}
#else
constexpr bool kSumsHaveOffset = false;
BITLEAN_INLINE Ints add_products(Ints sums, Ints unsigned_quads, Ints signed_quads) {
  const int8x16_t a = vreinterpretq_s8_u32((unsigned_quads ^ splat(0x80808080u)).v),
                  b = vreinterpretq_s8_u32(signed_quads.v);
#ifdef BITLEAN_DOT
  return from_signed(vdotq_s32(as_signed(sums), a, b));
#else
  // Two products fit 16 bits, since no input is -128.
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  return from_signed(vpadalq_s16(as_signed(sums), pairs));
#endif
}
#endif
BITLEAN_INLINE Ints widen_sums(Ints sums) { return sums; }

BITLEAN_INLINE Ints load_shorts(const int16_t* p) { return load_quads(p); }
BITLEAN_INLINE Ints load_shorts(const int8_t* p) {
  return {vreinterpretq_u32_s16(vmovl_s8(vld1_s8(p)))};
}
BITLEAN_INLINE Ints to_shorts(Ints first, Ints second) {
  const Ints both[] = {first, second};
  return {vreinterpretq_u32_s16(pack_pair(both))};
}
// A tile narrows each factor once, which leaves two instructions, as for as many floats.
BITLEAN_INLINE Ints add_short_products(Ints sums, Ints a, Ints b) {
  const int32x4_t x = as_signed(a), y = as_signed(b);
  const int32x4_t lower = vmlal_s16(as_signed(sums), vmovn_s32(x), vmovn_s32(y));
  return from_signed(vmlal_s16(lower, vshrn_n_s32(x, 16), vshrn_n_s32(y, 16)));
}
BITLEAN_INLINE Ints multiply_shorts(Ints a, Ints b) { return add_short_products(splat(0u), a, b); }

template <int kShift, uint16_t kMask>
BITLEAN_INLINE Floats load_short_half(const int8_t* p) {
  return from_halves(
      vand_u16(vshl_n_u16(vreinterpret_u16_s16(load_widened(p)), kShift), vdup_n_u16(kMask)));
}

// Each of a float's four bytes is looked up on its own.
class NibbleTable {
 public:
  explicit NibbleTable(const float* values) : planes_(vld4q_u8((const uint8_t*)values)) {}

  BITLEAN_INLINE void look_up(const uint8_t* codes, Floats* result) const {
    const uint8x16_t pairs = vld1q_u8(codes);
    const uint8x16x2_t nibbles = vzipq_u8(vshrq_n_u8(pairs, 4), vandq_u8(pairs, vdupq_n_u8(15)));
    BITLEAN_UNROLL for (int half = 0; half < 2; ++half) {
      auto plane = [&](int i) { return vqtbl1q_u8(planes_.val[i], nibbles.val[half]); };
      const uint8x16x2_t lower = vzipq_u8(plane(0), plane(1)), upper = vzipq_u8(plane(2), plane(3));
      BITLEAN_UNROLL for (int i = 0; i < 2; ++i, result += 2) {
        const uint16x8x2_t floats =
            vzipq_u16(vreinterpretq_u16_u8(lower.val[i]), vreinterpretq_u16_u8(upper.val[i]));
        result[0].v = vreinterpretq_f32_u16(floats.val[0]);
        result[1].v = vreinterpretq_f32_u16(floats.val[1]);
      }
    }
  }
  BITLEAN_INLINE void look_up_shuffled(const uint8_t* codes, Floats* result) const {
    look_up(codes, result);
  }
  BITLEAN_INLINE static Floats shuffle(Floats a) { return a; }

 private:
  uint8x16x4_t planes_;
};

class ByteTable {
 public:
  explicit ByteTable(const uint8_t* values) : values_(vld1q_u8(values)) {}

  BITLEAN_INLINE Ints look_up(Ints codes) const {
    return {vreinterpretq_u32_u8(vqtbl1q_u8(values_, vreinterpretq_u8_u32(codes.v)))};
  }

 private:
  uint8x16_t values_;
};

}  // namespace bitlean::BITLEAN_ISA
