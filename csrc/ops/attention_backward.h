// The backward pass of attention, for one key-value head over one sequence. It works out each
// query's softmax again, over all the keys that it sees, and so needs nothing that forward found.
#pragma once

#include "ops/attention.h"

namespace bitlean::BITLEAN_ISA {

// Where the scores' gradients go for the relative terms: those of this head and sequence.
struct RelativeGradients {
  float *by_distance, *queries_by_bucket, *keys_by_bucket;
  int64_t stride;  // from token to token
};

class AttentionBackward {
 public:
  static constexpr int kQueries = 32;

  AttentionBackward(const BitleanAttention& spec, int64_t longest, Arena& arena)
      : spec_(spec),
        forward_(spec.head_size, longest, arena),
        swapped_(spec.head_size, longest, arena),
        relative_(spec, kQueries, longest, arena),
        width_(forward_.width()),
        stride_(round_up(longest, kGroup) + 16) {
    for (Side& side : sides_) {
      side = {arena.take<float>(kQueries * width_), arena.take<float>(width_ * kQueries),
              arena.take<float>(kQueries * stride_), arena.take<float>(kQueries * stride_),
              arena.take<float>(width_ * stride_)};
    }
    sums_ = arena.take<float>(kQueries * width_);
  }

  template <class Lanes>
  void start(int64_t head, FloatRows keys, FloatRows values, int64_t length) const {
    forward_.pack<Lanes>(keys, values, length, kLog2E / float(spec_.divisor));
    swapped_.pack<Lanes>(values, keys, length, 1);
    relative_.set_keys(head, keys, length);
    for (const Side& side : sides_) {
      for (int64_t i = 0; i < width_; ++i)
        memset(side.gradient + i * stride_, 0, round_up(length, kGroup) * sizeof(float));
    }
  }

  // Replaces one head's queries by their gradients.
  template <class Lanes>
  void add_head(int64_t head, float* queries, int64_t query_stride, FloatRows grads, int64_t length,
                const HeadDropout& dropout, const RelativeGradients& relative) const {
    constexpr int kPerLane = Lanes::kPerLane;
    const Side &of_keys = sides_[0], &of_values = sides_[1];
    Prefetcher none;
    for (int64_t first = 0; first < length; first += kQueries) {
      const int64_t rows = least(kQueries, length - first),
                    key = greatest(first - spec_.before, 0) / kGroup * kGroup;
      const int64_t count = least(first + rows + spec_.after, length) - key,
                    padded = round_up(count, kBundle);
      const FloatRows some{queries + first * query_stride, query_stride};
      relative_.set_queries(head, some, first, rows, length);
      take_rows<Lanes>(some, rows, of_keys),
          take_rows<Lanes>({grads.row(first), grads.stride}, rows, of_values);
      // The scores become the weights of the values, and the weights' gradients those of the
      // scores.
      forward_.score<Lanes>({of_keys.rows, width_}, rows, key, count, of_values.weights, stride_);
      swapped_.score<Lanes>({of_values.rows, width_}, rows, key, count, of_keys.weights, stride_);
      for (int64_t row = 0; row < rows; ++row) {
        float *weights = of_values.weights + row * stride_,
              *slopes = of_keys.weights + row * stride_;
        relative_.add(head, first + row, row, key, count, weights);
        hide_unseen(weights, count, first + row - key, spec_);
        for (int64_t i = round_up(count, kLanes); i < padded; i += kLanes)
          store(slopes + i, splat(0.0f));
        through_softmax(weights, slopes, padded, dropout.of(first + row), key);
        scatter(slopes, first + row, key, count, relative);
      }
      for (const Side& side : sides_) {
        float_gemm<Lanes>({side.columns, kQueries}, width_, across<Lanes>(side, rows, padded),
                          ceil_div(rows, kPerLane), round_up(count, kLanes),
                          {side.gradient + key, false, int32_t(stride_)}, none);
      }
      for (int64_t row = 0; kPerLane > 1 && row < rows; ++row) {
        pack<Lanes>(of_keys.weights + row * stride_, padded, of_keys.weights + row * stride_);
      }
      float_gemm<Lanes>({of_keys.weights, stride_}, rows, swapped_.values<Lanes>(key),
                        ceil_div(count, kPerLane), width_, {sums_, true, int32_t(width_)}, none);
      for (int64_t row = 0; row < rows; ++row) {
        write_floats(sums_ + row * width_, spec_.head_size, queries, BITLEAN_FLOAT32,
                     (first + row) * query_stride);
      }
    }
  }

  // Writes the gradients of the keys and of the values.
  void finish(float* keys, float* values, int64_t stride, int64_t length) const {
    for (int side = 0; side < 2; ++side) {
      for (int64_t token = 0; token < length; token += kLanes) {
        for (int64_t i = 0; i < width_; i += kLanes) {
          Floats square[kLanes];
          BITLEAN_UNROLL for (int j = 0; j < kLanes; ++j) square[j] =
              load(sides_[side].gradient + (i + j) * stride_ + token);
          transpose(square);
          BITLEAN_UNROLL for (int j = 0; j < kLanes; ++j) store(sums_ + j * width_ + i, square[j]);
        }
        for (int64_t j = 0; j < least(kLanes, length - token); ++j) {
          write_floats(sums_ + j * width_, spec_.head_size, side ? values : keys, BITLEAN_FLOAT32,
                       (token + j) * stride);
        }
      }
    }
  }

 private:
  // The keys' gradient is queries^T * weights, and the values' is grads^T * other weights.
  struct Side {
    float *rows, *columns;  // a tile's queries or grads, and their transpose
    float *weights, *paired;
    float* gradient;  // transposed
  };

  template <class Lanes>
  void take_rows(FloatRows from, int64_t rows, const Side& side) const {
    constexpr int kPerLane = Lanes::kPerLane;
    for (int64_t row = 0; row < rows; ++row)
      pack<Lanes>(from.row(row), width_, side.rows + row * width_);
    for (int64_t first = 0; first < rows; first += kLanes * kPerLane) {
      for (int64_t i = 0; i < width_; i += kLanes) {
        Floats square[kLanes], some[kPerLane];
        BITLEAN_UNROLL for (int j = 0; j < kLanes; ++j) {
          for (int p = 0; p < kPerLane; ++p)
            some[p] = load(from.row(least(first + j * kPerLane + p, rows - 1)) + i);
          square[j] = Lanes::across(some);
        }
        transpose(square);
        BITLEAN_UNROLL for (int j = 0; j < kLanes; ++j)
            store(side.columns + (i + j) * kQueries + first / kPerLane, square[j]);
      }
    }
  }

  // The weights as a right factor.
  template <class Lanes>
  FloatRows across(const Side& side, int64_t rows, int64_t count) const {
    if constexpr (Lanes::kPerLane == 1) return {side.weights, stride_};
    for (int64_t row = 0; row < rows; row += 2) {
      const float* weights = side.weights + row * stride_;
      for (int64_t i = 0; i < count; i += kLanes) {
        const Floats pair[] = {load(weights + i),
                               row + 1 < rows ? load(weights + stride_ + i) : splat(0.0f)};
        store(side.paired + row / 2 * stride_ + i, Lanes::across(pair));
      }
    }
    return {side.paired, stride_};
  }

  // From scores to weights after dropout, and from those weights' gradients to the products'.
  void through_softmax(float* weights, float* slopes, int64_t count, const Dropout& dropout,
                       int64_t key) const {
    const Floats share = splat(1 / exponentiate(weights, count, maximum_of(weights, count)));
    float* plain = sides_[0].paired;  // which is free until `across`
    Floats sums = splat(0.0f);
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats weight = load(weights + i) * share,
                   left = dropout.is_on() ? dropout.apply(weight, key + i) : weight;
      const Floats term = left * load(slopes + i);
      store(plain + i, weight), store(weights + i, left), store(slopes + i, term);
      sums = sums + term;
    }
    const Floats mean = sum_of_lanes(sums), scale = splat(1 / float(spec_.divisor));
    for (int64_t i = 0; i < count; i += kLanes)
      store(slopes + i, (load(slopes + i) - load(plain + i) * mean) * scale);
  }

  void scatter(const float* slopes, int64_t query, int64_t key, int64_t count,
               const RelativeGradients& to) const {
    const BitleanRelative& terms = spec_.relative;
    const int64_t first = terms.reach + key - query;
    const float divisor = float(spec_.divisor);  // a bias is added after the division
    for (int64_t i = 0; terms.bias && i < count; ++i)
      to.by_distance[first + i] += slopes[i] * divisor;
    for (int64_t i = 0; terms.buckets && i < count; ++i) {
      to.queries_by_bucket[query * to.stride + terms.buckets[first + i]] += slopes[i];
      to.keys_by_bucket[(key + i) * to.stride + terms.buckets[first + i]] += slopes[i];
    }
  }

  const BitleanAttention& spec_;
  KeyValues forward_,
      swapped_;  // the second has the values as its keys, and the keys as its values
  RelativeTerms relative_;
  int64_t width_, stride_;
  Side sides_[2];
  float* sums_;
};

}  // namespace bitlean::BITLEAN_ISA
