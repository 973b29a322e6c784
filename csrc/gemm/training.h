// The products of training, which round both factors to int8 along whichever dimension is summed.
// backends/reference/rounded_products.py is the specification.
#pragma once

#include "gemm/linear.h"
#include "quant/columns.h"

namespace bitlean::BITLEAN_ISA {

// The right factor is rounded this much at a time, so that the workspace does not grow with it.
constexpr int64_t kPanelBytesAtOnce = 4 << 20;
constexpr int64_t kColumnsPerTask = 2 * kBlock;

// Calls body(first row, first column, column block) for the column blocks of a matrix, with room
// for the column block.
template <class Body>
bool for_each_column_block(const BitleanRuntime& runtime, int64_t rows, int64_t columns,
                           const Body& body) {
  const int64_t across = ceil_div(columns, kColumnsPerTask);
  return for_each_index(runtime, ceil_div(rows, kBlock) * across, [&](int64_t index, int64_t) {
    ColumnBlock source;
    const int64_t first = index % across * kColumnsPerTask;
    for (int64_t i = first; i < least(first + kColumnsPerTask, columns); i += kColumnsAtOnce) {
      body(index / across * kBlock, i, source);
    }
  });
}

// [rows][depth] times [depth][columns].
class TrainingGemm {
 public:
  // `summed` has the depth for its columns, and tells how rows of the left factor are treated.
  TrainingGemm(const BitleanRuntime& runtime, const BitleanWeight& summed, int64_t rows,
               int64_t columns)
      : runtime_(runtime),
        summed_(summed),
        rows_(rows),
        columns_(columns),
        depth_(padded_columns(summed)),
        blocks_(ceil_div(depth_, kBlock)),
        width_(least(round_up(columns, kBlock),
                     round_up(ceil_div(kPanelBytesAtOnce, depth_), kBlock))) {
    if (summed_.rotation == 1) summed_.rotation = right_rotation_ = rotation_for(depth_);
    summed_.run_norm = kEvenRunNorm;
  }

  void lay_out(Arena& arena) {
    left_ = PackedInput(summed_, least(rows_, kRowsAtOnce), false, arena);
    right_ = arena.take<PanelBlock>(width_ / kPanel * blocks_);
    scratches_ = arena.take<Scratch>(runtime_.threads);
  }

  const PackedInput& left() const { return left_; }
  int64_t rotation() const { return summed_.rotation; }
  int block_length(int64_t first) const { return int(least(kBlock, depth_ - first)); }

  // For some rows at a time, put_left(first, count) fills in the left factor, and
  // finish(first, tile, scratch) takes the sums. read_right(row, column, to) fills
  // a column block.
  template <class PutLeft, class ReadRight, class Finish>
  bool run(const PutLeft& put_left, const ReadRight& read_right, const Finish& finish) const {
    bool ok = true;
    for (int64_t row = 0; ok && row < rows_; row += kRowsAtOnce) {
      const int64_t rows = least(kRowsAtOnce, rows_ - row);
      ok = put_left(row, rows);
      for (int64_t column = 0; ok && column < columns_; column += width_) {
        const int64_t columns = least(width_, columns_ - column);
        auto round_right = [&](int64_t k, int64_t i, ColumnBlock& source) {
          read_right(k, column + i, source);
          quantize_to_panels(source, block_length(k), right_rotation_, block_at(k, i), blocks_);
        };
        const bool is_rounded = row && width_ >= columns_;
        ok = is_rounded || for_each_column_block(runtime_, depth_, columns, round_right);
        const MacroTiles tiles = MacroTiles::of_whole_blocks(rows, columns, runtime_.threads);
        ok = ok && for_each_index(runtime_, tiles.count(), [&](int64_t index, int64_t worker) {
               MacroTile tile = tiles[index];
               add_macro_tile(tile, scratches_[worker]);
               tile.column += column;
               finish(row, tile, scratches_[worker]);
             });
      }
    }
    return ok;
  }

 private:
  PanelBlock* block_at(int64_t k, int64_t column) const {
    return right_ + column / kPanel * blocks_ + k / kBlock;
  }

  void add_macro_tile(const MacroTile& tile, Scratch& scratch) const {
    constexpr int64_t kStep = kPackedBytes / kPanel;
    for (int64_t k = 0; k < depth_; k += kStep) {
      const int64_t depth = least(kStep, depth_ - k);
      // Rotating the result back takes its padding too.
      for (int64_t first = 0; first < round_up(tile.columns, kGroup); first += kPanel) {
        const PanelBlock* packed = block_at(k, tile.column + first);
        const bool is_last = first + kPanel >= tile.columns;
        const PanelBlock* next = is_last && k + kStep < depth_
                                     ? block_at(k + kStep, tile.column)
                                     : block_at(is_last ? 0 : k, tile.column + first + kPanel);
        Prefetcher ahead(uintptr_t(next), ceil_div(depth, kBlock) * sizeof *packed,
                         ceil_div(tile.rows, kTileRows) * depth / kGroup);
        for (int64_t row = 0; row < tile.rows; row += kTileRows) {
          with_constant<kTileRows>(tile.rows - row, [&](auto count) {
            int8_microkernel<decltype(count)::value, true>(
                left_.tile(tile.row + row, k), reinterpret_cast<const uint8_t*>(packed), depth,
                {scratch.sums[row] + first, k == 0}, ahead);
          });
        }
      }
    }
  }

  const BitleanRuntime& runtime_;
  BitleanWeight summed_;
  int64_t rows_, columns_, depth_, blocks_, width_;
  int64_t right_rotation_ = 1;  // none if it is stored rotated
  PackedInput left_;
  PanelBlock* right_ = nullptr;
  Scratch* scratches_ = nullptr;
};

inline int32_t rounded_linear(const BitleanRuntime& runtime, const BitleanWeight& weight,
                              const BitleanRows& input, const void* bias, void* output) {
  if (!is_stored(weight)) return BITLEAN_UNKNOWN_FORMAT;
  TrainingGemm gemm(runtime, weight, input.count, weight.rows);
  auto put_left = [&](int64_t first, int64_t rows) {
    return for_each_tile(runtime, rows, [&](int64_t row, int64_t count, int64_t) {
      gemm.left().put_rows(row, count, input.data, input.dtype, (first + row) * weight.columns);
    });
  };
  auto read_right = [&](int64_t k, int64_t row, ColumnBlock& source) {
    read_transposed_columns(weight, k, row, source);
  };
  auto finish = [&](int64_t first, const MacroTile& tile, Scratch& scratch) {
    const Epilogue epilogue{input.dtype, bias,
                            address_of(output, input.dtype, first * weight.rows)};
    apply_epilogue(gemm.left(), weight, tile, epilogue, scratch.sums, true);
  };
  return with_workspace([&](Arena& arena) { gemm.lay_out(arena); },
                        [&] { return gemm.run(put_left, read_right, finish); });
}

inline int32_t rounded_backward(const BitleanRuntime& runtime, const BitleanWeight& weight,
                                const BitleanRows& input, void* output) {
  if (!is_stored(weight) && !is_float_rows(weight)) return BITLEAN_UNKNOWN_FORMAT;
  TrainingGemm gemm(runtime, as_weight(nullptr, 0, 0, weight.rows), input.count, weight.columns);
  const int64_t stride = round_up(weight.rows, kGroup);
  float* floats;
  OutlierSums* exact;
  auto lay_out = [&](Arena& arena) {
    gemm.lay_out(arena);
    floats = arena.take<float>(runtime.threads * stride);
    exact = arena.take<OutlierSums>(least(input.count, kRowsAtOnce));
  };
  auto put_left = [&](int64_t first, int64_t rows) {
    return for_each_tile(runtime, rows, [&](int64_t top, int64_t count, int64_t worker) {
      gemm.left().put_rows(top, count, input.data, input.dtype, (first + top) * weight.rows);
      for (int64_t row = top; weight.outlier_count && row < top + count; ++row) {
        float* values = floats + worker * stride;
        read_floats(input.data, input.dtype, (first + row) * weight.rows, weight.rows, values);
        multiply_outliers(values, weight, exact[row]);
      }
    });
  };
  auto read_right = [&](int64_t k, int64_t column, ColumnBlock& source) {
    read_columns(weight, k, column, nullptr, source);
  };
  auto finish = [&](int64_t first, const MacroTile& tile, Scratch& scratch) {
    finish_backward(exact, weight, tile, input.dtype,
                    address_of(output, input.dtype, first * weight.columns), scratch);
  };
  return with_workspace(lay_out, [&] { return gemm.run(put_left, read_right, finish); });
}

// The bits of a row's greatest magnitude.
inline uint32_t absmax_of(const BitleanRows& rows, int64_t first, int64_t count) {
  Ints absmaxes = splat(0u);
  alignas(64) float block[kBlock];
  for (int64_t k = 0; k < count; k += kBlock) {
    const int64_t length = least(kBlock, count - k);
    read_floats(rows.data, rows.dtype, first + k, length, block);
    for (int i = 0; i < length; i += kLanes)
      absmaxes = max(absmaxes, magnitude_bits(load(block + i)));
  }
  return reduce_max(absmaxes);
}

inline int32_t weight_gradient(const BitleanRuntime& runtime, const BitleanWeight& input,
                               const BitleanRows& grad, const BitleanRows& output) {
  if (input.kind != BITLEAN_INT8) return BITLEAN_UNKNOWN_FORMAT;
  const int64_t tokens = grad.count;
  const BitleanWeight grads = as_weight(grad.data, grad.dtype, tokens, output.count);
  TrainingGemm gemm(runtime, as_weight(nullptr, 0, 0, tokens), output.count, input.columns);
  BitleanWeight balanced = input;
  float *grad_factors, *scales;
  auto lay_out = [&](Arena& arena) {
    gemm.lay_out(arena);
    grad_factors = arena.take<float>(tokens);
    balanced.scales = scales = arena.take<float>(tokens);
  };
  auto balance = [&](int64_t token, int64_t) {
    const uint32_t absmax = absmax_of(grad, token * output.count, output.count);
    const float scale = input.scales[token];
    const int32_t gap =
        int32_t(reduce_max(magnitude_bits(splat(scale))) >> 23) - int32_t(absmax >> 23);
    const int32_t shift = int32_t(greatest(least(gap >> 1, 126), -126));
    auto power = [](int32_t n) { return first_lane(from_bits(splat(uint32_t(127 + n) << 23))); };
    grad_factors[token] = scale == 0 ? 0 : power(shift);
    scales[token] = scale * (absmax == 0 ? 0 : power(-shift));
  };
  auto put_left = [&](int64_t first, int64_t rows) {
    return for_each_column_block(
        runtime, tokens, rows, [&](int64_t k, int64_t row, ColumnBlock& source) {
          read_columns(grads, k, first + row, grad_factors, source);
          quantize_to_rows(source, gemm.block_length(k), gemm.rotation(), gemm.left(), row,
                           least(kColumnsAtOnce, rows - row), k);
        });
  };
  auto read_right = [&](int64_t k, int64_t column, ColumnBlock& source) {
    read_columns(balanced, k, column, nullptr, source);
  };
  auto finish = [&](int64_t first, const MacroTile& tile, Scratch& scratch) {
    finish_backward(nullptr, input, tile, output.dtype,
                    address_of(output.data, output.dtype, first * input.columns), scratch);
  };
  return with_workspace(lay_out, [&] {
    return for_each_row(runtime, tokens, balance) && gemm.run(put_left, read_right, finish);
  });
}

}  // namespace bitlean::BITLEAN_ISA
