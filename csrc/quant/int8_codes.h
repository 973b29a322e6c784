// Rounding floats to int8 so that no sum of products overflows. numerics/int8_codes.py is the
// specification, and says why.
#pragma once

#include "simd/rows.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kEvenRunNorm = 181;       // a bound that both factors of a product can have
constexpr float kRoundingMargin = 2;    // the most that rounding adds to the norm of 16 codes
constexpr float kLeastPeak = 0x1p-60f;  // stands in for zero, so that its scale has an inverse

// What the magnitudes of a run's codes may add up to before rounding, which adds 8 at most, where
// those of the other factor reach `greatest`.
constexpr int run_limit_beside(int greatest) { return 32767 / greatest - 8; }

// code = round(value * inverse_peak * levels), and value = code * scale.
struct Grid {
  float inverse_absmax, levels, scale;
};

// Of all 127 levels. It has none for values that are lost or zero.
BITLEAN_INLINE Grid full_grid(float absmax) {
  if (!(absmax <= 0x1p126f)) return {0, 0, __builtin_nanf("")};
  if (absmax < 0x1p-118f) return {0, 0, 0};
  return {1 / absmax, 127, absmax / 127};
}

template <int kDistance>
BITLEAN_INLINE void add_partners(Floats* group) {
  Floats sums[kGroupVectors];
  BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
    sums[i] = group[i] + partners<kDistance>(group, i);
  }
  BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) group[i] = sums[i];
}

// Combines each lane with the others of its run. One run has the first two of every four columns,
// and the other the rest.
template <class Combine>
BITLEAN_INLINE Floats across_run(Floats x, const Combine& combine) {
  if constexpr (kLanes > 8) x = combine(x, partners<8>(&x, 0));
  if constexpr (kLanes > 4) x = combine(x, partners<4>(&x, 0));
  if constexpr (kLanes > 1) x = combine(x, partners<1>(&x, 0));
  return x;
}

BITLEAN_INLINE float absmax_of(const float* values, int64_t count) {
  Ints absmaxes = splat(0u);
  for (int64_t i = 0; i < count; i += kLanes)
    absmaxes = max(absmaxes, magnitude_bits(load(values + i)));
  return first_lane(from_bits(splat(reduce_max(absmaxes))));
}

// The finest grid that keeps each run's norm, and for inputs each pair's sum, within its limit.
template <bool kLimitPairs>
BITLEAN_INLINE Grid choose_grid(const float* values, int64_t count, float absmax,
                                float norm_limit) {
  if (const Grid grid = full_grid(absmax); !grid.levels) return grid;

  const float inverse_absmax = 1 / absmax;
  Floats squared_norms = splat(0.0f), pair_sums = splat(1.0f);
  for (int64_t first = 0; first < count; first += kGroup) {
    Floats group[kGroupVectors], squares[kGroupVectors];
    BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      group[i] = load(values + first + i * kLanes) * splat(inverse_absmax);
      squares[i] = group[i] * group[i];
    }
    add_partners<16>(squares), add_partners<8>(squares), add_partners<4>(squares);
    add_partners<1>(squares);
    squared_norms = max(squared_norms, max(squares[0], squares[2 / kLanes]));
    if constexpr (kLimitPairs) {
      add_partners<1>(group);
      BITLEAN_UNROLL for (Floats sums : group) {
        pair_sums = max(pair_sums, from_bits(magnitude_bits(sums)));
      }
    }
  }
  const Floats most = min(splat(norm_limit - kRoundingMargin) / sqrt(max_of_lanes(squared_norms)),
                          splat(127.0f) / max_of_lanes(pair_sums));
  const float levels = float(int32_t(first_lane(most)));
  return {inverse_absmax, levels, absmax / levels};
}

BITLEAN_INLINE void quantize_group(const float* values, const Grid& grid, Ints* codes) {
  BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
    const Floats scaled =
        load(values + i * kLanes) * splat(grid.inverse_absmax) * splat(grid.levels);
    codes[i] = grid.levels ? round_to_signed(scaled) : splat(0u);
  }
}

}  // namespace bitlean::BITLEAN_ISA
