// Functions of floats, to about a float's precision.
#pragma once

#include "matrix/spans.h"

namespace bitlean::BITLEAN_ISA {

template <int kCount>
BITLEAN_INLINE Floats polynomial(Floats x, const float (&ascending)[kCount]) {
  Floats result = splat(ascending[kCount - 1]);
  BITLEAN_UNROLL for (int i = kCount - 2; i >= 0; --i) {
    result = multiply_add(result, x, splat(ascending[i]));
  }
  return result;
}

constexpr float kLog2E = 1.44269504f;

// 2^x, for x up to 126. It stops at 2^-60, since subnormal products are slow.
BITLEAN_INLINE Floats power_of_two(Floats x) {
  constexpr float kMinimax[] = {1.00000007f,   0.693146967f,   0.240221196f,
                                0.0555071329f, 0.00967554914f, 0.0013276492f};
  x = max(splat(-60.0f), x);
  const Floats rounded = x + splat(0x1.8p23f + 127);  // its low bits are the biased exponent
  const Floats fraction = x - (rounded - splat(0x1.8p23f + 127));
  return polynomial(fraction, kMinimax) * from_bits(bits_of(rounded) << 23);
}

// max(x, 0) - |x| * P(normal > |x|), by a minimax fit to the logarithm of that tail: within 6e-7.
BITLEAN_INLINE Floats gelu(Floats x) {
  constexpr float kLogTail[] = {-1.0000051f,    -1.15098223f,   -0.459620196f,
                                -0.0521315121f, 0.00719430539f, -0.000487615268f};
  const Floats size = from_bits(magnitude_bits(x));
  return max(splat(0.0f), x) - size * power_of_two(polynomial(size, kLogTail));
}

BITLEAN_INLINE Floats times_sigmoid(Floats x, Floats of) {
  return x / (splat(1.0f) + power_of_two(min(splat(60.0f), of * splat(-kLog2E))));
}

inline void activate(float* values, int64_t count, int64_t activation) {
  auto apply = [&](const auto& function) {
    for (float* group = values; group < values + count; group += kGroup) {
      BITLEAN_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
        store(group + i, function(load(group + i)));
      }
    }
  };
  if (activation == BITLEAN_GELU) apply([](Floats x) { return gelu(x); });
  if (activation == BITLEAN_RELU) apply([](Floats x) { return max(splat(0.0f), x); });
  if (activation == BITLEAN_SILU) apply([](Floats x) { return times_sigmoid(x, x); });
  if (activation == BITLEAN_GELU_TANH) {
    apply([](Floats x) {
      return times_sigmoid(x, x * multiply_add(x * x, splat(0.0713548163f), splat(1.59576912f)));
    });
  }
}

}  // namespace bitlean::BITLEAN_ISA
