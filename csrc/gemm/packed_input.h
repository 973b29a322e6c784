// A GEMM's input, packed for one weight: as floats, or as codes with a scale for each block.
#pragma once

#include "gemm/lanes.h"
#include "quant/int8_codes.h"
#include "quant/nibble_format.h"
#include "quant/rotation.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kTileRows = 6;

// The columns whose products share an accumulator. A block's sum is always an exact integer.
constexpr int kIntegerDepth = kNarrowSums ? kGroup : kBlock;

// One block of a tile's rows.
struct alignas(64) CodeTile {
  int8_t codes[kTileRows][kBlock];
  // A sum starts from here, which cancels the 128 that was added to the weights.
  uint32_t starts[kTileRows][kBlock / kIntegerDepth];
  float scales[kTileRows];
};

class PackedInput {
 public:
  PackedInput() = default;

  // Inputs that `weight` wants as int8 are kept as codes, but for gemv as what they stand
  // for. Floats get the lanes of `dtype`.
  PackedInput(const BitleanWeight& weight, int64_t rows, bool for_gemv, Arena& arena,
              int64_t dtype = BITLEAN_FLOAT32)
      : weight_(&weight),
        depth_(padded_columns(weight)),
        dtype_(dtype),
        has_codes_(!for_gemv && weight.run_norm),
        shuffles_(for_gemv && Nibbles::has_whole_groups(weight)) {
    if (has_codes_) {
      tiles_ = arena.take<CodeTile>(ceil_div(rows, kTileRows) * ceil_div(depth_, kBlock));
    } else {
      floats_ = arena.take<float>(rows * stride());
    }
    outliers_ = arena.take<float>(rows * weight.outlier_count);
  }

  bool has_codes() const { return has_codes_; }
  int64_t dtype() const { return dtype_; }
  // Off a power of two, or a tile's rows would share their cache sets.
  int64_t stride() const { return depth_ + 16; }
  const float* floats(int64_t row) const { return floats_ + row * stride(); }
  CodeTile* tile(int64_t row, int64_t column) const {
    return tiles_ + row / kTileRows * ceil_div(depth_, kBlock) + column / kBlock;
  }
  // The row's values in the weight's outlier columns.
  const float* outliers(int64_t row) const { return outliers_ + row * weight_->outlier_count; }

  // Takes the rows of one tile, which follow each other in `data` from element `first` on.
  void put_rows(int64_t row, int64_t rows, const void* data, int64_t dtype, int64_t first) const {
    alignas(64) float blocks[kTileRows][kBlock];
    const int64_t columns = weight_->columns;
    for (int64_t column = 0; column < depth_; column += kBlock) {
      const int64_t count = least(kBlock, depth_ - column);
      // Most blocks are rotated straight from where they lie.
      bool is_direct =
          dtype == BITLEAN_FLOAT32 && weight_->rotation > 1 && column + count <= columns;
      for (int64_t i = 0; i < weight_->outlier_count; ++i)
        is_direct &= uint64_t(weight_->outlier_columns[i] - column) >= uint64_t(count);
      for (int64_t r = 0; r < rows; ++r) {
        const int64_t start = first + r * columns + column;
        if (!is_direct) {
          read_floats(data, dtype, start, least(kBlock, columns - column), blocks[r]);
          set_outliers_aside(row + r, column, count, blocks[r]);
        }
        rotate(is_direct ? static_cast<const float*>(data) + start : blocks[r], count,
               weight_->rotation, weight_->has_signs, blocks[r]);
      }
      put_blocks(row, rows, column, blocks);
    }
  }

 private:
  struct Variable {
    int64_t value;
  };

  void set_outliers_aside(int64_t row, int64_t column, int64_t count, float* block) const {
    for (int64_t i = 0; i < weight_->outlier_count; ++i) {
      const uint64_t place = weight_->outlier_columns[i] - column;
      if (place >= uint64_t(count)) continue;
      outliers_[row * weight_->outlier_count + i] = block[place];
      block[place] = 0;
    }
  }

  // `row` starts a tile. The blocks are rotated, and are used up.
  void put_blocks(int64_t row, int64_t rows, int64_t column, float (*blocks)[kBlock]) const {
    const int64_t count = least(kBlock, depth_ - column);
    if (weight_->run_norm && count == kBlock) {
      round_blocks(row, rows, column, blocks, Constant<kBlock>());
    } else if (weight_->run_norm) {
      round_blocks(row, rows, column, blocks, Variable{count});
    }
    for (int64_t r = 0; !has_codes_ && r < rows; ++r) {
      for (int i = 0; shuffles_ && i < count; i += kLanes)
        store(blocks[r] + i, NibbleTable::shuffle(load(blocks[r] + i)));
      with_lanes(dtype_, [&](auto lanes) {
        pack<decltype(lanes)>(blocks[r], count,
                              floats_ + (row + r) * stride() + column / lanes.kPerLane);
      });
    }
  }

  // Each step waits long on the one before it, so all rows take it before any takes the next.
  template <class Count>
  void round_blocks(int64_t row, int64_t rows, int64_t column, float (*blocks)[kBlock],
                    Count count) const {
    const float norm_limit = float(32767 / int32_t(weight_->run_norm));
    float absmaxes[kTileRows];
    Grid grids[kTileRows];
    for (int r = 0; r < rows; ++r) absmaxes[r] = absmax_of(blocks[r], count.value);
    for (int r = 0; r < rows; ++r) {
      grids[r] = choose_grid<true>(blocks[r], count.value, absmaxes[r], norm_limit);
    }
    if (has_codes_) {
      CodeTile& codes = *tile(row, column);
      for (int r = 0; r < rows; ++r) put_codes(blocks[r], count.value, grids[r], codes, r);
    } else {
      for (int r = 0; r < rows; ++r) round_in_place(blocks[r], count.value, grids[r]);
    }
  }

  BITLEAN_INLINE static void round_in_place(float* block, int64_t count, Grid grid) {
    for (float* group = block; group < block + count; group += kGroup) {
      Ints codes[kGroupVectors];
      quantize_group(group, grid, codes);
      for (int i = 0; i < kGroupVectors; ++i) {
        store(group + i * kLanes, signed_to_float(codes[i]) * splat(grid.scale));
      }
    }
  }

  BITLEAN_INLINE static void put_codes(const float* block, int64_t count, Grid grid, CodeTile& tile,
                                       int row) {
    tile.scales[row] = grid.scale;
    for (int first = 0; first < count; first += kIntegerDepth) {
      Ints sums = splat(0u);
      for (int i = first; i < least(first + kIntegerDepth, count); i += kGroup) {
        Ints codes[kGroupVectors];
        quantize_group(block + i, grid, codes);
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
  bool has_codes_ = false, shuffles_ = false;
  CodeTile* tiles_ = nullptr;
  float *floats_ = nullptr, *outliers_ = nullptr;
};

}  // namespace bitlean::BITLEAN_ISA
