// What every vector header shares. scalar.h is the specification of the vector operations.
#pragma once

#include <stdint.h>
#include <string.h>

#define BITLEAN_INLINE inline __attribute__((always_inline))
#define BITLEAN_UNROLL _Pragma("GCC unroll 16")

// Stops the compiler from regrouping a chain of integer sums, which would spill a tile's registers.
#ifndef BITLEAN_KEEP_IN_REGISTER
#define BITLEAN_KEEP_IN_REGISTER(vector) asm volatile("" : "+v"(vector))
#endif

namespace bitlean {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Kernels work on multiples of this many elements: one register of bytes on AVX2.
constexpr int kGroup = 32;

}  // namespace bitlean
