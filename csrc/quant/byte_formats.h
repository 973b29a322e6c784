// The formats with a byte for each weight: [row][padded column], and a float scale for each row.
#pragma once

#include "simd/rows.h"

namespace bitlean::BITLEAN_ISA {

template <class Format>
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
      group[i] = Format::values(address(row, column) + i * kLanes);
    }
  }

  BITLEAN_INLINE Floats scale(int64_t row, int64_t) const {
    return splat(scales_[row] * Format::kUnit);
  }

 private:
  int64_t stride_;
  const int8_t* codes_;
  const float* scales_;
};

template <class Format>
struct ByteFormat {
  static constexpr int kBits = 8;
  static int64_t stored_columns(const BitleanWeight& weight) { return padded_columns(weight); }

  template <class Body>
  BITLEAN_INLINE static void with_decoder(const BitleanWeight& weight, const Body& body) {
    body(ByteDecoder<Format>(weight));
  }
};

struct Int8 : ByteFormat<Int8> {
  static constexpr BitleanCodes kKind = BITLEAN_INT8;
  static constexpr float kUnit = 1;
  BITLEAN_INLINE static Floats values(const int8_t* codes) { return signed_to_float(load(codes)); }
};

struct E4m3 : ByteFormat<E4m3> {
  static constexpr BitleanCodes kKind = BITLEAN_E4M3;
  static constexpr float kUnit = 256;  // its exponent has a bias of 7, and is read with a half's 15
  BITLEAN_INLINE static Floats values(const int8_t* codes) {
    return load_short_half<7, 0xBFFF>(codes);
  }
};

struct E5m2 : ByteFormat<E5m2> {
  static constexpr BitleanCodes kKind = BITLEAN_E5M2;
  static constexpr float kUnit = 1;
  BITLEAN_INLINE static Floats values(const int8_t* codes) {
    return load_short_half<8, 0xFFFF>(codes);
  }
};

}  // namespace bitlean::BITLEAN_ISA
