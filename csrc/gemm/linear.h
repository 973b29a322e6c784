// The layers' entry points, as api.h describes them.
#pragma once

#include "gemm/gemv.h"
#include "gemm/grouped.h"
#include "gemm/row_scaled.h"

namespace bitlean::BITLEAN_ISA {

// Rows are prepared this many at a time, so that the workspace does not grow with the batch.
constexpr int64_t kRowsAtOnce = 4 * kMacroRows;

inline void* address_of(void* data, int64_t dtype, int64_t index) {
  return static_cast<char*>(data) + index * (dtype == BITLEAN_FLOAT32 ? 4 : 2);
}

// input * weight^T for up to `capacity` rows, by the route that suits the weight. Unless
// `may_use_gemv`, a row's bits do not depend on how many there are.
class Gemm {
 public:
  Gemm(const BitleanRuntime& runtime, const BitleanWeight& weight, int64_t capacity, int64_t dtype,
       bool may_use_gemv, Arena& arena)
      : runtime_(&runtime),
        dtype_(dtype),
        columns_(weight.columns),
        uses_gemv_(may_use_gemv && is_stored(weight) &&
                   capacity <= (weight.run_norm ? 2 : kGemvRows)),
        scales_rows_(dtype == BITLEAN_FLOAT32 && can_scale_rows(weight)),
        has_groups_(weight.kind == BITLEAN_GROUPS) {
    if (has_groups_) {
      group_codes_ = GroupCodes(weight, capacity, arena);
      return;
    }
    if (scales_rows_) {
      row_codes_ = RowCodes(weight, capacity, runtime, arena);
      return;
    }
    packed_ = PackedInput(weight, capacity, uses_gemv_, arena,
                          uses_gemv_ ? int64_t(BITLEAN_FLOAT32) : dtype);
    scratches_ = arena.take<Scratch>(uses_gemv_ ? 0 : runtime.threads);
  }

  // Takes the rows of one tile, which follow each other.
  void put_rows(int64_t row, int64_t rows, const void* data, int64_t worker) const {
    if (has_groups_) return group_codes_.put_rows(row, rows, data, dtype_);
    if (scales_rows_)
      return row_codes_.put_rows(row, rows, static_cast<const float*>(data), worker);
    packed_.put_rows(row, rows, data, dtype_, 0);
  }

  // Both return false if the threads fail.
  bool put_all(int64_t rows, void* data) const {
    return for_each_tile(*runtime_, rows, [&](int64_t row, int64_t count, int64_t worker) {
      put_rows(row, count, address_of(data, dtype_, row * columns_), worker);
    });
  }

  static bool take_the_same_input(const BitleanWeight& a, const BitleanWeight& b) {
    return a.kind == b.kind && a.outlier_columns == b.outlier_columns && a.rotation == b.rotation &&
           a.has_signs == b.has_signs && a.run_norm == b.run_norm &&
           run_limit_for(a.groups) == run_limit_for(b.groups) &&
           can_scale_rows(a) == can_scale_rows(b);
  }

  bool activates_coarsely() const { return scales_rows_ || (!has_groups_ && packed_.has_codes()); }

  // `weight` takes the same input as the constructor's.
  bool run(int64_t rows, const BitleanWeight& weight, const Epilogue& epilogue) const {
    if (has_groups_) return grouped_gemm(*runtime_, group_codes_, rows, weight, epilogue);
    if (scales_rows_) return row_scaled_gemm(*runtime_, row_codes_, rows, weight, epilogue);
    return uses_gemv_ ? gemv(*runtime_, packed_, rows, weight, epilogue)
                      : gemm(*runtime_, packed_, rows, weight, epilogue, scratches_);
  }

 private:
  const BitleanRuntime* runtime_ = nullptr;
  int64_t dtype_ = BITLEAN_FLOAT32, columns_ = 0;
  bool uses_gemv_ = false, scales_rows_ = false, has_groups_ = false;
  GroupCodes group_codes_;
  RowCodes row_codes_;
  PackedInput packed_;
  Scratch* scratches_ = nullptr;
};

inline int32_t linear_with(const BitleanRuntime& runtime, const BitleanWeight& weight,
                           const BitleanRows& input, const Epilogue& epilogue) {
  if (!is_stored(weight) && !is_in_panels(weight)) return BITLEAN_UNKNOWN_FORMAT;
  return with_arena([&](Arena& arena) {
    const Gemm gemm(runtime, weight, least(input.count, kRowsAtOnce), input.dtype, true, arena);
    bool ok = true;
    for (int64_t first = 0; ok && !arena.only_counts() && first < input.count;
         first += kRowsAtOnce) {
      const int64_t rows = least(kRowsAtOnce, input.count - first);
      Epilogue some = epilogue;
      some.output = address_of(epilogue.output, input.dtype, first * weight.rows);
      ok = gemm.put_all(rows, address_of(input.data, input.dtype, first * weight.columns)) &&
           gemm.run(rows, weight, some);
    }
    return ok;
  });
}

inline int32_t linear(const BitleanRuntime& runtime, const BitleanWeight& weight,
                      const BitleanRows& input, const void* bias, int64_t activation,
                      void* output) {
  return linear_with(runtime, weight, input, {input.dtype, bias, output, activation});
}

// The sums of one macro-tile of input * weight, still rotated.
template <class Lanes>
void add_backward_tiles(FloatRows input, const BitleanWeight& weight, const MacroTile& tile,
                        Scratch& scratch) {
  constexpr int kPerLane = Lanes::kPerLane;
  constexpr int kWidth = greatest(kPanel, kGroup), kDepth = kPackedBytes / 4 / kWidth * kPerLane;
  Prefetcher none;
  with_decoder(weight, [&](const auto& decoder) {
    auto lay_out = [&](int64_t row, int64_t column, float* to) BITLEAN_INLINE_LAMBDA {
      Floats vectors[kGroupVectors][kPerLane];
      BITLEAN_UNROLL for (int i = 0; i < kPerLane; ++i) {
        Floats group[kGroupVectors] = {};
        if (row + i < weight.rows) decode_scaled(decoder, row + i, column, group);
        BITLEAN_UNROLL for (int v = 0; v < kGroupVectors; ++v) vectors[v][i] = group[v];
      }
      BITLEAN_UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        store(to + v * kLanes, Lanes::across(vectors[v]));
      }
    };
    for (int64_t k = 0; k < weight.rows; k += kDepth) {
      const int64_t depth = least(kDepth, weight.rows - k);
      for (int64_t first = 0; first < tile.columns; first += kWidth) {
        const int64_t width = least(kWidth, round_up(tile.columns, kGroup) - first);
        for (int64_t row = 0; row < depth; ++row) {
          const int64_t later = least(k + row + kDepth, weight.rows - 1);
          __builtin_prefetch(decoder.address(later, tile.column + first), 0, 2);
          for (int i = 0; row % kPerLane == 0 && i < width; i += kGroup) {
            lay_out(k + row, tile.column + first + i, scratch.packed + row / kPerLane * kWidth + i);
          }
        }
        float_gemm<Lanes>({input.data + tile.row * input.stride + k / kPerLane, input.stride},
                          tile.rows, {scratch.packed, kWidth}, ceil_div(depth, kPerLane), width,
                          {scratch.sums[0] + first, k == 0}, none);
      }
    }
  });
}

// What one row of a backward product has in the weight's outlier columns.
using OutlierSums = float[BITLEAN_MAX_OUTLIERS];

inline void multiply_outliers(const float* row, const BitleanWeight& weight, OutlierSums& to) {
  for (int64_t i = 0; i < weight.outlier_count; ++i) {
    to[i] =
        dot(row, weight.outlier_values + i * weight.stored_rows + weight.first_row, weight.rows);
  }
}

inline void finish_backward(const OutlierSums* exact, const BitleanWeight& weight,
                            const MacroTile& tile, int64_t dtype, void* output, Scratch& scratch) {
  for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
    float* block = scratch.sums[row - tile.row];
    rotate(block, round_up(tile.columns, kGroup), weight.rotation);
    if (weight.has_signs) apply_signs(block, round_up(tile.columns, kGroup));
    for (int64_t i = 0; i < weight.outlier_count; ++i) {
      const uint64_t place = weight.outlier_columns[i] - tile.column;
      if (place < uint64_t(tile.columns)) block[place] = exact[row][i];
    }
    if (row + 4 < tile.row + tile.rows) {
      prefetch_output(output, dtype, (row + 4) * weight.columns + tile.column, tile.columns);
    }
    write_floats(block, tile.columns, output, dtype, row * weight.columns + tile.column);
  }
}

inline int32_t linear_backward(const BitleanRuntime& runtime, const BitleanWeight& weight,
                               const BitleanRows& input, void* output) {
  if (!is_stored(weight)) return BITLEAN_UNKNOWN_FORMAT;
  const int64_t stride = round_up(weight.rows, kGroup) + 16;
  float* floats;
  OutlierSums* exact;
  Scratch* scratches;
  auto lay_out = [&](Arena& arena) {
    floats = arena.take<float>(least(input.count, kRowsAtOnce) * stride);
    exact = arena.take<OutlierSums>(least(input.count, kRowsAtOnce));
    scratches = arena.take<Scratch>(runtime.threads);
  };
  return with_workspace(lay_out, [&] {
    bool ok = true;
    for (int64_t first = 0; ok && first < input.count; first += kRowsAtOnce) {
      const int64_t rows = least(kRowsAtOnce, input.count - first);
      ok = for_each_row(runtime, rows, [&](int64_t row, int64_t) {
        float* values = floats + row * stride;
        read_floats(input.data, input.dtype, (first + row) * weight.rows, weight.rows, values);
        multiply_outliers(values, weight, exact[row]);
        with_lanes(input.dtype, [&](auto lanes) {
          pack<decltype(lanes)>(values, round_up(weight.rows, kGroup), values);
        });
      });
      const MacroTiles tiles(rows, weight.columns, runtime.threads, weight.rotation > 1);
      void* to = address_of(output, input.dtype, first * weight.columns);
      ok = ok && for_each_index(runtime, tiles.count(), [&](int64_t index, int64_t worker) {
             with_lanes(input.dtype, [&](auto lanes) {
               add_backward_tiles<decltype(lanes)>({floats, stride}, weight, tiles[index],
                                                   scratches[worker]);
             });
             finish_backward(exact, weight, tiles[index], input.dtype, to, scratches[worker]);
           });
    }
    return ok;
  });
}

}  // namespace bitlean::BITLEAN_ISA
