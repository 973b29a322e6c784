// The block-diagonal Hadamard rotation. numerics/rotation.py is the specification.
#pragma once

#include "simd/rows.h"

namespace bitlean::BITLEAN_ISA {

template <int kCount, int kDistance = 1>
BITLEAN_INLINE void butterflies(Floats* x) {
  if constexpr (kDistance < kCount * kLanes) {
    Floats next[kCount];
    BITLEAN_UNROLL for (int i = 0; i < kCount; ++i) {
      const Floats other = partners<kDistance>(x, i);
      if constexpr (kDistance < kLanes) {
        const Mask is_first = (lane_numbers() & splat(uint32_t(kDistance))) == splat(0u);
        next[i] = multiply_add(x[i], select(is_first, splat(1.0f), splat(-1.0f)), other);
      } else {
        next[i] = i & kDistance / kLanes ? other - x[i] : other + x[i];
      }
    }
    BITLEAN_UNROLL for (int i = 0; i < kCount; ++i) x[i] = next[i];
    butterflies<kCount, 2 * kDistance>(x);
  }
}

constexpr float normalizer_of(int size) {
  if (size == 128) return 0.08838834764831845f;
  return size == 64 ? 0.125f : size == 32 ? 0.17677669529663687f : 1;
}

// The Rudin-Shapiro sequence, which the rotation takes to values of one size.
struct alignas(64) Signs {
  float values[kBlock] = {};
  constexpr Signs() {
    for (int i = 0; i < kBlock; ++i) values[i] = __builtin_parity(i & i >> 1) ? -1 : 1;
  }
};
inline constexpr Signs kSigns;

// `values` start a block. This and `rotate` are each their own inverse.
inline void apply_signs(float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(values + i, load(values + i) * load(kSigns.values + i % kBlock));
  }
}

template <int kSize>
void rotate_blocks(const float* from, int64_t count, bool has_signs, float* to) {
  for (int64_t first = 0; first < count; first += kSize) {
    Floats x[kSize / kLanes];
    BITLEAN_UNROLL for (int i = 0; i < kSize / kLanes; ++i) x[i] = load(from + first + i * kLanes);
    if (has_signs) {
      const float* signs = kSigns.values + first % kBlock;
      BITLEAN_UNROLL for (int i = 0; i < kSize / kLanes; ++i) x[i] =
          x[i] * load(signs + i * kLanes);
    }
    butterflies<kSize / kLanes>(x);
    BITLEAN_UNROLL for (int i = 0; i < kSize / kLanes; ++i) {
      store(to + first + i * kLanes, x[i] * splat(normalizer_of(kSize)));
    }
  }
}

// Any signs come first. Without a rotation, `from` must be `to`.
inline void rotate(const float* from, int64_t count, int64_t size, bool has_signs, float* to) {
  if (size == 128) return rotate_blocks<128>(from, count, has_signs, to);
  if (size == 64) return rotate_blocks<64>(from, count, has_signs, to);
  if (size == 32) return rotate_blocks<32>(from, count, has_signs, to);
  if (has_signs) apply_signs(to, count);
}
inline void rotate(float* values, int64_t count, int64_t size) {
  rotate(values, count, size, false, values);
}

constexpr int64_t rotation_for(int64_t depth) {
  const int64_t padded = round_up(depth, kGroup);
  return least(padded & -padded, kBlock);
}

// For each padded column, its sign if the weight has signs, or zero if it is an outlier.
inline void fill_factors(const BitleanWeight& weight, float* factors) {
  for (int64_t i = 0; i < padded_columns(weight); i += kLanes) {
    store(factors + i, weight.has_signs ? load(kSigns.values + i % kBlock) : splat(1.0f));
  }
  for (int64_t i = 0; i < weight.outlier_count; ++i) factors[weight.outlier_columns[i]] = 0;
}

template <int kSize>
float rotate_row(const float* from, const float* factors, int64_t count, float* to) {
  constexpr int kVectors = kSize / kLanes;
  Ints absmaxes = splat(0u);
  for (int64_t first = 0; first < count; first += kSize) {
    Floats x[kVectors];
    BITLEAN_UNROLL for (int i = 0; i < kVectors; ++i) {
      x[i] = load(from + first + i * kLanes) * load(factors + first + i * kLanes);
      if (i * kLanes % 16 == 0) prefetch(from + first + i * kLanes, 2 * count);
    }
    butterflies<kVectors>(x);
    BITLEAN_UNROLL for (int i = 0; i < kVectors; ++i) {
      store(to + first + i * kLanes, x[i]);
      absmaxes = max(absmaxes, magnitude_bits(x[i]));
    }
  }
  return first_lane(from_bits(splat(reduce_max(absmaxes))));
}

// Multiplies by the factors and rotates, leaving the normalizer to the scale. Returns the absmax.
inline float rotate_row(const float* from, const float* factors, int64_t count, int64_t size,
                        float* to) {
  return size == 128  ? rotate_row<128>(from, factors, count, to)
         : size == 64 ? rotate_row<64>(from, factors, count, to)
                      : rotate_row<32>(from, factors, count, to);
}

}  // namespace bitlean::BITLEAN_ISA
