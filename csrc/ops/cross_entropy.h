// The loss of each row of logits, and most of its gradient.
#pragma once

#include "ops/softmax.h"
#include "parallel.h"
#include "quant/kept.h"

namespace bitlean::BITLEAN_ISA {

inline int32_t cross_entropy(const BitleanRuntime& runtime, const BitleanCrossEntropy& job) {
  const int64_t padded = round_up(job.width, kBlock);
  float* rooms;
  return with_workspace(
      [&](Arena& arena) { rooms = arena.take<float>(runtime.threads * padded); },
      [&] {
        return for_each_index(runtime, job.rows, [&](int64_t row, int64_t worker) {
          float* __restrict logits = job.logits + row * job.width;
          float* __restrict scores = rooms + worker * padded;
          for (int64_t i = 0; i < job.width; ++i) scores[i] = logits[i] * kLog2E;
          hide(scores, job.width, padded);
          const float maximum = maximum_of(scores, job.width), own = scores[job.labels[row]];
          const float total = exponentiate(scores, job.width, maximum), share = 1 / total;
          job.losses[row] = __builtin_logf(total) + (maximum - own) / kLog2E;
          for (int64_t i = 0; i < job.width; ++i) logits[i] = scores[i] * share;
          logits[job.labels[row]] = 0;
        });
      });
}

}  // namespace bitlean::BITLEAN_ISA
