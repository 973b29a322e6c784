// Attention of one head over one sequence, in tiles with a running softmax. Keys that no query of a
// tile sees are skipped, and memory is linear in the length.
#pragma once

#include "ops/byte_head.h"
#include "ops/dropout.h"
#include "ops/key_values.h"
#include "ops/relative.h"
#include "ops/softmax.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kQueriesAtOnce = 4 * kTileRows, kKeysAtOnce = 256;
// With half as many keys, twice as many queries fit in the first-level cache.
constexpr int kMostQueries = 2 * kQueriesAtOnce;

// Stands for Lanes where both products are in int8.
struct Bytes {};
template <class Lanes>
constexpr bool kIsBytes = __is_same(Lanes, Bytes);

// The dropout of one head's scores over one sequence.
struct HeadDropout {
  BitleanDropout dropout;
  int64_t first_row;

  Dropout of(int64_t query) const { return Dropout(dropout, first_row + query); }
};

// One thread's room for sequences of up to `longest` tokens.
class Attention {
 public:
  Attention(const BitleanAttention& spec, int64_t longest, Arena& arena)
      : spec_(spec),
        packed_(spec.head_size, longest, arena),
        bytes_(spec.head_size, longest, arena),
        relative_(spec, kMostQueries, longest, arena),
        width_(packed_.width()) {
    queries_ = arena.take<float>(kMostQueries * width_);
    scores_ = arena.take<float>(kMostQueries * kStride);
    sums_ = arena.take<float>(kMostQueries * width_);
  }

  // With relative terms, `head` is a query's head too.
  template <class Lanes>
  void set_keys(int64_t head, FloatRows keys, FloatRows values, int64_t length) const {
    const float scale = kLog2E / float(spec_.divisor);
    if constexpr (kIsBytes<Lanes>) {
      bytes_.set_keys(keys, values, length, scale);
    } else {
      packed_.pack<Lanes>(keys, values, length, scale);
    }
    relative_.set_keys(head, keys, length);
  }

  // For the queries from `first` to `end`, of a sequence whose keys are set. `output` is first's.
  template <class Lanes>
  void run(int64_t head, FloatRows queries, int64_t first, int64_t end, int64_t length,
           float* output, int64_t output_stride, const HeadDropout& dropout) const {
    const int64_t step = 2 * length <= kKeysAtOnce ? kMostQueries : kQueriesAtOnce;
    for (; first < end; first += step, output += step * output_stride) {
      const int64_t rows = least(step, end - first);
      FloatRows some{queries.row(first), queries.stride};
      relative_.set_queries(head, some, first, rows, length);
      if constexpr (kIsBytes<Lanes>) {
        bytes_.set_queries(some, rows);
      } else if constexpr (Lanes::kPerLane > 1) {
        for (int64_t row = 0; row < rows; ++row)
          pack<Lanes>(some.row(row), width_, queries_ + row * width_);
        some = {queries_, width_};
      }
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = 0; i < width_; i += 16) prefetch(output, row * output_stride + i);
      }
      Softmax softmax(rows, sums_, width_);
      const int64_t first_key = greatest(first - spec_.before, 0) / kGroup * kGroup;
      const int64_t end_key = least(first + rows + spec_.after, length);
      for (int64_t key = first_key; key < end_key; key += kKeysAtOnce) {
        add_tile<Lanes>(head, some, {first, rows, key, least(kKeysAtOnce, end_key - key)},
                        key == first_key, softmax, dropout);
      }
      softmax.finish(spec_.head_size, kIsBytes<Lanes> ? bytes_.value_means() : nullptr, output,
                     output_stride);
    }
  }

 private:
  // An odd number of cache lines, so that rows spread over the cache's sets.
  static constexpr int kStride = kKeysAtOnce + 16;

  struct Tile {
    int64_t query, queries, key, keys;
  };
  using Softmax = RunningSoftmax<kMostQueries>;

  template <class Lanes>
  void add_tile(int64_t head, FloatRows queries, const Tile& tile, bool is_first, Softmax& softmax,
                const HeadDropout& dropout) const {
    if constexpr (kIsBytes<Lanes>) {
      bytes_.score(tile.queries, tile.key, tile.keys, scores_);
    } else {
      packed_.score<Lanes>(queries, tile.queries, tile.key, tile.keys, scores_, kStride);
    }
    for (int64_t row = 0; relative_.has_any() && row < tile.queries; ++row)
      relative_.add(head, tile.query + row, row, tile.key, tile.keys, scores_ + row * kStride);
    hide_unseen(scores_, kStride, tile.queries, 1, tile.keys, tile.query - tile.key, spec_);
    softmax.raise(scores_, kStride, tile.keys);
    if (!is_first) softmax.decay();
    const Sums sums{sums_, is_first, int32_t(width_)};
    if constexpr (kIsBytes<Lanes>) {
      bytes_.add_values(tile.queries, tile.key, tile.keys, scores_, softmax, sums);
    } else {
      const bool drops = dropout.dropout.probability > 0;
      softmax.add_weights(
          [&, scores = scores_, count = tile.keys](int64_t row) BITLEAN_INLINE_LAMBDA {
            if (!drops)
              return weigh_scores<Lanes>(scores + row * kStride, count, softmax.maxima[row]);
            const Dropout own = dropout.of(tile.query + row);
            return weigh_scores<Lanes>(
                scores + row * kStride, count, softmax.maxima[row],
                [&](Floats x, int64_t place) { return own.apply(x, tile.key + place); });
          });
      Prefetcher none;
      float_gemm<Lanes>({scores_, kStride}, tile.queries, packed_.values<Lanes>(tile.key),
                        ceil_div(tile.keys, Lanes::kPerLane), width_, sums, none);
    }
  }

  const BitleanAttention& spec_;
  KeyValues packed_;
  ByteHead<kMostQueries, kStride> bytes_;
  RelativeTerms relative_;
  int64_t width_;
  float *queries_, *scores_, *sums_;
};

}  // namespace bitlean::BITLEAN_ISA
