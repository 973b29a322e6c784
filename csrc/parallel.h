// Runs work on torch's threads.
#pragma once

#include "api.h"

namespace bitlean {

// Calls body(i, worker) for each i below count, where worker is below runtime.threads and is never
// in two calls at once. Threads take the next i as they come free, since items differ in size and
// torch's own split is static. Returns false if torch reports a failure.
template <class Body>
bool for_each_index(const BitleanRuntime& runtime, int64_t count, const Body& body) {
  struct Queue {
    const Body& body;
    int64_t count, next;
  } queue{body, count, 0};
  auto drain = [](int64_t worker, int64_t, void* context) {
    Queue& q = *static_cast<Queue*>(context);
    for (int64_t i; (i = __atomic_fetch_add(&q.next, 1, __ATOMIC_RELAXED)) < q.count;) {
      q.body(i, worker);
    }
  };
  if (runtime.threads == 1 || count <= 1) {
    drain(0, 0, &queue);
    return true;
  }
  return runtime.parallel_for(0, runtime.threads, 1, drain, &queue) == 0;
}

}  // namespace bitlean
