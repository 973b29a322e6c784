// The sublayers that mix tokens through a state: a short convolution, and Gated DeltaNet.
// A sequence's state has the convolution's last inputs, and then that of each value head.
#pragma once

#include "ops/cache.h"
#include "ops/convolution.h"
#include "ops/delta_rule.h"
#include "transformer/attend.h"

namespace bitlean::BITLEAN_ISA {

class Recurrence {
 public:
  // What the sublayer's first layers give for a token.
  static int64_t input_width(const BitleanSublayer& spec) {
    if (spec.kind == BITLEAN_CONVOLUTION) return 3 * spec.convolution.channels;
    return gates_offset(spec) + 2 * spec.delta_net.rule.value_heads;
  }

  // Turns the end of such a row into the gates of the delta rule.
  static void prepare_gates(const BitleanSublayer& spec, float* row) {
    const BitleanDeltaNet& net = spec.delta_net;
    float *rates = row + gates_offset(spec), *logs = rates + net.rule.value_heads;
    for (int64_t i = 0; i < net.rule.value_heads; ++i) {
      const float step = logs[i] + net.step_bias[i];
      rates[i] = sigmoid(rates[i]);
      logs[i] = net.decay_rates[i] * (step > 20 ? step : __builtin_log1pf(__builtin_expf(step)));
    }
  }

  Recurrence(const BitleanRuntime& runtime, const BitleanSublayer& spec, float epsilon,
             int64_t capacity, Arena& arena)
      : runtime_(runtime), spec_(spec), normalizer_{true, epsilon} {
    if (spec.kind != BITLEAN_DELTA_NET) return;
    convolved_ = arena.take<float>(capacity * spec.convolution.channels);
    Arena counter;
    DeltaRule(spec.delta_net.rule, counter);
    rooms_ = arena.take<char>(runtime.threads * (bytes_ = counter.bytes_needed()));
  }

  // Returns false if the threads fail.
  bool run(const Sequences& sequences, const BlockCache& cache, const float* input,
           float* output) const {
    const BitleanConvolution& spec = spec_.convolution;
    const int64_t stride = input_width(spec_), blocks = ceil_div(spec.channels, kBlock);
    float* convolved = convolved_ ? convolved_ : output;
    auto convolve = [&](int64_t index, int64_t) {
      const int64_t sequence = index / blocks, top = sequences.start(sequence);
      Convolution(spec, index % blocks * kBlock)
          .forward(input + top * stride, stride, sequences.length(sequence), cache.state(sequence),
                   convolved + top * spec.channels);
    };
    if (!for_each_index(runtime_, sequences.count * blocks, convolve)) return false;
    if (spec_.kind == BITLEAN_CONVOLUTION) return true;

    const DeltaHeads heads{spec_.delta_net.rule};
    const int64_t history = round_up((spec.tap_count - 1) * spec.channels, kGroup);
    auto recur = [&](int64_t index, int64_t worker) {
      const int64_t sequence = index / heads.rule.key_heads,
                    key_head = index % heads.rule.key_heads;
      const int64_t top = sequences.start(sequence);
      const DeltaRows rows{
          convolved + top * spec.channels, input + top * stride + gates_offset(spec_), stride,
          sequences.length(sequence),      output + top * heads.value_width(),         nullptr};
      Arena arena(rooms_ + worker * bytes_);
      DeltaRule(heads.rule, arena)
          .run(rows, key_head,
               cache.state(sequence) + history + key_head * heads.group() * heads.state_size());
      const int64_t column = key_head * heads.group() * heads.rule.value_size;
      for (int64_t t = 0; t < rows.length; ++t) {
        finish(heads, input + (top + t) * stride + spec.channels + column,
               rows.output + t * heads.value_width() + column);
      }
    };
    return for_each_index(runtime_, sequences.count * heads.rule.key_heads, recur);
  }

 private:
  static int64_t gates_offset(const BitleanSublayer& spec) {
    return spec.convolution.channels + DeltaHeads{spec.delta_net.rule}.value_width();
  }

  // norm(values) * silu(gates), for the value heads of one key head.
  void finish(const DeltaHeads& heads, const float* gates, float* __restrict values) const {
    const int64_t size = heads.rule.value_size, width = heads.group() * size;
    normalizer_.apply(spec_.delta_net.norm, values, heads.group(), size, values);
    for (int64_t first = 0; first < width; first += kBlock) {
      alignas(64) float block[kBlock];
      const int64_t count = least(kBlock, width - first);
      read_floats(gates, BITLEAN_FLOAT32, first, count, block);
      activate(block, round_up(count, kGroup), BITLEAN_SILU);
      for (int64_t i = 0; i < count; ++i) values[first + i] *= block[i];
    }
  }

  const BitleanRuntime& runtime_;
  const BitleanSublayer& spec_;
  const Normalizer normalizer_;
  float* convolved_ = nullptr;
  char* rooms_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace bitlean::BITLEAN_ISA
