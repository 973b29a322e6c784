// The input of a product, made ready for one weight.
#pragma once

#include "matrix/int8_codes.h"
#include "matrix/packing.h"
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
  // for. Floats get the packing of `dtype`.
  Operand(const BitleanWeight& weight, int64_t rows, bool as_codes, Arena& arena,
          int64_t dtype = BITLEAN_FLOAT32)
      : weight_(&weight),
        depth_(padded_columns(weight)),
        dtype_(dtype),
        has_codes_(as_codes && weight.run_norm) {
    if (has_codes_) {
      tiles_ = arena.take<CodeTile>(pieces(rows, kTileRows) * pieces(depth_, kSpan));
    } else {
      floats_ = arena.take<float>(rows * stride());
    }
    kept_ = arena.take<float>(rows * weight.float_count);
  }

  bool has_codes() const { return has_codes_; }
  int64_t dtype() const { return dtype_; }
  // Off a power of two, or a tile's rows would share their cache sets.
  int64_t stride() const { return depth_ + 16; }
  const float* floats(int64_t row) const { return floats_ + row * stride(); }
  CodeTile* tile(int64_t row, int64_t column) const {
    return tiles_ + row / kTileRows * pieces(depth_, kSpan) + column / kSpan;
  }
  // The row's values in the weight's float columns.
  const float* kept(int64_t row) const { return kept_ + row * weight_->float_count; }

  // Takes up to a tile's rows, which follow each other in `data` from element `first` on.
  void put_rows(int64_t row, int64_t rows, const void* data, int64_t dtype, int64_t first) const {
    alignas(64) float spans[kTileRows][kSpan];
    const int64_t columns = weight_->columns;
    for (int64_t column = 0; column < depth_; column += kSpan) {
      for (int64_t r = 0; r < rows; ++r) {
        read_floats(data, dtype, first + r * columns + column, least(kSpan, columns - column),
                    spans[r]);
      }
      put_spans(row, rows, column, spans);
    }
  }

  // `row` starts a tile. The spans are zero in the padding, and are used up.
  void put_spans(int64_t row, int64_t rows, int64_t column, float (*spans)[kSpan]) const {
    const int64_t count = least(kSpan, depth_ - column);
    for (int64_t i = 0; i < weight_->float_count; ++i) {
      const uint64_t place = weight_->float_columns[i] - column;
      for (int64_t r = 0; place < uint64_t(count) && r < rows; ++r) {
        kept_[(row + r) * weight_->float_count + i] = spans[r][place];
        spans[r][place] = 0;
      }
    }
    for (int64_t r = 0; r < rows; ++r) rotate(spans[r], count, weight_->rotation);
    if (weight_->run_norm && count == kSpan) {
      round_spans(row, rows, column, spans, Constant<kSpan>());
    } else if (weight_->run_norm) {
      round_spans(row, rows, column, spans, Variable{count});
    }
    for (int64_t r = 0; !has_codes_ && r < rows; ++r) {
      with_packing(dtype_, [&](auto packing) {
        pack<decltype(packing)>(spans[r], count,
                                floats_ + (row + r) * stride() + column / packing.kPerLane);
      });
    }
  }

 private:
  struct Variable {
    int64_t value;
  };

  // Each step waits long on the one before it, so all rows take it before any takes the next.
  template <class Count>
  void round_spans(int64_t row, int64_t rows, int64_t column, float (*spans)[kSpan],
                   Count count) const {
    const float norm_limit = float(32767 / int32_t(weight_->run_norm));
    float peaks[kTileRows];
    Grid grids[kTileRows];
    for (int r = 0; r < rows; ++r) peaks[r] = peak_of(spans[r], count.value);
    for (int r = 0; r < rows; ++r) {
      grids[r] = choose_grid<true>(spans[r], count.value, peaks[r], norm_limit);
    }
    if (has_codes_) {
      CodeTile& codes = *tile(row, column);
      for (int r = 0; r < rows; ++r) put_codes(spans[r], count.value, grids[r], codes, r);
    } else {
      for (int r = 0; r < rows; ++r) round_in_place(spans[r], count.value, grids[r]);
    }
  }

  BITLEAN_INLINE static void round_in_place(float* span, int64_t count, Grid grid) {
    for (float* group = span; group < span + count; group += kGroup) {
      Ints codes[kGroupVectors];
      encode_group(group, grid, codes);
      for (int i = 0; i < kGroupVectors; ++i) {
        store(group + i * kLanes, signed_to_float(codes[i]) * splat(grid.scale));
      }
    }
  }

  BITLEAN_INLINE static void put_codes(const float* span, int64_t count, Grid grid, CodeTile& tile,
                                       int row) {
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
  int64_t depth_ = 0, dtype_ = BITLEAN_FLOAT32;
  bool has_codes_ = false;
  CodeTile* tiles_ = nullptr;
  float *floats_ = nullptr, *kept_ = nullptr;
};

}  // namespace bitlean::BITLEAN_ISA
