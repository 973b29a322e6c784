// Compiled once per instruction set, under the same rules as optimizer/optimizer_kernels.cpp.
#include "encoder/schedule.h"
#include "matrix/quantize.h"
#include "matrix/rounded_product.h"

namespace bitlean::BITLEAN_ISA {

const MatrixKernels matrix_kernels = {linear,           linear_backward, rounded_linear,
                                      rounded_backward, weight_gradient, quantize_int8,
                                      encode,           kPanel};

}  // namespace bitlean::BITLEAN_ISA
