// From a sequence's rows to one.
#pragma once

#include "simd/rows.h"

namespace bitlean::BITLEAN_ISA {

// Pools rows `first` to `end` of a sequence.
inline void pool(int32_t pooling, const float* rows, int64_t first, int64_t end, int64_t width,
                 float* __restrict result) {
  const int64_t chosen = pooling == BITLEAN_LAST ? end - 1 : first;
  memcpy(result, rows + chosen * width, width * sizeof(float));
  if (pooling == BITLEAN_FIRST || pooling == BITLEAN_LAST) return;
  if (pooling != BITLEAN_MAX) memset(result, 0, width * sizeof(float));

  float total = 0;
  for (int64_t token = first; token < end; ++token) {
    const float* row = rows + token * width;
    const float weight = pooling == BITLEAN_WEIGHTED_MEAN ? token + 1 : 1;
    total += weight;
    if (pooling == BITLEAN_MAX) {
      for (int64_t i = 0; i < width; ++i) result[i] = row[i] > result[i] ? row[i] : result[i];
    } else {
      for (int64_t i = 0; i < width; ++i) result[i] += weight * row[i];
    }
  }
  if (pooling == BITLEAN_MAX) return;
  if (pooling == BITLEAN_MEAN_SQRT) total = __builtin_sqrtf(total);
  for (int64_t i = 0; i < width; ++i) result[i] /= total;
}

}  // namespace bitlean::BITLEAN_ISA
