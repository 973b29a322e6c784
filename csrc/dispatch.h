// What each instruction set's build of the kernels offers to the rest of the library.
#pragma once

#include "training_api.h"

namespace bitlean {

constexpr int kBlockSize = 256;

// Bit patterns of the least nonzero and the greatest magnitude; both 0 if all values are zero.
struct Range {
  uint32_t low, high;
};

// What a step would do, gathered without doing it.
struct Tally {
  BitleanSquaredNorms norms;
  Range ranges[BITLEAN_MAX_SLOTS];
};

// A run of one job's blocks.
struct Task {
  const BitleanJob* job;
  int64_t first_block, end_block;
};

struct OptimizerKernels {
  int32_t (*find_rule)(const char* name);
  // `whole` is the job's tally; only tensor-wise storage reads it.
  void (*step)(const Task& task, const Tally& whole);
  void (*measure)(const Task& task, Tally& tally);
  // Tasks read a tensor-wise grid until the last has ended, so the new one is stored afterwards.
  void (*store_tensor_grids)(const BitleanJob& job, const Tally& whole);
  void (*merge)(Tally& into, const Tally& other);
};

// As their namesakes in api.h.
struct MatrixKernels {
  int32_t (*linear)(const BitleanRuntime&, const BitleanWeight&, const BitleanRows&, const void*,
                    int64_t, void*);
  int32_t (*linear_backward)(const BitleanRuntime&, const BitleanWeight&, const BitleanRows&,
                             void*);
  int32_t (*rounded_linear)(const BitleanRuntime&, const BitleanWeight&, const BitleanRows&,
                            const void*, void*);
  decltype(linear_backward) rounded_backward;
  int32_t (*weight_gradient)(const BitleanRuntime&, const BitleanWeight&, const BitleanRows&,
                             const BitleanRows&);
  int32_t (*quantize)(const BitleanRuntime&, const BitleanRows&, const BitleanWeight&,
                      const float*);
  int32_t (*dequantize)(const BitleanRuntime&, const BitleanWeight&, float*);
  int32_t (*forward)(const BitleanRuntime&, const BitleanModel&, const BitleanBatch&, void*,
                     int64_t&);
  int32_t (*run_at_peak)(const BitleanRuntime&, int64_t);
  int32_t panel_width;
#define BITLEAN_MEMBER(name, Job) int32_t (*name)(const BitleanRuntime&, const Job&);
  BITLEAN_TRAINING_KERNELS(BITLEAN_MEMBER)
};

#ifdef BITLEAN_ISA
namespace BITLEAN_ISA {
extern const OptimizerKernels optimizer_kernels;
extern const MatrixKernels matrix_kernels;
}  // namespace BITLEAN_ISA
#endif

bool is_built(int32_t isa);
const OptimizerKernels& optimizer_kernels_for(int32_t isa);

}  // namespace bitlean
