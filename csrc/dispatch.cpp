#include "dispatch.h"

namespace bitlean {

// CMake lists each set that it builds: its number, its name, and whose optimizers it takes.
#define BITLEAN_SET(number, name, optimizers)      \
  namespace name {                                 \
  extern const OptimizerKernels optimizer_kernels; \
  extern const MatrixKernels matrix_kernels;       \
  }
#include "built_sets.h"
#undef BITLEAN_SET

struct Kernels {
  const OptimizerKernels* optimizer;
  const MatrixKernels* matrix;
};

static Kernels kernels_for(int32_t isa) {
  switch (isa == BITLEAN_AMX ? BITLEAN_AVX512 : isa) {
#define BITLEAN_SET(number, name, optimizers) \
  case number:                                \
    return {&optimizers::optimizer_kernels, &name::matrix_kernels};
#include "built_sets.h"
  }
  return {};
}

bool is_built(int32_t isa) { return kernels_for(isa).matrix; }
const OptimizerKernels& optimizer_kernels_for(int32_t isa) { return *kernels_for(isa).optimizer; }
static const MatrixKernels& matrix_kernels_for(int32_t isa) { return *kernels_for(isa).matrix; }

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
                         const BitleanWeight* weight, const float* importance) {
  return bitlean::matrix_kernels_for(runtime->isa).quantize(*runtime, *source, *weight, importance);
}

int32_t bitlean_dequantize(const BitleanRuntime* runtime, const BitleanWeight* weight,
                           float* output) {
  return bitlean::matrix_kernels_for(runtime->isa).dequantize(*runtime, *weight, output);
}

int32_t bitlean_run_at_peak(const BitleanRuntime* runtime, int64_t products) {
  return bitlean::matrix_kernels_for(runtime->isa).run_at_peak(*runtime, products);
}

int32_t bitlean_panel_width(const BitleanRuntime* runtime) {
  return bitlean::matrix_kernels_for(runtime->isa).panel_width;
}

int32_t bitlean_forward(const BitleanRuntime* runtime, const BitleanModel* model,
                        const BitleanBatch* batch, void* workspace, int64_t* bytes) {
  return bitlean::matrix_kernels_for(runtime->isa)
      .forward(*runtime, *model, *batch, workspace, *bytes);
}

#define BITLEAN_DEFINE(name, Job)                                          \
  int32_t bitlean_##name(const BitleanRuntime* runtime, const Job* job) {  \
    return bitlean::matrix_kernels_for(runtime->isa).name(*runtime, *job); \
  }
BITLEAN_TRAINING_KERNELS(BITLEAN_DEFINE)
