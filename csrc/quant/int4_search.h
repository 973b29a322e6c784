// Rounding a group to int4, a lane for each row. numerics/group_rounding.py is the specification.
#pragma once

#include "quant/group_format.h"

namespace bitlean::BITLEAN_ISA {

// What a group's peak is taken to, in turn.
inline constexpr float kPeakValues[] = {-127, -119, -135, -110, 113, 105, 121, 96};
// The least integer, plus 128, that is nearest to each value.
inline constexpr uint8_t kFirstNearest[] = {0,   13,  35,  54,  71,  86,  100, 112,
                                            124, 135, 147, 160, 174, 189, 207, 229};
constexpr float kSearchLevels = 4095;  // so that unweighted sums are exact, in any order

BITLEAN_INLINE Ints nearest_codes(const ByteTable& edges, Floats x) {
  const Ints cells = round_to_signed(min(max(x, splat(-128.0f)), splat(127.0f))) + splat(128u);
  Ints codes = splat(0u);
  BITLEAN_UNROLL for (uint32_t step = 8; step; step /= 2) {
    const Ints edge = edges.look_up(codes + splat(step));  // the other bytes look up the 0
    codes = codes + zero_where(signed_less(cells, edge), splat(step));
  }
  return codes;
}

// The first of the greatest magnitude, with its sign.
BITLEAN_INLINE Floats peak_of(const Floats* x, int count) {
  Floats peak = x[0];
  for (int i = 1; i < count; ++i)
    peak = select(signed_less(magnitude_bits(peak), magnitude_bits(x[i])), x[i], peak);
  return peak;
}

BITLEAN_INLINE Floats inverse_of(Floats scale) {
  return select(scale == splat(0.0f), splat(0.0f), splat(1.0f) / scale);
}

// `importance` has a factor for each column's error, if they differ.
inline void search_group(const Floats* x, const float* importance, Float16* scales,
                         uint8_t* planes) {
  const ByteTable edges(kFirstNearest), table(kNonlinear);
  const Floats zero = splat(0.0f);
  const Floats peak = peak_of(x, kGroup);
  Floats levels[kGroup];
  const Floats factor = select(signed_less(magnitude_bits(peak), bits_of(splat(0x1p-100f))), zero,
                               splat(kSearchLevels) / peak);
  for (int i = 0; i < kGroup; ++i) levels[i] = signed_to_float(round_to_signed(x[i] * factor));

  Floats best = zero, scale = zero;
  for (float value : kPeakValues) {
    Floats products = zero, squares = zero;
    BITLEAN_UNROLL_BY(4) for (int i = 0; i < kGroup; ++i) {
      const Ints codes = nearest_codes(edges, levels[i] * splat(value / kSearchLevels));
      const Floats values = signed_to_float((table.look_up(codes) & splat(255u)) - splat(128u));
      const Floats weighted = importance ? values * splat(importance[i]) : values;
      products = products + weighted * levels[i], squares = squares + weighted * values;
    }
    const Floats fitted = products / squares, gain = products * fitted;
    const Mask is_better = signed_less(bits_of(best), bits_of(gain));
    best = select(is_better, gain, best), scale = select(is_better, fitted, scale);
  }
  store(scales, scale * peak / splat(kSearchLevels));
  const Floats inverse = inverse_of(load(scales));
  for (int quad = 0; quad < 4; ++quad) {
    Ints bytes = splat(0u);
    for (int i = 0; i < 8; ++i)
      bytes = bytes | nearest_codes(edges, x[i / 4 * 16 + 4 * quad + i % 4] * inverse)
                          << (i % 4 * 8 + i / 4 * 4);
    store(reinterpret_cast<float*>(planes + quad * kPlane), from_bits(bytes));
  }
}

}  // namespace bitlean::BITLEAN_ISA
