// The terms of attention's scores that depend on distance: a learned bias, as in MPNet, and
// DeBERTa's products of each query and key with the other's relative position.
#pragma once

#include "gemm/microkernels.h"
#include "ops/activations.h"

namespace bitlean::BITLEAN_ISA {

class RelativeTerms {
 public:
  RelativeTerms(const BitleanAttention& attention, int64_t queries_at_once, int64_t longest,
                Arena& arena)
      : terms_(attention.relative),
        size_(attention.head_size),
        scale_(kLog2E / float(attention.divisor)),
        stride_(terms_.buckets ? terms_.bucket_count + 16 : 0) {
    of_queries_ = arena.take<float>(queries_at_once * stride_);
    of_keys_ = arena.take<float>(longest * stride_);
  }

  bool has_any() const { return terms_.bias || terms_.buckets; }

  void set_keys(int64_t head, FloatRows keys, int64_t length) const {
    if (terms_.buckets)
      multiply(keys, length, terms_.queries, head, 1 - length, length - 1, of_keys_);
  }

  void set_queries(int64_t head, FloatRows queries, int64_t first, int64_t count,
                   int64_t length) const {
    if (terms_.buckets)
      multiply(queries, count, terms_.keys, head, 1 - first - count, length - 1 - first,
               of_queries_);
  }

  // To the scores, in base 2, of some keys for `query`, which is that `row` of those that were set.
  void add(int64_t head, int64_t query, int64_t row, int64_t key, int64_t count,
           float* __restrict scores) const {
    const int64_t first = terms_.reach + key - query;
    if (terms_.bias) {
      const float* bias = terms_.bias + head * (2 * terms_.reach + 1) + first;
      for (int64_t i = 0; i < count; ++i) scores[i] += bias[i] * kLog2E;
    }
    for (int64_t i = 0; terms_.buckets && i < count; ++i) {
      const int64_t bucket = terms_.buckets[first + i];
      scores[i] +=
          (of_queries_[row * stride_ + bucket] + of_keys_[(key + i) * stride_ + bucket]) * scale_;
    }
  }

 private:
  // With those of a table's buckets that these distances have.
  void multiply(FloatRows rows, int64_t count, const float* tables, int64_t head,
                int64_t least_distance, int64_t greatest_distance, float* to) const {
    const int64_t first = terms_.buckets[terms_.reach + greatest_distance] / kLanes * kLanes;
    const int64_t end = round_up(terms_.buckets[terms_.reach + least_distance] + 1, kLanes);
    Prefetcher none;
    float_gemm(rows, count,
               {tables + head * size_ * terms_.bucket_count + first, terms_.bucket_count}, size_,
               end - first, {to + first, true, int32_t(stride_)}, none);
  }

  const BitleanRelative& terms_;
  int64_t size_;
  float scale_;
  int64_t stride_;
  float *of_queries_, *of_keys_;
};

}  // namespace bitlean::BITLEAN_ISA
