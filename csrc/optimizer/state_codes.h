// The block codes of optimizer state. numerics/state_codes.py is the specification and gives the
// layouts. A code is constructed from one block's grid, and then converts that block's values.
#pragma once

#include "optimizer/rounding.h"

namespace bitlean::BITLEAN_ISA {

constexpr uint32_t kOctave = 1u << 23;
// 2^120. Magnitudes from here on, infinities and NaN among them, are stored as zero.
constexpr uint32_t kTooLarge = 247 * kOctave;

template <class T>
BITLEAN_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}
template <class T>
BITLEAN_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

BITLEAN_INLINE Range merged(Range a, Range b) {
  return {smaller(a.low - 1, b.low - 1) + 1, larger(a.high, b.high)};
}

// Cheaper than `storable_range`, but a zero hides the least magnitude, and nothing is left out.
class RangeFinder {
 public:
  BITLEAN_INLINE void see(Ints magnitude) {
    low_ = min(low_, magnitude);
    high_ = max(high_, magnitude);
  }
  BITLEAN_INLINE Range range() const { return {reduce_min(low_), reduce_max(high_)}; }

 private:
  Ints low_ = splat(~0u), high_ = splat(0u);
};

// Sets unstorable values to zero, so that one lost element does not decide its neighbours' grid.
inline Range storable_range(float* values, int count) {
  Ints below_low = splat(~0u), high = splat(0u);
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load(values + i);
    const Mask lost = signed_less(splat(kTooLarge - 1), magnitude_bits(x));
    const Floats kept = from_bits(zero_where(lost, bits_of(x)));
    store(values + i, kept);
    // Subtracting one wraps zero round to the top, out of the minimum's way.
    below_low = min(below_low, magnitude_bits(kept) + splat(~0u));
    high = max(high, magnitude_bits(kept));
  }
  return {reduce_min(below_low) + 1, reduce_max(high)};
}

template <int kBits>
class LinearCode {
 public:
  using Code = int8_t;
  using Grid = uint8_t;
  static constexpr bool kSigned = true;

  static BITLEAN_INLINE Grid tensor_grid(Range range) {
    return larger((range.high + (1 << (25 - kBits)) - 1) >> 23, 93u) - (kBits - 2);
  }
  static BITLEAN_INLINE Grid block_grid(Range range, const float*, int) {
    return tensor_grid(range);
  }

  BITLEAN_INLINE explicit LinearCode(Grid grid)
      : step_(from_bits(splat(grid * kOctave))),
        to_fixed_point_(from_bits(splat((254 + 16 - grid) * kOctave))) {}

  BITLEAN_INLINE Floats decode(Ints code) const { return signed_to_float(code) * step_; }
  BITLEAN_INLINE void prepare(float*, int, Range) const {}
  BITLEAN_INLINE Ints encode(Floats x, Ints noise) const {
    return signed_shift(truncate_to_signed(x * to_fixed_point_) + (noise & splat(0xFFFFu)), 16);
  }

 private:
  Floats step_, to_fixed_point_;
};

template <class CodeType, int kBits = 8 * sizeof(CodeType)>
class LogCode {
 public:
  using Code = CodeType;
  using Grid = int16_t;
  static constexpr bool kSigned = false;

  static BITLEAN_INLINE Grid tensor_grid(Range range) {
    constexpr uint32_t kBelowUnit = (1u << (kBits == 4 ? 23 : 20)) - 1;
    const uint32_t top = larger(((range.high + kBelowUnit) & ~kBelowUnit) >> 20, 256u);
    const uint32_t span = (top << 20) - range.low;
    // The least shift at which kTopCode - 1 steps cover the span.
    const uint32_t step = larger((span + kTopCode - 2) / (kTopCode - 1), 2u);
    const uint32_t shift = 32 - __builtin_clz(step - 1);
    const uint32_t refinement = smaller(kCoarsestShift - smaller(shift, kCoarsestShift), 7u);
    return Grid(top << 3 | refinement);
  }
  static BITLEAN_INLINE Grid block_grid(Range range, const float*, int) {
    return tensor_grid(range);
  }

  BITLEAN_INLINE explicit LogCode(Grid grid)
      : shift_(kCoarsestShift - (grid & 7)),
        origin_((uint32_t(grid >> 3) << 20) - (kTopCode << shift_)) {}

  BITLEAN_INLINE Floats decode(Ints code) const {
    return from_bits(zero_where(code == splat(0u), (code << splat(shift_)) + splat(origin_)));
  }
  // Raises nonzero values below the grid to its least value, which `encode` then need not do.
  BITLEAN_INLINE void prepare(float* values, int count, Range range) const {
    const uint32_t least = origin_ + (1u << shift_);
    if (range.low - 1 >= least - 1) return;
    for (int i = 0; i < count; i += kLanes) {
      const Ints bits = bits_of(load(values + i));
      store(values + i, from_bits(zero_where(bits == splat(0u), max(bits, splat(least)))));
    }
  }
  BITLEAN_INLINE Ints encode(Floats x, Ints noise) const {
    const Ints dithered = bits_of(x) + (noise >> splat(32 - shift_));
    const Ints code = signed_shift(dithered - splat(origin_), splat(shift_));
    // Zero comes out negative. Storing bytes clamps it for free.
    return kBits == 8 ? code : zero_where(signed_less(code, splat(0u)), code);
  }

 private:
  static constexpr uint32_t kTopCode = kBits == 16 ? 32767 : (1 << kBits) - 1;
  static constexpr uint32_t kCoarsestShift = kBits == 16 ? 13 : kBits == 8 ? 20 : 23;
  uint32_t shift_, origin_;
};

template <class CodeType>
class MinifloatCode {
 public:
  using Code = CodeType;
  using Grid = int16_t;
  static constexpr bool kSigned = true;

  static BITLEAN_INLINE Grid tensor_grid(Range range) { return grid_for(range.high, 1); }
  static BITLEAN_INLINE Grid block_grid(Range range, const float* values, int count) {
    const Grid narrow = grid_for(range.high, 0);
    const Ints below_normal = splat((narrow >> 1) * kOctave - 1);
    Ints normal = splat(0u), zero = splat(0u);
    for (int i = 0; i < count; i += kLanes) {
      const Ints magnitude = magnitude_bits(load(values + i));
      normal = increment_where(signed_less(below_normal, magnitude), normal);
      zero = increment_where(magnitude == splat(0u), zero);
    }
    const bool mostly_subnormal = reduce_sum(normal + normal + zero) < uint32_t(count);
    return mostly_subnormal ? grid_for(range.high, 1) : narrow;
  }

  BITLEAN_INLINE explicit MinifloatCode(Grid grid)
      : shift_(kNarrowShift + (grid & 1)), least_normal_(splat((grid >> 1) * kOctave)) {}

  BITLEAN_INLINE Floats decode(Ints code) const {
    const Floats lifted = from_bits((signed_abs(code) << splat(shift_)) + least_normal_);
    const Floats magnitude = min(lifted - from_bits(least_normal_), lifted * splat(0.5f));
    return from_bits(bits_of(magnitude) | (code & splat(0x80000000u)));
  }
  BITLEAN_INLINE void prepare(float*, int, Range) const {}
  BITLEAN_INLINE Ints encode(Floats x, Ints noise) const {
    const Floats magnitude = from_bits(magnitude_bits(x));
    const Ints lifted = bits_of(magnitude + max(magnitude, from_bits(least_normal_)));
    const Ints code = (lifted - least_normal_ + (noise >> splat(32 - shift_))) >> splat(shift_);
    const Ints sign = signed_shift(bits_of(x), 31);
    return (code ^ sign) - sign;
  }

 private:
  static constexpr int32_t kTopCode = sizeof(Code) == 1 ? 127 : 32767;
  static constexpr int32_t kNarrowShift = sizeof(Code) == 1 ? 20 : 12;

  static BITLEAN_INLINE Grid grid_for(uint32_t high, int wide) {
    const int32_t reach = (kTopCode << (kNarrowShift + wide)) - int32_t(kOctave);
    const int32_t exponent = (int32_t(high) - reach + int32_t(kOctave - 1)) >> 23;
    return Grid(larger(exponent, 27) << 1 | wide);
  }

  uint32_t shift_;
  Ints least_normal_;
};

// Two codes of four bits in a signed byte: a LinearCode above, a LogCode below.
struct NibblePair {
  using High = LinearCode<4>;
  using Low = LogCode<int8_t, 4>;

  static BITLEAN_INLINE Ints code_of(int slot, Ints byte) {
    return slot ? byte & splat(15u) : signed_shift(byte, 4);
  }
  static BITLEAN_INLINE Ints byte_of(Ints high, Ints low) { return high << 4 | low; }
};

}  // namespace bitlean::BITLEAN_ISA
