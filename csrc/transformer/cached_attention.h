// Causal attention of a batch's tokens, which continue their sequences, over those sequences'
// caches.
//
// The heads that share keys are rows of one GEMM, so a step reads each key once. Tiles start at
// fixed positions, so a token's bits do not depend on how its sequence was cut into steps.
#pragma once

#include "ops/cache.h"
#include "transformer/attend.h"

namespace bitlean::BITLEAN_ISA {

// Which part of a batch's cache a block works on.
struct CachePlace {
  int64_t first_sequence, layer;
};

class CachedAttention {
 public:
  CachedAttention(const BitleanRuntime& runtime, const BitleanAttention& spec,
                  const BitleanCache& cache, Arena& arena)
      : runtime_(runtime), spec_(spec), cache_(cache), width_(round_up(spec.head_size, kGroup)) {
    rooms_ = arena.take<float>(runtime.threads * floats_per_worker());
  }

  // Returns false if the threads fail.
  bool run(const Sequences& sequences, CachePlace place, const int32_t* positions, Wanted wanted,
           const float* qkv, float* context) const {
    const int64_t size = spec_.head_size, stride = qkv_width(spec_),
                  group = spec_.heads / spec_.kv_heads;
    const int64_t pairs = sequences.count * spec_.kv_heads;
    auto head_of = [&](int64_t pair) {
      return CachedHead(cache_, spec_, place.first_sequence + pair / spec_.kv_heads, place.layer,
                        pair % spec_.kv_heads);
    };
    auto append = [&](int64_t pair, int64_t) {
      const CachedHead head = head_of(pair);
      const int64_t sequence = pair / spec_.kv_heads;
      for (int64_t row = sequences.start(sequence); row < sequences.start(sequence + 1); ++row) {
        const float* key = qkv + row * stride + query_width(spec_) + pair % spec_.kv_heads * size;
        head.put(positions[row], key, key + key_width(spec_));
      }
    };
    const int64_t longest = wanted == Wanted::kAll ? longest_of(sequences) : 1;
    // Heads go apart only where there would be too few tasks.
    const int64_t shares = longest > 1 ? 1 : least(ceil_div(runtime_.threads, pairs), group);
    const int64_t heads = least(ceil_div(group, shares), kRows),
                  head_parts = ceil_div(group, heads);
    const int64_t tokens = kRows / heads, parts = ceil_div(longest, tokens) * head_parts;
    auto attend = [&](int64_t index, int64_t worker) {
      const int64_t pair = index / parts, sequence = pair / spec_.kv_heads,
                    length = sequences.length(sequence);
      const int64_t first =
          wanted == Wanted::kAll ? index % parts / head_parts * tokens : length - 1;
      const int64_t skipped = index % head_parts * heads,
                    column = (pair % spec_.kv_heads * group + skipped) * size;
      const int64_t row = sequences.start(sequence) + first;
      if (parts == 1) append(pair, worker);
      if (first >= length) return;
      const Queries queries{qkv + row * stride + column, positions[row],
                            least(tokens, length - first), least(heads, group - skipped)};
      attend_with(
          head_of(pair), queries, rooms_ + worker * floats_per_worker(),
          context + (wanted == Wanted::kAll ? row : sequence) * query_width(spec_) + column);
    };
    return (parts == 1 || for_each_index(runtime_, pairs, append)) &&
           for_each_index(runtime_, pairs * parts, attend);
  }

 private:
  static constexpr int kRows = 8 * kTileRows, kKeys = 2 * kPage, kStride = kKeys + 16;

  struct Queries {
    const float* data;
    int64_t position, tokens, heads;
  };

  int64_t floats_per_worker() const { return kRows * (2 * width_ + kStride) + kPage * width_; }

  void attend_with(const CachedHead& head, const Queries& given, float* room, float* output) const {
    const int64_t size = spec_.head_size, rows = given.tokens * given.heads,
                  end = given.position + given.tokens;
    float *queries = room, *sums = queries + kRows * width_, *scores = sums + kRows * width_,
          *floats = scores + kRows * kStride;
    RunningSoftmax<kRows> softmax(rows, sums, width_);
    const float scale = kLog2E / float(spec_.divisor);
    for (int64_t row = 0; row < rows; ++row) {
      const float* __restrict from =
          given.data + row / given.heads * qkv_width(spec_) + row % given.heads * size;
      for (int64_t i = 0; i < size; ++i) queries[row * width_ + i] = from[i] * scale;
    }
    const int64_t start = greatest(given.position - spec_.before, 0) / kKeys * kKeys;
    for (int64_t key = start; key < end; key += kKeys) {
      const int64_t count = least(kKeys, end - key);
      for (int64_t first = 0; first < count; first += kPage) {
        const int64_t some = least(kPage, count - first), next = key + first + kPage;
        Prefetcher ahead(
            next < end ? head.address(next) : 0, next < end ? head.key_bytes() : 0,
            ceil_div(rows, kTileRows) * ceil_div(size, kGroup) * ceil_div(kPage, kPanel));
        float_gemm({queries, width_}, rows, {head.keys(key + first, some, floats), kPage}, size,
                   some, {scores + first, true, kStride}, ahead);
      }
      for (int64_t token = 0, row = 0; token < given.tokens; ++token) {
        for (int64_t i = 0; i < given.heads; ++i, ++row) {
          hide_unseen(scores + row * kStride, count, given.position + token - key, spec_);
          softmax.raise(row, maximum_of(scores + row * kStride, count));
        }
      }
      if (key > start) softmax.decay();
      for (int64_t row = 0; row < rows; ++row)
        softmax.totals[row] += exponentiate<Singles>(scores + row * kStride, count,
                                                     softmax.maxima[row], Dropout({}, 0), 0);
      for (int64_t first = 0; first < count; first += kPage) {
        const int64_t some = least(kPage, count - first);
        Prefetcher none;
        float_gemm({scores + first, kStride}, rows,
                   {head.values(key + first, some, floats), width_}, some, width_,
                   {sums, key + first == start, int32_t(width_)}, none);
      }
    }
    for (int64_t row = 0; row < rows; ++row)
      softmax.finish(row, size,
                     output + row / given.heads * query_width(spec_) + row % given.heads * size);
  }

  const BitleanRuntime& runtime_;
  const BitleanAttention& spec_;
  const BitleanCache& cache_;
  int64_t width_;
  float* rooms_;
};

}  // namespace bitlean::BITLEAN_ISA
