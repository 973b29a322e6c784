// Attention in training, forward and backward, with the norms and RoPE of its queries and keys.
#pragma once

#include "ops/attention_backward.h"
#include "transformer/attend.h"
#include "transformer/row_passes.h"

namespace bitlean::BITLEAN_ISA {

// Keeps or restores each row, and makes it ready for attention.
inline int32_t prepare_rows(const BitleanRuntime& runtime, const BitleanAttentionPass& job,
                            bool restores) {
  const int64_t width = qkv_width(job.attention);
  return row_pass(runtime, job.kept.count, width, 1, [&](int64_t row, float* values, float*) {
    if (restores) restore_row(job.kept, row, width, values), write_row(values, width, job.qkv, row);
    if (!restores && job.kept.data)
      read_row(job.qkv, row, width, values),
          keep_row(values, width, job.kept, row, job.qkv + (row + 1) * width);
    prepare_heads(job.attention, {true, float(job.epsilon)}, job.rope, job.positions[row],
                  job.qkv + row * width);
  });
}

inline int32_t attention_forward(const BitleanRuntime& runtime, const BitleanAttentionPass& job) {
  if (const int32_t failure = prepare_rows(runtime, job, false)) return failure;
  const Sequences sequences{job.starts, job.count};
  return with_arena([&](Arena& arena) {
    const BatchAttention attention(runtime, job.attention, longest_of(sequences), arena);
    const Rounding rounding = job.is_rounded ? Rounding::kBfloat16 : Rounding::kNone;
    return arena.only_counts() ||
           attention.run(sequences, Wanted::kAll, rounding, job.dropout, job.qkv, job.context);
  });
}

// From the gradients of the queries and keys that attention saw, to those of the GEMM's.
inline int32_t unprepare_rows(const BitleanRuntime& runtime, const BitleanAttentionPass& job) {
  const BitleanAttention& spec = job.attention;
  const int64_t width = qkv_width(spec), size = spec.head_size;
  if (!job.rope && !spec.query_norm.gain) return BITLEAN_OK;
  const Normalizer normalizer{true, float(job.epsilon)};
  float* const totals[] = {job.norm_gains, nullptr};  // and what biases would get
  auto body = [&](int64_t row, float* input, float* sums) {
    float* grad = job.qkv + row * width;
    if (const int64_t turned = size - spec.unturned; job.rope)
      apply_rope(grad, spec.heads + spec.kv_heads, size, turned,
                 job.rope + job.positions[row] * turned, -1);
    if (!spec.query_norm.gain) return;
    restore_row(job.kept, row, width, input);
    for (int64_t head = 0; head < spec.heads + spec.kv_heads; ++head) {
      const bool is_key = head >= spec.heads;
      normalizer.backward(is_key ? spec.key_norm : spec.query_norm, input + head * size, size,
                          grad + head * size, sums + is_key * size, sums + 2 * size);
    }
  };
  return row_pass(runtime, job.kept.count, width, 1, body, 4 * size, totals, 2);
}

// A vector of floats must follow `qkv` and `context`.
inline int32_t attention_backward(const BitleanRuntime& runtime, const BitleanAttentionPass& job) {
  if (const int32_t failure = prepare_rows(runtime, job, true)) return failure;
  const BitleanAttention& spec = job.attention;
  const Sequences sequences{job.starts, job.count};
  const int64_t size = spec.head_size, stride = qkv_width(spec), group = spec.heads / spec.kv_heads;
  const int64_t longest = longest_of(sequences), buckets = spec.relative.bucket_count;
  Arena counter;
  AttentionBackward(spec, longest, counter);
  char* rooms;
  auto task = [&](int64_t index, int64_t worker) {
    const int64_t sequence = index / spec.kv_heads, first_head = index % spec.kv_heads * group;
    const int64_t start = sequences.start(sequence), length = sequences.length(sequence);
    Arena arena(rooms + worker * counter.bytes_needed());
    const AttentionBackward backward(spec, longest, arena);
    float *rows = job.qkv + start * stride,
          *keys = rows + query_width(spec) + first_head / group * size;
    with_attention_lanes(spec, job.is_rounded, [&](auto lanes) {
      using Lanes = decltype(lanes);
      backward.start<Lanes>(first_head, {keys, stride}, {keys + key_width(spec), stride}, length);
      for (int64_t head = first_head; head < first_head + group; ++head) {
        RelativeGradients relative{nullptr, nullptr, nullptr, spec.heads * buckets};
        if (spec.relative.bias)
          relative.by_distance =
              job.by_distance + (sequence * spec.heads + head) * (2 * spec.relative.reach + 1);
        if (spec.relative.buckets) {
          relative.queries_by_bucket =
              job.queries_by_bucket + (start * spec.heads + head) * buckets;
          relative.keys_by_bucket = job.keys_by_bucket + (start * spec.heads + head) * buckets;
        }
        backward.add_head<Lanes>(
            head, rows + head * size, stride,
            {job.context + start * query_width(spec) + head * size, query_width(spec)}, length,
            dropout_of(job.dropout, sequences, sequence, head), relative);
      }
    });
    backward.finish(keys, keys + key_width(spec), stride, length);
  };
  const int32_t failure = with_workspace(
      [&](Arena& arena) { rooms = arena.take<char>(runtime.threads * counter.bytes_needed()); },
      [&] { return for_each_index(runtime, sequences.count * spec.kv_heads, task); });
  return failure ? failure : unprepare_rows(runtime, job);
}

}  // namespace bitlean::BITLEAN_ISA
