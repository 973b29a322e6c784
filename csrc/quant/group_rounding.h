// Quantizing a matrix to groups, a lane for each row. numerics/group_rounding.py is the
// specification, and these give its bits.
#pragma once

#include "parallel.h"
#include "quant/int4_search.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kNest = 8;  // the groups that share a scale in q6_k

// A group's columns, for as many rows as there are lanes. What lies outside the matrix is zero.
inline void read_group(const BitleanRows& source, int64_t columns, int64_t row, int64_t column,
                       Floats* x) {
  for (int64_t r = 0; r < kLanes; ++r) {
    float values[kGroup] = {};
    if (row + r < source.count)
      read_floats(source.data, source.dtype, (row + r) * columns + column,
                  least(kGroup, columns - column), values);
    for (int i = 0; i < kGroup; i += kLanes) x[i + r] = load(values + i);
  }
  for (int i = 0; i < kGroup; i += kLanes) transpose(x + i);
}

// Codes count up from the least value.
BITLEAN_INLINE Ints linear_codes(Floats scaled, int least) {
  const Floats clamped = min(max(scaled, splat(float(least))), splat(float(-least - 1)));
  return round_to_signed(clamped) + splat(uint32_t(-least));
}

inline void store_planes(const Ints* codes, int bits, uint8_t* planes) {
  for (int plane = 0; plane < bits; ++plane) {
    Ints bytes = splat(0u);
    for (int j = 0; j < 4; ++j) {
      const Ints* column = codes + 4 * plane + j;
      Ints byte = splat(0u);
      if (bits == 8) {
        byte = *column;
      } else if (plane < 4) {
        byte = (column[0] & splat(15u)) | (column[16] & splat(15u)) << 4;
      } else {
        for (int i = 0; i < kQuads; ++i) byte = byte | (codes[4 * i + j] >> plane & splat(1u)) << i;
      }
      bytes = bytes | byte << 8 * j;
    }
    store(reinterpret_cast<float*>(planes + plane * kPlane), from_bits(bytes));
  }
}

// q4_0 and q8_0. The peak takes the least value, but in q8_0 only -127.
inline void round_linear(const Floats* x, int bits, Float16* scales, uint8_t* planes) {
  const int least = -(1 << (bits - 1));
  store(scales, peak_of(x, kGroup) / splat(float(bits == 8 ? -127 : least)));
  const Floats inverse = inverse_of(load(scales));
  Ints codes[kGroup];
  for (int i = 0; i < kGroup; ++i) codes[i] = linear_codes(x[i] * inverse, least);
  store_planes(codes, bits, planes);
}

// Takes kNest groups. Each half of a group has a whole multiple of their common scale.
inline void round_q6_k(const Floats* x, Float16* scales, int8_t* shares, uint8_t* planes) {
  constexpr int kHalf = kGroup / 2;
  Floats wanted[2 * kNest];
  for (int half = 0; half < 2 * kNest; ++half)
    wanted[half] = peak_of(x + half * kHalf, kHalf) / splat(-32.0f);
  store(scales, from_bits(magnitude_bits(peak_of(wanted, 2 * kNest))) / splat(127.0f));
  const Floats scale = load(scales);
  Ints codes[kGroup];
  for (int half = 0; half < 2 * kNest; ++half) {
    // Rounded away from zero, or the half's peak would be cut off.
    const Floats exact =
        min(from_bits(magnitude_bits(wanted[half])) * inverse_of(scale), splat(127.0f));
    const Ints nearest = round_to_signed(exact);
    const Mask is_short = signed_less(bits_of(signed_to_float(nearest)), bits_of(exact));
    const Floats size = signed_to_float(increment_where(is_short, nearest));
    const Floats share = from_bits(bits_of(size) | (bits_of(wanted[half]) & splat(0x80000000u)));
    float lanes[kLanes];
    store(lanes, share);
    for (int lane = 0; lane < kLanes; ++lane) shares[half * kStrip + lane] = int8_t(lanes[lane]);
    const Floats inverse = inverse_of(share * scale);
    for (int i = 0; i < kHalf; ++i)
      codes[half % 2 * kHalf + i] = linear_codes(x[half * kHalf + i] * inverse, -32);
    if (half % 2) store_planes(codes, 6, planes + half / 2 * 6 * kPlane);
  }
}

// To int4, q4_0, q8_0 or q6_k.
inline int32_t quantize_groups(const BitleanRuntime& runtime, const BitleanRows& source,
                               const BitleanWeight& weight, const float* importance) {
  const BitleanGroups& layout = weight.groups;
  const int64_t groups = padded_columns(weight) / kGroup, bits = layout.bits;
  const bool is_nested = layout.scale_codes;
  if (layout.has_minimum || (is_nested ? bits != 6 : bits != 4 && bits != 8))
    return BITLEAN_UNKNOWN_FORMAT;
  const int step = is_nested ? kNest : 1;
  auto* all_scales = reinterpret_cast<Float16*>(const_cast<float*>(weight.scales));
  auto* shares = reinterpret_cast<int8_t*>(const_cast<uint8_t*>(weight.scale_codes));
  auto* codes = static_cast<uint8_t*>(const_cast<void*>(weight.codes));
  const int64_t strips = ceil_div(weight.rows, kStrip);
  const bool ok = for_each_index(runtime, strips, [&](int64_t strip, int64_t) {
    for (int64_t group = 0; group < groups; group += step) {
      for (int64_t lane = 0, index = strip * groups + group; lane < kStrip; lane += kLanes) {
        Floats x[kNest * kGroup];
        for (int i = 0; i < step; ++i)
          read_group(source, weight.columns, strip * kStrip + lane, (group + i) * kGroup,
                     x + i * kGroup);
        Float16* scales = all_scales + index / step * kStrip + lane;
        uint8_t* planes = codes + index * bits * kPlane + 4 * lane;
        if (is_nested) {
          round_q6_k(x, scales, shares + index * 2 * kStrip + lane, planes);
        } else if (layout.is_nonlinear) {
          search_group(x, importance ? importance + group * kGroup : nullptr, scales, planes);
        } else {
          round_linear(x, bits, scales, planes);
        }
      }
    }
  });
  // The rows that fill up the last strip are all zeros, as in the reference.
  if (const int64_t used = weight.rows % kStrip) {
    const int64_t first = (strips - 1) * groups;
    for (int64_t plane = first * bits; plane < (first + groups) * bits; ++plane)
      memset(codes + plane * kPlane + 4 * used, 0, kPlane - 4 * used);
    for (int64_t index = first / step; index < (first + groups) / step; ++index)
      memset(static_cast<void*>(all_scales + index * kStrip + used), 0, 2 * (kStrip - used));
  }
  return ok ? BITLEAN_OK : BITLEAN_THREADS_FAILED;
}

}  // namespace bitlean::BITLEAN_ISA
