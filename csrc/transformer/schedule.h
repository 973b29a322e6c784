// Shares a batch out among the threads. No result depends on how.
#pragma once

#include "transformer/forward.h"

namespace bitlean::BITLEAN_ISA {

// Fewer tokens than this do not repay reading the weights, and the activations of more leave the
// second-level cache.
constexpr int64_t kLeastGroup = 96, kUsualGroup = 144;

// The end of the sequences from `first` on that fit in `tokens`; at least one does.
inline int64_t end_of_group(const BitleanBatch& batch, int64_t first, int64_t tokens) {
  int64_t end = first + 1;
  while (end < batch.count && batch.starts[end + 1] - batch.starts[first] <= tokens) ++end;
  return end;
}

// With enough sequences, each thread takes its own through all layers: none waits for another, and
// activations stay in its cache. With few, all threads share each step.
inline int32_t encode(const BitleanRuntime& runtime, const BitleanEncoder& encoder,
                      const BitleanBatch& batch, void* workspace, int64_t& bytes) {
  const int64_t total = batch.starts[batch.count];
  int64_t longest = 0;
  for (int64_t i = 0; i < batch.count; ++i) {
    longest = greatest(longest, batch.starts[i + 1] - batch.starts[i]);
  }
  // Ranks must agree on the groups, whatever their threads.
  const bool apart =
      !encoder.sum_over_ranks && total >= 4 * runtime.threads * greatest(longest, kLeastGroup);
  const int64_t teams = apart ? runtime.threads : 1;
  const BitleanRuntime team{runtime.parallel_for, apart ? 1 : runtime.threads, runtime.isa};
  const int64_t capacity = greatest(longest, least(total, apart ? kUsualGroup : 4 * kMacroRows));

  Arena one_team;
  Forward(team, encoder, batch, capacity, longest, one_team);
  if (bytes < teams * one_team.bytes_needed()) {
    bytes = teams * one_team.bytes_needed();
    return BITLEAN_OUT_OF_MEMORY;
  }

  int64_t next = 0;
  int32_t status = BITLEAN_OK;
  auto work = [&](int64_t index, int64_t) {
    Arena arena(static_cast<char*>(workspace) + index * one_team.bytes_needed());
    Forward forward(team, encoder, batch, capacity, longest, arena);
    for (int64_t first; (first = __atomic_load_n(&next, __ATOMIC_RELAXED)) < batch.count;) {
      // Groups shrink towards the end, so that the threads finish together.
      const int64_t share = greatest((total - batch.starts[first]) / (2 * teams), kLeastGroup);
      const int64_t end = end_of_group(batch, first, teams > 1 ? least(share, capacity) : capacity);
      if (!__sync_bool_compare_and_swap(&next, first, end)) continue;
      if (const int32_t failure = forward.run(first, end)) {
        return __atomic_store_n(&status, failure, __ATOMIC_RELAXED);
      }
    }
  };
  return for_each_index(runtime, teams, work) ? status : BITLEAN_THREADS_FAILED;
}

}  // namespace bitlean::BITLEAN_ISA
