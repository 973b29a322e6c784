// What every vector header shares. scalar.h is the specification of the vector operations.
#pragma once

#include <stdint.h>
#include <string.h>

#define BITLEAN_PRAGMA(text) _Pragma(#text)
#ifdef __clang__  // 12 ignores GCC's spelling
#define BITLEAN_UNROLL_BY(count) BITLEAN_PRAGMA(unroll count)
#else
#define BITLEAN_UNROLL_BY(count) BITLEAN_PRAGMA(GCC unroll count)
#endif

// Without these, the kernels compile several times as fast.
#ifdef BITLEAN_QUICK_BUILD
#define BITLEAN_INLINE inline
#define BITLEAN_INLINE_LAMBDA
#define BITLEAN_UNROLL
#else
#define BITLEAN_INLINE inline __attribute__((always_inline))
#define BITLEAN_INLINE_LAMBDA __attribute__((always_inline))
#define BITLEAN_UNROLL BITLEAN_UNROLL_BY(16)
#endif

// Has a vector computed here. Left alone, the compiler regroups chains of sums until they spill,
// and puts interleaved chains one after another.
#if defined(__AVX2__) && !defined(BITLEAN_EMULATED)
#define BITLEAN_KEEP_IN_REGISTER(vector) asm volatile("" : "+v"(vector))
#else
#define BITLEAN_KEEP_IN_REGISTER(vector)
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
