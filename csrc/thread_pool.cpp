// The engine's own threads, which all models of a process share.
//
// A caller offers each share of a step to an idle worker, does its own, and then takes back the
// offers that nobody has begun. So it never waits for a worker that is asleep, or whose core is
// busy with another program. The shares take their tasks from common queues (parallel.h).
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#ifndef _WIN32
#include <pthread.h>
#endif

#include "api.h"

namespace bitlean {
namespace {

using Body = void (*)(int64_t begin, int64_t end, void* context);
using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

constexpr int kMostWorkers = BITLEAN_MAX_THREADS - 1;
// Waking a thread takes longer than a step on one sentence. So a worker looks for work for as long
// as Python takes between two calls, and only then sleeps.
constexpr microseconds kWorkerSpin{1000};
// A task that is later than this has probably lost its core. If the caller sleeps, it can have
// that.
constexpr microseconds kCallerSpin{200};

enum State { kIdle, kReserved, kOffered, kRunning, kDone };

class alignas(64) Worker {
 public:
  // Returns false if another caller has it.
  bool offer(Body body, int64_t index, void* context) {
    if (!advance(kIdle, kReserved)) return false;
    body_ = body, index_ = index, context_ = context;
    announce(kOffered);
    return true;
  }

  // Returns once the offered share has been done, by the worker or else by the calling thread.
  void finish() {
    if (advance(kOffered, kReserved)) {
      body_(index_, index_ + 1, context_);
    } else {
      wait_for(kDone, kCallerSpin);
    }
    state_.store(kIdle, std::memory_order_release);
  }

  [[noreturn]] void serve() {
    for (;;) {
      wait_for(kOffered, kWorkerSpin);
      if (!advance(kOffered, kRunning)) continue;
      body_(index_, index_ + 1, context_);
      announce(kDone);
    }
  }

 private:
  bool advance(State from, State to) { return state_.compare_exchange_strong(from, to); }

  void announce(State state) {
    state_ = state;
    if (!sleepers_) return;
    // A sleeper holds the lock from its last look at the state until it sleeps.
    mutex_.lock(), mutex_.unlock();
    changed_.notify_all();
  }

  bool spin_for(State wanted, microseconds time) const {
    for (int looks = 0; looks < 256; ++looks) {
      if (state_.load(std::memory_order_acquire) == wanted) return true;
#ifdef BITLEAN_X86
      __builtin_ia32_pause();
#endif
    }
    for (const auto end = Clock::now() + time; Clock::now() < end;) {
      if (state_.load(std::memory_order_acquire) == wanted) return true;
      std::this_thread::yield();  // the awaited thread may need this core
    }
    return false;
  }

  void wait_for(State wanted, microseconds spin) {
    // It spins again after each waking: the offer that woke it is often gone, but the next is near.
    while (!spin_for(wanted, spin)) {
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleepers_;
      if (state_ != wanted) changed_.wait(lock);
      --sleepers_;
    }
  }

  std::atomic<State> state_{kIdle};
  std::atomic<int> sleepers_{0};
  Body body_ = nullptr;
  int64_t index_ = 0;
  void* context_ = nullptr;
  std::mutex mutex_;
  std::condition_variable changed_;
};

class Pool {
 public:
  // Starts workers until there are that many, or the system has no more. Returns their number.
  int grow_to(int wanted) {
    if (size_ >= wanted) return size_;
    const std::lock_guard<std::mutex> lock(mutex_);
    try {
      for (; size_ < wanted; ++size_) std::thread(&Worker::serve, workers + size_).detach();
    } catch (const std::exception&) {  // the callers do the work themselves
    }
    return size_;
  }

  Worker workers[kMostWorkers];

 private:
  std::atomic<int> size_{0};
  std::mutex mutex_;
};

// It is never freed, since its workers last as long as the process.
Pool* new_pool();
Pool* pool = new_pool();

Pool* new_pool() {
#ifndef _WIN32
  // A forked child has none of its parent's threads, and may have a lock that one of them held.
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
#endif
  return new Pool;
}

}  // namespace
}  // namespace bitlean

int32_t bitlean_pool_parallel_for(int64_t begin, int64_t end, int64_t, bitlean::Body body,
                                  void* context) {
  using namespace bitlean;
  if (begin >= end) return 0;
  const int size = pool->grow_to(end - begin > kMostWorkers ? kMostWorkers : end - begin - 1);
  Worker* helpers[kMostWorkers];
  int count = 0;
  int64_t last = end - 1;
  for (int i = 0; i < size && begin + count < last; ++i) {
    if (pool->workers[i].offer(body, begin + count + 1, context))
      helpers[count++] = pool->workers + i;
  }
  body(begin, begin + 1, context);
  for (int64_t index = begin + count + 1; index <= last; ++index) body(index, index + 1, context);
  for (int i = 0; i < count; ++i) helpers[i]->finish();
  return 0;
}
