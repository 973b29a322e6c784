// The int8 inner loop alone, on data in the first-level cache: the limit of every GEMM here.
#pragma once

#include "gemm/row_scaled.h"

namespace bitlean::BITLEAN_ISA {

inline int32_t run_at_peak(const BitleanRuntime& runtime, int64_t products) {
  constexpr int kDepth = 256;
  const bool ok = for_each_index(runtime, runtime.threads, [&](int64_t, int64_t) {
    alignas(64) uint8_t panel[kDepth * kPanel];
    alignas(64) int8_t codes[32 * kDepth];
    // Zeros would draw less power, and some processors would then run faster.
    for (uint32_t i = 0; i < sizeof panel; ++i) panel[i] = hash(i);
    for (uint32_t i = 0; i < sizeof codes; ++i) codes[i] = hash(i) % 128;
    const int64_t share = products / runtime.threads;
    Prefetcher none;
#ifdef BITLEAN_TILES
    if (runtime.isa == BITLEAN_AMX) {
      alignas(64) uint32_t sums[kAmxRows][kPanel];
      const tiles::Lease lease;
      for (int64_t done = 0; done < share; done += kAmxRows * kDepth * kPanel)
        amx_microkernel<true>(codes, kDepth, panel, kDepth, sums, none);
      return;
    }
#endif
    Ints totals[kTileRows][kTileVectors] = {};
    for (int64_t done = 0; done < share; done += kTileRows * kDepth * kPanel) {
      const uint8_t* weights = panel;
      asm volatile("" : "+r"(weights) : "r"(codes) : "memory");
      add_groups<kGroup>(totals, codes, kTileRows * kGroup, kDepth / kGroup, weights, none);
    }
    for_each_vector<kTileRows>(
        [&](int r, int v) { asm volatile("" ::"r"(reduce_sum(totals[r][v]))); });
  });
  return ok ? BITLEAN_OK : BITLEAN_THREADS_FAILED;
}

}  // namespace bitlean::BITLEAN_ISA
