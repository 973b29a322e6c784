// The products of an encoder's attention, in int8: unsigned rows times signed columns.
#pragma once

#include "gemm/microkernels.h"

namespace bitlean::BITLEAN_ISA {

// The left factor. Each float holds four neighbouring codes of a row, and is kStep before the next.
template <int kRowStride, int kStep>
struct ByteRows {
  const float *quads, *scales;
};

// The right factor. Each float holds four neighbouring codes of a column.
struct ByteColumns {
  FloatRows quads;
  const float* scales;
  FloatRows starts{kZeros, 0};  // of each group's sums if they are narrow, and else of all
};

template <int kRows, int kVectors, int kRowStride, int kStep>
__attribute__((noinline)) void byte_microkernel(ByteRows<kRowStride, kStep> left,
                                                const ByteColumns& right, int64_t column,
                                                int64_t groups, Sums sums) {
  auto each = [](const auto& body) BITLEAN_INLINE_LAMBDA {
    BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
      BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) body(r, v);
    }
  };
  Ints totals[kRows][kVectors], wide[kRows][kVectors];
  const float *quads = left.quads, *panel = right.quads.data + column;
  const int64_t stride = right.quads.stride;
  auto start = [&](int64_t group) BITLEAN_INLINE_LAMBDA {
    const float* starts = right.starts.row(group) + (right.starts.stride ? column : 0);
    each([&](int r, int v) { totals[r][v] = load_quads(starts + v * kLanes); });
  };
  auto add_group = [&]() BITLEAN_INLINE_LAMBDA {
    BITLEAN_UNROLL_GROUP
    for (int k = 0; k < kGroup / 4; ++k, panel += stride, quads += kStep) {
      Ints columns[kVectors];
      BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = load_quads(panel + v * kLanes);
      each([&](int r, int v) {
        totals[r][v] =
            add_products(totals[r][v], bits_of(splat(quads[r * kRowStride])), columns[v]);
      });
    }
  };
  start(0);
  for (int64_t group = 0; group < (kNarrowSums ? 1 : groups); ++group) add_group();
  each([&](int r, int v) { wide[r][v] = widen_sums(totals[r][v]); });
  BITLEAN_UNROLL_BY(1) for (int64_t group = 1; kNarrowSums && group < groups; ++group) {
    asm volatile("" : "+m"(wide));  // no registers are left for them
    start(group), add_group();
    each([&](int r, int v) { wide[r][v] = wide[r][v] + widen_sums(totals[r][v]); });
  }
  store_scaled(wide, left.scales, right.scales + column, sums);
}

// As float_gemm, over a depth of whole groups.
template <int kRowStride, int kStep>
void byte_gemm(ByteRows<kRowStride, kStep> left, int64_t rows, const ByteColumns& right,
               int64_t groups, int64_t width, Sums sums) {
  for_each_tile_of(rows, width, [&](int64_t row, int64_t column, auto height, auto vectors) {
    byte_microkernel<height.value, vectors.value, kRowStride, kStep>(
        {left.quads + row * kRowStride, left.scales + row}, right, column, groups,
        sums.from(row, column));
  });
}

}  // namespace bitlean::BITLEAN_ISA
