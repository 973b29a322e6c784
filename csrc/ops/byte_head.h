// One head of an encoder's attention in int8: its keys and values, and some queries at a time.
//
// Keys lose their mean, which no softmax notices. Values lose theirs too, and the result gets it
// back, so a weight that rounds to zero only loses its value's distance from the mean.
#pragma once

#include "gemm/bytes.h"
#include "ops/softmax.h"
#include "quant/int8_codes.h"
#include "quant/rotation.h"

namespace bitlean::BITLEAN_ISA {

// Rows of scores are kStride apart.
template <int kMostQueries, int kStride>
class ByteHead {
 public:
  // The head has whole groups.
  ByteHead(int64_t size, int64_t capacity, Arena& arena)
      : size_(size), key_stride_(round_up(capacity, kGroup) + 16) {  // an odd number of lines
    keys_ = arena.take<float>(rows_of_codes() * key_stride_);
    queries_ = arena.take<float>(rows_of_codes() * kQueryStride);
    values_ = arena.take<float>(round_up(capacity, kGroup) / 4 * size);
    key_means_ = arena.take<float>(size), value_means_ = arena.take<float>(size);
    value_scales_ = arena.take<float>(size),
    weight_scales_ = arena.take<float>(round_up(kMostQueries, kBundle));
    turned_ = arena.take<float>(size * kLanes);
  }

  // Scores will be multiplied by `scale`.
  void set_keys(FloatRows keys, FloatRows values, int64_t length, float scale) const {
    for (int64_t i = 0; i < size_; i += kGroup) survey(keys, values, length, i);
    for (int64_t token = 0; token < length; token += kLanes) {
      round_rows<true>({keys.row(token), keys.stride}, length - token, scale, keys_ + token,
                       key_stride_);
    }
    round_values(values, length);
  }

  void set_queries(FloatRows queries, int64_t rows) const {
    for (int64_t row = 0; row < rows; row += kLanes) {
      round_rows<false>({queries.row(row), queries.stride}, rows - row, 1, queries_ + row,
                        kQueryStride);
    }
  }

  // With `count` keys from `key` on, which starts a group.
  void score(int64_t rows, int64_t key, int64_t count, float* scores) const {
    const float* scales = keys_ + size_ / 4 * key_stride_ + key;
    byte_gemm<1, kQueryStride>(
        {queries_, queries_ + size_ / 4 * kQueryStride}, rows,
        {{keys_ + key, key_stride_}, scales, {scales + key_stride_, key_stride_}}, size_ / kGroup,
        count, {scores, true, kStride});
  }

  // Turns scores into the codes of their weights, and adds up the values by those.
  template <class Softmax>
  void add_values(int64_t rows, int64_t key, int64_t count, float* scores, Softmax& softmax,
                  Sums sums) const {
    if constexpr (kNarrowSums) {
      round_by_runs(rows, count, scores, softmax);
    } else {
      round_by_greatest(rows, count, scores, softmax);
    }
    byte_gemm<kStride, 1>({scores, weight_scales_}, rows,
                          {{values_ + key / 4 * size_, size_}, value_scales_},
                          ceil_div(count, kGroup), size_, sums);
  }

  // The results lack them.
  const float* value_means() const { return value_means_; }

 private:
  static constexpr int kQueryStride = round_up(kMostQueries, kLanes);
  static constexpr float kValueLevels = 127, kRunLevels = run_limit_beside(kValueLevels);

  // Of keys or queries: their quads, their scales, and each group's starts.
  int64_t rows_of_codes() const { return size_ / 4 + 1 + size_ / kGroup; }

  BITLEAN_INLINE static Floats quad_of(const Ints* codes) {
    const Ints low = splat(255u);
    return from_bits((codes[0] & low) | (codes[1] & low) << 8 | (codes[2] & low) << 16 |
                     codes[3] << 24);
  }

  // Rounds up to kLanes rows, each on its own grid. A lane takes a row, so nothing crosses lanes.
  template <bool kAreKeys>
  void round_rows(FloatRows rows, int64_t count, float scale, float* to, int64_t stride) const {
    for (int64_t first = 0; first < size_; first += kGroup) {
      Floats squares[kGroupVectors][kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const float* row = rows.row(least(lane, count - 1)) + first;
        // The next queries are in no cache near by.
        for (int i = 0; !kAreKeys && i < kGroup; i += 16)
          prefetch(row + i, 2 * kLanes * rows.stride);
        Floats x[kGroupVectors];
        BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
          x[i] = load(row + i * kLanes);
          if constexpr (kAreKeys) x[i] = x[i] - load(key_means_ + first + i * kLanes);
        }
        butterflies<kGroupVectors>(x);  // spreads a great element over its group
        BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) squares[i][lane] = x[i];
      }
      for (int i = 0; i < kGroupVectors; ++i) {
        transpose(squares[i]);
        BITLEAN_UNROLL for (int j = 0; j < kLanes; ++j)
            store(turned_ + (first + i * kLanes + j) * kLanes, squares[i][j]);
      }
    }
    const Floats steps = steps_of_turned<kAreKeys>(), factors = splat(1.0f) / steps;
    store(to + size_ / 4 * stride, steps * splat(kAreKeys ? scale / kGroup : scale));
    Ints sums[2] = {splat(0u), splat(0u)};  // of each run
    for (int64_t first = 0; first < size_; first += kGroup) {
      BITLEAN_UNROLL for (int64_t i = first; i < first + kGroup; i += 4) {
        Ints codes[4];
        BITLEAN_UNROLL for (int j = 0; j < 4; ++j) {
          codes[j] = round_to_signed(load(turned_ + (i + j) * kLanes) * factors);
          sums[j / 2] = sums[j / 2] + codes[j];
        }
        // Queries are unsigned, which the keys' starts undo.
        store(to + i / 4 * stride,
              from_bits(bits_of(quad_of(codes)) ^ splat(kAreKeys ? 0 : 0x80808080u)));
      }
      if constexpr (kAreKeys) {
        auto start = [](Ints sum) { return splat(0u) - (sum << 7); };
        float* starts = to + (size_ / 4 + 1) * stride;
        if constexpr (kNarrowSums) {
          store(starts + first / kGroup * stride,
                from_bits((start(sums[0]) & splat(0xFFFFu)) | start(sums[1]) << 16));
          sums[0] = sums[1] = splat(0u);
        } else {
          store(starts, from_bits(start(sums[0] + sums[1])));
        }
      }
    }
  }

  // The finest grids within the limits of numerics/int8_codes.py. Keys are the signed factor.
  template <bool kLimitPairs>
  BITLEAN_INLINE Floats steps_of_turned() const {
    Ints peaks = bits_of(splat(kLeastPeak));
    Floats squared_norms = splat(0.0f);
    for (int64_t first = 0; first < size_; first += kGroup) {
      Floats runs[2] = {splat(0.0f), splat(0.0f)};
      BITLEAN_UNROLL for (int i = 0; i < kGroup; i += 2) {
        const Floats a = load(turned_ + (first + i) * kLanes),
                     b = load(turned_ + (first + i + 1) * kLanes);
        Ints peak = max(magnitude_bits(a), magnitude_bits(b));
        if constexpr (kNarrowSums && kLimitPairs) peak = max(peak, magnitude_bits(a + b));
        peaks = max(peaks, peak);
        runs[i / 2 % 2] = runs[i / 2 % 2] + multiply_add(a, a, b * b);
      }
      squared_norms = max(squared_norms, max(runs[0], runs[1]));
    }
    const Floats steps = from_bits(peaks) * splat(1 / 127.0f);
    if constexpr (!kNarrowSums) return steps;
    return max(sqrt(squared_norms) * splat(1 / (kEvenRunNorm - kRoundingMargin)), steps);
  }

  // The means, and the values' grids, of a group of elements. Each has one grid for all tokens.
  void survey(FloatRows keys, FloatRows values, int64_t length, int64_t first) const {
    Floats of_keys[kGroupVectors], of_values[kGroupVectors], low[kGroupVectors],
        high[kGroupVectors];
    BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      of_keys[i] = of_values[i] = splat(0.0f);
      low[i] = high[i] = load(values.data + first + i * kLanes);
    }
    for (int64_t token = 0; token < length; ++token) {
      BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
        const Floats x = load(values.row(token) + first + i * kLanes);
        of_keys[i] = of_keys[i] + load(keys.row(token) + first + i * kLanes);
        of_values[i] = of_values[i] + x, low[i] = min(low[i], x), high[i] = max(high[i], x);
      }
    }
    BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i, first += kLanes) {
      const Floats share = splat(1.0f / length), means = of_values[i] * share;
      const Floats peaks = max(splat(kLeastPeak), max(high[i] - means, means - low[i]));
      store(key_means_ + first, of_keys[i] * share), store(value_means_ + first, means);
      store(value_scales_ + first, peaks * splat(1 / kValueLevels));
    }
  }

  void round_values(FloatRows values, int64_t length) const {
    float* factors = turned_;
    for (int64_t i = 0; i < size_; i += kLanes)
      store(factors + i, splat(1.0f) / load(value_scales_ + i));
    for (int64_t token = 0; token < round_up(length, kGroup); token += 4) {
      const float* rows[4];
      for (int j = 0; j < 4; ++j)
        rows[j] = token + j < length ? values.row(token + j) : value_means_;
      for (int64_t i = 0; i < size_; i += kLanes) {
        Ints codes[4];
        BITLEAN_UNROLL for (int j = 0; j < 4; ++j) codes[j] =
            round_to_signed((load(rows[j] + i) - load(value_means_ + i)) * load(factors + i));
        store(values_ + token / 4 * size_ + i, quad_of(codes));
      }
    }
  }

  // The grid follows from a row's greatest score, so its weights become codes as they are made.
  template <class Softmax>
  void round_by_greatest(int64_t rows, int64_t count, float* scores, Softmax& softmax) const {
    constexpr float kLog2OfLevels = 7.99f;  // which leaves room for the error of the powers
    alignas(64) float exponents[round_up(kMostQueries, kBundle)] = {};
    for (int64_t row = 0; row < rows; ++row) exponents[row] = softmax.latest(row) - kLog2OfLevels;
    for (int64_t first = 0; first < rows; first += kBundle) {
      Bundle x;
      assign(x, [&](int i) { return load(exponents + first + i * kLanes); });
      apply_power_of_two(x);
      store(weight_scales_ + first, x);
    }
    softmax.add_weights([&](int64_t row) BITLEAN_INLINE_LAMBDA {
      float* own = scores + row * kStride;
      auto round = [&](const Bundle& x, int64_t first) BITLEAN_INLINE_LAMBDA {
        Ints codes[kGroupVectors];  // where bytes are fast, a bundle is a group
        BITLEAN_UNROLL for (int i = 0; i < kBundleVectors; ++i) codes[i] = round_to_signed(x[i]);
        store_group(reinterpret_cast<uint8_t*>(own) + first, codes);
      };
      return for_each_weight<true>(own, count, softmax.maxima[row] + exponents[row], round) *
             splat(weight_scales_[row]);
    });
  }

  // The grid follows from the greatest sum of the weights that share 16 bits.
  template <class Softmax>
  void round_by_runs(int64_t rows, int64_t count, float* scores, Softmax& softmax) const {
    // Each step waits long on the one before it, so all rows take it before any takes the next.
    softmax.add_weights([&](int64_t row) BITLEAN_INLINE_LAMBDA {
      return weigh_scores<Singles, true>(scores + row * kStride, count, softmax.maxima[row]);
    });
    for (int64_t row = 0; row < rows; ++row) {
      weight_scales_[row] = greatest_sum(scores + row * kStride, count) * (1 / kRunLevels);
    }
    for (int64_t row = 0; row < rows; ++row) {
      float* weights = scores + row * kStride;
      const Floats factor = splat(1 / weight_scales_[row]);
      for (int64_t first = 0; first < count; first += kGroup) {
        Ints codes[kGroupVectors];
        BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) codes[i] =
            round_to_signed(load(weights + first + i * kLanes) * factor);
        store_group(reinterpret_cast<uint8_t*>(weights) + first, codes);
      }
    }
  }

  BITLEAN_INLINE static float greatest_sum(const float* weights, int64_t count) {
    Floats most = splat(0.0f);
    for (int64_t first = 0; first < count; first += kGroup) {
      Floats x = load(weights + first);
      BITLEAN_UNROLL for (int i = kLanes; i < kGroup; i += kLanes) x =
          x + load(weights + first + i);
      most = max(most, across_run(x, [](Floats a, Floats b) { return a + b; }));
    }
    return first_lane(max_of_lanes(most));
  }

  int64_t size_, key_stride_;
  float *keys_, *queries_, *values_, *key_means_, *value_means_, *value_scales_, *weight_scales_,
      *turned_;
};

}  // namespace bitlean::BITLEAN_ISA
