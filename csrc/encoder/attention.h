// Self-attention of one head over one sequence.
#pragma once

#include "matrix/product.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kQueriesAtOnce = 4 * kTileRows;

// One thread's room for sequences of up to `longest` tokens.
class Attention {
 public:
  Attention(int64_t head_size, int64_t longest, Arena& arena)
      : size_(head_size), width_(round_up(head_size, kLanes)) {
    keys_ = arena.take<float>(width_ * stride_for(longest));
    values_ = arena.take<float>(longest * width_);
    scores_ = arena.take<float>(kQueriesAtOnce * stride_for(longest));
    sums_ = arena.take<float>(kQueriesAtOnce * width_);
  }

  // Keys lie `apart` floats after the queries, and values as far after the keys. Rows are read in
  // whole vectors, so some floats must follow the last. Only the first `asked` tokens get a result.
  void run(FloatRows queries, int64_t apart, int64_t length, int64_t asked, float* output,
           int64_t output_stride) const {
    const int64_t stride = stride_for(length), padded = round_up(length, kLanes);
    gather(queries.data + apart, queries.data + 2 * apart, queries.stride, length);
    Prefetcher none;
    for (int64_t first = 0; first < asked; first += kQueriesAtOnce) {
      const int64_t rows = least(kQueriesAtOnce, asked - first);
      memset(scores_, 0, rows * stride * sizeof(float));
      memset(sums_, 0, rows * width_ * sizeof(float));
      add_float_product({queries.data + first * queries.stride, queries.stride}, rows,
                        {keys_, stride}, size_, padded, scores_, stride, none);
      float totals[kQueriesAtOnce];
      for (int64_t row = 0; row < rows; ++row)
        totals[row] = exponentiate(scores_ + row * stride, length);
      add_float_product({scores_, stride}, rows, {values_, width_}, length, width_, sums_, width_,
                        none);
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
  void gather(const float* keys, const float* values, int64_t from_stride, int64_t length) const {
    const int64_t stride = stride_for(length);
    const Floats scale = splat(kLog2E) / sqrt(splat(float(size_)));
    for (int64_t token = 0; token < length; token += kLanes) {
      for (int64_t i = 0; i < width_; i += kLanes) {
        Floats square[kLanes];
        BITLEAN_UNROLL for (int j = 0; j < kLanes; ++j) {
          square[j] = load(keys + least(token + j, length - 1) * from_stride + i) * scale;
        }
        transpose(square);
        BITLEAN_UNROLL for (int j = 0; j < kLanes; ++j) {
          store(keys_ + (i + j) * stride + token, square[j]);
        }
      }
    }
    for (int64_t token = 0; token < length; ++token) {
      for (int64_t i = 0; i < width_; i += kLanes) {
        store(values_ + token * width_ + i, load(values + token * from_stride + i));
      }
    }
  }

  // Returns the sum. The padding gets the least weight there is, which no sum notices.
  BITLEAN_INLINE static float exponentiate(float* scores, int64_t length) {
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
    Floats peak = x[0], sums = splat(0.0f);
    BITLEAN_UNROLL for (int i = 1; i < kBundleVectors; ++i) peak = max(peak, x[i]);
    peak = max_of_lanes(peak);
    for (float* some = scores; some < scores + padded; some += kBundle) {
      assign(x, [&](int i) { return load(some + i * kLanes) - peak; });
      apply_power_of_two(x);
      store(some, x);
      BITLEAN_UNROLL for (int i = 0; i < kBundleVectors; i += 2) sums = sums + (x[i] + x[i + 1]);
    }
    return first_lane(sum_of_lanes(sums));
  }

  int64_t size_, width_;
  float *keys_, *values_, *scores_, *sums_;
};

}  // namespace bitlean::BITLEAN_ISA
