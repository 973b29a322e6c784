// int4 and GGUF's block types, in the one layout of numerics/grouped_weights.py. 16 rows make a
// strip, in which a group of 32 columns is `bits` planes of four bytes for each row.
#pragma once

#include "simd/rows.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kStrip = 16, kPlane = 4 * kStrip, kQuads = kGroup / 4;
// IQ4_NL's values, each plus 128.
inline constexpr uint8_t kNonlinear[] = {1,   24,  45,  63,  79,  93,  106, 118,
                                         129, 141, 153, 166, 181, 197, 217, 241};
// Twice those of FP4, each plus 128.
inline constexpr uint8_t kFloat4[] = {128, 129, 130, 131, 132, 134, 136, 140,
                                      128, 127, 126, 125, 124, 122, 120, 116};

// What a caller knows of a group's scales as it is compiled.
enum class Scales { kAny, kOneFloat, kCodedHalves };

// A group's index is its place among those of the whole matrix, strip after strip.
class Strips {
 public:
  explicit Strips(const BitleanWeight& weight)
      : layout_(weight.groups),
        groups_(padded_columns(weight) / kGroup),
        codes_(static_cast<const uint8_t*>(weight.codes)),
        scales_(reinterpret_cast<const Float16*>(weight.scales)),
        scale_codes_(reinterpret_cast<const int8_t*>(weight.scale_codes)) {
    for (int i = 0; i < 16; ++i) values_[i] = 128 + layout_.least + i;
    if (layout_.is_nonlinear) memcpy(values_, kNonlinear, 16);
    if (layout_.is_float4) memcpy(values_, kFloat4, 16);
  }

  int64_t bits() const { return layout_.bits; }
  int64_t groups() const { return groups_; }
  bool has_minimum() const { return layout_.has_minimum; }
  bool has_scale_codes() const { return layout_.scale_codes; }
  bool has_halves() const { return layout_.scale_codes == 2 * (1 + layout_.has_minimum); }
  // From a code's low four bits to its value plus 128.
  ByteTable table() const { return ByteTable(values_); }
  const uint8_t* planes(int64_t index) const { return codes_ + index * bits() * kPlane; }

  // A group has a scale, or one for each half, and then any minima in the same way.
  template <Scales kScales = Scales::kAny>
  BITLEAN_INLINE Floats scale(int64_t index, int lane, int which) const {
    if constexpr (kScales == Scales::kOneFloat) return load(scales_ + index * kStrip + lane);
    if constexpr (kScales == Scales::kCodedHalves) {
      return load(scales_ + (index >> 3) * kStrip + lane) *
             signed_to_float(load(scale_codes_ + (index * 2 + which) * kStrip + lane));
    }
    if (!layout_.scale_codes)
      return load(scales_ + (index * (1 + has_minimum()) + which) * kStrip + lane);
    const int64_t common =
        has_minimum() ? (index >> 3) * 2 + (2 * which >= layout_.scale_codes) : index >> 3;
    return load(scales_ + common * kStrip + lane) *
           signed_to_float(
               load(scale_codes_ + (index * layout_.scale_codes + which) * kStrip + lane));
  }

  template <Scales kScales>
  BITLEAN_INLINE void prefetch_scales(int64_t index) const {
    if constexpr (kScales == Scales::kOneFloat) return prefetch(scales_, index * kStrip);
    if (layout_.scale_codes) return prefetch(scale_codes_, index * layout_.scale_codes * kStrip);
    prefetch(scales_, index * (1 + has_minimum()) * kStrip);
  }

 private:
  BitleanGroups layout_;
  int64_t groups_;
  const uint8_t* codes_;
  const Float16* scales_;
  const int8_t* scale_codes_;
  uint8_t values_[16];
};

// Reads along one row, for all that does not multiply in integers.
class GroupDecoder {
 public:
  static constexpr bool kScalesRows = true;

  explicit GroupDecoder(const BitleanWeight& weight)
      : strips_(weight), table_(strips_.table()), first_row_(weight.first_row) {}

  const uint8_t* address(int64_t row, int64_t column) const {
    return strips_.planes(index_of(row, column)) + (first_row_ + row) % kStrip * 4;
  }

  __attribute__((noinline)) void decode(int64_t row, int64_t column, Floats* group) const {
    const uint8_t* planes = address(row, column);
    auto plane = [&](int index) {
      uint32_t quad;
      return memcpy(&quad, planes + index * kPlane, 4), splat(quad);
    };
    auto scale = [&](int which) {
      float lanes[kLanes];
      const int lane = (first_row_ + row) % kStrip;
      store(lanes, strips_.scale(index_of(row, column), lane / kLanes * kLanes, which));
      return splat(lanes[lane % kLanes]);
    };
    const int bits = strips_.bits();
    const int halves = 1 + strips_.has_halves();
    Floats terms[4];
    for (int i = 0; i < halves * (1 + strips_.has_minimum()); ++i) terms[i] = scale(i);
    BITLEAN_UNROLL for (int v = 0; v < kGroupVectors; ++v) {
      const int start = v * kLanes, half = start < 16 ? 0 : halves - 1;
      const Ints columns = lane_numbers() + splat(uint32_t(start)), shifts = (columns & splat(3u))
                                                                             << 3;
      const int low_bits = bits == 8 ? 8 : bits < 4 ? 2 : 4;  // and so many planes have them
      Floats quads = from_bits(plane(start / 4 & (low_bits - 1)));
      BITLEAN_UNROLL for (uint32_t i = 1; i < kLanes / 4; ++i) quads =
          select(lane_numbers() >> 2 == splat(i),
                 from_bits(plane((start / 4 + i) & (low_bits - 1))), quads);
      Ints codes = bits_of(quads) >> shifts;
      if (low_bits == 2) codes = table_.look_up(codes >> (columns >> 3 << 1) & splat(3u));
      if (low_bits == 4) codes = table_.look_up(codes >> start / 16 * 4 & splat(15u));
      for (int bit = low_bits; bit < bits; ++bit)
        codes = codes + ((plane(bit) >> (shifts + (columns >> 2)) & splat(1u)) << bit);
      const Floats values = signed_to_float((codes & splat(255u)) - splat(128u));
      group[v] = values * terms[half];
      if (strips_.has_minimum()) group[v] = group[v] + terms[halves + half];
    }
  }

  Floats scale(int64_t, int64_t) const { return splat(1.0f); }

 private:
  int64_t index_of(int64_t row, int64_t column) const {
    return uint64_t(first_row_ + row) / kStrip * strips_.groups() + uint64_t(column) / kGroup;
  }

  Strips strips_;
  ByteTable table_;
  int64_t first_row_;
};

struct Groups {
  static constexpr BitleanCodes kKind = BITLEAN_GROUPS;
  static constexpr int kBits = 4;
  static int64_t stored_columns(const BitleanWeight& weight) { return padded_columns(weight); }

  template <class Body>
  BITLEAN_INLINE static void with_decoder(const BitleanWeight& weight, const Body& body) {
    body(GroupDecoder(weight));
  }
};

}  // namespace bitlean::BITLEAN_ISA
