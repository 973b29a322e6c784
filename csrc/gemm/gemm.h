// input * weight^T, one macro-tile of the result at a time.
#pragma once

#include "gemm/epilogue.h"
#include "gemm/packing.h"
#include "parallel.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kMacroRows = 64 * kTileRows;
// This much of a packed panel stays in the first-level cache while all rows of a macro-tile pass by
// it.
constexpr int kPackedBytes = kPanel > 16 ? 32768 : 16384;

// One thread's.
struct alignas(64) Scratch {
  float packed[kPackedBytes / 4];
  float sums[kMacroRows][kBlock];
};

// What to fetch, in as many steps, while some rows of input pass the part of a panel at `row` and
// `column`: the next part, since many would drive more out of the cache. With few, a share of the
// next panel, which is contiguous in every layout.
inline Prefetcher what_follows(const BitleanWeight& weight, int64_t row, int64_t column,
                               int64_t depth, int64_t input_rows, int64_t steps) {
  int64_t columns = padded_columns(weight), bits = weight.kind == BITLEAN_FLOAT_PANELS ? 32
                                                   : is_in_float_panels(weight)        ? 16
                                                                                       : 8;
  StoredFormats::find(weight.kind, [&](auto format) {
    columns = format.stored_columns(weight), bits = format.kBits;
  });
  const bool is_few = input_rows <= 8 * kTileRows;
  if (!is_few) column = column + depth < columns ? column + depth : 0;
  if (is_few || column == 0) row += kPanel;
  if (row >= weight.rows) return {};
  auto bytes = [&](int64_t count) { return count * bits / 8; };
  const int64_t stride = bytes(columns), width = bytes(least(depth, columns - column));
  const uintptr_t panel = uintptr_t(weight.codes) + (weight.first_row + row) * stride;
  if (is_few || is_in_panels(weight)) {
    return {panel + bytes(column) * kPanel, width * kPanel, steps};
  }
  return {panel + bytes(column), width, steps, kPanel, stride};
}

template <class Lanes>
void add_tiles(const PackedInput& input, const BitleanWeight& weight, const MacroTile& tile,
               Scratch& scratch) {
  constexpr int kPerLane = Lanes::kPerLane;
  const int64_t total_depth = padded_columns(weight);
  const int64_t step = kPackedBytes / kPanel / (input.has_codes() ? 1 : 4 / kPerLane);
  for (int64_t first = 0; first < tile.columns; first += kPanel) {
    const int64_t weight_row = tile.column + first;
    for (int64_t k = 0; k < total_depth; k += step) {
      const int64_t depth = least(step, total_depth - k);
      const int64_t steps = ceil_div(tile.rows, kTileRows) *
                            ceil_div(depth, kGroup * (input.has_codes() ? 1 : kPerLane));
      Prefetcher ahead = what_follows(weight, weight_row, k, step, tile.rows, steps);
      if (!input.has_codes()) {
        const float* packed = pack_float_panel<Lanes>(weight, weight_row, k, depth, scratch.packed);
        float_gemm<Lanes>({input.floats(tile.row) + k / kPerLane, input.stride()}, tile.rows,
                          {packed, kPanel}, depth / kPerLane, kPanel,
                          {scratch.sums[0] + first, k == 0}, ahead);
        continue;
      }
      const uint8_t* packed = pack_int8_panel(weight, weight_row, k, depth, scratch.packed);
      for (int64_t row = 0; row < tile.rows; row += kTileRows) {
        with_constant<kTileRows>(tile.rows - row, [&](auto count) {
          int8_microkernel<decltype(count)::value>(input.tile(tile.row + row, k), packed, depth,
                                                   {scratch.sums[row] + first, k == 0}, ahead);
        });
      }
    }
  }
  // The epilogue takes whole groups.
  for (int64_t i = round_up(tile.columns, kPanel); i % kGroup; i += kLanes) {
    for (int64_t row = 0; row < tile.rows; ++row) store(scratch.sums[row] + i, splat(0.0f));
  }
}

// Cuts a result into macro-tiles, enough of them to keep all threads busy to the end.
class MacroTiles {
 public:
  MacroTiles(int64_t rows, int64_t columns, int64_t threads, bool whole_blocks)
      : rows_(rows),
        columns_(columns),
        height_(round_up(ceil_div(rows, ceil_div(rows, kMacroRows)), kTileRows)) {
    const int64_t narrowest = whole_blocks || threads == 1 ? kBlock : greatest(kPanel, kGroup);
    while (width_ > narrowest && count() < 8 * threads) width_ /= 2;
  }

  // Where the right factor needs no packing, so that low macro-tiles cost little.
  static MacroTiles of_whole_blocks(int64_t rows, int64_t columns, int64_t threads) {
    MacroTiles tiles(rows, columns, threads, true);
    while (threads > 1 && tiles.height_ > 12 * kTileRows && tiles.count() < 8 * threads) {
      tiles.height_ = round_up(ceil_div(tiles.height_, 2), kTileRows);
    }
    return tiles;
  }

  int64_t count() const { return ceil_div(rows_, height_) * ceil_div(columns_, width_); }

  MacroTile operator[](int64_t index) const {
    const int64_t across = ceil_div(columns_, width_);
    const int64_t row = index / across * height_, column = index % across * width_;
    return {row, least(height_, rows_ - row), column, least(width_, columns_ - column)};
  }

 private:
  int64_t rows_, columns_, height_, width_ = kBlock;
};

// Calls body(first row, rows, worker) for each tile's rows.
template <class Body>
bool for_each_tile(const BitleanRuntime& runtime, int64_t rows, const Body& body) {
  return for_each_index(runtime, ceil_div(rows, kTileRows), [&](int64_t tile, int64_t worker) {
    body(tile * kTileRows, least(kTileRows, rows - tile * kTileRows), worker);
  });
}

// Calls body(row, worker) for each row.
template <class Body>
bool for_each_row(const BitleanRuntime& runtime, int64_t rows, const Body& body) {
  return for_each_tile(runtime, rows, [&](int64_t first, int64_t count, int64_t worker) {
    for (int64_t row = first; row < first + count; ++row) body(row, worker);
  });
}

// `scratches` has one for each thread. Returns false if the threads fail.
inline bool gemm(const BitleanRuntime& runtime, const PackedInput& input, int64_t rows,
                 const BitleanWeight& weight, const Epilogue& epilogue, Scratch* scratches) {
  const MacroTiles tiles(rows, weight.rows, runtime.threads, false);
  return for_each_index(runtime, tiles.count(), [&](int64_t index, int64_t worker) {
    const MacroTile tile = tiles[index];
    with_lanes(input.dtype(), [&](auto lanes) {
      add_tiles<decltype(lanes)>(input, weight, tile, scratches[worker]);
    });
    apply_epilogue(input, weight, tile, epilogue, scratches[worker].sums, !input.has_codes());
  });
}

}  // namespace bitlean::BITLEAN_ISA
