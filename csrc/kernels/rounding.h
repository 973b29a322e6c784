// Random bits, and rounding to 16-bit floats. formats/rounding.py is the specification.
#pragma once

#include BITLEAN_SIMD_HEADER

namespace bitlean::BITLEAN_ISA {

BITLEAN_INLINE Ints magnitude_bits(Floats x) { return bits_of(x) & splat(0x7FFFFFFFu); }

// Yields the random bits of consecutive elements, one vector at a time.
class Noise {
 public:
  BITLEAN_INLINE Noise(uint32_t first_index, uint32_t seed, uint32_t phase)
      : counter_(lane_indices() * splat(kStride) +
                 splat(first_index * kStride + seed * kSeedStride)),
        phase_(splat(phase)) {}

  BITLEAN_INLINE Ints next() {
    const Ints mixed = (counter_ ^ (counter_ >> 15)) * splat(kMixer);
    counter_ = counter_ + splat(kLanes * kStride);
    return mixed + phase_;
  }

 private:
  static constexpr uint32_t kStride = 0x61C88647, kSeedStride = 0x85EBCA77, kMixer = 0x2C1B3C6D;
  Ints counter_, phase_;
};

BITLEAN_INLINE Floats with_plain_nan(Floats x) {
  return select(is_nan(x), from_bits(splat(0x7FC00000u)), x);
}

// A NaN must have no payload in the bits that are dropped: a carry could turn it into a number.
BITLEAN_INLINE void store_rounded(float* p, Floats x, Ints, bool) { store(p, x); }

BITLEAN_INLINE void store_rounded(BFloat16* p, Floats x, Ints noise, bool stochastic) {
  const Ints addend =
      stochastic ? noise & splat(0xFFFFu) : splat(0x7FFFu) + (bits_of(x) >> 16 & splat(1u));
  store_truncated(p, from_bits(bits_of(x) + addend));
}

BITLEAN_INLINE void store_rounded(Float16* p, Floats x, Ints noise, bool stochastic) {
  if (stochastic) x = from_bits((bits_of(x) + (noise >> 3 & splat(0x1FFFu))) & splat(~0x1FFFu));
  store(p, x);
}

}  // namespace bitlean::BITLEAN_ISA
