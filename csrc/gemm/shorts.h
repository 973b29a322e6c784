// The products of attention over a cache, in 16-bit integers. AVX2 multiplies those 1.5 times as
// fast as floats, and unlike bytes they need no bound on their norms.
#pragma once

#include "gemm/microkernels.h"
#include "quant/int8_codes.h"

namespace bitlean::BITLEAN_ISA {

// The left factor. Each float holds two neighbouring codes of a row.
struct ShortRows {
  FloatRows codes;
  const float* scales;
};

// The right factor, of int8_t or int16_t: [depth / 2][stride][2].
template <class Code>
struct PairedColumns {
  const Code* codes;
  int64_t stride;
  const float* scales;  // optional
};

// The greatest code of one factor with which no sum of `depth` products overflows.
constexpr float levels_beside(float other_levels, int64_t depth) {
  return float(least(32767, 0x7FFFFFFF / (int64_t(other_levels) * depth)));
}
// The same where both have as many.
inline float even_levels(int64_t depth) { return float(int32_t(__builtin_sqrt(2e9 / depth))); }

// Gives their scale. `count` is a multiple of kGroup, and `to` may be `from`.
inline float round_to_shorts(const float* from, int64_t count, float levels, float* to) {
  const Grid grid = full_grid(absmax_of(from, count));
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    Floats scaled[2];
    for (int half = 0; half < 2; ++half) {
      const Floats share = load(from + i + half * kLanes) * splat(grid.inverse_absmax);
      scaled[half] = grid.levels ? share * splat(levels) : splat(0.0f);
    }
    store(to + i / 2, Shorts::along(scaled));
  }
  return grid.scale * (127 / levels);
}

template <int kRows, int kVectors, class Code>
__attribute__((noinline)) void short_microkernel(const ShortRows& left,
                                                 const PairedColumns<Code>& right, int64_t pairs,
                                                 Sums sums) {
  Ints totals[kRows][kVectors];
  BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
    BITLEAN_UNROLL for (Ints& total : totals[r]) total = splat(0u);
  }
  const FloatRows rows = left.codes;
  const Code* panel = right.codes;
  const int64_t step = 2 * right.stride;
  // Unrolled, GCC would move the sums from register to register.
  BITLEAN_UNROLL_BY(1) for (int64_t k = 0; k < pairs; ++k, panel += step) {
    Ints columns[kVectors];
    BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] =
        load_shorts(panel + 2 * v * kLanes);
    BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
      uint32_t pair;
      memcpy(&pair, rows.row(r) + k, 4);
      BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) {
        totals[r][v] = add_short_products(totals[r][v], columns[v], splat(pair));
      }
    }
  }
  store_scaled(totals, left.scales, right.scales, sums);
}

// As float_gemm. It calls `ahead` once for each tile.
template <class Code>
void short_gemm(ShortRows left, int64_t rows, PairedColumns<Code> right, int64_t pairs,
                int64_t width, Sums sums, Prefetcher& ahead) {
  for_each_tile_of(rows, width, [&](int64_t row, int64_t column, auto height, auto vectors) {
    ahead.fetch();
    short_microkernel<height.value, vectors.value, Code>(
        {{left.codes.row(row), left.codes.stride}, left.scales + row},
        {right.codes + 2 * column, right.stride, right.scales ? right.scales + column : nullptr},
        pairs, sums.from(row, column));
  });
}

}  // namespace bitlean::BITLEAN_ISA
