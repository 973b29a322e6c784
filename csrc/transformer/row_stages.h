// The two stages of a block in which each token goes its own way: before attention, and after it.
// backends/reference/transformer.py is the specification.
#pragma once

#include "gemm/linear.h"
#include "transformer/attend.h"

namespace bitlean::BITLEAN_ISA {

struct Linears {
  const BitleanLinear* all[7];
};
inline Linears linears_of(const BitleanBlock& block) {
  return {
      {block.qkv, block.qkv + 1, block.qkv + 2, &block.out, &block.gate, &block.up, &block.down}};
}

// Takes up to `capacity` rows at a time, on all of `runtime`'s threads.
class RowStages {
 public:
  RowStages(const BitleanRuntime& runtime, const BitleanModel& model, const BitleanBlock& block,
            int64_t capacity, bool may_use_gemv, Arena& arena)
      : runtime_(runtime),
        model_(model),
        block_(block),
        normalizer_{bool(model.is_rms), float(model.epsilon)},
        capacity_(capacity),
        width_(model.hidden),
        may_use_gemv_(may_use_gemv) {
    const bool has_branch = block.attention_norms.output.gain || block.mlp_norms.output.gain;
    normalized_ = arena.take<float>(runtime.threads * kTileRows * width_);
    branch_ = arena.take<float>(has_branch * capacity * width_);
    inner_ = arena.take<float>(capacity * block.up.weight.rows);
    int64_t bytes = 0;
    for (const BitleanLinear* linear : linears_of(block).all) {
      if (!linear->weight.rows) continue;
      Arena counter;
      Gemm(runtime, linear->weight, capacity, BITLEAN_FLOAT32, may_use_gemv, counter);
      bytes = greatest(bytes, counter.bytes_needed());
    }
    gemm_room_ = arena.take<char>(bytes);
  }

  // Both return a BitleanStatus.
  int32_t before_attention(float* hidden, int64_t rows, const int32_t* positions,
                           const float* const* ropes, float* qkv) {
    rows_ = rows;
    const BitleanAttention& spec = block_.attention;
    Gemm gemm = gemm_of(block_.qkv[0], hidden, block_.attention_norms.input);
    for (int64_t i = 0, first = 0; first < qkv_width(spec); first += block_.qkv[i++].weight.rows) {
      const BitleanLinear& part = block_.qkv[i];
      if (i && !Gemm::take_the_same_input(part.weight, block_.qkv[i - 1].weight))
        gemm = gemm_of(part, hidden, block_.attention_norms.input);
      require(gemm.run(rows, part.weight,
                       {BITLEAN_FLOAT32, part.bias, qkv + first, BITLEAN_IDENTITY,
                        Combine::kReplace, qkv_width(spec)}));
    }
    if (spec.rope < 0 && !spec.query_norm.gain) return status_;
    require(for_each_row(runtime_, rows, [&](int64_t row, int64_t) {
      prepare_heads(spec, normalizer_, spec.rope < 0 ? nullptr : ropes[spec.rope], positions[row],
                    qkv + row * qkv_width(spec));
    }));
    return status_;
  }

  int32_t after_attention(float* context, int64_t rows, float* hidden) {
    rows_ = rows;
    add_sublayer(block_.out, context, block_.attention_norms, hidden);
    const BitleanLinear& activated = block_.gate.weight.rows ? block_.gate : block_.up;
    Gemm gemm = gemm_of(activated, hidden, block_.mlp_norms.input);
    require(gemm.run(rows, activated.weight,
                     {BITLEAN_FLOAT32, activated.bias, inner_, block_.activation}));
    if (block_.gate.weight.rows) {
      if (!Gemm::take_the_same_input(activated.weight, block_.up.weight))
        gemm = gemm_of(block_.up, hidden, block_.mlp_norms.input);
      require(gemm.run(
          rows, block_.up.weight,
          {BITLEAN_FLOAT32, block_.up.bias, inner_, BITLEAN_IDENTITY, Combine::kMultiply}));
    }
    add_sublayer(block_.down, inner_, block_.mlp_norms, hidden);
    return status_;
  }

 private:
  void require(bool threads_worked) {
    if (!threads_worked) status_ = BITLEAN_THREADS_FAILED;
  }

  // It has its input, and lasts until the next is made.
  Gemm gemm_of(const BitleanLinear& linear, float* input, const BitleanNorm& norm = {}) {
    Arena arena(gemm_room_);
    const Gemm gemm(runtime_, linear.weight, capacity_, BITLEAN_FLOAT32, may_use_gemv_, arena);
    require(!norm.gain
                ? gemm.put_all(rows_, input)
                : for_each_tile(runtime_, rows_, [&](int64_t row, int64_t rows, int64_t worker) {
                    float* normalized = normalized_ + worker * kTileRows * width_;
                    normalizer_.apply(norm, input + row * width_, rows, width_, normalized);
                    gemm.put_rows(row, rows, normalized, worker);
                  }));
    return gemm;
  }

  // Each rank has a part of the sublayer's output; the first adds the bias and the residual.
  void add_sublayer(const BitleanLinear& linear, float* input, const BitleanNorms& norms,
                    float* hidden) {
    const bool is_first = model_.rank == 0, has_branch = norms.output.gain;
    float* output = has_branch ? branch_ : hidden;
    require(gemm_of(linear, input)
                .run(rows_, linear.weight,
                     {BITLEAN_FLOAT32, is_first ? linear.bias : nullptr, output, BITLEAN_IDENTITY,
                      is_first && !has_branch ? Combine::kAdd : Combine::kReplace}));
    if (model_.sum_over_ranks && !status_ && model_.sum_over_ranks(output, rows_ * width_))
      status_ = BITLEAN_SUM_FAILED;
    if (!has_branch && !norms.sum.gain) return;
    require(for_each_tile(runtime_, rows_, [&](int64_t row, int64_t rows, int64_t) {
      float* __restrict sums = hidden + row * width_;
      if (has_branch) {
        float* branch = branch_ + row * width_;
        normalizer_.apply(norms.output, branch, rows, width_, branch);
        for (int64_t i = 0; i < rows * width_; ++i) sums[i] += branch[i];
      }
      if (norms.sum.gain) normalizer_.apply(norms.sum, sums, rows, width_, sums);
    }));
  }

  const BitleanRuntime& runtime_;
  const BitleanModel& model_;
  const BitleanBlock& block_;
  const Normalizer normalizer_;
  const int64_t capacity_, width_;
  const bool may_use_gemv_;
  float *normalized_, *branch_, *inner_;
  char* gemm_room_;
  int64_t rows_ = 0;
  int32_t status_ = BITLEAN_OK;
};

}  // namespace bitlean::BITLEAN_ISA
