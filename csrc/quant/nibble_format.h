// NF4 and FP4: two codes to a byte, the high nibble first, into a table of 16 floats. Rows are not
// padded, and each 2^block_shift weights share a scale.
#pragma once

#include "simd/rows.h"

namespace bitlean::BITLEAN_ISA {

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

  BITLEAN_INLINE void decode_shuffled(int64_t row, int64_t column, Floats* group) const {
    table_.look_up_shuffled(address(row, column), group);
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

struct Nibbles {
  static constexpr BitleanCodes kKind = BITLEAN_NIBBLES;
  static constexpr int kBits = 4;
  static int64_t stored_columns(const BitleanWeight& weight) { return weight.columns; }
  // If so, gemv's input must be shuffled as NibbleTable does it.
  static bool has_whole_groups(const BitleanWeight& weight) {
    return weight.kind == kKind && weight.columns % kGroup == 0;
  }

  template <class Body>
  BITLEAN_INLINE static void with_decoder(const BitleanWeight& weight, const Body& body) {
    if (has_whole_groups(weight)) return body(NibbleDecoder<true>(weight));
    body(NibbleDecoder<false>(weight));
  }
};

}  // namespace bitlean::BITLEAN_ISA
