// Causal attention of a batch's tokens, which continue their sequences, over those sequences'
// caches: how the threads share it out.
#pragma once

#include "ops/cached_queries.h"
#include "transformer/attend.h"

namespace bitlean::BITLEAN_ISA {

class CachedAttention {
 public:
  struct Batch {
    Sequences sequences;
    BlockCache cache;
    const int32_t* positions;
    Wanted wanted;
    const float* qkv;
    float* context;
  };

  CachedAttention(const BitleanRuntime& runtime, const BitleanAttention& spec, Arena& arena)
      : runtime_(runtime),
        spec_(spec),
        width_(round_up(spec.head_size, kGroup)),
        group_(spec.heads / spec.kv_heads),
        heads_(least(group_, kRows)),
        room_floats_(CachedQueries::floats(width_) + 2 * Partial::floats(kRows, width_)),
        rooms_(arena.take<float>(runtime.threads * room_floats_)) {}

  // Returns false if the threads fail.
  bool run(const Batch& batch) const {
    const int64_t longest = batch.wanted == Wanted::kAll ? longest_of(batch.sequences) : 1;
    const int64_t parts = ceil_div(longest, kRows / heads_) * ceil_div(group_, heads_);
    const int64_t pairs = batch.sequences.count * spec_.kv_heads;
    int64_t segments = 0;
    for (int64_t i = 1; i <= batch.sequences.count; ++i) {
      const int64_t last = batch.positions[batch.sequences.start(i) - 1];
      segments = greatest(segments, last / CachedQueries::kSegment + 1);
    }
    const bool splits =
        segments > 1 && runtime_.threads > 1 && pairs * parts < 4 * runtime_.threads;
    const bool appends_first = splits || parts > 1;
    auto append = [&](int64_t pair, int64_t worker) { append_to(batch, pair, room_of(worker)); };
    if (appends_first && !for_each_index(runtime_, pairs, append)) return false;
    if (splits) return run_by_segments(batch, pairs * parts, parts, segments);

    return for_each_index(runtime_, pairs * parts, [&](int64_t index, int64_t worker) {
      if (!appends_first) append(index, worker);
      const Task task = task_of(batch, index, parts);
      if (task.tokens <= 0) return;
      CachedQueries queries = queries_of(batch, task, worker);
      set_queries(batch, task, queries);
      float* room = room_of(worker) + CachedQueries::floats(width_);
      const Partial whole(room, kRows, width_),
          later(room + Partial::floats(kRows, width_), kRows, width_);
      queries.attend(queries.first_segment(), whole);
      for (int64_t i = queries.first_segment() + 1; i < queries.end_segment(); ++i) {
        queries.attend(i, later);
        queries.merge(whole, later);
      }
      finish(batch, task, whole);
    });
  }

 private:
  using Partial = CachedQueries::Partial;
  static constexpr int kRows = CachedQueries::kRows;

  // Some tokens of a sequence, from a row of the batch on, and some heads that share their keys.
  struct Task {
    int64_t sequence, row, tokens, first_head, heads;
  };

  // Where heads are few, the threads share each one's keys.
  bool run_by_segments(const Batch& batch, int64_t tasks, int64_t parts, int64_t segments) const {
    const int64_t rows = least(kRows, heads_ * longest_of(batch.sequences));
    return BITLEAN_OK == with_arena([&](Arena& arena) {
             float* room = arena.take<float>(tasks * segments * Partial::floats(rows, width_));
             auto partial = [&](int64_t index) {
               return Partial(room + index * Partial::floats(rows, width_), rows, width_);
             };
             auto attend = [&](int64_t index, int64_t worker) {
               const Task task = task_of(batch, index / segments, parts);
               if (task.tokens <= 0) return;
               CachedQueries queries = queries_of(batch, task, worker);
               const int64_t segment = index % segments;
               if (segment < queries.first_segment() || segment >= queries.end_segment()) return;
               set_queries(batch, task, queries);
               queries.attend(segment, partial(index));
             };
             auto merge = [&](int64_t index, int64_t worker) {
               const Task task = task_of(batch, index, parts);
               if (task.tokens <= 0) return;
               const CachedQueries queries = queries_of(batch, task, worker);
               const Partial whole = partial(index * segments + queries.first_segment());
               for (int64_t i = queries.first_segment() + 1; i < queries.end_segment(); ++i)
                 queries.merge(whole, partial(index * segments + i));
               finish(batch, task, whole);
             };
             return arena.only_counts() || (for_each_index(runtime_, tasks * segments, attend) &&
                                            for_each_index(runtime_, tasks, merge));
           });
  }

  float* room_of(int64_t worker) const { return rooms_ + worker * room_floats_; }

  void append_to(const Batch& batch, int64_t pair, float* room) const {
    if (spec_.extras.shares_keys) return;
    const int64_t sequence = pair / spec_.kv_heads, number = pair % spec_.kv_heads;
    const CachedHead head(batch.cache, spec_, sequence, number);
    const float* keys = batch.qkv + key_offset(spec_) + number * spec_.head_size;
    const int64_t end = batch.sequences.start(sequence + 1);
    for (int64_t row = batch.sequences.start(sequence); row < end; ++row) {
      const float* key = keys + row * qkv_width(spec_);
      head.put(batch.positions[row], key, key + key_width(spec_), room);
    }
  }

  // Each key-value head of each sequence has `parts` tasks. Those past its end have no tokens.
  Task task_of(const Batch& batch, int64_t index, int64_t parts) const {
    const int64_t pair = index / parts, sequence = pair / spec_.kv_heads;
    const int64_t length = batch.sequences.length(sequence), tokens = kRows / heads_;
    const int64_t head_parts = ceil_div(group_, heads_), skipped = index % head_parts * heads_;
    const int64_t first =
        batch.wanted == Wanted::kAll ? index % parts / head_parts * tokens : length - 1;
    return {sequence, batch.sequences.start(sequence) + first, least(tokens, length - first),
            pair % spec_.kv_heads * group_ + skipped, least(heads_, group_ - skipped)};
  }

  CachedQueries queries_of(const Batch& batch, const Task& task, int64_t worker) const {
    const CachedHead head(batch.cache, spec_, task.sequence, task.first_head / group_);
    return {head, spec_, batch.positions[task.row], task.tokens, task.heads, room_of(worker)};
  }

  const float* query_of(const Batch& batch, const Task& task, int64_t row) const {
    return batch.qkv + (task.row + row / task.heads) * qkv_width(spec_) +
           (task.first_head + row % task.heads) * query_stride(spec_);
  }

  void set_queries(const Batch& batch, const Task& task, CachedQueries& queries) const {
    for (int64_t row = 0; row < queries.rows(); ++row) queries.set(row, query_of(batch, task, row));
  }

  void finish(const Batch& batch, const Task& task, const Partial& whole) const {
    const int64_t size = spec_.head_size;
    const int64_t first = batch.wanted == Wanted::kAll ? task.row : task.sequence;
    for (int64_t row = 0; row < task.tokens * task.heads; ++row) {
      const int64_t head = task.first_head + row % task.heads;
      float* __restrict to =
          batch.context + (first + row / task.heads) * query_width(spec_) + head * size;
      float total = whole.totals[row];
      if (const float* sinks = spec_.extras.sinks)
        total += __builtin_exp2f(sinks[head] * kLog2E - whole.maxima[row]);
      const float share = 1 / total, *sums = whole.sums + row * width_;
      for (int64_t i = 0; i < size; ++i) to[i] = sums[i] * share;
      if (spec_.extras.has_gate) apply_sigmoid_gates(query_of(batch, task, row) + size, size, to);
    }
  }

  const BitleanRuntime& runtime_;
  const BitleanAttention& spec_;
  int64_t width_, group_, heads_, room_floats_;
  float* rooms_;
};

}  // namespace bitlean::BITLEAN_ISA
