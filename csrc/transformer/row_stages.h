// The two stages of a block in which each token goes its own way: before its tokens are mixed, and
// after that. backends/reference/sublayers.py is the specification.
#pragma once

#include "transformer/adapted.h"
#include "transformer/experts.h"
#include "transformer/recurrence.h"

namespace bitlean::BITLEAN_ISA {

// Calls body(linear) for each that has rows, but not for those of single experts.
template <class Body>
void for_each_linear(const BitleanBlock& block, const Body& body) {
  for (const BitleanSublayer* sublayer = block.sublayers; sublayer < block.sublayers + block.count;
       ++sublayer) {
    for (const BitleanLinear& linear : sublayer->first)
      if (linear.weight.rows) body(linear);
    for (const BitleanLinear& linear : sublayer->experts.routers)
      if (linear.weight.rows) body(linear);
    if (sublayer->last.weight.rows) body(sublayer->last);
  }
}

// What a block's first sublayer gives its mixing for each token.
inline int64_t mixed_width(const BitleanSublayer& mixer) {
  return mixer.kind == BITLEAN_ATTENTION ? qkv_width(mixer.attention)
                                         : Recurrence::input_width(mixer);
}

// What some tokens have beside their states.
struct Tokens {
  const int32_t *positions, *rope_rows;
  const float* const* ropes;
  const float* layer_inputs;  // this block's, if the model has any
  int64_t layer_input_stride;
  const BitleanAdapted* const* adapters;  // if the batch has any

  Tokens from(int64_t row) const {
    return {positions + row, rope_rows + row, ropes,
            layer_inputs ? layer_inputs + row * layer_input_stride : nullptr, layer_input_stride,
            adapters ? adapters + row : nullptr};
  }
};

// Takes up to `capacity` rows at a time, on all of `runtime`'s threads.
class RowStages {
 public:
  RowStages(const BitleanRuntime& runtime, const BitleanModel& model, const BitleanBlock& block,
            int64_t capacity, const BitleanBatch& batch, Arena& arena)
      : runtime_(runtime),
        model_(model),
        block_(block),
        normalizer_{bool(model.is_rms), float(model.epsilon)},
        capacity_(capacity),
        width_(model.hidden),
        may_use_gemv_(batch.cache) {
    int64_t bytes = 0, inner = 0, widest = 0;
    bool any_has_branch = false;
    for (int64_t i = 0; i < block.count; ++i) {
      const BitleanSublayer& sublayer = block.sublayers[i];
      any_has_branch |= has_branch(sublayer);
      if (i) inner = greatest(inner, sublayer.last.weight.columns);
      if (sublayer.kind != BITLEAN_EXPERTS) continue;
      inner = greatest(inner, Experts::logit_width(sublayer.experts));
      Arena counter;
      Experts(runtime, sublayer, normalizer_, capacity, counter);
      bytes = greatest(bytes, counter.bytes_needed());
    }
    for_each_linear(block, [&](const BitleanLinear& linear) {
      Arena counter;
      Gemm(runtime, linear.weight, capacity, BITLEAN_FLOAT32, may_use_gemv_, counter);
      bytes = greatest(bytes, counter.bytes_needed());
      widest = greatest(widest, linear.weight.rows);
    });
    if (batch.adapters) layers_ = {runtime, normalizer_, capacity, width_, widest, arena};
    normalized_ = arena.take<float>(runtime.threads * kTileRows * width_);
    branch_ = arena.take<float>(any_has_branch ? capacity * width_ : 0);
    inner_ = arena.take<float>(capacity * inner);
    room_ = arena.take<char>(bytes);
  }

  // Both return a BitleanStatus.
  int32_t before_mixing(float* hidden, int64_t rows, const Tokens& tokens, float* mixed) {
    rows_ = rows, adapters_ = tokens.adapters;
    const BitleanSublayer& mixer = *block_.sublayers;
    const BitleanAttention& spec = mixer.attention;
    const int64_t width = mixed_width(mixer);
    project(mixer.first, mixer.norms.input, hidden, mixed, width);
    if (mixer.kind == BITLEAN_DELTA_NET) {
      require(for_each_row(runtime_, rows, [&](int64_t row, int64_t) {
        Recurrence::prepare_gates(mixer, mixed + row * width);
      }));
    }
    if (mixer.kind == BITLEAN_ATTENTION && (spec.rope >= 0 || spec.query_norm.gain)) {
      require(for_each_row(runtime_, rows, [&](int64_t row, int64_t) {
        prepare_heads(spec, normalizer_, spec.rope < 0 ? nullptr : tokens.ropes[spec.rope],
                      tokens.rope_rows[row], mixed + row * width);
      }));
    }
    return status_;
  }

  int32_t after_mixing(float* context, int64_t rows, const Tokens& tokens, float* hidden) {
    rows_ = rows, adapters_ = tokens.adapters;
    add_last(*block_.sublayers, context, hidden);
    for (int64_t i = 1; i < block_.count; ++i) {
      const BitleanSublayer& sublayer = block_.sublayers[i];
      if (sublayer.kind == BITLEAN_EXPERTS) {
        add_experts(sublayer, hidden);
        continue;
      }
      activate_inner(sublayer, hidden);
      if (sublayer.kind == BITLEAN_LAYER_INPUT) multiply_inner(tokens);
      add_last(sublayer, inner_, hidden);
    }
    const float scale = float(block_.scale);
    for (int64_t i = 0; scale != 1 && i < rows * width_; ++i) hidden[i] *= scale;
    return status_;
  }

 private:
  // Or else its last layer adds straight to the residual.
  static bool has_branch(const BitleanSublayer& sublayer) {
    return sublayer.norms.output.gain || sublayer.output_scale != 1 ||
           sublayer.kind == BITLEAN_EXPERTS;
  }

  void require(bool threads_worked) {
    if (!threads_worked) status_ = BITLEAN_THREADS_FAILED;
  }

  // It has its input, and lasts until the next is made.
  Gemm gemm_of(const BitleanLinear& linear, float* input, const BitleanNorm& norm = {}) {
    Arena arena(room_);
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

  // `gemm` was made of this input and norm.
  void multiply(const Gemm& gemm, const BitleanLinear& linear, float* input,
                const BitleanNorm& norm, const Epilogue& epilogue) {
    require(layers_.run(gemm, linear, {input, rows_, norm, adapters_}, epilogue));
  }

  // The outputs of these layers, side by side.
  template <int kCount>
  void project(const BitleanLinear (&linears)[kCount], const BitleanNorm& norm, float* hidden,
               float* output, int64_t stride) {
    Gemm gemm = gemm_of(linears[0], hidden, norm);
    for (int i = 0; i < kCount && linears[i].weight.rows; output += linears[i++].weight.rows) {
      if (i && !Gemm::take_the_same_input(linears[i].weight, linears[i - 1].weight))
        gemm = gemm_of(linears[i], hidden, norm);
      multiply(
          gemm, linears[i], hidden, norm,
          {BITLEAN_FLOAT32, linears[i].bias, output, BITLEAN_IDENTITY, Combine::kReplace, stride});
    }
  }

  // The first half of an MLP.
  void activate_inner(const BitleanSublayer& sublayer, float* hidden) {
    const BitleanLinear &activated = sublayer.first[0], &up = sublayer.first[1];
    Gemm gemm = gemm_of(activated, hidden, sublayer.norms.input);
    multiply(gemm, activated, hidden, sublayer.norms.input,
             {BITLEAN_FLOAT32, activated.bias, inner_, sublayer.activation});
    if (!up.weight.rows) return;
    if (!Gemm::take_the_same_input(activated.weight, up.weight))
      gemm = gemm_of(up, hidden, sublayer.norms.input);
    multiply(gemm, up, hidden, sublayer.norms.input,
             {BITLEAN_FLOAT32, up.bias, inner_, BITLEAN_IDENTITY, Combine::kMultiply});
  }

  void multiply_inner(const Tokens& tokens) {
    const int64_t size = model_.layer_inputs.size;
    for (int64_t row = 0; row < rows_; ++row) {
      const float* __restrict factors = tokens.from(row).layer_inputs;
      for (int64_t i = 0; i < size; ++i) inner_[row * size + i] *= factors[i];
    }
  }

  void add_experts(const BitleanSublayer& sublayer, float* hidden) {
    const BitleanExperts& spec = sublayer.experts;
    if (const BitleanLinear& down = sublayer.last; down.weight.rows) {
      activate_inner(sublayer, hidden);
      multiply(gemm_of(down, inner_), down, inner_, {}, {BITLEAN_FLOAT32, down.bias, branch_});
    }
    project(spec.routers, spec.router_input.gain ? spec.router_input : sublayer.norms.input, hidden,
            inner_, Experts::logit_width(spec));
    Arena arena(room_);
    require(Experts(runtime_, sublayer, normalizer_, capacity_, arena)
                .run(hidden, rows_, inner_, branch_));
    add_branch(sublayer, hidden);
  }

  // Each rank has a part of the sublayer's output; the first adds the bias and the residual.
  void add_last(const BitleanSublayer& sublayer, float* input, float* hidden) {
    const BitleanLinear& linear = sublayer.last;
    const bool is_first = model_.rank == 0, is_direct = !has_branch(sublayer);
    float* output = is_direct ? hidden : branch_;
    multiply(gemm_of(linear, input), linear, input, {},
             {BITLEAN_FLOAT32, is_first ? linear.bias : nullptr, output, BITLEAN_IDENTITY,
              is_first && is_direct ? Combine::kAdd : Combine::kReplace});
    if (model_.sum_over_ranks && !status_ && model_.sum_over_ranks(output, rows_ * width_))
      status_ = BITLEAN_SUM_FAILED;
    if (!is_direct || sublayer.norms.sum.gain) add_branch(sublayer, hidden);
  }

  void add_branch(const BitleanSublayer& sublayer, float* hidden) {
    const BitleanNorms& norms = sublayer.norms;
    const float scale = float(sublayer.output_scale);
    require(for_each_tile(runtime_, rows_, [&](int64_t row, int64_t rows, int64_t) {
      float* __restrict sums = hidden + row * width_;
      if (has_branch(sublayer)) {
        float* branch = branch_ + row * width_;
        if (norms.output.gain) normalizer_.apply(norms.output, branch, rows, width_, branch);
        for (int64_t i = 0; i < rows * width_; ++i) sums[i] += branch[i] * scale;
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
  char* room_;  // of one GEMM at a time, or of the experts
  AdaptedLayers layers_;
  int64_t rows_ = 0;
  const BitleanAdapted* const* adapters_ = nullptr;  // of those rows
  int32_t status_ = BITLEAN_OK;
};

}  // namespace bitlean::BITLEAN_ISA
