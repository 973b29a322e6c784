// Compiled once per instruction set. All kernel code lives in that set's namespace and uses no
// template of the standard library: the linker keeps one copy of each, which could be the AVX-512
// one, and would then run on every CPU.
#include "optimizer/step_task.h"

namespace bitlean::BITLEAN_ISA {
namespace {

struct RuleEntry {
  const char* name;
  void (*run_task)(const Task&, const Tally*, Tally*);
  void (*store_tensor_grids)(const BitleanJob&, const Tally&);
};

template <class Rule>
constexpr RuleEntry entry(const char* name) {
  return {name, run_task<Rule>, store_tensor_grids<Rule>};
}

constexpr RuleEntry kRules[] = {
    entry<Descent>("descent"),
    entry<Momentum<false>>("momentum"),
    entry<Momentum<true>>("nesterov"),
    entry<Lion>("lion"),
    entry<Adagrad>("adagrad"),
    entry<RmsProp<false, false>>("rmsprop"),
    entry<RmsProp<false, true, Signed<int8_t>>>("rmsprop_momentum"),
    entry<RmsProp<true, false, GradAverage>>("rmsprop_centered"),
    entry<RmsProp<true, true, GradAverage, Signed<int8_t>>>("rmsprop_centered_momentum"),
    entry<Adam>("adam"),
    entry<AmsGrad>("amsgrad"),
    entry<AdEMAMix>("ademamix"),
};

int32_t find_rule(const char* name) {
  for (const RuleEntry& rule : kRules) {
    if (strcmp(rule.name, name) == 0) return int32_t(&rule - kRules);
  }
  return -1;
}

const RuleEntry& rule_of(const BitleanJob& job) {
  static constexpr RuleEntry kNibbleAdam = entry<NibbleAdam>("adam");
  return job.storage == BITLEAN_NIBBLE_PAIRS ? kNibbleAdam : kRules[job.update->rule];
}

void step(const Task& task, const Tally& whole) {
  rule_of(*task.job).run_task(task, &whole, nullptr);
}

void measure(const Task& task, Tally& result) {
  Tally tally{};  // local: neighbouring results belong to other threads
  rule_of(*task.job).run_task(task, nullptr, &tally);
  result = tally;
}

void store_grids(const BitleanJob& job, const Tally& whole) {
  rule_of(job).store_tensor_grids(job, whole);
}

void merge(Tally& into, const Tally& other) {
  into.norms.param += other.norms.param;
  into.norms.direction += other.norms.direction;
  for (int s = 0; s < BITLEAN_MAX_SLOTS; ++s) {
    into.ranges[s] = merged(into.ranges[s], other.ranges[s]);
  }
}

}  // namespace

const OptimizerKernels optimizer_kernels = {find_rule, step, measure, store_grids, merge};

}  // namespace bitlean::BITLEAN_ISA
