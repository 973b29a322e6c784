// Activations that wait for the backward pass: in any float dtype, or in int8.
//
// In int8, each block of a row is its codes, then a bfloat16 scale for each lane. A lane's values
// lie apart, so nothing crosses lanes, and an outlier spoils few others.
#pragma once

#include "quant/int8_codes.h"

namespace bitlean::BITLEAN_ISA {

inline int8_t* kept_block(const BitleanRows& kept, int64_t row, int64_t width) {
  return static_cast<int8_t*>(kept.data) + row * ceil_div(width, kBlock) * BITLEAN_KEPT_BLOCK_BYTES;
}

// `values` has zeros up to a whole block. Meanwhile it fetches as many from `next`.
inline void keep_row(const float* values, int64_t width, const BitleanRows& kept, int64_t row,
                     const float* next) {
  if (kept.dtype != BITLEAN_KEPT_INT8)
    return write_floats(values, width, kept.data, kept.dtype, row * width);
  int8_t* block = kept_block(kept, row, width);
  for (const float* end = values + width; values < end;
       values += kBlock, next += kBlock, block += BITLEAN_KEPT_BLOCK_BYTES) {
    Ints absmaxes = bits_of(splat(0x1p-100f));
    BITLEAN_UNROLL for (int i = 0; i < kBlock; i += kLanes) absmaxes =
        max(absmaxes, magnitude_bits(load(values + i)));
    // Cutting the scale to bfloat16 lowers it by less than the one level that is spare.
    const Floats scales =
        from_bits(bits_of(from_bits(absmaxes) * splat(1 / 126.0f)) & splat(0xFFFF0000u));
    store_truncated(reinterpret_cast<BFloat16*>(block + kBlock), scales);
    const Mask is_lost = signed_less(splat(0x7F7FFFFFu), absmaxes);
    const Floats inverses = splat(1.0f) / scales;
    BITLEAN_UNROLL for (int first = 0; first < kBlock; first += kGroup) {
      Ints codes[kGroupVectors];
      BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
        codes[i] = round_to_signed(
            select(is_lost, splat(0.0f), load(values + first + i * kLanes) * inverses));
      }
      store_group(block + first, codes);
      prefetch(next, first), prefetch(next, first + 16);
    }
  }
}

// Adds zeros up to a whole block.
inline void restore_row(const BitleanRows& kept, int64_t row, int64_t width, float* values) {
  if (kept.dtype != BITLEAN_KEPT_INT8) {
    read_floats(kept.data, kept.dtype, row * width, width, values);
    for (int64_t i = round_up(width, kGroup); i % kBlock; i += kLanes)
      store(values + i, splat(0.0f));
    return;
  }
  const int8_t* block = kept_block(kept, row, width);
  for (const float* end = values + width; values < end;
       values += kBlock, block += BITLEAN_KEPT_BLOCK_BYTES) {
    const Floats scales = load(reinterpret_cast<const BFloat16*>(block + kBlock));
    BITLEAN_UNROLL for (int i = 0; i < kBlock; i += kLanes)
        store(values + i, signed_to_float(load(block + i)) * scales);
  }
}

inline void read_row(const float* rows, int64_t row, int64_t width, float* values) {
  restore_row({const_cast<float*>(rows), BITLEAN_FLOAT32, 0}, row, width, values);
}
inline void write_row(const float* values, int64_t width, float* rows, int64_t row) {
  if (rows) write_floats(values, width, rows, BITLEAN_FLOAT32, row * width);
}

}  // namespace bitlean::BITLEAN_ISA
