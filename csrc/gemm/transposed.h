// A training step's three GEMMs as the one of inference, input * panels^T. The panels are those of
// a weight, of its transpose, or for its gradient those of the transposed input.
#pragma once

#include "gemm/linear.h"
#include "gemm/panel_writers.h"

namespace bitlean::BITLEAN_ISA {

inline int32_t pack_panels(const BitleanRuntime& runtime, const BitleanPacking& job) {
  const Source source(job.parts, job.count);
  if (!source.is_readable()) return BITLEAN_UNKNOWN_FORMAT;
  return with_arena([&](Arena& arena) {
    if (job.is_transposed) {
      const TransposedPanelWriter writer(runtime, source, job.target, arena);
      return arena.only_counts() || writer.run(nullptr, job.absmaxes);
    }
    const PanelWriter writer(runtime, source, job.target, arena);
    return arena.only_counts() || writer.run();
  });
}

inline int32_t packed_gemm(const BitleanRuntime& runtime, const BitleanGemm& job) {
  return linear_with(runtime, job.linear.weight, job.input,
                     {BITLEAN_FLOAT32, job.linear.bias, job.output, BITLEAN_IDENTITY,
                      job.adds ? Combine::kAdd : Combine::kReplace});
}

// The rotation mixes tokens, so one with a huge input and a tiny gradient would spread its input's
// rounding error over those whose gradients count. Factors make both alike in size.
inline void balance(const BitleanWeightGradient& job, int64_t row, float& of_grad,
                    float& of_input) {
  auto size_of = [](const float* values, int64_t count) {
    const int64_t whole = count / kLanes * kLanes;
    float absmax = absmax_of(values, whole);
    for (int64_t i = whole; i < count; ++i)
      absmax = absmax < __builtin_fabsf(values[i]) ? __builtin_fabsf(values[i]) : absmax;
    return __builtin_sqrtf(absmax);
  };
  const float grad = size_of(job.grad + row * job.outputs, job.outputs),
              input = size_of(job.input + row * job.inputs, job.inputs);
  const bool counts = !(grad < 0x1p-60f || input < 0x1p-60f);
  of_grad = counts ? input / grad : 0, of_input = counts ? grad / input : 0;
}

inline int32_t gradient_of_weight(const BitleanRuntime& runtime, const BitleanWeightGradient& job) {
  constexpr int64_t kColumns = 96;  // of the gradient at a time: whole tiles, and whole groups
  const int64_t depth = round_up(job.rows, kGroup);
  const BitleanWeight input = as_weight(job.input, BITLEAN_FLOAT32, job.rows, job.inputs),
                      grad = as_weight(job.grad, BITLEAN_FLOAT32, job.rows, job.outputs);
  const Source inputs(&input, 1), grads(&grad, 1);
  BitleanWeight panels = as_weight(nullptr, 0, job.inputs, depth);
  panels.kind = BITLEAN_INT8_PANELS, panels.rotation = rotation_for(depth), panels.has_signs = 1,
  panels.run_norm = kEvenRunNorm;
  const BitleanRuntime alone{runtime.parallel_for, 1, runtime.isa};
  Arena counter;
  Gemm(alone, panels, kColumns, BITLEAN_FLOAT32, false, counter);

  return with_arena([&](Arena& arena) {
    panels.codes = arena.take<char>(round_up(job.inputs, kPanel) * depth),
    panels.scales = arena.take<float>(job.inputs);
    float *of_grads = arena.take<float>(depth), *of_inputs = arena.take<float>(depth);
    float* transposed = arena.take<float>(runtime.threads * kColumns * depth);
    char* rooms = arena.take<char>(runtime.threads * counter.bytes_needed());
    const TransposedPanelWriter writer(runtime, inputs, panels, arena);
    if (arena.only_counts()) return true;
    return for_each_row(
               runtime, job.rows,
               [&](int64_t row, int64_t) { balance(job, row, of_grads[row], of_inputs[row]); }) &&
           writer.run(of_inputs, nullptr) &&
           for_each_index(
               runtime, ceil_div(job.outputs, kColumns), [&](int64_t task, int64_t worker) {
                 const int64_t first = task * kColumns,
                               count = least(kColumns, job.outputs - first);
                 float* rows = transposed + worker * kColumns * depth;
                 grads.read_transposed(first, count, of_grads, rows, job.bias);
                 Arena room(rooms + worker * counter.bytes_needed());
                 const Gemm gemm(alone, panels, kColumns, BITLEAN_FLOAT32, false, room);
                 gemm.put_all(count, rows);
                 gemm.run(count, panels,
                          {BITLEAN_FLOAT32, nullptr, job.weight + first * job.inputs,
                           BITLEAN_IDENTITY, job.adds ? Combine::kAdd : Combine::kReplace});
               });
  });
}

}  // namespace bitlean::BITLEAN_ISA
