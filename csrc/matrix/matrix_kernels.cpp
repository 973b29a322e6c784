// Compiled once per instruction set, under the same rules as optimizer/optimizer_kernels.cpp.
#include "encoder/schedule.h"
#include "matrix/linear.h"

namespace bitlean::BITLEAN_ISA {

const MatrixKernels matrix_kernels = {linear, linear_backward, quantize_int8, encode, kPanel};

}  // namespace bitlean::BITLEAN_ISA
