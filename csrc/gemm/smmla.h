// The int8 inner loop on Arm's i8mm, whose matrix product does twice the work of a dot product:
// two rows by two columns, eight deep. `usmmla` is the form of `smmla` for unsigned weights.
#pragma once

#include "gemm/packed_input.h"

namespace bitlean::BITLEAN_ISA {

// As add_groups in microkernels.h. An odd row goes twice.
template <int kStride, int kRows, class Prefetch>
BITLEAN_INLINE void add_groups_by_matrices(Ints (&totals)[kRows][kTileVectors], const int8_t* codes,
                                           int64_t apart, int64_t groups, const uint8_t*& panel,
                                           Prefetch& ahead) {
  constexpr int kPairs = (kRows + 1) / 2, kQuadsApart = 16 * kTileVectors;
  auto second = [](int pair) { return least(2 * pair + 1, kRows - 1); };
  // Each is [column][row].
  int32x4_t squares[kPairs][kTileVectors][2];
  BITLEAN_UNROLL for (int p = 0; p < kPairs; ++p) {
    BITLEAN_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const int32x4x2_t both =
          vzipq_s32(as_signed(totals[2 * p][v]), as_signed(totals[second(p)][v]));
      squares[p][v][0] = both.val[0], squares[p][v][1] = both.val[1];
    }
  }
  do {
    ahead.fetch();
    BITLEAN_UNROLL_BY(1) for (int k = 0; k < kGroup; k += 8, panel += 2 * kQuadsApart) {
      int8x16_t inputs[kPairs];
      BITLEAN_UNROLL for (int p = 0; p < kPairs; ++p) {
        inputs[p] = vcombine_s8(vld1_s8(codes + 2 * p * kStride + k),
                                vld1_s8(codes + second(p) * kStride + k));
      }
      BITLEAN_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const uint32x4x2_t columns =
            vzipq_u32(load_quads(panel + 16 * v).v, load_quads(panel + kQuadsApart + 16 * v).v);
        BITLEAN_UNROLL for (int i = 0; i < 2 * kPairs; ++i) {
          int32x4_t& square = squares[i % kPairs][v][i / kPairs];
          // Around the intrinsic, GCC loads all first, and spills the sums.
          int32x4_t sums = square;
          asm volatile("usmmla %0.4s, %1.16b, %2.16b"
                       : "+w"(sums)
                       : "w"(columns.val[i / kPairs]), "w"(inputs[i % kPairs]));
          square = sums;
        }
      }
    }
  } while (codes += apart, --groups);
  BITLEAN_UNROLL for (int p = 0; p < kPairs; ++p) {
    BITLEAN_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const int32x4x2_t rows = vuzpq_s32(squares[p][v][0], squares[p][v][1]);
      totals[second(p)][v] = from_signed(rows.val[1]), totals[2 * p][v] = from_signed(rows.val[0]);
    }
  }
}

}  // namespace bitlean::BITLEAN_ISA
