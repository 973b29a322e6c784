// Compiled once per instruction set, under the same rules as optimizer/optimizer_kernels.cpp.
#include "gemm/training.h"
#include "quant/quantize.h"
#include "transformer/schedule.h"

namespace bitlean::BITLEAN_ISA {

const MatrixKernels matrix_kernels = {linear,           linear_backward, rounded_linear,
                                      rounded_backward, weight_gradient, quantize_int8,
                                      forward,          kPanel};

}  // namespace bitlean::BITLEAN_ISA
