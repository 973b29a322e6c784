// The stored formats of a weight. Each is a traits type with its kKind, its kBits, the
// stored_columns of a row, and with_decoder.
//
// A decoder reads kGroup columns at a time. Their values are those that `decode` gives, times
// `scale`; if kScalesRows, the scale does not depend on the column.
#pragma once

#include "quant/byte_formats.h"
#include "quant/group_format.h"
#include "quant/nibble_format.h"

namespace bitlean::BITLEAN_ISA {

template <class... Formats>
struct FormatList {
  // Calls body(format) for the one of that kind. Returns false if there is none.
  template <class Body>
  BITLEAN_INLINE static bool find(int64_t kind, const Body& body) {
    return ((kind == Formats::kKind && (body(Formats()), true)) || ...);
  }
};
using StoredFormats = FormatList<Int8, Nibbles, E4m3, E5m2, Groups>;

inline bool is_stored(const BitleanWeight& weight) {
  return StoredFormats::find(weight.kind, [](auto) {});
}

inline bool is_in_float_panels(const BitleanWeight& weight) {
  return weight.kind >= BITLEAN_FLOAT_PANELS && weight.kind < BITLEAN_FLOAT_ROWS;
}

inline bool is_in_panels(const BitleanWeight& weight) {
  return weight.kind == BITLEAN_INT8_PANELS || is_in_float_panels(weight);
}

inline bool is_float_rows(const BitleanWeight& weight) {
  return weight.kind >= BITLEAN_FLOAT_ROWS && weight.kind <= BITLEAN_FLOAT_ROWS + BITLEAN_FLOAT16;
}

inline BitleanWeight as_weight(const void* data, int64_t dtype, int64_t rows, int64_t columns) {
  BitleanWeight weight{};
  weight.kind = BITLEAN_FLOAT_ROWS + dtype;
  weight.rows = weight.stored_rows = rows;
  weight.columns = columns;
  weight.rotation = 1;
  weight.codes = data;
  return weight;
}

// The weight must be in a stored format.
template <class Body>
BITLEAN_INLINE void with_decoder(const BitleanWeight& weight, const Body& body) {
  StoredFormats::find(
      weight.kind, [&](auto format) BITLEAN_INLINE_LAMBDA { format.with_decoder(weight, body); });
}

template <class Decoder>
BITLEAN_INLINE void decode_scaled(const Decoder& decoder, int64_t row, int64_t column,
                                  Floats* group) {
  decoder.decode(row, column, group);
  const Floats scale = decoder.scale(row, column);
  BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) group[i] = group[i] * scale;
}

}  // namespace bitlean::BITLEAN_ISA
