// Compiled once per instruction set, under the same rules as optimizer/optimizer_kernels.cpp.
#include "gemm/adapters.h"
#include "gemm/peak.h"
#include "gemm/training.h"
#include "gemm/transposed.h"
#include "ops/checksum.h"
#include "ops/cross_entropy.h"
#include "quant/quantize.h"
#include "transformer/attention_passes.h"
#include "transformer/recurrent_passes.h"
#include "transformer/row_passes.h"
#include "transformer/schedule.h"

namespace bitlean::BITLEAN_ISA {

#define BITLEAN_NAME(name, Job) name,
const MatrixKernels matrix_kernels = {linear,
                                      linear_backward,
                                      rounded_linear,
                                      rounded_backward,
                                      weight_gradient,
                                      quantize,
                                      dequantize,
                                      forward,
                                      run_at_peak,
                                      kPanel,
                                      BITLEAN_TRAINING_KERNELS(BITLEAN_NAME)};

}  // namespace bitlean::BITLEAN_ISA
