// Rotary position embeddings: element i of a head turns with element i + turned / 2.
#pragma once

#include "simd/rows.h"

namespace bitlean::BITLEAN_ISA {

// The heads follow each other. `angles` has the position's cosines, then its sines. With a
// `direction` of -1 it turns back, which is its backward pass.
inline void apply_rope(float* head, int64_t heads, int64_t size, int64_t turned,
                       const float* angles, float direction = 1) {
  const int64_t half = turned / 2;
  for (const float* end = head + heads * size; head < end; head += size) {
    int64_t i = 0;
    for (; i + kLanes <= half; i += kLanes) {
      const Floats x = load(head + i), y = load(head + half + i);
      const Floats cosine = load(angles + i), sine = load(angles + half + i) * splat(direction);
      store(head + i, x * cosine - y * sine), store(head + half + i, y * cosine + x * sine);
    }
    for (; i < half; ++i) {
      const float x = head[i], y = head[half + i], cosine = angles[i],
                  sine = angles[half + i] * direction;
      head[i] = x * cosine - y * sine, head[half + i] = y * cosine + x * sine;
    }
  }
}

}  // namespace bitlean::BITLEAN_ISA
