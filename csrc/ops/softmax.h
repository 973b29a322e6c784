// The steps of a softmax in base 2, over a row that is padded to whole bundles.
#pragma once

#include "gemm/lanes.h"
#include "ops/activations.h"

namespace bitlean::BITLEAN_ISA {

// A hidden key gets the least weight there is, which no sum notices.
BITLEAN_INLINE void hide(float* scores, int64_t first, int64_t end) {
  if (first >= end) return;
  for (int64_t i = first / kLanes * kLanes; i < end; i += kLanes) {
    const Ints places = lane_numbers() + splat(uint32_t(i));
    const Floats x = load(scores + i);
    const Floats below_end =
        select(signed_less(places, splat(uint32_t(end))), splat(-__builtin_inff()), x);
    store(scores + i, select(signed_less(places, splat(uint32_t(first))), x, below_end));
  }
}

BITLEAN_INLINE float maximum_of(const float* scores, int64_t count) {
  Bundle x;
  assign(x, [&](int i) { return load(scores + i * kLanes); });
  for (const float* some = scores + kBundle; some < scores + count; some += kBundle) {
    assign(x, [&](int i) { return max(x[i], load(some + i * kLanes)); });
  }
  BITLEAN_UNROLL for (int i = 1; i < kBundleVectors; ++i) x[0] = max(x[0], x[i]);
  return first_lane(max_of_lanes(x[0]));
}

// Returns their sum, before weigh(vector, its first place) changes them.
template <class Lanes, bool kIsCoarse = (Lanes::kPerLane > 1), class Weigh>
BITLEAN_INLINE float exponentiate(float* scores, int64_t count, float maximum, const Weigh& weigh) {
  Floats sums = splat(0.0f);
  for (int64_t first = 0; first < count; first += kBundle) {
    Bundle x;
    assign(x, [&](int i) { return load(scores + first + i * kLanes) - splat(maximum); });
    apply_power_of_two<kIsCoarse>(x);
    BITLEAN_UNROLL for (int i = 0; i < kBundleVectors; i += 2) sums = sums + (x[i] + x[i + 1]);
    assign(x, [&](int i) { return weigh(x[i], first + i * kLanes); });
    BITLEAN_UNROLL for (int i = 0; i < kBundleVectors; i += Lanes::kPerLane) {
      store(scores + (first + i * kLanes) / Lanes::kPerLane, Lanes::along(x + i));
    }
  }
  return first_lane(sum_of_lanes(sums));
}

template <class Lanes = Singles, bool kIsCoarse = (Lanes::kPerLane > 1)>
BITLEAN_INLINE float exponentiate(float* scores, int64_t count, float maximum) {
  return exponentiate<Lanes, kIsCoarse>(scores, count, maximum,
                                        [](Floats x, int64_t) { return x; });
}

// Of each of some rows, over tile after tile of scores: the greatest so far, and the sum of the
// weights if that one's is 1. `sums` are those of the weighted values.
template <int kRows>
class RunningSoftmax {
 public:
  float maxima[kRows], totals[kRows];

  RunningSoftmax(int64_t rows, float* sums, int64_t width)
      : rows_(rows), width_(width), sums_(sums) {
    for (int64_t row = 0; row < rows; ++row) maxima[row] = -0x1p127f, totals[row] = 0;
  }

  void raise(int64_t row, float maximum) {
    const float earlier = maxima[row];
    maxima[row] = maximum > earlier ? maximum : earlier, exponents_[row] = earlier - maxima[row];
    latest_[row] = maximum;
  }

  // A power of two that the weights of the latest tile do not exceed by 1%. Rounded on this scale,
  // many small weights still count beside one great one in another tile.
  float peak(int64_t row) const {
    const float exponent = latest_[row] - maxima[row];
    const uint32_t bits = uint32_t(127 + (exponent > -20 ? int32_t(exponent) : -20)) << 23;
    return first_lane(from_bits(splat(bits)));
  }

  // Scales down what the earlier tiles gave to the rows whose maximum has risen.
  void decay() {
    for (int64_t first = 0; first < rows_; first += kBundle) {
      Bundle x;
      assign(x, [&](int i) { return load(exponents_ + first + i * kLanes); });
      apply_power_of_two(x);
      float factors[kBundle];
      store(factors, x);
      for (int64_t row = first; row < least(first + kBundle, rows_); ++row) {
        if (exponents_[row] == 0) continue;
        totals[row] *= factors[row - first];
        for (float* sums = sums_ + row * width_; sums < sums_ + (row + 1) * width_; sums += kLanes)
          store(sums, load(sums) * splat(factors[row - first]));
      }
    }
  }

  // Writes a row's result, of `count` floats.
  void finish(int64_t row, int64_t count, float* __restrict to) const {
    const float share = 1 / totals[row], *__restrict sums = sums_ + row * width_;
    for (int64_t i = 0; i < count; ++i) to[i] = sums[i] * share;
  }

 private:
  int64_t rows_, width_;
  float *sums_, latest_[kRows];
  alignas(64) float exponents_[round_up(kRows, kBundle)] = {};
};

// Hides the keys, of `count`, that a query at place `own` among them does not see, and the padding.
BITLEAN_INLINE void hide_unseen(float* scores, int64_t count, int64_t own,
                                const BitleanAttention& spec) {
  hide(scores, 0, least(own - spec.before, count));
  hide(scores, greatest(least(own + spec.after + 1, count), 0), round_up(count, kBundle));
}

}  // namespace bitlean::BITLEAN_ISA
