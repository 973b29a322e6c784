// Linear layers in a batch whose tokens have LoRA adapters of their own. The base is read once for
// all, and a token without an adapter gets the bits that it gets alone.
#pragma once

#include "gemm/linear.h"
#include "ops/norm.h"

namespace bitlean::BITLEAN_ISA {

// Some tokens on their way into a layer.
struct LayerInput {
  float* values;  // before the norm, if there is one
  int64_t rows;
  BitleanNorm norm;
  const BitleanAdapted* const* adapters;  // of each, if the batch has any
};

class AdaptedLayers {
 public:
  AdaptedLayers() = default;
  // For up to `capacity` rows, and layers of up to so many inputs and outputs.
  AdaptedLayers(const BitleanRuntime& runtime, Normalizer normalizer, int64_t capacity,
                int64_t inputs, int64_t outputs, Arena& arena)
      : runtime_(&runtime), normalizer_(normalizer), inputs_(inputs) {
    sums_ = arena.take<float>(capacity * stride_of(outputs));
    normalized_ = arena.take<float>(runtime.threads * kTileRows * inputs);
  }

  // `gemm` has the input already. Returns false if the threads fail.
  bool run(const Gemm& gemm, const BitleanLinear& linear, const LayerInput& input,
           const Epilogue& epilogue) const {
    const BitleanWeight& weight = linear.weight;
    if (!is_adapted(linear, input)) return gemm.run(input.rows, weight, epilogue);
    const int64_t stride = stride_of(weight.rows);
    auto finish = [&](int64_t top, int64_t rows, int64_t worker) {
      const float* values = input.values + top * weight.columns;
      if (input.norm.gain) {
        float* room = normalized_ + worker * kTileRows * inputs_;
        normalizer_.apply(input.norm, values, rows, weight.columns, room);
        values = room;
      }
      float* sums = sums_ + top * stride;
      for (int64_t r = 0; r < rows; ++r)
        memset(sums + r * stride + weight.rows, 0, (stride - weight.rows) * sizeof(float));
      for (int64_t first = 0, end = 1; first < rows; first = end++) {
        const BitleanAdapted* adapter = input.adapters[top + first];
        while (end < rows && input.adapters[top + end] == adapter) ++end;
        if (!adapter) continue;
        add(adapter[linear.slot], {values + first * weight.columns, weight.columns}, end - first,
            {sums + first * stride, false, int32_t(stride)});
      }
      (gemm.activates_coarsely() ? activate<true> : activate<false>)(
          sums, round_up(weight.rows, kGroup), epilogue.activation, rows, stride);
      for (int64_t r = 0; r < rows; ++r)
        epilogue.write(sums + r * stride, weight.rows, (top + r) * epilogue.stride_for(weight));
    };
    return gemm.run(input.rows, weight,
                    {BITLEAN_FLOAT32, epilogue.bias, sums_, BITLEAN_IDENTITY, Combine::kReplace,
                     stride}) &&
           for_each_tile(*runtime_, input.rows, finish);
  }

 private:
  // A part's last vector may reach past the outputs.
  static int64_t stride_of(int64_t outputs) { return round_up(outputs, kGroup) + kGroup; }

  static bool is_adapted(const BitleanLinear& linear, const LayerInput& input) {
    for (int64_t row = 0; input.adapters && row < input.rows; ++row)
      if (input.adapters[row] && input.adapters[row][linear.slot].parts->rank) return true;
    return false;
  }

  static void add(const BitleanAdapted& adapted, FloatRows input, int64_t rows, Sums sums) {
    alignas(64) float low[kTileRows * BITLEAN_MAX_RANK];
    Prefetcher none;
    for (const BitleanLowRank& part : adapted.parts) {
      if (!part.rank) return;
      const int64_t ranks = round_up(part.rank, kGroup);
      float_gemm(input, rows, {part.down, ranks}, input.stride, part.rank,
                 {low, true, int32_t(ranks)}, none);
      float_gemm({low, ranks}, rows, {part.up, round_up(part.outputs, kGroup)}, part.rank,
                 part.outputs, {sums.data + part.first_output, false, sums.stride}, none);
    }
  }

  const BitleanRuntime* runtime_ = nullptr;
  Normalizer normalizer_{};
  int64_t inputs_ = 0;
  float *sums_ = nullptr, *normalized_ = nullptr;
};

}  // namespace bitlean::BITLEAN_ISA
