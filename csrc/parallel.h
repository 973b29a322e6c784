// Shares tasks out among a runtime's threads: the pool's, or torch's.
#pragma once

#include "api.h"

namespace bitlean {

// Calls body(i, worker) for each i below count, where worker is below runtime.threads and is never
// in two calls at once. Returns false if the threads fail.
//
// A thread goes through a run of its own, so that what it prefetches is what it needs next. Then it
// helps with the others, since items differ in size.
template <class Body>
bool for_each_index(const BitleanRuntime& runtime, int64_t count, const Body& body) {
  if (runtime.threads == 1 || count <= 1) {
    for (int64_t i = 0; i < count; ++i) body(i, 0);
    return true;
  }
  constexpr int kMostRuns = 32;
  struct alignas(64) Run {
    int64_t next, end;
  };
  struct Queue {
    const Body* body;
    int64_t count;
    Run runs[kMostRuns];
  } queue;
  queue.body = &body;
  queue.count = runtime.threads < kMostRuns ? runtime.threads : kMostRuns;
  for (int64_t i = 0; i < queue.count; ++i) {
    queue.runs[i] = {i ? queue.runs[i - 1].end : 0,
                     i + 1 < queue.count ? count * (i + 1) / queue.count : count};
  }
  auto drain = [](int64_t worker, int64_t, void* context) {
    Queue& q = *static_cast<Queue*>(context);
    // In 32 bits: older processors take a hundred cycles to divide 64.
    for (uint32_t turn = worker; turn < worker + q.count; ++turn) {
      Run& run = q.runs[turn % uint32_t(q.count)];
      while (__atomic_load_n(&run.next, __ATOMIC_RELAXED) < run.end) {
        const int64_t i = __atomic_fetch_add(&run.next, 1, __ATOMIC_RELAXED);
        if (i < run.end) (*q.body)(i, worker);
      }
    }
  };
  return runtime.parallel_for(0, runtime.threads, 1, drain, &queue) == 0;
}

}  // namespace bitlean
