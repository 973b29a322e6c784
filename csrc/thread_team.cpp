#include "thread_team.h"

#include <atomic>
#include <thread>
#include <vector>

namespace bitlean {
namespace {

constexpr int kMostThreads = 256;

enum State { kIdle, kOffered, kTaken, kDismissed };

// One worker's share of each step.
struct alignas(64) Seat {
  std::atomic<State> state{kIdle};
  void (*body)(int64_t begin, int64_t end, void* context);
  void* context;

  void run_if_offered(int64_t worker) {
    State expected = kOffered;
    if (!state.compare_exchange_strong(expected, kTaken, std::memory_order_acquire)) return;
    body(worker, worker + 1, context);
    state.store(kIdle, std::memory_order_release);
  }

  // Returns the state that follows `current`.
  State wait_while(State current) const {
    State now;
    for (int64_t looks = 0; (now = state.load(std::memory_order_acquire)) == current; ++looks) {
      if (looks > 256) std::this_thread::yield();  // the awaited thread may need this core
#ifdef BITLEAN_X86
      __builtin_ia32_pause();
#endif
    }
    return now;
  }
};

thread_local Seat* seats_led;

// The leader takes the shares that nobody else has begun, so it never waits for an absent thread.
int32_t share_out(int64_t, int64_t workers, int64_t, decltype(Seat::body) body, void* context) {
  Seat* seats = seats_led;
  for (int64_t i = 1; i < workers; ++i) {
    seats[i].body = body, seats[i].context = context;
    seats[i].state.store(kOffered, std::memory_order_release);
  }
  body(0, 1, context);
  for (int64_t i = 1; i < workers; ++i) {
    seats[i].run_if_offered(i);
    seats[i].wait_while(kTaken);
  }
  return 0;
}

struct ThreadTeam {
  const BitleanRuntime runtime;
  const std::function<int32_t(const BitleanRuntime&)>& work;
  int32_t status = BITLEAN_OK;
  std::atomic<int64_t> arrivals{0};
  Seat seats[kMostThreads] = {};

  // The first to come leads, since torch may run the calls one after another.
  void join() {
    if (const int64_t worker = arrivals++) {
      while (seats[worker].wait_while(kIdle) != kDismissed) seats[worker].run_if_offered(worker);
      return;
    }
    seats_led = seats;
    status = work(runtime);
    for (int64_t i = 1; i < runtime.threads; ++i) seats[i].state = kDismissed;
  }
};

}  // namespace

int32_t with_thread_team(const BitleanRuntime& runtime,
                         const std::function<int32_t(const BitleanRuntime&)>& work) {
  if (runtime.threads == 1 || runtime.threads > kMostThreads) return work(runtime);
  ThreadTeam team{{share_out, runtime.threads, runtime.isa}, work};
  auto join = [](int64_t, int64_t, void* context) { static_cast<ThreadTeam*>(context)->join(); };
  const bool has_failed = runtime.parallel_for(0, runtime.threads, 1, join, &team);
  return has_failed ? BITLEAN_THREADS_FAILED : team.status;
}

}  // namespace bitlean

int32_t bitlean_spawn_threads(int64_t begin, int64_t end, int64_t,
                              void (*body)(int64_t begin, int64_t end, void* context),
                              void* context) {
  std::vector<std::thread> threads;
  int64_t index = begin;
  try {
    for (; index + 1 < end; ++index) threads.emplace_back(body, index, index + 1, context);
  } catch (const std::exception&) {  // no more threads are to be had, so this one does the rest
  }
  for (; index < end; ++index) body(index, index + 1, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}
