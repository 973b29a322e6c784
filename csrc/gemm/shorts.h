// The products of attention in 16-bit integers. x86 multiplies those twice as fast as floats, and
// unlike bytes they need no bound on their norms.
#pragma once

#include "gemm/microkernels.h"
#include "quant/int8_codes.h"

namespace bitlean::BITLEAN_ISA {

template <class Lanes>
constexpr bool kIsShorts = __is_same(Lanes, Shorts);
constexpr float kLeastPeak = 0x1p-60f;  // stands in for zero, so that its scale has an inverse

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
  Floats scales[kVectors];
  BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) scales[v] =
      right.scales ? load(right.scales + v * kLanes) : splat(1.0f);
  const float *row_scales = left.scales, *earlier = sums.is_fresh ? kZeros : sums.data;
  const int64_t earlier_stride = sums.is_fresh ? 0 : sums.stride;
  BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
    const Floats scale = splat(row_scales[r]);
    BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) {
      BITLEAN_KEEP_IN_REGISTER(totals[r][v].v);  // or the loop would keep two copies of each
      const Floats total = signed_to_float(totals[r][v]) * scales[v];
      store(sums.data + r * sums.stride + v * kLanes,
            multiply_add(total, scale, load(earlier + r * earlier_stride + v * kLanes)));
    }
  }
}

// As float_gemm. It calls `ahead` once for each tile.
template <class Code>
void short_gemm(ShortRows left, int64_t rows, PairedColumns<Code> right, int64_t pairs,
                int64_t width, Sums sums, Prefetcher& ahead) {
  const int64_t height = ceil_div(rows, ceil_div(rows, kTileRows));  // 8 rows are 4 and 4
  for (int64_t column = 0; column < width; column += kPanel) {
    const PairedColumns<Code> panel{right.codes + 2 * column, right.stride,
                                    right.scales ? right.scales + column : nullptr};
    with_constant<kTileVectors>(ceil_div(width - column, kLanes), [&](auto vectors) {
      for (int64_t row = 0; row < rows; row += height) {
        ahead.fetch();
        with_constant<kTileRows>(least(height, rows - row), [&](auto count) {
          short_microkernel<decltype(count)::value, decltype(vectors)::value>(
              {{left.codes.row(row), left.codes.stride}, left.scales + row}, panel, pairs,
              {sums.data + row * sums.stride + column, sums.is_fresh, sums.stride});
        });
      }
    });
  }
}

}  // namespace bitlean::BITLEAN_ISA
