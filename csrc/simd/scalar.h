// Vectors of one lane, in portable C++. Every other header gives the same bits, lane by lane.
#pragma once

#include <math.h>

#include "simd/common.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kLanes = 1;

struct Floats {
  float v;
};
// Arithmetic wraps. An operation reads the lanes as unsigned unless its name says signed.
struct Ints {
  uint32_t v;
};
struct Mask {
  bool v;
};

BITLEAN_INLINE Floats splat(float x) { return {x}; }
BITLEAN_INLINE Ints splat(uint32_t x) { return {x}; }

BITLEAN_INLINE Floats operator+(Floats a, Floats b) { return {a.v + b.v}; }
BITLEAN_INLINE Floats operator-(Floats a, Floats b) { return {a.v - b.v}; }
BITLEAN_INLINE Floats operator*(Floats a, Floats b) { return {a.v * b.v}; }
BITLEAN_INLINE Floats operator/(Floats a, Floats b) { return {a.v / b.v}; }
BITLEAN_INLINE Floats sqrt(Floats a) { return {sqrtf(a.v)}; }
// If either is NaN, the result is b.
BITLEAN_INLINE Floats max(Floats a, Floats b) { return a.v > b.v ? a : b; }
BITLEAN_INLINE Floats min(Floats a, Floats b) { return a.v < b.v ? a : b; }

BITLEAN_INLINE Ints operator+(Ints a, Ints b) { return {a.v + b.v}; }
BITLEAN_INLINE Ints operator-(Ints a, Ints b) { return {a.v - b.v}; }
BITLEAN_INLINE Ints operator*(Ints a, Ints b) { return {a.v * b.v}; }
BITLEAN_INLINE Ints operator&(Ints a, Ints b) { return {a.v & b.v}; }
BITLEAN_INLINE Ints operator|(Ints a, Ints b) { return {a.v | b.v}; }
BITLEAN_INLINE Ints operator^(Ints a, Ints b) { return {a.v ^ b.v}; }
BITLEAN_INLINE Ints operator<<(Ints a, int n) { return {a.v << n}; }
BITLEAN_INLINE Ints operator>>(Ints a, int n) { return {a.v >> n}; }
BITLEAN_INLINE Ints operator<<(Ints a, Ints n) { return {a.v << n.v}; }
BITLEAN_INLINE Ints operator>>(Ints a, Ints n) { return {a.v >> n.v}; }
BITLEAN_INLINE Ints signed_shift(Ints a, int n) { return {uint32_t(int32_t(a.v) >> n)}; }
BITLEAN_INLINE Ints signed_shift(Ints a, Ints n) { return signed_shift(a, int(n.v)); }
BITLEAN_INLINE Ints signed_abs(Ints a) { return {int32_t(a.v) < 0 ? 0 - a.v : a.v}; }
BITLEAN_INLINE Ints max(Ints a, Ints b) { return a.v > b.v ? a : b; }
BITLEAN_INLINE Ints min(Ints a, Ints b) { return a.v < b.v ? a : b; }
BITLEAN_INLINE uint32_t reduce_max(Ints a) { return a.v; }
BITLEAN_INLINE uint32_t reduce_min(Ints a) { return a.v; }
BITLEAN_INLINE uint32_t reduce_sum(Ints a) { return a.v; }

BITLEAN_INLINE Mask operator==(Floats a, Floats b) { return {a.v == b.v}; }
BITLEAN_INLINE Mask is_nan(Floats a) { return {a.v != a.v}; }
BITLEAN_INLINE Mask operator==(Ints a, Ints b) { return {a.v == b.v}; }
BITLEAN_INLINE Mask signed_less(Ints a, Ints b) { return {int32_t(a.v) < int32_t(b.v)}; }
BITLEAN_INLINE Floats select(Mask m, Floats yes, Floats no) { return m.v ? yes : no; }
BITLEAN_INLINE Ints zero_where(Mask m, Ints a) { return {m.v ? 0 : a.v}; }
BITLEAN_INLINE Ints increment_where(Mask m, Ints a) { return {a.v + m.v}; }

BITLEAN_INLINE Ints bits_of(Floats a) {
  Ints result;
  memcpy(&result, &a, sizeof a);
  return result;
}
BITLEAN_INLINE Floats from_bits(Ints a) {
  Floats result;
  memcpy(&result, &a, sizeof a);
  return result;
}
BITLEAN_INLINE Floats signed_to_float(Ints a) { return {float(int32_t(a.v))}; }
// The value must fit.
BITLEAN_INLINE Ints truncate_to_signed(Floats a) { return {uint32_t(int32_t(a.v))}; }

BITLEAN_INLINE Floats load(const float* p) { return {*p}; }
BITLEAN_INLINE Ints load(const uint32_t* p) { return {*p}; }
BITLEAN_INLINE Ints load(const uint8_t* p) { return {*p}; }
BITLEAN_INLINE Ints load(const int8_t* p) { return {uint32_t(*p)}; }
BITLEAN_INLINE Ints load(const int16_t* p) { return {uint32_t(*p)}; }
BITLEAN_INLINE Floats load(const BFloat16* p) { return from_bits({uint32_t(p->bits) << 16}); }
BITLEAN_INLINE Floats load(const Float16* p) {
  const uint32_t magnitude = p->bits & 0x7FFF, sign = uint32_t(p->bits & 0x8000) << 16;
  uint32_t bits = (magnitude << 13) + (magnitude >= 0x7C00 ? 224u << 23 : 112u << 23);
  if (magnitude < 0x400) bits = bits_of({float(magnitude) * 0x1p-24f}).v;
  return from_bits({bits | sign});
}

BITLEAN_INLINE void store(float* p, Floats a) { *p = a.v; }
// Keeps the upper half of each float: the caller rounds.
BITLEAN_INLINE void store_truncated(BFloat16* p, Floats a) { p->bits = bits_of(a).v >> 16; }
// Rounds to nearest, ties to even.
BITLEAN_INLINE void store(Float16* p, Floats a) {
  const uint32_t bits = bits_of(a).v, magnitude = bits & 0x7FFFFFFF;
  uint32_t half = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // Floats next to 0.5 are as far apart as subnormal halves, so this addition does the rounding.
  if (magnitude < 113u << 23) half = bits_of({fabsf(a.v) + 0.5f}).v - 0x3F000000;
  if (magnitude >= 143u << 23) half = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  p->bits = half | (bits >> 16 & 0x8000);
}

// Stores kGroup signed values as a narrower type. All must fit, but negative ones may be stored
// as uint8_t, and become zero.
template <class Narrow>
BITLEAN_INLINE void store_group(Narrow* p, const Ints* values) {
  constexpr bool is_unsigned = Narrow(-1) > 0;
  for (int i = 0; i < kGroup; ++i) {
    p[i] = is_unsigned && int32_t(values[i].v) < 0 ? Narrow(0) : Narrow(values[i].v);
  }
}

// What follows serves the matrix kernels, whose last bits may differ between instruction sets.

// A tile of a product is this many vectors wide.
constexpr int kTileVectors = 8;

// a * b + c, rounded once or twice.
BITLEAN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
// To nearest, ties to even, below 2^22.
BITLEAN_INLINE Ints round_to_signed(Floats a) {
  return truncate_to_signed({a.v + 0x1.8p23f - 0x1.8p23f});
}
// Lane i takes lane i ^ kDistance, which is less than kLanes.
template <int kDistance>
Floats exchange(Floats a);
// Transposes kLanes vectors.
BITLEAN_INLINE void transpose(Floats*) {}

// Four bytes a lane.
BITLEAN_INLINE Ints load_quads(const void* p) {
  Ints result;
  memcpy(&result, p, sizeof result);
  return result;
}

// Bytes are multiplied in quads, unsigned by signed, and each lane sums its products. Where sums
// are narrow, a lane is two sums of 16 bits that wrap: one of bytes 0 and 1, one of bytes 2 and 3.
constexpr bool kNarrowSums = false;
// Whether an encoder's attention multiplies so. It has been timed only on x86.
constexpr bool kBytesAreFast = false;
// If not, 128 is first taken off each unsigned byte.
constexpr bool kSumsHaveOffset = true;
BITLEAN_INLINE Ints add_products(Ints sums, Ints unsigned_quads, Ints signed_quads) {
  for (int shift = 0; shift < 32; shift += 8) {
    sums.v += uint8_t(unsigned_quads.v >> shift) * int8_t(signed_quads.v >> shift);
  }
  return sums;
}
BITLEAN_INLINE Ints widen_sums(Ints sums) { return sums; }

// Two signed 16-bit numbers a lane.
BITLEAN_INLINE Ints load_shorts(const int16_t* p) { return load_quads(p); }
BITLEAN_INLINE Ints load_shorts(const int8_t* p) {
  return {uint16_t(p[0]) | uint32_t(uint16_t(p[1])) << 16};
}
// The lanes of both, in their order. They must fit.
BITLEAN_INLINE Ints to_shorts(Ints first, Ints second) {
  return {uint16_t(first.v) | second.v << 16};
}
BITLEAN_INLINE Ints add_short_products(Ints sums, Ints a, Ints b) {
  for (int shift = 0; shift < 32; shift += 16)
    sums.v += int16_t(a.v >> shift) * int16_t(b.v >> shift);
  return sums;
}
BITLEAN_INLINE Ints multiply_shorts(Ints a, Ints b) { return add_short_products(splat(0u), a, b); }

// The half whose bits are a sign-extended byte, shifted left and masked.
template <int kShift, uint16_t kMask>
BITLEAN_INLINE Floats load_short_half(const int8_t* p) {
  const Float16 half{uint16_t(uint32_t(*p) << kShift & kMask)};
  return load(&half);
}

// Looks up kGroup codes of four bits in 16 floats. A byte's high nibble comes first.
class NibbleTable {
 public:
  explicit NibbleTable(const float* values) : values_(values) {}

  BITLEAN_INLINE void look_up(const uint8_t* codes, Floats* result) const {
    for (int i = 0; i < kGroup; ++i) result[i] = {values_[codes[i / 2] >> (i % 2 ? 0 : 4) & 15]};
  }
  // The same with each vector's lanes as `shuffle` leaves them, in whatever order costs least.
  BITLEAN_INLINE void look_up_shuffled(const uint8_t* codes, Floats* result) const {
    look_up(codes, result);
  }
  BITLEAN_INLINE static Floats shuffle(Floats a) { return a; }

 private:
  const float* values_;
};

// Looks up each byte of a lane, all below 16, in 16 bytes that must outlast it.
class ByteTable {
 public:
  explicit ByteTable(const uint8_t* values) : values_(values) {}

  BITLEAN_INLINE Ints look_up(Ints codes) const {
    Ints result{0};
    for (int shift = 0; shift < 32; shift += 8)
      result.v |= uint32_t(values_[codes.v >> shift & 15]) << shift;
    return result;
  }

 private:
  const uint8_t* values_;
};

}  // namespace bitlean::BITLEAN_ISA
