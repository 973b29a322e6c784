// Causal attention of a batch's tokens, which continue their sequences, over those sequences'
// caches.
//
// The heads that share keys are rows of one GEMM, so a step reads each key once. Tiles start at
// fixed positions, so a token's bits do not depend on how its sequence was cut into steps.
#pragma once

#include "ops/cache.h"
#include "transformer/attend.h"

namespace bitlean::BITLEAN_ISA {

class CachedAttention {
 public:
  CachedAttention(const BitleanRuntime& runtime, const BitleanAttention& spec, Arena& arena)
      : runtime_(runtime), spec_(spec), width_(round_up(spec.head_size, kGroup)) {
    rooms_ = arena.take<float>(runtime.threads * floats_per_worker());
  }

  // Returns false if the threads fail.
  bool run(const Sequences& sequences, const BlockCache& cache, const int32_t* positions,
           Wanted wanted, const float* qkv, float* context) const {
    const int64_t size = spec_.head_size, stride = qkv_width(spec_),
                  group = spec_.heads / spec_.kv_heads;
    const int64_t pairs = sequences.count * spec_.kv_heads;
    auto head_of = [&](int64_t pair) {
      return CachedHead(cache, spec_, pair / spec_.kv_heads, pair % spec_.kv_heads);
    };
    auto append = [&](int64_t pair, int64_t) {
      if (spec_.extras.shares_keys) return;
      const CachedHead head = head_of(pair);
      const int64_t sequence = pair / spec_.kv_heads;
      for (int64_t row = sequences.start(sequence); row < sequences.start(sequence + 1); ++row) {
        const float* key = qkv + row * stride + key_offset(spec_) + pair % spec_.kv_heads * size;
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
                    first_head = pair % spec_.kv_heads * group + skipped;
      const int64_t row = sequences.start(sequence) + first;
      if (parts == 1) append(pair, worker);
      if (first >= length) return;
      const Queries queries{qkv + row * stride + first_head * query_stride(spec_), positions[row],
                            least(tokens, length - first), first_head,
                            least(heads, group - skipped)};
      attend_with(head_of(pair), queries, rooms_ + worker * floats_per_worker(),
                  context + (wanted == Wanted::kAll ? row : sequence) * query_width(spec_) +
                      first_head * size);
    };
    return (parts == 1 || for_each_index(runtime_, pairs, append)) &&
           for_each_index(runtime_, pairs * parts, attend);
  }

 private:
  static constexpr int kRows = 8 * kTileRows, kKeys = 2 * kPage, kStride = kKeys + 16;

  struct Queries {
    const float* data;
    int64_t position, tokens, first_head, heads;
  };

  int64_t floats_per_worker() const { return kRows * (2 * width_ + kStride) + kPage * width_; }

  void attend_with(const CachedHead& head, const Queries& given, float* room, float* output) const {
    const int64_t size = spec_.head_size, rows = given.tokens * given.heads,
                  end = given.position + given.tokens;
    float *queries = room, *sums = queries + kRows * width_, *scores = sums + kRows * width_,
          *floats = scores + kRows * kStride;
    RunningSoftmax<kRows> softmax(rows, sums, width_);
    auto query_of = [&](int64_t row) {
      return given.data + row / given.heads * qkv_width(spec_) +
             row % given.heads * query_stride(spec_);
    };
    for (int64_t row = 0; row < rows; ++row) {
      const float* __restrict from = query_of(row);
      const float scale = scale_at(given.position + row / given.heads);
      for (int64_t i = 0; i < size; ++i) queries[row * width_ + i] = from[i] * scale;
    }
    // engine/cache.py keeps the pages from here on.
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
    for (int64_t row = 0; row < rows; ++row) {
      float* to = output + row / given.heads * query_width(spec_) + row % given.heads * size;
      if (const float* sinks = spec_.extras.sinks) {
        softmax.totals[row] += __builtin_exp2f(
            sinks[given.first_head + row % given.heads] * kLog2E - softmax.maxima[row]);
      }
      softmax.finish(row, size, to);
      if (spec_.extras.has_gate) apply_sigmoid_gates(query_of(row) + size, size, to);
    }
  }

  // Of a query, for a softmax in base 2.
  float scale_at(int64_t position) const {
    const BitleanAttentionExtras& extras = spec_.extras;
    const float scale = kLog2E / float(spec_.divisor);
    if (!extras.growth) return scale;
    return scale *
           (1 + float(extras.growth) * __builtin_log1pf(float(position / extras.growth_length)));
  }

  const BitleanRuntime& runtime_;
  const BitleanAttention& spec_;
  int64_t width_;
  float* rooms_;
};

}  // namespace bitlean::BITLEAN_ISA
