// The int8 microkernel on AMX. It reads the panels of AVX-512, whose quads are a tile's layout
// already, and its sums are the same integers.
#pragma once

#include "gemm/microkernels.h"
#include "simd/amx.h"

namespace bitlean::BITLEAN_ISA {

static_assert(kPanel == 64);
constexpr int kAmxRows = 32, kAmxDepth = 64;

// sums[rows][kPanel] = codes[rows][depth] * panel, for 16 rows, or 32 if kIsTall. Rows of `codes`
// are `stride` apart, and can be read up to a multiple of kAmxDepth. It needs a tiles::Lease.
template <bool kIsTall>
void amx_microkernel(const int8_t* codes, int64_t stride, const uint8_t* panel, int64_t depth,
                     uint32_t (*sums)[kPanel], Prefetcher& ahead) {
  constexpr int kQuadsApart = 4 * kPanel;
  const int64_t whole = depth / kAmxDepth * kAmxDepth;
  // The last half of a step gets zeros for its other half, which cancel whatever codes are there.
  alignas(64) uint8_t last[kAmxDepth * kPanel];
  if (whole < depth) {
    memcpy(last, panel + whole * kPanel, kGroup * kPanel);
    memset(last + kGroup * kPanel, 0, kGroup * kPanel);
  }
  for (int column = 0; column < kPanel; column += 32) {
    tiles::zero<0>(), tiles::zero<1>(), tiles::zero<2>(), tiles::zero<3>();
    for (int64_t k = 0; k < depth; k += kAmxDepth) {
      const uint8_t* quads = (k < whole ? panel + k * kPanel : last) + 4 * column;
      tiles::load<4>(codes + k, stride), tiles::load<6>(quads, kQuadsApart);
      tiles::add_products<0, 4, 6>();
      tiles::load<7>(quads + 64, kQuadsApart);
      tiles::add_products<1, 4, 7>();
      if constexpr (kIsTall) {
        tiles::load<5>(codes + 16 * stride + k, stride);
        tiles::add_products<2, 5, 6>(), tiles::add_products<3, 5, 7>();
      }
      ahead.fetch();
    }
    tiles::store<0>(sums[0] + column, sizeof *sums);
    tiles::store<1>(sums[0] + column + 16, sizeof *sums);
    if constexpr (kIsTall) {
      tiles::store<2>(sums[16] + column, sizeof *sums);
      tiles::store<3>(sums[16] + column + 16, sizeof *sums);
    }
  }
}

}  // namespace bitlean::BITLEAN_ISA
