// Self-attention of one head over one sequence.
#pragma once

#include "gemm/gemm.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kQueriesAtOnce = 4 * kTileRows;

// One thread's room for sequences of up to `longest` tokens.
class Attention {
 public:
  Attention(int64_t head_size, int64_t longest, Arena& arena)
      : size_(head_size), width_(round_up(head_size, kLanes)) {
    queries_ = arena.take<float>(kQueriesAtOnce * width_);
    keys_ = arena.take<float>(width_ * stride_for(longest));
    values_ = arena.take<float>(longest * width_);
    scores_ = arena.take<float>(kQueriesAtOnce * stride_for(longest));
    sums_ = arena.take<float>(kQueriesAtOnce * width_);
  }

  // Keys lie `apart` floats after the queries, and values as far after the keys. Rows are read in
  // whole vectors, so some floats must follow the last. Only the first `asked` tokens get a result.
  // Pairs need a head of whole groups.
  template <class Lanes>
  void run(FloatRows queries, int64_t apart, int64_t length, int64_t asked, float* output,
           int64_t output_stride) const {
    constexpr int kPerLane = Lanes::kPerLane;
    const int64_t stride = stride_for(length), padded = round_up(length, kLanes);
    gather<Lanes>(queries.data + apart, queries.data + 2 * apart, queries.stride, length);
    Prefetcher none;
    for (int64_t first = 0; first < asked; first += kQueriesAtOnce) {
      const int64_t rows = least(kQueriesAtOnce, asked - first);
      FloatRows some{queries.data + first * queries.stride, queries.stride};
      if constexpr (kPerLane > 1) {
        for (int64_t row = 0; row < rows; ++row)
          pack<Lanes>(some.data + row * some.stride, size_, queries_ + row * width_);
        some = {queries_, width_};
      }
      float_gemm<Lanes>(some, rows, {keys_, stride}, size_ / kPerLane, padded,
                        {scores_, true, int32_t(stride)}, none);
      float absmaxes[kQueriesAtOnce], totals[kQueriesAtOnce];
      for (int64_t row = 0; row < rows; ++row)
        absmaxes[row] = pad_and_find_peak(scores_ + row * stride, length);
      for (int64_t row = 0; row < rows; ++row)
        totals[row] = exponentiate<Lanes>(scores_ + row * stride, length, absmaxes[row]);
      float_gemm<Lanes>({scores_, stride}, rows, {values_, width_}, ceil_div(length, kPerLane),
                        width_, {sums_, true, int32_t(width_)}, none);
      for (int64_t row = 0; row < rows; ++row) {
        const float* __restrict sums = sums_ + row * width_;
        float* __restrict to = output + (first + row) * output_stride;
        const float share = 1 / totals[row];
        for (int64_t i = 0; i < size_; ++i) to[i] = sums[i] * share;
      }
    }
  }

 private:
  // An odd number of cache lines, so that rows spread over the cache's sets.
  static int64_t stride_for(int64_t length) { return round_up(length, 32) + 16; }

  // Transposes the keys, scaled for a softmax in base 2, and lays the values side by side.
  template <class Lanes>
  void gather(const float* keys, const float* values, int64_t from_stride, int64_t length) const {
    constexpr int kPerLane = Lanes::kPerLane;
    const int64_t stride = stride_for(length);
    const Floats scale = splat(kLog2E) / sqrt(splat(float(size_)));
    Floats some[kPerLane];
    for (int64_t token = 0; token < length; token += kLanes) {
      for (int64_t i = 0; i < width_; i += kLanes * kPerLane) {
        Floats square[kLanes];
        BITLEAN_UNROLL for (int j = 0; j < kLanes; ++j) {
          const float* key = keys + least(token + j, length - 1) * from_stride + i;
          for (int p = 0; p < kPerLane; ++p) some[p] = load(key + p * kLanes) * scale;
          square[j] = Lanes::along(some);
        }
        transpose(square);
        BITLEAN_UNROLL for (int j = 0; j < kLanes; ++j) {
          store(keys_ + (i / kPerLane + j) * stride + token, square[j]);
        }
      }
    }
    for (int64_t token = 0; token < length; token += kPerLane) {
      for (int64_t i = 0; i < width_; i += kLanes) {
        for (int p = 0; p < kPerLane; ++p)
          some[p] = load(values + least(token + p, length - 1) * from_stride + i);
        store(values_ + token / kPerLane * width_ + i, Lanes::across(some));
      }
    }
  }

  // The padding gets the least weight there is, which no sum notices.
  BITLEAN_INLINE static float pad_and_find_peak(float* scores, int64_t length) {
    const int64_t padded = round_up(length, kBundle);
    for (int64_t i = length / kLanes * kLanes; i < padded; i += kLanes) {
      const Mask is_token = signed_less(lane_numbers(), splat(uint32_t(length - i)));
      store(scores + i, select(is_token, load(scores + i), splat(-__builtin_inff())));
    }
    Bundle x;
    assign(x, [&](int i) { return load(scores + i * kLanes); });
    for (float* some = scores + kBundle; some < scores + padded; some += kBundle) {
      assign(x, [&](int i) { return max(x[i], load(some + i * kLanes)); });
    }
    BITLEAN_UNROLL for (int i = 1; i < kBundleVectors; ++i) x[0] = max(x[0], x[i]);
    return first_lane(max_of_lanes(x[0]));
  }

  // Returns the sum.
  template <class Lanes>
  BITLEAN_INLINE static float exponentiate(float* scores, int64_t length, float absmax) {
    Floats sums = splat(0.0f);
    for (int64_t first = 0; first < length; first += kBundle) {
      Bundle x;
      assign(x, [&](int i) { return load(scores + first + i * kLanes) - splat(absmax); });
      apply_power_of_two(x);
      BITLEAN_UNROLL for (int i = 0; i < kBundleVectors; i += Lanes::kPerLane) {
        store(scores + (first + i * kLanes) / Lanes::kPerLane, Lanes::along(x + i));
      }
      BITLEAN_UNROLL for (int i = 0; i < kBundleVectors; i += 2) sums = sums + (x[i] + x[i + 1]);
    }
    return first_lane(sum_of_lanes(sums));
  }

  int64_t size_, width_;
  float *queries_, *keys_, *values_, *scores_, *sums_;
};

}  // namespace bitlean::BITLEAN_ISA
