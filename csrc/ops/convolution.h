// A short causal convolution of each channel, over one sequence, forward and backward.
#pragma once

#include "ops/activations.h"

namespace bitlean::BITLEAN_ISA {

// Works on up to kBlock channels. Rows that it is given start at the first of all channels.
class Convolution {
 public:
  Convolution(const BitleanConvolution& spec, int64_t first)
      : spec_(spec),
        first_(first),
        count_(least(kBlock, spec.channels - first)),
        padded_(round_up(count_, kGroup)) {
    for (int64_t tap = 0; tap < spec.tap_count; ++tap)
      read(spec.taps + tap * spec.channels, taps_[tap]);
    if (spec.bias) read(spec.bias, bias_);
  }

  // `history` has the last inputs before these, and gets those after. Without it they are zeros.
  void forward(const float* input, int64_t stride, int64_t rows, float* history, float* output) {
    start(history);
    for (int64_t row = 0; row < rows; ++row, input += stride, output += spec_.channels) {
      alignas(64) float sums[kBlock];
      for (int part = 0; part < (spec_.is_gated ? 3 : 1); ++part) {
        for (int i = 0; i < count_; i += 16)
          prefetch(input, 4 * stride + part * spec_.channels + first_ + i);
      }
      take(input, sums);
      activate(sums, padded_, spec_.activation);
      float* __restrict to = output + first_;
      if (spec_.is_gated) {
        const float* gate = input + spec_.channels + first_;
        for (int64_t i = 0; i < count_; ++i) to[i] = sums[i] * gate[i];
      } else {
        memcpy(to, sums, count_ * sizeof(float));
      }
    }
    for (int64_t i = 1; history && i < spec_.tap_count; ++i)
      memcpy(history + (i - 1) * spec_.channels + first_, met_by(i), count_ * sizeof(float));
  }

  // `of_input` is laid out as `input`. The gradients of the taps and of the bias are added to.
  void backward(const float* input, int64_t stride, int64_t rows, const float* grad,
                float* of_input, float* of_taps, float* of_bias) {
    const int64_t channels = spec_.channels;
    start(nullptr);
    // First the gradient of each sum takes the place of its input's.
    for (int64_t row = 0; row < rows; ++row) {
      alignas(64) float sums[kBlock], slopes[kBlock];
      take(input + row * stride, sums);
      float* __restrict of_sums = of_input + row * stride + first_;
      memcpy(of_sums, grad + row * channels + first_, count_ * sizeof(float));
      if (spec_.activation != BITLEAN_IDENTITY)
        activate_with_slopes(sums, padded_, spec_.activation, slopes);
      if (spec_.is_gated) {
        const float* gate = input + row * stride + channels + first_;
        for (int64_t i = 0; i < count_; ++i) of_sums[channels + i] = of_sums[i] * sums[i];
        multiply(of_sums, gate);
      }
      if (spec_.activation != BITLEAN_IDENTITY) multiply(of_sums, slopes);
      for (int64_t tap = 0; tap < spec_.tap_count; ++tap)
        add_product(of_taps + tap * channels + first_, of_sums, met_by(tap));
      for (int64_t i = 0; i < count_; ++i) of_bias[first_ + i] += of_sums[i];
    }
    // An input's gradient comes from its own row and later ones, so it can replace the first.
    for (int64_t row = 0; row < rows; ++row) {
      alignas(64) float sums[kBlock] = {};
      float* to = of_input + row * stride + first_;
      for (int64_t later = 0; later < least(spec_.tap_count, rows - row); ++later)
        add_product(sums, to + later * stride, taps_[spec_.tap_count - 1 - later]);
      memcpy(to, sums, count_ * sizeof(float));
      if (!spec_.is_gated) continue;
      memcpy(to + 2 * channels, sums, count_ * sizeof(float));
      multiply(to, input + row * stride + 2 * channels + first_);
      multiply(to + 2 * channels, input + row * stride + first_);
    }
  }

 private:
  static constexpr int kRing = BITLEAN_MAX_TAPS;

  void read(const float* row, float* to) const {
    read_floats(row, BITLEAN_FLOAT32, first_, count_, to);
  }
  void multiply(float* __restrict values, const float* __restrict factors) const {
    for (int64_t i = 0; i < count_; ++i) values[i] *= factors[i];
  }
  void add_product(float* __restrict sums, const float* a, const float* b) const {
    for (int64_t i = 0; i < count_; ++i) sums[i] += a[i] * b[i];
  }

  // The input that a tap has met for the latest token.
  float* met_by(int64_t tap) { return ring_[(taken_ + tap) % kRing]; }

  void start(const float* history) {
    for (int64_t i = 1; i < spec_.tap_count; ++i) {
      if (history) {
        read(history + (i - 1) * spec_.channels, met_by(i));
      } else {
        memset(met_by(i), 0, sizeof ring_[0]);
      }
    }
  }

  // Moves on by a token.
  BITLEAN_INLINE void take(const float* input, float* sums) {
    ++taken_;
    float* latest = met_by(spec_.tap_count - 1);
    read(input, latest);
    if (spec_.is_gated) multiply(latest, input + 2 * spec_.channels + first_);
    for (int64_t i = 0; i < padded_; i += kLanes) {
      Floats sum = load(bias_ + i);
      for (int64_t tap = 0; tap < spec_.tap_count; ++tap)
        sum = multiply_add(load(taps_[tap] + i), load(met_by(tap) + i), sum);
      store(sums + i, sum);
    }
  }

  const BitleanConvolution& spec_;
  const int64_t first_, count_, padded_;
  uint64_t taken_ = 0;
  alignas(64) float taps_[BITLEAN_MAX_TAPS][kBlock], ring_[kRing][kBlock], bias_[kBlock] = {};
};

}  // namespace bitlean::BITLEAN_ISA
