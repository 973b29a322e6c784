// LayerNorm and RMSNorm.
#pragma once

#include "simd/rows.h"

namespace bitlean::BITLEAN_ISA {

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

struct Normalizer {
  bool is_rms;
  float epsilon;

  // Rows of `count` floats follow each other. `to` may be `from`.
  void apply(const BitleanNorm& norm, const float* from, int64_t rows, int64_t count,
             float* to) const {
    // Several rows take each step together: one alone would wait on its sums.
    constexpr int kAtOnce = 6;
    for (; rows > 0; rows -= kAtOnce, from += kAtOnce * count, to += kAtOnce * count) {
      const int some = least(rows, kAtOnce);
      float means[kAtOnce] = {}, scales[kAtOnce];
      for (int r = 0; !is_rms && r < some; ++r) {
        means[r] = mean_of(from + r * count, count, 0, [](auto x) { return x; });
      }
      for (int r = 0; r < some; ++r) {
        const float variance =
            mean_of(from + r * count, count, means[r], [](auto x) { return x * x; });
        scales[r] = 1 / __builtin_sqrtf(variance + epsilon);
      }
      for (int r = 0; r < some; ++r)
        scale_row(norm, from + r * count, count, means[r], scales[r], to + r * count);
    }
  }

 private:
  BITLEAN_INLINE static void scale_row(BitleanNorm norm, const float* from, int64_t count,
                                       float mean, float scale, float* to) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      const Floats x = (load(from + i) - splat(mean)) * splat(scale) * load(norm.gain + i);
      store(to + i, norm.bias ? x + load(norm.bias + i) : x);
    }
    for (; i < count; ++i)
      to[i] = (from[i] - mean) * scale * norm.gain[i] + (norm.bias ? norm.bias[i] : 0);
  }
};

}  // namespace bitlean::BITLEAN_ISA
