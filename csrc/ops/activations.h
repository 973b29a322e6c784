// Functions of floats, to about a float's precision.
#pragma once

#include "simd/rows.h"

namespace bitlean::BITLEAN_ISA {

// Several vectors that take each step together, since one alone would wait on its own results.
constexpr int kBundleVectors = kLanes > 8 ? 2 : 4, kBundle = kBundleVectors * kLanes;
using Bundle = Floats[kBundleVectors];

template <class Make>
BITLEAN_INLINE void assign(Bundle& bundle, const Make& make) {
  BITLEAN_UNROLL for (int i = 0; i < kBundleVectors; ++i) {
    auto vector = make(i).v;
    BITLEAN_KEEP_IN_REGISTER(vector);
    bundle[i].v = vector;
  }
}

BITLEAN_INLINE void store(float* values, const Bundle& bundle) {
  BITLEAN_UNROLL for (int i = 0; i < kBundleVectors; ++i) store(values + i * kLanes, bundle[i]);
}

template <int kCount>
BITLEAN_INLINE void apply_polynomial(Bundle& x, const float (&ascending)[kCount]) {
  Bundle sum;
  assign(sum, [&](int) { return splat(ascending[kCount - 1]); });
  BITLEAN_UNROLL for (int power = kCount - 2; power >= 0; --power) {
    assign(sum, [&](int i) { return multiply_add(sum[i], x[i], splat(ascending[power])); });
  }
  assign(x, [&](int i) { return sum[i]; });
}

constexpr float kLog2E = 1.44269504f;

// 2^x, for x up to 126. It stops at 2^-60, since subnormal products are slow. The coarse one is
// within 1e-4, for results that become bfloat16.
template <bool kIsCoarse = false>
BITLEAN_INLINE void apply_power_of_two(Bundle& x) {
  constexpr float kMinimax[] = {1.00000007f,   0.693146967f,   0.240221196f,
                                0.0555071329f, 0.00967554914f, 0.0013276492f};
  constexpr float kCoarse[] = {0.99992797f, 0.693261141f, 0.242613046f, 0.0551716951f};
  const Floats rounder = splat(0x1.8p23f + 127);  // leaves the biased exponent in the low bits
  Bundle whole;
  assign(x, [&](int i) { return max(splat(-60.0f), x[i]); });
  assign(whole, [&](int i) { return x[i] + rounder; });
  assign(x, [&](int i) { return x[i] - (whole[i] - rounder); });
  kIsCoarse ? apply_polynomial(x, kCoarse) : apply_polynomial(x, kMinimax);
  assign(x, [&](int i) { return x[i] * from_bits(bits_of(whole[i]) << 23); });
}

// P(normal > |x|), by a minimax fit to its logarithm.
BITLEAN_INLINE void normal_tail(const float* values, Bundle& y) {
  constexpr float kLogTail[] = {-1.0000051f,    -1.15098223f,   -0.459620196f,
                                -0.0521315121f, 0.00719430539f, -0.000487615268f};
  assign(y, [&](int i) { return from_bits(magnitude_bits(load(values + i * kLanes))); });
  apply_polynomial(y, kLogTail);
  apply_power_of_two(y);
}

// max(x, 0) - |x| * P(normal > |x|): within 6e-7.
BITLEAN_INLINE void apply_gelu(float* values) {
  auto x = [&](int i) { return load(values + i * kLanes); };
  Bundle y;
  normal_tail(values, y);
  assign(y, [&](int i) { return max(splat(0.0f), x(i)) - from_bits(magnitude_bits(x(i))) * y[i]; });
  store(values, y);
}

// Within 2e-4, in half the time: for sums of int8 codes, whose own error is far greater.
BITLEAN_INLINE void apply_coarse_gelu(float* values) {
  constexpr float kEighthRootOfTail[] = {0.916212482f, 0.0866528053f, -0.0405609915f,
                                         -0.00534904193f};
  auto x = [&](int i) { return load(values + i * kLanes); };
  Bundle below, y;  // -|x|, down to -5.6
  assign(below, [&](int i) {
    return from_bits(min(bits_of(x(i)) | splat(0x80000000u), bits_of(splat(-5.6f))));
  });
  assign(y, [&](int i) { return below[i]; });
  apply_polynomial(y, kEighthRootOfTail);
  BITLEAN_UNROLL for (int n = 0; n < 3; ++n) assign(y, [&](int i) { return y[i] * y[i]; });
  assign(y, [&](int i) { return multiply_add(below[i], y[i], max(splat(0.0f), x(i))); });
  store(values, y);
}

// Of x * sigmoid(x * (linear + cubic * x * x)).
struct Gate {
  float linear, cubic;

  // 1 / sigmoid - 1
  BITLEAN_INLINE void odds(const float* values, Bundle& y) const {
    assign(y, [&](int i) {
      const Floats x = load(values + i * kLanes);
      return min(splat(60.0f),
                 x * multiply_add(x * splat(-kLog2E * cubic), x, splat(-kLog2E * linear)));
    });
    apply_power_of_two(y);
  }

  BITLEAN_INLINE void apply(float* values) const {
    Bundle y;
    odds(values, y);
    assign(y, [&](int i) { return load(values + i * kLanes) / (splat(1.0f) + y[i]); });
    store(values, y);
  }
};
constexpr Gate kGeluTanh{1.59576912f, 0.0713548163f}, kSilu{1, 0};

BITLEAN_INLINE float sigmoid(float x) { return 1 / (1 + __builtin_expf(-x)); }

// values *= sigmoid(gates)
inline void apply_sigmoid_gates(const float* gates, int64_t count, float* __restrict values) {
  for (int64_t first = 0; first < count; first += kGroup) {
    alignas(64) float some[kGroup];
    const int64_t left = least(kGroup, count - first);
    read_floats(gates, BITLEAN_FLOAT32, first, left, some);
    for (int i = 0; i < kGroup; i += kBundle) {
      Bundle odds;
      kSilu.odds(some + i, odds);
      store(some + i, odds);
    }
    for (int64_t i = 0; i < left; ++i) values[first + i] /= 1 + some[i];
  }
}

// `count` is a multiple of kGroup.
template <bool kIsCoarse = false>
inline void activate(float* values, int64_t count, int64_t activation, int64_t rows = 1,
                     int64_t stride = 0) {
  auto each_bundle = [&](const auto& apply) BITLEAN_INLINE_LAMBDA {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < count; i += kBundle) apply(values + row * stride + i);
    }
  };
  if (activation == BITLEAN_GELU)
    each_bundle([](float* some) { kIsCoarse ? apply_coarse_gelu(some) : apply_gelu(some); });
  if (activation == BITLEAN_GELU_TANH) each_bundle([](float* some) { kGeluTanh.apply(some); });
  if (activation == BITLEAN_SILU) each_bundle([](float* some) { kSilu.apply(some); });
  if (activation != BITLEAN_RELU) return;
  each_bundle([](float* some) {
    for (int i = 0; i < kBundle; i += kLanes) store(some + i, max(splat(0.0f), load(some + i)));
  });
}

// Activates `values`, and gives the derivative at each.
inline void activate_with_slopes(float* values, int64_t count, int64_t activation, float* slopes) {
  const Gate gate = activation == BITLEAN_SILU ? kSilu : kGeluTanh;
  const Floats zero = splat(0.0f), one = splat(1.0f);
  for (const float* end = values + count; values < end; values += kBundle, slopes += kBundle) {
    auto x = [&](int i) { return load(values + i * kLanes); };
    auto is_positive = [&](int i) { return signed_less(splat(0u), bits_of(x(i))); };
    Bundle shares, rises;  // the activation is x * share, and its slope share + x * rise
    if (activation == BITLEAN_RELU) {
      assign(shares, [&](int i) { return select(is_positive(i), one, zero); });
      assign(rises, [&](int) { return zero; });
    } else if (activation == BITLEAN_GELU) {
      normal_tail(values, shares);
      assign(shares, [&](int i) { return select(is_positive(i), one - shares[i], shares[i]); });
      assign(rises, [&](int i) {
        return multiply_add(x(i) * x(i), splat(-kLog2E / 2), splat(-1.32574806f));
      });
      apply_power_of_two(rises);
    } else {
      gate.odds(values, shares);
      assign(shares, [&](int i) { return one / (one + shares[i]); });
      assign(rises, [&](int i) {
        return shares[i] * (one - shares[i]) *
               multiply_add(x(i) * x(i), splat(3 * gate.cubic), splat(gate.linear));
      });
    }
    assign(rises, [&](int i) { return multiply_add(x(i), rises[i], shares[i]); });
    assign(shares, [&](int i) { return x(i) * shares[i]; });
    store(slopes, rises), store(values, shares);
  }
}

}  // namespace bitlean::BITLEAN_ISA
