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

// The greatest of its lanes is that of the scores.
BITLEAN_INLINE Floats maxima_of(const float* scores, int64_t count) {
  Bundle x;
  assign(x, [&](int i) { return load(scores + i * kLanes); });
  for (const float* some = scores + kBundle; some < scores + count; some += kBundle) {
    assign(x, [&](int i) { return max(x[i], load(some + i * kLanes)); });
  }
  BITLEAN_UNROLL for (int i = 1; i < kBundleVectors; ++i) x[0] = max(x[0], x[i]);
  return x[0];
}
BITLEAN_INLINE float maximum_of(const float* scores, int64_t count) {
  return first_lane(max_of_lanes(maxima_of(scores, count)));
}

// Calls take(weights, their first place) for each bundle. The result's lanes add up to all weights.
template <bool kIsCoarse, class Take>
BITLEAN_INLINE Floats for_each_weight(const float* scores, int64_t count, float maximum,
                                      const Take& take) {
  Floats sums = splat(0.0f);
  for (int64_t first = 0; first < count; first += kBundle) {
    Bundle x;
    assign(x, [&](int i) { return load(scores + first + i * kLanes) - splat(maximum); });
    apply_power_of_two<kIsCoarse>(x);
    BITLEAN_UNROLL for (int i = 0; i < kBundleVectors; i += 2) sums = sums + (x[i] + x[i + 1]);
    take(x, first);
  }
  return sums;
}

// The same, but it replaces the scores by weigh(vector of weights, its first place).
template <class Lanes, bool kIsCoarse = (Lanes::kPerLane > 1), class Weigh>
BITLEAN_INLINE Floats weigh_scores(float* scores, int64_t count, float maximum,
                                   const Weigh& weigh) {
  return for_each_weight<kIsCoarse>(
      scores, count, maximum, [&](Bundle& x, int64_t first) BITLEAN_INLINE_LAMBDA {
        assign(x, [&](int i) { return weigh(x[i], first + i * kLanes); });
        BITLEAN_UNROLL for (int i = 0; i < kBundleVectors; i += Lanes::kPerLane) {
          store(scores + uint64_t(first + i * kLanes) / Lanes::kPerLane, Lanes::along(x + i));
        }
      });
}
template <class Lanes = Singles, bool kIsCoarse = (Lanes::kPerLane > 1)>
BITLEAN_INLINE Floats weigh_scores(float* scores, int64_t count, float maximum) {
  return weigh_scores<Lanes, kIsCoarse>(scores, count, maximum,
                                        [](Floats x, int64_t) { return x; });
}

// Replaces the scores by their weights, and returns the sum of those.
BITLEAN_INLINE float exponentiate(float* scores, int64_t count, float maximum) {
  return first_lane(sum_of_lanes(weigh_scores(scores, count, maximum)));
}

// Of each of some rows, over tile after tile of scores: the greatest so far, and the sum of the
// weights if that one's is 1. `sums` are those of the weighted values.
template <int kRows>
class RunningSoftmax {
  static constexpr int kRoom = round_up(kRows, kBundle);

 public:
  alignas(64) float maxima[kRoom], totals[kRoom];

  RunningSoftmax(int64_t rows, float* sums, int64_t width)
      : rows_(rows), width_(width), sums_(sums) {
    for (int64_t row = 0; row < rows; row += kLanes)
      store(maxima + row, splat(-0x1p127f)), store(totals + row, splat(0.0f));
  }

  // Takes the maxima of a tile, whose rows are `stride` apart.
  BITLEAN_INLINE void raise(const float* scores, int64_t stride, int64_t count) {
    for (int64_t first = 0; first < rows_; first += kLanes) {
      const Floats latest = of_rows(
          first, [&](int64_t row) { return maxima_of(scores + row * stride, count); },
          [](Floats a, Floats b) { return max(a, b); });
      const Floats earlier = load(maxima + first), raised = max(latest, earlier);
      store(latest_ + first, latest), store(maxima + first, raised);
      store(exponents_ + first, earlier - raised);
    }
  }

  // The lanes of weigh(row) add up to that row's weights in the latest tile.
  template <class Weigh>
  BITLEAN_INLINE void add_weights(const Weigh& weigh) {
    for (int64_t first = 0; first < rows_; first += kLanes) {
      const Floats latest = of_rows(first, weigh, [](Floats a, Floats b) { return a + b; });
      store(totals + first, load(totals + first) + latest);
    }
  }

  // The exponent of a row's greatest weight in the latest tile, of which it may see no key.
  float latest(int64_t row) const {
    const float exponent = latest_[row] - maxima[row];
    return exponent > -20 ? exponent : -20;
  }

  // A power of two that the weights of the latest tile do not exceed by 1%. Rounded on this scale,
  // many small weights still count beside one great one in another tile.
  float peak(int64_t row) const {
    const uint32_t bits = uint32_t(127 + int32_t(latest(row))) << 23;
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

  // Writes the results, of `count` floats each. `offsets` are added to them.
  BITLEAN_INLINE void finish(int64_t count, const float* offsets, float* to, int64_t stride) const {
    alignas(64) float shares[kRoom];
    for (int64_t row = 0; row < rows_; row += kLanes)
      store(shares + row, splat(1.0f) / load(totals + row));
    const float* sums = sums_;
    for (int64_t row = 0, rows = rows_, width = width_; row < rows;
         ++row, sums += width, to += stride) {
      int64_t i = 0;
      for (; i + kLanes <= count; i += kLanes)
        store(to + i, multiply_add(load(sums + i), splat(shares[row]),
                                   offsets ? load(offsets + i) : splat(0.0f)));
      BITLEAN_UNROLL_BY(1) for (; i < count; ++i) to[i] = sums[i] * shares[row];
    }
  }

 private:
  // A lane for each row from `first` on.
  template <class Make, class Combine>
  BITLEAN_INLINE Floats of_rows(int64_t first, const Make& make, const Combine& combine) const {
    Floats vectors[kLanes];
    const int count = least(kLanes, rows_ - first);
    BITLEAN_UNROLL_BY(1) for (int i = 0; i < count; ++i) vectors[i] = make(first + i);
    Floats padded[kLanes];
    BITLEAN_UNROLL for (int i = 0; i < kLanes; ++i) padded[i] = vectors[i < count ? i : 0];
    return across_each(padded, combine);
  }

  int64_t rows_, width_;
  float* sums_;
  alignas(64) float latest_[kRoom], exponents_[kRoom] = {};
};

// Hides the padding of rows of `count` scores.
BITLEAN_INLINE void hide_padding(float* scores, int64_t rows, int64_t stride, int64_t count) {
  for (int64_t i = count / kLanes * kLanes; i < round_up(count, kBundle); i += kLanes) {
    const Mask is_key = signed_less(lane_numbers() + splat(uint32_t(i)), splat(uint32_t(count)));
    for (float* some = scores + i; some < scores + rows * stride; some += stride)
      store(some, select(is_key, load(some), splat(-__builtin_inff())));
  }
}

// Hides the keys, of `count`, that a query at place `own` among them does not see, and the padding.
BITLEAN_INLINE void hide_unseen(float* scores, int64_t count, int64_t own,
                                const BitleanAttention& spec) {
  hide(scores, 0, least(own - spec.before, count));
  hide(scores, greatest(least(own + spec.after + 1, count), 0), round_up(count, kBundle));
}

// The same for a tile, with `heads` rows for each of `tokens`, of which the first is at `own`.
BITLEAN_INLINE void hide_unseen(float* scores, int64_t stride, int64_t tokens, int64_t heads,
                                int64_t count, int64_t own, const BitleanAttention& spec) {
  const bool all_are_seen = own + tokens - 1 <= spec.before && own + spec.after + 1 >= count;
  if (all_are_seen) return hide_padding(scores, tokens * heads, stride, count);
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t i = 0; i < heads; ++i, scores += stride)
      hide_unseen(scores, count, own + token, spec);
  }
}

}  // namespace bitlean::BITLEAN_ISA
