#include "dispatch.h"

#include "thread_team.h"

namespace bitlean {

const OptimizerKernels& optimizer_kernels_for([[maybe_unused]] int32_t isa) {
#ifdef BITLEAN_X86
  if (isa >= BITLEAN_AVX512BW) return avx512bw::optimizer_kernels;
  if (isa >= BITLEAN_AVX2) return avx2::optimizer_kernels;
#elif defined(BITLEAN_ARM)
  if (isa >= BITLEAN_NEON_BASE) return neon_base::optimizer_kernels;
#endif
  return scalar::optimizer_kernels;
}

static const MatrixKernels& matrix_kernels_for([[maybe_unused]] int32_t isa) {
#ifdef BITLEAN_X86
  if (isa == BITLEAN_AVX512BF16) return avx512bf16::matrix_kernels;
  if (isa == BITLEAN_AVX512 || isa == BITLEAN_AMX) return avx512::matrix_kernels;
  if (isa == BITLEAN_AVX512BW) return avx512bw::matrix_kernels;
  if (isa == BITLEAN_AVXVNNI) return avxvnni::matrix_kernels;
  if (isa == BITLEAN_AVX2) return avx2::matrix_kernels;
#elif defined(BITLEAN_ARM)
  if (isa == BITLEAN_NEON) return neon::matrix_kernels;
  if (isa == BITLEAN_NEON_DOT) return neon_dot::matrix_kernels;
  if (isa == BITLEAN_NEON_BASE) return neon_base::matrix_kernels;
#endif
  return scalar::matrix_kernels;
}

}  // namespace bitlean

int32_t bitlean_abi_version() { return BITLEAN_ABI_VERSION; }

int32_t bitlean_find_rule(const char* name) {
  return bitlean::scalar::optimizer_kernels.find_rule(name);
}

int32_t bitlean_linear(const BitleanRuntime* runtime, const BitleanWeight* weight,
                       const BitleanRows* input, const void* bias, int64_t activation,
                       void* output) {
  return bitlean::matrix_kernels_for(runtime->isa)
      .linear(*runtime, *weight, *input, bias, activation, output);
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

int32_t bitlean_quantize(const BitleanRuntime* runtime, const BitleanRows* source,
                         const BitleanWeight* weight) {
  return bitlean::matrix_kernels_for(runtime->isa).quantize(*runtime, *source, *weight);
}

int32_t bitlean_run_at_peak(const BitleanRuntime* runtime, int64_t products) {
  return bitlean::matrix_kernels_for(runtime->isa).run_at_peak(*runtime, products);
}

int32_t bitlean_panel_width(const BitleanRuntime* runtime) {
  return bitlean::matrix_kernels_for(runtime->isa).panel_width;
}

int32_t bitlean_forward(const BitleanRuntime* runtime, const BitleanModel* model,
                        const BitleanBatch* batch, void* workspace, int64_t* bytes) {
  auto forward = [&](const BitleanRuntime& threads) {
    return bitlean::matrix_kernels_for(runtime->isa)
        .forward(threads, *model, *batch, workspace, *bytes);
  };
  // A sum over ranks calls back into torch, and waits for other processes.
  return model->sum_over_ranks ? forward(*runtime)
                               : bitlean::with_thread_team(*runtime, std::cref(forward));
}

#define BITLEAN_DEFINE(name, Job)                                          \
  int32_t bitlean_##name(const BitleanRuntime* runtime, const Job* job) {  \
    return bitlean::matrix_kernels_for(runtime->isa).name(*runtime, *job); \
  }
BITLEAN_TRAINING_KERNELS(BITLEAN_DEFINE)
