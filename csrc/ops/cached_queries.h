// Some queries that share a key-value head, over that head's cache.
//
// They are rows of one GEMM, so each key is read once. Tiles and segments start at fixed positions,
// so a token's bits depend neither on how its sequence was cut into steps nor on the threads.
#pragma once

#include "ops/cache.h"
#include "ops/softmax.h"

namespace bitlean::BITLEAN_ISA {

class CachedQueries {
 public:
  static constexpr int kRows = 8 * kTileRows, kKeys = 2 * kPage;
  static constexpr int kSegment = 8 * kKeys;  // of keys, which any thread can take

  // Of some keys, for each row: the sums of the weighted values, the greatest score, and the sum of
  // the weights if that one's is 1.
  struct Partial {
    float *sums, *maxima, *totals;

    static int64_t floats(int64_t rows, int64_t width) { return round_up(rows * (width + 2), 16); }
    Partial(float* room, int64_t rows, int64_t width)
        : sums(room), maxima(room + rows * width), totals(maxima + rows) {}
  };

  static int64_t floats(int64_t width) { return kRows * (width + kStride); }

  // Each of `tokens`, from `position` on, has `heads` rows.
  CachedQueries(const CachedHead& head, const BitleanAttention& spec, int64_t position,
                int64_t tokens, int64_t heads, float* room)
      : head_(head),
        spec_(spec),
        position_(position),
        tokens_(tokens),
        heads_(heads),
        rows_(tokens * heads),
        width_(round_up(spec.head_size, kGroup)),
        queries_(room),
        scores_(room + kRows * width_) {}

  int64_t rows() const { return rows_; }
  int64_t first_segment() const { return first_key() / kSegment; }
  int64_t end_segment() const { return ceil_div(position_ + tokens_, kSegment); }

  void set(int64_t row, const float* query) {
    const float scale = scale_at(position_ + row / heads_);
    query_scales_[row] = head_.prepare_query(query, scale, queries_ + row * width_);
  }

  void attend(int64_t segment, const Partial& result) const {
    const int64_t start = greatest(segment * kSegment, first_key()), last = position_ + tokens_;
    const int64_t end = least((segment + 1) * kSegment, last);
    RunningSoftmax<kRows> softmax(rows_, result.sums, width_);
    float scales[kRows];
    for (int64_t key = start; key < end; key += kKeys) {
      const int64_t count = least(kKeys, end - key);
      auto next = [&](int64_t first) {
        return key + first + kKeys < last ? key + first + kKeys : -1;
      };
      for (int64_t first = 0; first < count; first += kPage) {
        head_.score({{queries_, width_}, query_scales_}, rows_, key + first,
                    least(kPage, count - first), next(first), {scores_ + first, true, kStride});
      }
      hide_unseen(scores_, kStride, tokens_, heads_, count, position_ - key, spec_);
      softmax.raise(scores_, kStride, count);
      if (key > start) softmax.decay();
      if (head_.is_rounded()) {
        round_weights(key, count, softmax, scales);
      } else {
        softmax.add_weights([&](int64_t row) BITLEAN_INLINE_LAMBDA {
          return weigh_scores(scores_ + row * kStride, count, softmax.maxima[row]);
        });
      }
      for (int64_t first = 0; first < count; first += kPage) {
        const FloatRows weights{scores_ + (head_.is_rounded() ? first / 2 : first), kStride};
        head_.add_values({weights, scales}, rows_, key + first, least(kPage, count - first),
                         next(first), {result.sums, key + first == start, int32_t(width_)});
      }
    }
    memcpy(result.maxima, softmax.maxima, rows_ * sizeof(float));
    memcpy(result.totals, softmax.totals, rows_ * sizeof(float));
  }

  void merge(const Partial& into, const Partial& later) const {
    for (int64_t row = 0; row < rows_; ++row) {
      const float rise = later.maxima[row] - into.maxima[row];
      const float less = __builtin_exp2f(-__builtin_fabsf(rise));
      const float of_old = rise > 0 ? less : 1, of_new = rise > 0 ? 1 : less;
      if (rise > 0) into.maxima[row] = later.maxima[row];
      into.totals[row] = into.totals[row] * of_old + later.totals[row] * of_new;
      for (int64_t i = row * width_; i < (row + 1) * width_; i += kLanes)
        store(into.sums + i,
              load(into.sums + i) * splat(of_old) + load(later.sums + i) * splat(of_new));
    }
  }

 private:
  static constexpr int kStride = kKeys + 16;

  // engine/cache.py keeps the pages from here on.
  int64_t first_key() const { return greatest(position_ - spec_.before, 0) / kKeys * kKeys; }

  // Turns a tile's scores into the codes of their weights times their values' scales.
  void round_weights(int64_t key, int64_t count, RunningSoftmax<kRows>& softmax,
                     float* scales) const {
    constexpr float kLevels = 0.99f * levels_beside(127, kPage);
    alignas(64) float of_values[kKeys];
    for (int64_t first = 0; first < count; first += kPage) {
      const float* stored = head_.value_scales(key + first);
      for (int64_t i = first; i < first + kPage; i += kLanes) {
        const Mask is_set =
            signed_less(lane_numbers() + splat(uint32_t(i)), splat(uint32_t(count)));
        store(of_values + i, select(is_set, load(stored + i - first), splat(0.0f)));
      }
    }
    // A token's grid fits the greatest scale up to its own: later ones may not change its bits.
    int64_t seen = greatest(least(position_ + 1 - key, count), 0) / kLanes * kLanes;
    float peak = absmax_of(of_values, seen), factors[kRows];
    for (int64_t token = 0, row = 0; token < tokens_; ++token) {
      const int64_t end = least(position_ + token + 1 - key, count);
      for (; seen < end; ++seen) {
        if (of_values[seen] > peak || of_values[seen] != of_values[seen]) peak = of_values[seen];
      }
      for (int64_t i = 0; i < heads_; ++i, ++row) {
        scales[row] = softmax.peak(row) * (peak + kLeastPeak) / kLevels;
        factors[row] = end > 0 ? 1 / scales[row] : 0;
      }
    }
    softmax.add_weights([&](int64_t row) BITLEAN_INLINE_LAMBDA {
      const Floats factor = splat(factors[row]);
      return weigh_scores<Shorts>(
          scores_ + row * kStride, count, softmax.maxima[row],
          [&](Floats x, int64_t place) { return x * factor * load(of_values + place); });
    });
  }

  // Of a query, for a softmax in base 2.
  float scale_at(int64_t position) const {
    const BitleanAttentionExtras& extras = spec_.extras;
    const float scale = kLog2E / float(spec_.divisor);
    if (!extras.growth) return scale;
    return scale *
           (1 + float(extras.growth) * __builtin_log1pf(float(position / extras.growth_length)));
  }

  const CachedHead head_;
  const BitleanAttention& spec_;
  int64_t position_, tokens_, heads_, rows_, width_;
  float *queries_, *scores_, query_scales_[kRows];
};

}  // namespace bitlean::BITLEAN_ISA
