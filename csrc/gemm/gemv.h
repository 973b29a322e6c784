// input * weight^T for a few rows: each weight is decoded in registers as it arrives from memory.
#pragma once

#include "gemm/gemm.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kGemvRows = 4;

template <class Decoder>
BITLEAN_INLINE void decode_like_input(const Decoder& decoder, int64_t row, int64_t column,
                                      Floats* group) {
  decoder.decode(row, column, group);
}
BITLEAN_INLINE void decode_like_input(const NibbleDecoder<true>& decoder, int64_t row,
                                      int64_t column, Floats* group) {
  decoder.decode_shuffled(row, column, group);
}

// kStep columns share a scale.
template <int kRows, int kStep = kGroup, class Decoder>
void dot_rows(const PackedInput& input, const Decoder& decoder, int64_t depth,
              const MacroTile& tile, float (*sums)[kBlock]) {
  // Working out a block's scale costs as much as looking up a group, so take two at a time
  // while they fit in the registers.
  if constexpr (!Decoder::kScalesRows && kStep == kGroup && kRows * kGroupVectors <= 8) {
    if (decoder.has_one_scale_per(2 * kGroup))
      return dot_rows<kRows, 2 * kGroup>(input, decoder, depth, tile, sums);
  }
  // Enough separate sums to hide the latency of adding to one.
  constexpr int kChains = !Decoder::kScalesRows ? 1 : least(kGroupVectors, kRows > 2 ? 2 : 4);
  constexpr int kVectors = kStep / kLanes;
  const float* inputs = input.floats(0);
  const int64_t stride = input.stride();
  for (int64_t row = tile.column; row < tile.column + tile.columns; ++row) {
    Floats totals[kRows][kChains] = {};
    for (int64_t k = 0; k < depth; k += kStep) {
      __builtin_prefetch((const void*)(uintptr_t(decoder.address(row, k)) + 2048));
      Floats weights[kVectors];
      BITLEAN_UNROLL for (int i = 0; i < kStep; i += kGroup) {
        decode_like_input(decoder, row, k + i, weights + i / kLanes);
      }
      BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
        const float* values = inputs + r * stride + k;
        if constexpr (Decoder::kScalesRows) {
          BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) {
            Floats& total = totals[r][v % kChains];
            total = multiply_add(weights[v], load(values + v * kLanes), total);
          }
        } else {
          Floats sum = weights[0] * load(values);
          BITLEAN_UNROLL for (int v = 1; v < kVectors; ++v) {
            sum = multiply_add(weights[v], load(values + v * kLanes), sum);
          }
          totals[r][0] = multiply_add(sum, decoder.scale(row, k), totals[r][0]);
        }
      }
    }
    BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
      BITLEAN_UNROLL for (int c = 1; c < kChains; ++c) totals[r][0] = totals[r][0] + totals[r][c];
      if constexpr (Decoder::kScalesRows) totals[r][0] = totals[r][0] * decoder.scale(row, 0);
      sums[r][row - tile.column] = first_lane(sum_of_lanes(totals[r][0]));
    }
  }
}

inline bool gemv(const BitleanRuntime& runtime, const PackedInput& input, int64_t rows,
                 const BitleanWeight& weight, const Epilogue& epilogue) {
  const MacroTiles tiles(rows, weight.rows, runtime.threads, false);
  return for_each_index(runtime, tiles.count(), [&](int64_t index, int64_t) {
    const MacroTile tile = tiles[index];
    alignas(64) float sums[kGemvRows][kBlock] = {};
    with_decoder(weight, [&](const auto& decoder) {
      with_constant<kGemvRows>(rows, [&](auto count) {
        dot_rows<decltype(count)::value>(input, decoder, padded_columns(weight), tile, sums);
      });
    });
    apply_epilogue(input, weight, tile, epilogue, sums, true);
  });
}

}  // namespace bitlean::BITLEAN_ISA
