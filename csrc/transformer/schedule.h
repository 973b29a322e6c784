// Shares a batch out among the threads. No result depends on how.
#pragma once

#include "transformer/stack.h"

namespace bitlean::BITLEAN_ISA {

inline bool has_known_formats(const BitleanModel& model) {
  bool are_known = true;
  for (int64_t i = 0; i < model.block_count; ++i) {
    for_each_linear(model.blocks[i], [&](const BitleanLinear& linear) {
      are_known &= is_stored(linear.weight) || is_in_panels(linear.weight);
    });
  }
  return are_known;
}

// The end of the sequences from `first` on that fit in `tokens`; at least one does.
inline int64_t end_of_group(const BitleanBatch& batch, int64_t first, int64_t tokens) {
  int64_t end = first + 1;
  while (end < batch.count && batch.starts[end + 1] - batch.starts[first] <= tokens) ++end;
  return end;
}

// With enough sequences, each thread takes its own through all layers: none waits for another, and
// activations stay in its cache. With few, all threads share each step.
inline int32_t forward(const BitleanRuntime& runtime, const BitleanModel& model,
                       const BitleanBatch& batch, void* workspace, int64_t& bytes) {
  if (!has_known_formats(model)) return BITLEAN_UNKNOWN_FORMAT;
  const int64_t total = batch.starts[batch.count];
  const int64_t longest = longest_of({batch.starts, batch.count});
  // Ranks must agree on the groups, whatever their threads.
  const bool apart =
      !model.sum_over_ranks && total >= 4 * runtime.threads * greatest(longest, kLeastRows);
  const int64_t teams = apart ? runtime.threads : 1;
  const BitleanRuntime team{runtime.parallel_for, apart ? 1 : runtime.threads, runtime.isa};
  const int64_t capacity = greatest(longest, least(total, apart ? kUsualRows : kRowsAtOnce));

  Arena one_team;
  Stack(team, model, batch, capacity, longest, one_team);
  if (bytes < teams * one_team.bytes_needed()) {
    bytes = teams * one_team.bytes_needed();
    return BITLEAN_OUT_OF_MEMORY;
  }

  int64_t next = 0;
  int32_t status = BITLEAN_OK;
  auto work = [&](int64_t index, int64_t) {
    Arena arena(static_cast<char*>(workspace) + index * one_team.bytes_needed());
    const Stack stack(team, model, batch, capacity, longest, arena);
    for (int64_t first; (first = __atomic_load_n(&next, __ATOMIC_RELAXED)) < batch.count;) {
      // Groups shrink towards the end, so that the threads finish together.
      const int64_t share = greatest((total - batch.starts[first]) / (2 * teams), kLeastRows);
      const int64_t end = end_of_group(batch, first, teams > 1 ? least(share, capacity) : capacity);
      if (!__sync_bool_compare_and_swap(&next, first, end)) continue;
      if (const int32_t failure = stack.run(first, end)) {
        return __atomic_store_n(&status, failure, __ATOMIC_RELAXED);
      }
    }
  };
  return for_each_index(runtime, teams, work) ? status : BITLEAN_THREADS_FAILED;
}

}  // namespace bitlean::BITLEAN_ISA
