// The whole C ABI. src/bitlean/backends/cpu mirrors it and checks every argument before a call.
#pragma once

#include <stdint.h>

#define BITLEAN_API extern "C" __attribute__((visibility("default")))

// Raise it, here and in library.py, with any change to this file.
enum { BITLEAN_ABI_VERSION = 1 };

enum BitleanIsa { BITLEAN_SCALAR, BITLEAN_AVX2, BITLEAN_AVX512 };
enum BitleanDtype { BITLEAN_FLOAT32, BITLEAN_BFLOAT16, BITLEAN_FLOAT16 };
enum BitleanStorage { BITLEAN_FLOAT, BITLEAN_BLOCKWISE, BITLEAN_TENSORWISE };
enum BitleanStatus { BITLEAN_OK, BITLEAN_OUT_OF_MEMORY, BITLEAN_THREADS_FAILED };

enum { BITLEAN_MAX_SLOTS = 3, BITLEAN_MAX_COEFFICIENTS = 8, BITLEAN_MAX_DIMS = 64 };

// The signature of torch_parallel_for, which lends us torch's threads.
typedef int32_t (*BitleanParallelFor)(int64_t begin, int64_t end, int64_t grain,
                                      void (*body)(int64_t begin, int64_t end, void* context),
                                      void* context);

struct BitleanRuntime {
  BitleanParallelFor parallel_for;
  int32_t threads;
  int32_t isa;
};

// The scalars of one optimizer step; `Update` in backends/step.py gives their meaning.
struct BitleanUpdate {
  int32_t rule;  // from bitlean_find_rule
  int32_t stochastic_rounding;
  uint32_t noise_phase;
  float grad_scale, l2, direction_decay, retention, rate;
  float coefficients[BITLEAN_MAX_COEFFICIENTS];
};

struct BitleanSlot {
  void* values;  // contiguous floats or codes
  void* grids;   // for codes: one per block, or one in all
};

// One parameter's step. Every field takes 64 bits, so that Python can fill in whole columns.
struct BitleanJob {
  const BitleanUpdate* update;
  const void* grad;
  const void* gate;  // optional, laid out as grad: an element is left alone where this is zero
  void* param;
  // Null if all is contiguous. Else ndim, then ndim sizes, param's strides and grad's strides.
  const int64_t* geometry;
  int64_t dtype;  // of grad, gate and param
  int64_t storage;
  int64_t seed;
  int64_t rows, row_length;  // no block crosses a row
  BitleanSlot slots[BITLEAN_MAX_SLOTS];
};
static_assert(sizeof(BitleanJob) == 16 * 8, "bitlean needs a 64-bit platform");

struct BitleanSquaredNorms {
  double param, direction;
};

BITLEAN_API int32_t bitlean_abi_version();
BITLEAN_API int32_t bitlean_supports_isa(int32_t isa);

// Returns -1 if the update rule has no kernel.
BITLEAN_API int32_t bitlean_find_rule(const char* name);

// Both return a BitleanStatus. Measuring changes nothing, and writes one result per job.
BITLEAN_API int32_t bitlean_optimizer_step(const BitleanRuntime* runtime, const BitleanJob* jobs,
                                           int64_t count);
BITLEAN_API int32_t bitlean_optimizer_measure(const BitleanRuntime* runtime, const BitleanJob* jobs,
                                              int64_t count, BitleanSquaredNorms* results);
