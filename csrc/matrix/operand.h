// The input of a product, made ready for one weight.
#pragma once

#include "matrix/int8_codes.h"
#include "matrix/rotation.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kTileRows = 6;

// The columns whose products share an accumulator. A span's sum is always an exact integer.
constexpr int kIntegerDepth = kNarrowSums ? kGroup : kSpan;

// One span of a tile's rows.
struct alignas(64) CodeTile {
  int8_t codes[kTileRows][kSpan];
  // A sum starts from here, which cancels the 128 that was added to the weights.
  uint32_t starts[kTileRows][kSpan / kIntegerDepth];
  float scales[kTileRows];
};

constexpr int64_t padded_columns(const BitleanWeight& weight) {
  return round_up(weight.columns, kGroup);
}

class Operand {
 public:
  Operand() = default;

  // Inputs that `weight` wants as int8 are kept as codes if `as_codes`, else as what they stand
  // for.
  Operand(const BitleanWeight& weight, int64_t rows, bool as_codes, Arena& arena)
      : weight_(&weight), depth_(padded_columns(weight)), has_codes_(as_codes && weight.run_norm) {
    if (has_codes_) {
      tiles_ = arena.take<CodeTile>(pieces(rows, kTileRows) * pieces(depth_, kSpan));
    } else {
      floats_ = arena.take<float>(rows * stride());
    }
    kept_ = arena.take<float>(rows * weight.float_count);
  }

  bool has_codes() const { return has_codes_; }
  // Off a power of two, or a tile's rows would share their cache sets.
  int64_t stride() const { return depth_ + 16; }
  const float* floats(int64_t row) const { return floats_ + row * stride(); }
  CodeTile* tile(int64_t row, int64_t column) const {
    return tiles_ + row / kTileRows * pieces(depth_, kSpan) + column / kSpan;
  }
  // The row's values in the weight's float columns.
  const float* kept(int64_t row) const { return kept_ + row * weight_->float_count; }

  void put_row(int64_t row, const void* data, int64_t dtype, int64_t first) const {
    alignas(64) float span[kSpan];
    for (int64_t column = 0; column < depth_; column += kSpan) {
      read_floats(data, dtype, first + column, least(kSpan, weight_->columns - column), span);
      put_span(row, column, span);
    }
  }

  // `span` is zero in the padding, and is used up.
  void put_span(int64_t row, int64_t column, float* span) const {
    const int64_t count = least(kSpan, depth_ - column);
    for (int64_t i = 0; i < weight_->float_count; ++i) {
      const uint64_t place = weight_->float_columns[i] - column;
      if (place >= uint64_t(count)) continue;
      kept_[row * weight_->float_count + i] = span[place];
      span[place] = 0;
    }
    rotate(span, count, weight_->rotation);
    if (has_codes_) return put_codes(span, count, *tile(row, column), row % kTileRows);
    if (weight_->run_norm) round_in_place(span, count);
    float* to = floats_ + row * stride() + column;
    for (int i = 0; i < count; i += kLanes) store(to + i, load(span + i));
  }

 private:
  BITLEAN_INLINE Grid grid_of(const float* span, int64_t count) const {
    return choose_grid<true>(span, count, float(32767 / int32_t(weight_->run_norm)));
  }

  void round_in_place(float* span, int64_t count) const {
    const Grid grid = grid_of(span, count);
    for (float* group = span; group < span + count; group += kGroup) {
      Ints codes[kGroupVectors];
      encode_group(group, grid, codes);
      for (int i = 0; i < kGroupVectors; ++i) {
        store(group + i * kLanes, signed_to_float(codes[i]) * splat(grid.scale));
      }
    }
  }

  void put_codes(const float* span, int64_t count, CodeTile& tile, int row) const {
    const Grid grid = grid_of(span, count);
    tile.scales[row] = grid.scale;
    for (int first = 0; first < count; first += kIntegerDepth) {
      Ints sums = splat(0u);
      for (int i = first; i < least(first + kIntegerDepth, count); i += kGroup) {
        Ints codes[kGroupVectors];
        encode_group(span + i, grid, codes);
        store_group(tile.codes[row] + i, codes);
        BITLEAN_UNROLL for (Ints some : codes) sums = sums + some;
      }
      tile.starts[row][first / kIntegerDepth] = start_of(sums);
    }
  }

  BITLEAN_INLINE static uint32_t start_of(Ints sums) {
    if constexpr (!kNarrowSums) return reduce_sum(sums) * -128;
    const uint32_t both = reduce_sum(sums << ((lane_numbers() & splat(2u)) << 3));
    const uint32_t lower = int16_t(both);
    return (lower * -128 & 0xFFFF) | (both - lower) * -128;
  }

  const BitleanWeight* weight_ = nullptr;
  int64_t depth_ = 0;
  bool has_codes_ = false;
  CodeTile* tiles_ = nullptr;
  float *floats_ = nullptr, *kept_ = nullptr;
};

}  // namespace bitlean::BITLEAN_ISA
