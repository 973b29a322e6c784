// Packing part of a weight as the microkernels read it: in panels, a lane for each of its rows.
#pragma once

#include "gemm/microkernels.h"
#include "quant/formats.h"

namespace bitlean::BITLEAN_ISA {

// Returns `depth` columns of the panel of `row`, as int8_microkernel reads them.
inline const uint8_t* pack_int8_panel(const BitleanWeight& weight, int64_t row, int64_t column,
                                      int64_t depth, float* packed) {
  const int64_t stride = padded_columns(weight);
  const auto* codes = static_cast<const uint8_t*>(weight.codes) + weight.first_row * stride;
  if (weight.kind == BITLEAN_INT8_PANELS) return codes + row * stride + column * kPanel;

  constexpr int kBytes = 4 * kLanes;
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const uint8_t* rows[kLanes];  // those past the end repeat the last, and are never written out
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = codes + least(row + lane + i, weight.rows - 1) * stride + column;
    }
    for (int64_t k = 0; k < depth; k += kBytes) {
      Floats quads[kLanes];
      BITLEAN_UNROLL for (int i = 0; i < kLanes; ++i) {
        const uint8_t* from = rows[i] + k;
        uint8_t last_group[kBytes];
        if constexpr (kBytes > kGroup) {
          if (k + kBytes > depth) {
            memset(last_group, 0, kBytes);
            from = static_cast<uint8_t*>(memcpy(last_group, from, kGroup));
          }
        }
        quads[i] = from_bits(load_quads(from) ^ splat(0x80808080u));
      }
      transpose(quads);
      BITLEAN_UNROLL for (int i = 0; i < kLanes; ++i) {
        store(packed + (k / 4 + i) * kPanel + lane, quads[i]);
      }
    }
  }
  return reinterpret_cast<const uint8_t*>(packed);
}

// The same for float_microkernel: [depth / kPerLane][kPanel].
template <class Lanes>
const float* pack_float_panel(const BitleanWeight& weight, int64_t row, int64_t column,
                              int64_t depth, float* packed) {
  if (is_in_float_panels(weight)) {
    const int64_t first = row * padded_columns(weight) + column * kPanel;
    if (weight.kind == BITLEAN_FLOAT_PANELS) return static_cast<const float*>(weight.codes) + first;
    return read_floats(weight.codes, weight.kind - BITLEAN_FLOAT_PANELS, first, depth * kPanel,
                       packed),
           packed;
  }
  with_decoder(weight, [&](const auto& decoder) {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      for (int64_t k = 0; k < depth; k += kGroup) {
        constexpr int kSquares = kGroupVectors / Lanes::kPerLane;
        Floats squares[kSquares][kLanes];
        for (int i = 0; i < kLanes; ++i) {
          Floats group[kGroupVectors];
          decode_scaled(decoder, least(row + lane + i, weight.rows - 1), column + k, group);
          BITLEAN_UNROLL for (int s = 0; s < kSquares; ++s) squares[s][i] =
              Lanes::along(group + s * Lanes::kPerLane);
        }
        for (int s = 0; s < kSquares; ++s) {
          transpose(squares[s]);
          BITLEAN_UNROLL for (int i = 0; i < kLanes; ++i) {
            store(packed + (k / Lanes::kPerLane + s * kLanes + i) * kPanel + lane, squares[s][i]);
          }
        }
      }
    }
  });
  return packed;
}

}  // namespace bitlean::BITLEAN_ISA
