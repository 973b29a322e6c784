// One head's keys and values, packed as the right factors of attention's two GEMMs.
#pragma once

#include "gemm/microkernels.h"
#include "ops/activations.h"

namespace bitlean::BITLEAN_ISA {

class KeyValues {
 public:
  KeyValues(int64_t head_size, int64_t capacity, Arena& arena)
      : size_(head_size), width_(round_up(head_size, kLanes)) {
    keys_ = arena.take<float>(round_up(capacity, kPanel) * width_);
    values_ = arena.take<float>(capacity * width_);
  }

  int64_t width() const { return width_; }

  // From `token` to the end of its panel, a lane for each key.
  template <class Lanes>
  FloatRows keys(int64_t token) const {
    return {keys_ + token / kPanel * kPanel * width_ / Lanes::kPerLane + token % kPanel, kPanel};
  }
  template <class Lanes>
  FloatRows values(int64_t token) const {
    return {values_ + token / Lanes::kPerLane * width_, width_};
  }

  // The products of some queries with `count` keys from `key` on, which starts a vector.
  template <class Lanes>
  void score(FloatRows queries, int64_t rows, int64_t key, int64_t count, float* scores,
             int64_t stride) const {
    Prefetcher none;
    for (int64_t done = 0, width; done < count; done += width) {
      width = least(kPanel - (key + done) % kPanel, round_up(count, kLanes) - done);
      float_gemm<Lanes>(queries, rows, keys<Lanes>(key + done), size_ / Lanes::kPerLane, width,
                        {scores + done, true, int32_t(stride)}, none);
    }
  }

  // Rows are read in whole vectors, so some floats must follow the last. Keys are multiplied by
  // `scale`. Pairs need a head of whole groups.
  template <class Lanes>
  void pack(FloatRows new_keys, FloatRows new_values, int64_t length, float scale) const {
    constexpr int kPerLane = Lanes::kPerLane;
    Floats some[kPerLane];
    for (int64_t token = 0; token < length; token += kLanes) {
      float* to = const_cast<float*>(keys<Lanes>(token).data);
      for (int64_t i = 0; i < width_; i += kLanes * kPerLane) {
        Floats square[kLanes];
        BITLEAN_UNROLL for (int j = 0; j < kLanes; ++j) {
          const float* key = new_keys.row(least(token + j, length - 1)) + i;
          for (int p = 0; p < kPerLane; ++p) some[p] = load(key + p * kLanes) * splat(scale);
          square[j] = Lanes::along(some);
        }
        transpose(square);
        BITLEAN_UNROLL for (int j = 0; j < kLanes; ++j)
            store(to + (i / kPerLane + j) * kPanel, square[j]);
      }
    }
    for (int64_t token = 0; token < length; token += kPerLane) {
      for (int64_t i = 0; i < width_; i += kLanes) {
        for (int p = 0; p < kPerLane; ++p)
          some[p] = load(new_values.row(least(token + p, length - 1)) + i);
        store(values_ + token / kPerLane * width_ + i, Lanes::across(some));
      }
    }
  }

 private:
  int64_t size_, width_;
  float *keys_, *values_;
};

}  // namespace bitlean::BITLEAN_ISA
