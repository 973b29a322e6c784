// Dropout by a hash of the seed and the place, so that the backward pass needs no mask.
#pragma once

#include "simd/rows.h"
#include "training_api.h"

namespace bitlean::BITLEAN_ISA {

// Of one row.
class Dropout {
 public:
  Dropout(const BitleanDropout& dropout, int64_t row)
      : is_on_(dropout.probability > 0),
        gain_(float(1 / (1 - dropout.probability))),
        threshold_(uint32_t(dropout.probability * 0x1p32) ^ 0x80000000u),
        first_key_(hash(uint32_t(dropout.seed) + hash(uint32_t(row)))),
        second_key_(
            hash(uint32_t(dropout.seed >> 32) + uint32_t(row) + hash(uint32_t(row >> 32)))) {}

  bool is_on() const { return is_on_; }

  // To the values from `column` on.
  BITLEAN_INLINE Floats apply(Floats values, int64_t column) const {
    Ints x = (lane_numbers() + splat(uint32_t(column) + first_key_)) * splat(0x61C88647u);
    x = ((x ^ x >> 16) + splat(second_key_)) * splat(0x2C1B3C6Du);
    x = (x ^ x >> 15) * splat(0x297A2D39u);
    return from_bits(zero_where(signed_less(x, splat(threshold_)), bits_of(values * splat(gain_))));
  }

  // In whole vectors.
  void apply(float* values, int64_t count, int64_t column = 0) const {
    for (int64_t i = 0; is_on_ && i < count; i += kLanes)
      store(values + i, apply(load(values + i), column + i));
  }

 private:
  bool is_on_;
  float gain_;
  uint32_t threshold_, first_key_, second_key_;
};

}  // namespace bitlean::BITLEAN_ISA
