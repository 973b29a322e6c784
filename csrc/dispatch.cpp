#include "dispatch.h"

namespace bitlean {

const Kernels& kernels_for([[maybe_unused]] int32_t isa) {
#ifdef BITLEAN_X86
  if (isa == BITLEAN_AVX512) return avx512::kernels;
  if (isa == BITLEAN_AVX2) return avx2::kernels;
#endif
  return scalar::kernels;
}

}  // namespace bitlean

int32_t bitlean_abi_version() { return BITLEAN_ABI_VERSION; }

int32_t bitlean_supports_isa(int32_t isa) {
#ifdef BITLEAN_X86
  // These also ask whether the operating system saves the registers. F16C predates AVX2.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef BITLEAN_EMULATE_AVX512
  const bool avx512 = avx2;
#else
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
  if (isa == BITLEAN_AVX2) return avx2;
  if (isa == BITLEAN_AVX512) return avx512;
#endif
  return isa == BITLEAN_SCALAR;
}

int32_t bitlean_find_rule(const char* name) { return bitlean::scalar::kernels.find_rule(name); }
