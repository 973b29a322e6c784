// Reading a weight's codes as floats, kGroup columns at a time. Their values are those that
// `decode` gives, times `scale`; if kScalesRows, the scale does not depend on the column.
#pragma once

#include "gemm/packed_input.h"

namespace bitlean::BITLEAN_ISA {

template <BitleanCodes kKind>
class ByteDecoder {
 public:
  static constexpr bool kScalesRows = true;

  explicit ByteDecoder(const BitleanWeight& weight)
      : stride_(padded_columns(weight)),
        codes_(static_cast<const int8_t*>(weight.codes) + weight.first_row * stride_),
        scales_(weight.scales + weight.first_row) {}

  BITLEAN_INLINE const int8_t* address(int64_t row, int64_t column) const {
    return codes_ + row * stride_ + column;
  }

  BITLEAN_INLINE void decode(int64_t row, int64_t column, Floats* group) const {
    BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      const int8_t* codes = address(row, column) + i * kLanes;
      if constexpr (kKind == BITLEAN_INT8) group[i] = signed_to_float(load(codes));
      if constexpr (kKind == BITLEAN_E4M3) group[i] = load_short_half<7, 0xBFFF>(codes);
      if constexpr (kKind == BITLEAN_E5M2) group[i] = load_short_half<8, 0xFFFF>(codes);
    }
  }

  // The exponent of e4m3 has a bias of 7, and was read with a half's 15.
  BITLEAN_INLINE Floats scale(int64_t row, int64_t) const {
    return splat(scales_[row] * (kKind == BITLEAN_E4M3 ? 256 : 1));
  }

 private:
  int64_t stride_;
  const int8_t* codes_;
  const float* scales_;
};

// Blocks run on from row to row. Unless kWholeGroups, a group may straddle blocks and bytes.
template <bool kWholeGroups>
class NibbleDecoder {
 public:
  static constexpr bool kScalesRows = !kWholeGroups;

  explicit NibbleDecoder(const BitleanWeight& weight) : weight_(weight), table_(weight.table) {}

  BITLEAN_INLINE const uint8_t* address(int64_t row, int64_t column) const {
    return static_cast<const uint8_t*>(weight_.codes) + index(row, column) / 2;
  }

  BITLEAN_INLINE void decode(int64_t row, int64_t column, Floats* group) const {
    if constexpr (kWholeGroups) return table_.look_up(address(row, column), group);
    float values[kGroup] = {};
    for (int i = 0; i < least(kGroup, weight_.columns - column); ++i) {
      const uint64_t place = index(row, column + i);
      const int code = *address(row, column + i) >> (place % 2 ? 0 : 4) & 15;
      values[i] = weight_.table[code] * first_lane(block_scale(place));
    }
    for (int i = 0; i < kGroupVectors; ++i) group[i] = load(values + i * kLanes);
  }

  BITLEAN_INLINE Floats scale(int64_t row, int64_t column) const {
    return kWholeGroups ? block_scale(index(row, column)) : splat(1.0f);
  }

  bool has_one_scale_per(int64_t columns) const {
    return weight_.columns % columns == 0 && int64_t(1) << weight_.block_shift >= columns;
  }

 private:
  BITLEAN_INLINE uint64_t index(int64_t row, int64_t column) const {
    return (weight_.first_row + row) * weight_.columns + column;
  }

  BITLEAN_INLINE Floats block_scale(uint64_t place) const {
    const uint64_t block = place >> weight_.block_shift;
    if (!weight_.scale_codes) return splat(weight_.scales[block]);
    return multiply_add(splat(weight_.scale_table[weight_.scale_codes[block]]),
                        splat(weight_.scales[block / 256]), splat(*weight_.scale_offset));
  }

  const BitleanWeight weight_;
  NibbleTable table_;
};

template <class Body>
BITLEAN_INLINE void with_decoder(const BitleanWeight& weight, const Body& body) {
  if (weight.kind == BITLEAN_INT8) return body(ByteDecoder<BITLEAN_INT8>(weight));
  if (weight.kind == BITLEAN_E4M3) return body(ByteDecoder<BITLEAN_E4M3>(weight));
  if (weight.kind == BITLEAN_E5M2) return body(ByteDecoder<BITLEAN_E5M2>(weight));
  if (weight.columns % kGroup == 0) return body(NibbleDecoder<true>(weight));
  body(NibbleDecoder<false>(weight));
}

template <class Decoder>
BITLEAN_INLINE void decode_scaled(const Decoder& decoder, int64_t row, int64_t column,
                                  Floats* group) {
  decoder.decode(row, column, group);
  const Floats scale = decoder.scale(row, column);
  BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) group[i] = group[i] * scale;
}

}  // namespace bitlean::BITLEAN_ISA
