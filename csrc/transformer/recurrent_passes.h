// The short convolution and the delta rule in training, forward and backward.
#pragma once

#include "ops/convolution.h"
#include "ops/delta_rule_backward.h"
#include "transformer/attend.h"

namespace bitlean::BITLEAN_ISA {

constexpr int64_t input_width(const BitleanConvolution& spec) {
  return spec.channels * (spec.is_gated ? 3 : 1);
}

// Calls body(convolution, first row, rows) for each sequence. One task has all sequences of its
// channels, so that sums over them do not depend on the threads.
template <class Body>
int32_t convolution_pass(const BitleanRuntime& runtime, const BitleanConvolutionPass& job,
                         const Body& body) {
  auto task = [&](int64_t index, int64_t) {
    Convolution convolution(job.convolution, index * kBlock);
    for (int64_t i = 0; i < job.count; ++i)
      body(convolution, job.starts[i], job.starts[i + 1] - job.starts[i]);
  };
  const int64_t tasks = ceil_div(job.convolution.channels, kBlock);
  return for_each_index(runtime, tasks, task) ? BITLEAN_OK : BITLEAN_THREADS_FAILED;
}

inline int32_t convolution_forward(const BitleanRuntime& runtime,
                                   const BitleanConvolutionPass& job) {
  const int64_t stride = input_width(job.convolution), channels = job.convolution.channels;
  return convolution_pass(runtime, job, [&](Convolution& convolution, int64_t top, int64_t rows) {
    convolution.forward(job.input + top * stride, stride, rows, nullptr,
                        job.output + top * channels);
  });
}

// The gradients of the taps and of the bias are added to.
inline int32_t convolution_backward(const BitleanRuntime& runtime,
                                    const BitleanConvolutionPass& job) {
  const int64_t stride = input_width(job.convolution), channels = job.convolution.channels;
  return convolution_pass(runtime, job, [&](Convolution& convolution, int64_t top, int64_t rows) {
    convolution.backward(job.input + top * stride, stride, rows, job.output + top * channels,
                         job.of_input + top * stride, job.of_taps, job.of_bias);
  });
}

// Calls body(rows, first row, key head, arena) for each sequence and key head, with `bytes` of
// room.
template <class Body>
int32_t delta_pass(const BitleanRuntime& runtime, const BitleanDeltaPass& job, int64_t bytes,
                   const Body& body) {
  const DeltaHeads heads{job.rule};
  char* rooms;
  auto task = [&](int64_t index, int64_t worker) {
    const int64_t* start = job.starts + index / job.rule.key_heads;
    const int64_t gates = 2 * job.rule.value_heads, place = *start * heads.value_width();
    const DeltaRows rows{job.input + *start * heads.input_width(),
                         job.gates + *start * gates,
                         gates,
                         start[1] - *start,
                         job.output + place,
                         job.errors ? job.errors + place : nullptr};
    Arena arena(rooms + worker * bytes);
    body(rows, *start, index % job.rule.key_heads, arena);
  };
  return with_workspace(
      [&](Arena& arena) { rooms = arena.take<char>(runtime.threads * bytes); },
      [&] { return for_each_index(runtime, job.count * job.rule.key_heads, task); });
}

inline int32_t delta_forward(const BitleanRuntime& runtime, const BitleanDeltaPass& job) {
  const DeltaHeads heads{job.rule};
  const int64_t size = heads.group() * heads.state_size();
  Arena counter;
  DeltaRule(job.rule, counter), counter.take<float>(size);
  auto body = [&](const DeltaRows& rows, int64_t, int64_t key_head, Arena& arena) {
    float* states = arena.take<float>(size);
    memset(states, 0, size * sizeof(float));
    DeltaRule(job.rule, arena).run(rows, key_head, states);
  };
  return delta_pass(runtime, job, counter.bytes_needed(), body);
}

inline int32_t delta_backward(const BitleanRuntime& runtime, const BitleanDeltaPass& job) {
  const int64_t longest = longest_of({job.starts, job.count});
  Arena counter;
  DeltaRuleBackward(job.rule, longest, counter);
  auto body = [&](const DeltaRows& rows, int64_t top, int64_t key_head, Arena& arena) {
    DeltaRuleBackward(job.rule, longest, arena)
        .run(rows, key_head, job.of_input + top * DeltaHeads{job.rule}.input_width(),
             job.of_gates + top * rows.gate_stride);
  };
  return delta_pass(runtime, job, counter.bytes_needed(), body);
}

}  // namespace bitlean::BITLEAN_ISA
