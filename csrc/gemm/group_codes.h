// The input of gemm/grouped.h: int8 codes with scales for each group of 32 columns.
//
// Where sums are narrow, widening each pair of products would take a third of the time. So a group
// adds up in 16 bits, as two runs of 16 products. Each run is rounded on a grid of its own, coarse
// enough that no weights can overflow its sum. Its scale is a whole multiple of its row's, so the
// instruction that widens the two sums also scales them. Runs under 1/16,000 of the row's greatest
// can thus have fewer levels, which the rounding of that one's weights hides by far.
//
// Where sums are wide, scaling them takes turns with the products on the same multipliers. So a
// group's scale is its row's times a power of two, which the exponent of its sum's start applies
// for nothing. The row's scale fits its greatest group, whose rounding counts most.
//
// Both cost up to two bits of each code, so weights of 8 bits take neither.
#pragma once

#include "quant/int8_codes.h"

namespace bitlean::BITLEAN_ISA {

// An integer sum that starts from these bits is a float as it stands, which spares converting it.
constexpr float kFloatStart = 0x1.8p23f;

// One group of an input row. All but the codes and starts is in units of the row's scale.
struct alignas(64) InputGroup {
  int8_t codes[kGroup];
  // Of the whole and of each half; they cancel the 128 that weights have. With runs, each is two of
  // 16 bits.
  uint32_t starts[3];
  uint32_t run_scales;   // two of 16 bits
  float scale, bias;     // without runs; the bias takes off the start's value
  float sum, first_sum;  // of the whole and of its first half, which minima multiply
};

// Zero for fine codes. Wide sums have room for any run.
constexpr int run_limit_for(const BitleanGroups& groups) {
  if (groups.bits == 8) return 0;
  if (!kNarrowSums) return 16 * 127;
  return run_limit_beside(groups.is_nonlinear ? 127 : 32);
}

class GroupCodes {
 public:
  static constexpr int kMostRows = 128;

  GroupCodes() = default;
  GroupCodes(const BitleanWeight& weight, int64_t rows, Arena& arena)
      : columns_(weight.columns),
        groups_(padded_columns(weight) / kGroup),
        run_limit_(run_limit_for(weight.groups)) {
    // A band's input stays in the second-level cache, and its sums in the first.
    const int64_t most =
        least(greatest((1 << 19) / (groups_ * int64_t(sizeof(InputGroup))), 32), kMostRows);
    height_ = round_up(ceil_div(rows, ceil_div(rows, most)), 4);
    inputs_ = arena.take<InputGroup>(round_up(rows, height_) * groups_);
    row_scales_ = arena.take<float>(rows);
  }

  int64_t height() const { return height_; }
  // The rows of a band follow each other.
  InputGroup* band(uint32_t index) const { return inputs_ + index * groups_ * height_; }
  float row_scale(int64_t row) const { return row_scales_[row]; }

  void put_rows(int64_t row, int64_t rows, const void* data, int64_t dtype) const {
    for (int64_t r = 0; r < rows; ++r) {
      auto for_each_block = [&](const auto& body) BITLEAN_INLINE_LAMBDA {
        alignas(64) float block[kBlock];
        for (int64_t column = 0; column < columns_; column += kBlock) {
          const int64_t count = least(kBlock, columns_ - column), first = r * columns_ + column;
          const bool is_direct = dtype == BITLEAN_FLOAT32 && count % kGroup == 0;
          if (!is_direct) read_floats(data, dtype, first, count, block);
          body(is_direct ? static_cast<const float*>(data) + first : block, count);
        }
      };
      const uint32_t place = row + r, height = height_;
      InputGroup* to = band(place / height) + place % height;
      if (!kNarrowSums || !run_limit_) {
        Ints absmaxes = splat(0u);
        if (run_limit_) {
          for_each_block([&](const float* values, int64_t count) {
            for (int i = 0; i < count; i += kLanes)
              absmaxes = max(absmaxes, magnitude_bits(load(values + i)));
          });
        }
        const float absmax = first_lane(from_bits(splat(reduce_max(absmaxes))));
        const float factor = full_grid(absmax).levels ? 127 / absmax : 1;
        row_scales_[place] = 1 / factor;
        for_each_block([&](const float* values, int64_t count) {
          for (int i = 0; i < count; i += kGroup, to += height)
            round_group(values + i, factor, run_limit_, *to);
        });
        continue;
      }
      Ints sizes = splat(0u);
      for_each_block([&](const float* values, int64_t count) {
        for (int i = 0; i < count; i += kGroup) sizes = max(sizes, bits_of(run_sizes(values + i)));
      });
      // A power of two so far above the greatest that all runs' scales fit 16 bits.
      const Floats greatest = from_bits(splat(reduce_max(sizes))) * splat(2.02f);
      const float bound = first_lane(from_bits(bits_of(greatest) & splat(0x7F800000u)));
      const Grid grid = full_grid(bound);
      row_scales_[place] = grid.levels ? bound / kRowLevels : grid.scale;
      for_each_block([&](const float* values, int64_t count) {
        for (int i = 0; i < count; i += kGroup, to += height) round_runs(values + i, grid, *to);
      });
    }
  }

 private:
  static constexpr float kRowLevels = 0x1p22f;

  BITLEAN_INLINE static void round_group(const float* values, float factor, bool is_coarse,
                                         InputGroup& to) {
    Floats x[kGroupVectors];
    Ints absmaxes = splat(0u), codes[kGroupVectors];
    BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) x[i] =
        load(values + i * kLanes) * splat(factor);
    BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      absmaxes = max(absmaxes, magnitude_bits(x[i]));
      // Or a pair of products could saturate.
      if constexpr (kNarrowSums) absmaxes = max(absmaxes, magnitude_bits(x[i] + partners<1>(x, i)));
    }
    const Grid grid = full_grid(first_lane(from_bits(splat(reduce_max(absmaxes)))));
    // Up to a power of two, unless only its last bits are above one. Or else two bits shorter, so
    // that its product with the start is exact.
    const Ints bits = bits_of(splat(grid.scale));
    to.scale = first_lane(from_bits(is_coarse && grid.levels
                                        ? (bits + splat(0x7FFF00u)) & splat(0x7F800000u)
                                        : bits & splat(~3u)));
    to.bias = -kFloatStart * to.scale;
    BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      codes[i] = grid.levels ? round_to_signed(x[i] * splat(1 / to.scale)) : splat(0u);
    }
    store_group(to.codes, codes);
    const HalfSums sums(reduce_sum(by_half(codes)));
    const int32_t parts[] = {sums.whole(), sums.first, sums.second};
    const uint32_t start = of_run<0>(bits_of(splat(is_coarse ? -to.bias : kFloatStart)));
    for (int i = 0; i < 3; ++i) to.starts[i] = start - 128 * kSumsHaveOffset * parts[i];
    to.sum = to.scale * sums.whole(), to.first_sum = to.scale * sums.first;
  }

  BITLEAN_INLINE static Floats magnitude(Floats x) { return from_bits(magnitude_bits(x)); }

  // In each lane, the sum of the magnitudes of its run.
  BITLEAN_INLINE static Floats run_sizes(const float* values) {
    Floats sizes = magnitude(load(values));
    BITLEAN_UNROLL for (int i = kLanes; i < kGroup; i += kLanes) sizes =
        sizes + magnitude(load(values + i));
    return across_run(sizes, [](Floats a, Floats b) { return a + b; });
  }

  // `grid` is that of the row's bound.
  BITLEAN_INLINE void round_runs(const float* values, const Grid& grid, InputGroup& to) const {
    static constexpr float kNothing[kGroup] = {};
    if (!grid.levels) values = kNothing;
    Floats x[kGroupVectors], peaks = splat(0.0f);
    BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) x[i] = load(values + i * kLanes);
    BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      // A pair of products must not saturate either.
      peaks = max(peaks, max(magnitude(x[i]), magnitude(x[i] + partners<1>(x, i))));
    }
    peaks = across_run(peaks, [](Floats a, Floats b) { return max(a, b); });
    const Floats inverse = splat(grid.inverse_absmax);
    const Floats needed = max(peaks, run_sizes(values) * splat(127.0f / run_limit_)) * inverse;
    // Rounded up, unless only its last bits are above a whole number.
    const Ints scales =
        truncate_to_signed(needed * splat(kRowLevels / 127 * (1 - 0x1p-20f))) + splat(1u);
    const Floats factors = splat(kRowLevels) / signed_to_float(scales);
    Ints codes[kGroupVectors];
    BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) codes[i] =
        round_to_signed(x[i] * inverse * factors);
    store_group(to.codes, codes);

    const Floats run_sums = across_run(from_bits(by_half(codes)), [](Floats a, Floats b) {
      return from_bits(bits_of(a) + bits_of(b));
    });
    const HalfSums lower(of_run<0>(bits_of(run_sums))), upper(of_run<1>(bits_of(run_sums)));
    auto start = [](uint32_t a, uint32_t b) { return (a * -128 & 0xFFFF) | b * -128 << 16; };
    to.starts[0] = start(lower.whole(), upper.whole());
    to.starts[1] = start(lower.first, upper.first),
    to.starts[2] = start(lower.second, upper.second);
    const int32_t of_lower = of_run<0>(scales), of_upper = of_run<1>(scales);
    to.run_scales = of_lower | of_upper << 16;
    to.sum = float(of_lower * lower.whole() + of_upper * upper.whole());
    to.first_sum = float(of_lower * lower.first + of_upper * upper.first);
  }

  template <int kRun>
  BITLEAN_INLINE static uint32_t of_run(Ints lanes) {
    Floats x = from_bits(lanes);
    if constexpr (kRun && kLanes > 2) x = partners<2>(&x, 0);
    const float lane = first_lane(x);
    uint32_t bits;
    return memcpy(&bits, &lane, 4), bits;
  }

  // Adds a group's vectors, its first half in the lower 16 bits and its second in the upper.
  BITLEAN_INLINE static Ints by_half(const Ints* codes) {
    Ints sums = splat(0u);
    BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      sums = sums + (codes[i] << (i * kLanes / 16 * 16));
    }
    return sums;
  }
  struct HalfSums {
    int32_t first, second;

    explicit HalfSums(uint32_t both) : first(int16_t(both)), second(int32_t(both - first) >> 16) {}
    int32_t whole() const { return first + second; }
  };

  int64_t columns_ = 0, groups_ = 0, height_ = 0;
  int run_limit_ = 0;
  InputGroup* inputs_ = nullptr;
  float* row_scales_ = nullptr;
};

}  // namespace bitlean::BITLEAN_ISA
