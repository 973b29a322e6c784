// What the encoder does to whole rows: embedding, normalizing and pooling them.
#pragma once

#include "gemm/packed_input.h"

namespace bitlean::BITLEAN_ISA {

inline void embed(const BitleanEncoder& encoder, const BitleanBatch& batch, int64_t token,
                  float* row) {
  auto add = [&](const BitleanRows& table, int64_t index) {
    alignas(64) float block[kBlock];
    for (int64_t first = 0; first < encoder.hidden; first += kBlock) {
      const int64_t count = least(kBlock, encoder.hidden - first);
      read_floats(table.data, table.dtype, index * encoder.hidden + first, count, block);
      for (int64_t i = 0; i < count; ++i) row[first + i] += block[i];
    }
  };
  memset(row, 0, encoder.hidden * sizeof(float));
  add(encoder.words, batch.words[token]);
  add(encoder.types, batch.types[token]);
  add(encoder.positions, batch.positions[token]);
}

// The mean of term(value - offset).
template <class Term>
BITLEAN_INLINE float mean_of(const float* values, int64_t count, float offset, const Term& term) {
  Floats sums[kGroupVectors] = {};
  int64_t i = 0;
  for (; i + kGroup <= count; i += kGroup) {
    BITLEAN_UNROLL for (int v = 0; v < kGroupVectors; ++v) {
      sums[v] = sums[v] + term(load(values + i + v * kLanes) - splat(offset));
    }
  }
  for (int v = 1; v < kGroupVectors; ++v) sums[0] = sums[0] + sums[v];
  float sum = first_lane(sum_of_lanes(sums[0]));
  for (; i < count; ++i) sum += term(values[i] - offset);
  return sum / count;
}

// Up to a tile's rows, which take each step together: one alone would wait on its sums.
inline void normalize(float* values, int64_t rows, int64_t count, const BitleanNorm& norm,
                      float epsilon) {
  float means[kTileRows], scales[kTileRows];
  for (int r = 0; r < rows; ++r) {
    means[r] = mean_of(values + r * count, count, 0, [](auto x) { return x; });
  }
  for (int r = 0; r < rows; ++r) {
    const float variance =
        mean_of(values + r * count, count, means[r], [](auto x) { return x * x; });
    scales[r] = 1 / __builtin_sqrtf(variance + epsilon);
  }
  for (int r = 0; r < rows; ++r) {
    float* __restrict row = values + r * count;
    for (int64_t i = 0; i < count; ++i)
      row[i] = (row[i] - means[r]) * scales[r] * norm.gain[i] + norm.bias[i];
  }
}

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
