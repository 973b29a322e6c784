// How the factors of a float product lie in a vector's lanes: as they are, or as pairs of bfloat16,
// which some processors multiply twice as fast. Either way the sums are float32.
#pragma once

#include "simd/rows.h"

namespace bitlean::BITLEAN_ISA {

struct Singles {
  static constexpr int kPerLane = 1;

  // Both take kPerLane vectors. A lane gets neighbours within them, or its own value of each.
  BITLEAN_INLINE static Floats along(const Floats* vectors) { return *vectors; }
  BITLEAN_INLINE static Floats across(const Floats* vectors) { return *vectors; }
  BITLEAN_INLINE static Floats add_product(Floats a, Floats b, Floats sums) {
    return multiply_add(a, b, sums);
  }
};

// Whole numbers, for gemm/shorts.h. The floats are rounded, and must fit 16 bits.
struct Shorts {
  static constexpr int kPerLane = 2;

  BITLEAN_INLINE static Floats along(const Floats* vectors) {
    return from_bits(to_shorts(round_to_signed(vectors[0]), round_to_signed(vectors[1])));
  }
};

#ifdef BITLEAN_BF16
struct Pairs {
  static constexpr int kPerLane = 2;

  BITLEAN_INLINE static Floats along(const Floats* vectors) {
    return to_bfloat16(vectors[0], vectors[1]);
  }
  BITLEAN_INLINE static Floats across(const Floats* vectors) {
    return interleave_halves(along(vectors));
  }
  BITLEAN_INLINE static Floats add_product(Floats a, Floats b, Floats sums) {
    return add_pair_products(a, b, sums);
  }
};
#endif

// Calls body(packing), with the one for an input of this dtype.
template <class Body>
BITLEAN_INLINE void with_lanes([[maybe_unused]] int64_t dtype, const Body& body) {
#ifdef BITLEAN_BF16
  if (dtype == BITLEAN_BFLOAT16) return body(Pairs());
#endif
  body(Singles());
}

// `count` is a multiple of kGroup, and `to` may be `from`.
template <class Lanes>
BITLEAN_INLINE void pack(const float* from, int64_t count, float* to) {
  for (const float* end = from + count; from < end; to += kLanes) {
    Floats vectors[Lanes::kPerLane];
    for (Floats& vector : vectors) vector = load(from), from += kLanes;
    store(to, Lanes::along(vectors));
  }
}

}  // namespace bitlean::BITLEAN_ISA
