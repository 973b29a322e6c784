#include "dispatch.h"

namespace bitlean {

const OptimizerKernels& optimizer_kernels_for([[maybe_unused]] int32_t isa) {
#ifdef BITLEAN_X86
  if (isa >= BITLEAN_AVX512BW) return avx512bw::optimizer_kernels;
  if (isa >= BITLEAN_AVX2) return avx2::optimizer_kernels;
#endif
  return scalar::optimizer_kernels;
}

static const MatrixKernels& matrix_kernels_for([[maybe_unused]] int32_t isa) {
#ifdef BITLEAN_X86
  if (isa == BITLEAN_AVX512) return avx512::matrix_kernels;
  if (isa == BITLEAN_AVX512BW) return avx512bw::matrix_kernels;
  if (isa == BITLEAN_AVXVNNI) return avxvnni::matrix_kernels;
  if (isa == BITLEAN_AVX2) return avx2::matrix_kernels;
#endif
  return scalar::matrix_kernels;
}

}  // namespace bitlean

#ifdef BITLEAN_X86
#include <cpuid.h>

// Older compilers' __builtin_cpu_supports does not know it.
[[maybe_unused]] static bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}
#endif

int32_t bitlean_abi_version() { return BITLEAN_ABI_VERSION; }

int32_t bitlean_supports_isa(int32_t isa) {
#ifdef BITLEAN_X86
  // These also ask whether the operating system saves the registers. F16C predates AVX2.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == BITLEAN_AVX2) return avx2;
#ifdef BITLEAN_EMULATE_AVX512
  if (isa > BITLEAN_AVX2) return avx2;
#else
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (isa == BITLEAN_AVXVNNI) return avx2 && has_avx_vnni();
  if (isa == BITLEAN_AVX512BW) return avx512;
  if (isa == BITLEAN_AVX512) return avx512 && __builtin_cpu_supports("avx512vnni");
#endif
#endif
  return isa == BITLEAN_SCALAR;
}

int32_t bitlean_find_rule(const char* name) {
  return bitlean::scalar::optimizer_kernels.find_rule(name);
}

int32_t bitlean_linear(const BitleanRuntime* runtime, const BitleanWeight* weight,
                       const BitleanRows* input, const void* bias, void* output) {
  return bitlean::matrix_kernels_for(runtime->isa).linear(*runtime, *weight, *input, bias, output);
}

int32_t bitlean_linear_backward(const BitleanRuntime* runtime, const BitleanWeight* weight,
                                const BitleanRows* input, void* output) {
  return bitlean::matrix_kernels_for(runtime->isa)
      .linear_backward(*runtime, *weight, *input, output);
}

int32_t bitlean_rounded_linear(const BitleanRuntime* runtime, const BitleanWeight* weight,
                               const BitleanRows* input, const void* bias, void* output) {
  return bitlean::matrix_kernels_for(runtime->isa)
      .rounded_linear(*runtime, *weight, *input, bias, output);
}

int32_t bitlean_rounded_backward(const BitleanRuntime* runtime, const BitleanWeight* weight,
                                 const BitleanRows* input, void* output) {
  return bitlean::matrix_kernels_for(runtime->isa)
      .rounded_backward(*runtime, *weight, *input, output);
}

int32_t bitlean_weight_gradient(const BitleanRuntime* runtime, const BitleanWeight* input,
                                const BitleanRows* grad, const BitleanRows* output) {
  return bitlean::matrix_kernels_for(runtime->isa)
      .weight_gradient(*runtime, *input, *grad, *output);
}

int32_t bitlean_quantize_int8(const BitleanRuntime* runtime, const BitleanRows* source,
                              const BitleanWeight* weight) {
  return bitlean::matrix_kernels_for(runtime->isa).quantize_int8(*runtime, *source, *weight);
}

int32_t bitlean_panel_width(const BitleanRuntime* runtime) {
  return bitlean::matrix_kernels_for(runtime->isa).panel_width;
}

int32_t bitlean_encode(const BitleanRuntime* runtime, const BitleanEncoder* encoder,
                       const BitleanBatch* batch, void* workspace, int64_t* bytes) {
  return bitlean::matrix_kernels_for(runtime->isa)
      .encode(*runtime, *encoder, *batch, workspace, *bytes);
}
