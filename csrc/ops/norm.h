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

  // From the gradient of the output to that of `input`, in place, adding to those of the gain and
  // the bias. It uses up `input`.
  void backward(const BitleanNorm& norm, float* __restrict input, int64_t count,
                float* __restrict grad, float* __restrict of_gain,
                float* __restrict of_bias) const {
    auto itself = [](auto x) { return x; };
    const float mean = is_rms ? 0 : mean_of(input, count, 0, itself);
    const float scale =
        1 / __builtin_sqrtf(mean_of(input, count, mean, [](auto x) { return x * x; }) + epsilon);
    for (int64_t i = 0; i < count; ++i) {
      input[i] = (input[i] - mean) * scale;
      of_gain[i] += grad[i] * input[i], of_bias[i] += grad[i];
      grad[i] *= norm.gain[i];
    }
    const float along = dot(grad, input, count) / count,
                offset = is_rms ? 0 : mean_of(grad, count, 0, itself);
    for (int64_t i = 0; i < count; ++i) grad[i] = (grad[i] - offset - input[i] * along) * scale;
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
