// Random bits, and rounding to 16-bit floats. numerics/rounding.py is the specification.
#pragma once

#include "dispatch.h"
#include BITLEAN_SIMD_HEADER

namespace bitlean::BITLEAN_ISA {

BITLEAN_INLINE Ints magnitude_bits(Floats x) { return bits_of(x) & splat(0x7FFFFFFFu); }

constexpr uint32_t hash(uint32_t x) {
  x = (x ^ x >> 16) * 0x61C88647;
  x = (x ^ x >> 15) * 0x2C1B3C6D;
  return x ^ x >> 16;
}

struct NoiseTable {
  uint32_t words[2 * kBlockSize] = {};
  constexpr NoiseTable() {
    for (uint32_t i = 0; i < 2 * kBlockSize; ++i) words[i] = hash(i + 1);
  }
};
inline constexpr NoiseTable kNoiseTable;

BITLEAN_INLINE uint32_t noise_key(uint32_t first_index, uint32_t seed) {
  return hash(first_index + seed * 0x85EBCA77);
}

// The random bits of a block's elements from `i` on, for one addition a vector.
BITLEAN_INLINE Ints noise(uint32_t key, uint32_t phase, int i) {
  return load(kNoiseTable.words + key % kBlockSize + i) + splat(key + phase);
}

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
