// Attention for all heads and sequences of a batch, whose rows each have queries, keys and values.
#pragma once

#include "ops/attention.h"
#include "ops/norm.h"
#include "ops/rope.h"
#include "parallel.h"

namespace bitlean::BITLEAN_ISA {

// Some sequences of a batch, and their rows.
struct Sequences {
  const int64_t* starts;  // count + 1 of them, from the start of the batch
  int64_t count;

  int64_t start(int64_t index) const { return starts[index] - starts[0]; }
  int64_t length(int64_t index) const { return starts[index + 1] - starts[index]; }
  int64_t rows() const { return start(count); }
};

inline int64_t longest_of(const Sequences& sequences) {
  int64_t longest = 0;
  for (int64_t i = 0; i < sequences.count; ++i) longest = greatest(longest, sequences.length(i));
  return longest;
}

// The rows of each sequence that a block gives.
enum class Wanted { kAll, kFirst, kLast };

constexpr int64_t query_width(const BitleanAttention& spec) { return spec.heads * spec.head_size; }
constexpr int64_t key_width(const BitleanAttention& spec) { return spec.kv_heads * spec.head_size; }

// In a row of queries, keys and values, a head's gate follows its query.
constexpr int64_t query_stride(const BitleanAttention& spec) {
  return spec.head_size * (1 + spec.extras.has_gate);
}
constexpr int64_t key_offset(const BitleanAttention& spec) {
  return spec.heads * query_stride(spec);
}
constexpr int64_t qkv_width(const BitleanAttention& spec) {
  return key_offset(spec) + 2 * key_width(spec);
}

// Norms and RoPE, on one token's heads. `rope` is optional.
inline void prepare_heads(const BitleanAttention& spec, const Normalizer& normalizer,
                          const float* rope, int64_t rope_row, float* qkv) {
  const int64_t size = spec.head_size, turned = size - spec.unturned;
  auto prepare = [&](float* heads, int64_t count, const BitleanNorm& norm) {
    if (norm.gain) normalizer.apply(norm, heads, count, size, heads);
    if (rope) apply_rope(heads, count, size, turned, rope + rope_row * turned);
  };
  const int64_t together = spec.extras.has_gate ? 1 : spec.heads;
  for (int64_t head = 0; head < spec.heads; head += together)
    prepare(qkv + head * query_stride(spec), together, spec.query_norm);
  if (spec.extras.shares_keys) return;
  float *keys = qkv + key_offset(spec), *values = keys + key_width(spec);
  if (spec.extras.values_are_keys) memcpy(values, keys, key_width(spec) * sizeof(float));
  if (spec.extras.value_norm.gain)
    normalizer.apply(spec.extras.value_norm, values, spec.kv_heads, size, values);
  prepare(keys, spec.kv_heads, spec.key_norm);
}

// What the factors may be rounded to, where that is faster. A backward pass has no Bytes.
enum class Rounding { kNone, kBfloat16, kBytes };
// Below it, rounding takes what it saves.
#ifdef BITLEAN_BF16
constexpr int64_t kLeastLengthForBytes = 160;
#else
constexpr int64_t kLeastLengthForBytes = 64;
#endif

template <class Body>
BITLEAN_INLINE void with_attention_lanes(const BitleanAttention& spec, bool is_rounded,
                                         const Body& body) {
  with_lanes(is_rounded && spec.head_size % kGroup == 0 ? BITLEAN_BFLOAT16 : BITLEAN_FLOAT32, body);
}

inline HeadDropout dropout_of(const BitleanDropout& dropout, const Sequences& sequences,
                              int64_t sequence, int64_t head) {
  return {dropout, head * sequences.rows() + sequences.start(sequence)};
}

class BatchAttention {
 public:
  BatchAttention(const BitleanRuntime& runtime, const BitleanAttention& spec, int64_t longest,
                 Arena& arena)
      : runtime_(runtime), spec_(spec), longest_(longest) {
    Arena counter;
    Attention(spec, longest, counter);
    bytes_ = counter.bytes_needed();
    rooms_ = arena.take<char>(runtime.threads * bytes_);
    packed_heads_ = arena.take<PackedHead>(runtime.threads);
  }

  // A vector of floats must follow `qkv`. Returns false if the threads fail.
  bool run(const Sequences& sequences, Wanted wanted, Rounding rounding,
           const BitleanDropout& dropout, const float* qkv, float* context) const {
    constexpr int64_t kQueriesPerTask = 22 * kQueriesAtOnce;
    const int64_t size = spec_.head_size, stride = qkv_width(spec_),
                  group = spec_.heads / spec_.kv_heads;
    const int64_t parts = wanted == Wanted::kAll ? ceil_div(longest_, kQueriesPerTask) : 1;
    for (int64_t i = 0; i < runtime_.threads; ++i) packed_heads_[i].number = -1;

    return for_each_index(
        runtime_, sequences.count * spec_.heads * parts, [&](int64_t index, int64_t worker) {
          const int64_t sequence = index / parts / spec_.heads, head = index / parts % spec_.heads;
          const int64_t start = sequences.start(sequence), length = sequences.length(sequence);
          const int64_t first =
              wanted == Wanted::kLast ? length - 1 : index % parts * kQueriesPerTask;
          const int64_t end = least(first + (wanted == Wanted::kAll ? kQueriesPerTask : 1), length);
          if (first >= end) return;
          Arena arena(rooms_ + worker * bytes_);
          const Attention attention(spec_, longest_, arena);
          const float *rows = qkv + start * stride,
                      *keys = rows + query_width(spec_) + head / group * size;
          float* output = context +
                          (wanted == Wanted::kAll ? start + first : sequence) * query_width(spec_) +
                          head * size;
          auto attend = [&](auto lanes) {
            using Lanes = decltype(lanes);
            if (int64_t& number = packed_heads_[worker].number; number != index / parts / group) {
              attention.set_keys<Lanes>(head, {keys, stride}, {keys + key_width(spec_), stride},
                                        length);
              number = index / parts / group;
            }
            attention.run<Lanes>(head, {rows + head * size, stride}, first, end, length, output,
                                 query_width(spec_),
                                 dropout_of(dropout, sequences, sequence, head));
          };
          if constexpr (kBytesAreFast) {
            // A causal model's sinks would set the grids, and later tokens change earlier ones.
            const bool gains = length >= kLeastLengthForBytes && spec_.after > 0;
            if (rounding == Rounding::kBytes && gains && size % kGroup == 0) return attend(Bytes());
          }
          with_attention_lanes(spec_, rounding != Rounding::kNone, attend);
        });
  }

 private:
  // Which keys and values a thread's Attention holds.
  struct alignas(64) PackedHead {
    int64_t number;
  };

  const BitleanRuntime& runtime_;
  const BitleanAttention& spec_;
  int64_t longest_, bytes_;
  char* rooms_;
  PackedHead* packed_heads_;
};

}  // namespace bitlean::BITLEAN_ISA
