// The tile instructions of Intel's AMX. There are eight tiles, here each of 16 rows of 64 bytes.
// They are assembly, since GCC's intrinsics do not say which memory they touch.
#pragma once

#include "simd/common.h"

namespace bitlean::BITLEAN_ISA::tiles {

struct alignas(64) Config {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
inline constexpr Config kConfig;

#ifdef BITLEAN_EMULATED
using namespace emulated::tiles;
#else
BITLEAN_INLINE void configure(const Config* config) { asm volatile("ldtilecfg %0" ::"m"(*config)); }
BITLEAN_INLINE void release() { asm volatile("tilerelease"); }

template <int kTile>
BITLEAN_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}
template <int kTile>
BITLEAN_INLINE void load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile>
BITLEAN_INLINE void store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}
// sums[m][n] += signed_rows[m][k] * unsigned_quads[k / 4][n][k % 4]
template <int kSums, int kSignedRows, int kUnsignedQuads>
BITLEAN_INLINE void add_products() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kSignedRows),
               "i"(kUnsignedQuads));
}
#endif

// Holds the tiles for this thread. Released, they cost nothing at a switch of context, and other
// libraries see that their own configuration is gone.
struct Lease {
  Lease() { configure(&kConfig); }
  Lease(const Lease&) = delete;
  ~Lease() { release(); }
};

}  // namespace bitlean::BITLEAN_ISA::tiles
