// A training step's three GEMMs as the one of inference, input * panels^T. The panels are those of
// a weight, of its transpose, or for its gradient those of the transposed input.
#pragma once

#include "gemm/linear.h"
#include "quant/source.h"

namespace bitlean::BITLEAN_ISA {

// Rounds rows of floats into panels. Where sums are narrow, codes keep the bound of stored weights.
class PanelWriter {
 public:
  PanelWriter(const BitleanRuntime& runtime, const Source& source, bool is_transposed,
              const BitleanWeight& target, Arena& arena)
      : runtime_(runtime),
        source_(source),
        target_(target),
        is_transposed_(is_transposed),
        depth_(padded_columns(target)),
        height_(greatest(greatest(kPanel, 32), is_transposed ? source.alignment() : 1)) {
    floats_ = arena.take<float>(runtime.threads * floats_per_worker());
    codes_ = arena.take<int8_t>(runtime.threads * kPanel * depth_);
    factors_ = arena.take<float>(depth_);
    if (!arena.only_counts()) fill_factors(target, factors_);
  }

  // `factors` and `absmaxes` are as Source has them. Returns false if the threads fail.
  bool run(const float* factors, float* absmaxes) const {
    return for_each_index(
        runtime_, ceil_div(target_.rows, height_), [&](int64_t task, int64_t worker) {
          const int64_t top = task * height_, rows = least(height_, target_.rows - top);
          float *rotated = floats_ + worker * floats_per_worker(), *room = rotated + depth_;
          int8_t* codes = codes_ + worker * kPanel * depth_;
          if (is_transposed_)
            source_.read_transposed(top, rows, factors, room, {absmaxes, nullptr});
          for (int64_t first = 0; first < rows; first += kPanel) {
            const int64_t count = least(kPanel, rows - first);
            for (int64_t r = 0; r < count; ++r) {
              const float* values = is_transposed_
                                        ? room + (first + r) * depth_
                                        : source_.read(top + first + r, 0, target_.columns, room);
              round_row(values, top + first + r, rotated, codes + r * depth_);
            }
            BitleanWeight rounded = target_;
            rounded.kind = BITLEAN_INT8, rounded.rows = count, rounded.codes = codes;
            // A vector of quads may reach past the depth, and so past this panel.
            alignas(64) float tail[kLanes * kPanel];
            auto* panel =
                static_cast<char*>(const_cast<void*>(target_.codes)) + (top + first) * depth_;
            const int64_t whole = depth_ / (4 * kLanes) * (4 * kLanes);
            pack_int8_panel(rounded, 0, 0, whole, reinterpret_cast<float*>(panel));
            if (4 * kLanes > kGroup && whole < depth_)
              memcpy(panel + whole * kPanel, pack_int8_panel(rounded, 0, whole, kGroup, tail),
                     kGroup * kPanel);
          }
        });
  }

 private:
  int64_t floats_per_worker() const { return (1 + (is_transposed_ ? height_ : 1)) * depth_; }

  void round_row(const float* values, int64_t row, float* rotated, int8_t* codes) const {
    for (int64_t i = 0; i < target_.outlier_count; ++i) {
      const_cast<float*>(target_.outlier_values)[i * target_.rows + row] =
          values[target_.outlier_columns[i]];
    }
    const float absmax = rotate_row(values, factors_, depth_, target_.rotation, rotated);
    Grid grid = full_grid(absmax);
    if constexpr (kNarrowSums) grid = choose_grid<false>(rotated, depth_, absmax, kEvenRunNorm);
    const_cast<float*>(target_.scales)[row] = grid.scale * normalizer_of(target_.rotation);
    if (!grid.levels) return void(memset(codes, 0, depth_));
    const Floats factor = splat(grid.inverse_absmax * grid.levels);
    for (int64_t first = 0, depth = depth_; first < depth; first += kGroup) {
      Ints group[kGroupVectors];
      BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) group[i] =
          round_to_signed(load(rotated + first + i * kLanes) * factor);
      store_group(codes + first, group);
    }
  }

  const BitleanRuntime& runtime_;
  const Source& source_;
  const BitleanWeight& target_;
  bool is_transposed_;
  int64_t depth_, height_;
  float *floats_, *factors_;
  int8_t* codes_;
};

inline int32_t pack_panels(const BitleanRuntime& runtime, const BitleanPacking& job) {
  const Source source(job.parts, job.count);
  if (!source.is_readable()) return BITLEAN_UNKNOWN_FORMAT;
  return with_arena([&](Arena& arena) {
    const PanelWriter writer(runtime, source, job.is_transposed, job.target, arena);
    return arena.only_counts() || writer.run(nullptr, job.absmaxes);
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
    const PanelWriter writer(runtime, inputs, true, panels, arena);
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
                 grads.read_transposed(first, count, of_grads, rows, {nullptr, job.bias});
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
