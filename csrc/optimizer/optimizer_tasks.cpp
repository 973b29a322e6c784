// Cuts optimizer jobs into tasks and runs them. The cuts do not depend on the number of threads,
// and partial sums are added in order, so neither does any result.
#include <algorithm>
#include <new>
#include <vector>

#include "dispatch.h"
#include "parallel.h"

namespace bitlean {
namespace {

// Long enough for the prefetchers to get going, short enough to share one matrix among threads.
constexpr int64_t kBlocksPerTask = 256;

struct ThreadsFailed {};

class Schedule {
 public:
  Schedule(const BitleanRuntime& runtime, const BitleanJob* jobs, int64_t count)
      : runtime_(runtime),
        kernels_(optimizer_kernels_for(runtime.isa)),
        jobs_(jobs),
        tallies_(count) {
    for (const BitleanJob* job = jobs; job != jobs + count; ++job) {
      const int64_t blocks = job->rows * ((job->row_length + kBlockSize - 1) / kBlockSize);
      for (int64_t first = 0; first < blocks; first += kBlocksPerTask) {
        tasks_.push_back({job, first, std::min(first + kBlocksPerTask, blocks)});
      }
    }
  }

  template <class Predicate>
  const std::vector<Tally>& measure(Predicate wanted) {
    std::vector<Task> tasks;
    for (const Task& task : tasks_) {
      if (wanted(*task.job)) tasks.push_back(task);
    }
    std::vector<Tally> partial(tasks.size());
    run(tasks.size(), [&](int64_t i, int64_t) { kernels_.measure(tasks[i], partial[i]); });
    for (size_t i = 0; i < tasks.size(); ++i) kernels_.merge(tally_of(tasks[i]), partial[i]);
    return tallies_;
  }

  void step() {
    auto is_tensorwise = [](const BitleanJob& job) { return job.storage == BITLEAN_TENSORWISE; };
    measure(is_tensorwise);
    run(tasks_.size(), [&](int64_t i, int64_t) { kernels_.step(tasks_[i], tally_of(tasks_[i])); });
    for (size_t i = 0; i < tallies_.size(); ++i) {
      if (is_tensorwise(jobs_[i])) kernels_.store_tensor_grids(jobs_[i], tallies_[i]);
    }
  }

 private:
  Tally& tally_of(const Task& task) { return tallies_[task.job - jobs_]; }

  template <class Body>
  void run(int64_t count, const Body& body) {
    if (!for_each_index(runtime_, count, body)) throw ThreadsFailed{};
  }

  const BitleanRuntime& runtime_;
  const OptimizerKernels& kernels_;
  const BitleanJob* jobs_;
  std::vector<Tally> tallies_;
  std::vector<Task> tasks_;
};

// No exception may cross the C ABI.
template <class Body>
int32_t status_of(const Body& body) {
  try {
    body();
    return BITLEAN_OK;
  } catch (const std::bad_alloc&) {
    return BITLEAN_OUT_OF_MEMORY;
  } catch (const ThreadsFailed&) {
    return BITLEAN_THREADS_FAILED;
  }
}

}  // namespace
}  // namespace bitlean

int32_t bitlean_optimizer_step(const BitleanRuntime* runtime, const BitleanJob* jobs,
                               int64_t count) {
  return bitlean::status_of([&] { bitlean::Schedule(*runtime, jobs, count).step(); });
}

int32_t bitlean_optimizer_measure(const BitleanRuntime* runtime, const BitleanJob* jobs,
                                  int64_t count, BitleanSquaredNorms* results) {
  return bitlean::status_of([&] {
    bitlean::Schedule schedule(*runtime, jobs, count);
    const auto& tallies = schedule.measure([](const BitleanJob&) { return true; });
    for (int64_t i = 0; i < count; ++i) results[i] = tallies[i].norms;
  });
}
