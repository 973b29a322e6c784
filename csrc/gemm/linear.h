// The layers' entry points, as api.h describes them.
#pragma once

#include <stdlib.h>
#include "gemm/gemv.h"

namespace bitlean::BITLEAN_ISA {

// Rows are prepared this many at a time, so that the workspace does not grow with the batch.
constexpr int64_t kRowsAtOnce = 4 * kMacroRows;

// Calls lay_out(arena) twice, to measure and to allocate, and then run(), which tells its success.
template <class LayOut, class Run>
int32_t with_workspace(const LayOut& lay_out, const Run& run) {
  Arena measure;
  lay_out(measure);
  void* buffer = malloc(measure.bytes_needed());
  if (!buffer) return BITLEAN_OUT_OF_MEMORY;
  Arena arena(buffer);
  lay_out(arena);
  const bool succeeded = run();
  free(buffer);
  return succeeded ? BITLEAN_OK : BITLEAN_THREADS_FAILED;
}

inline void* address_of(void* data, int64_t dtype, int64_t index) {
  return static_cast<char*>(data) + index * (dtype == BITLEAN_FLOAT32 ? 4 : 2);
}

inline int32_t linear(const BitleanRuntime& runtime, const BitleanWeight& weight,
                      const BitleanRows& input, const void* bias, void* output) {
  const bool is_few =
      weight.kind < BITLEAN_INT8_PANELS && input.count <= (weight.run_norm ? 2 : kGemvRows);
  PackedInput packed;
  Scratch* scratches;
  auto lay_out = [&](Arena& arena) {
    packed = PackedInput(weight, least(input.count, kRowsAtOnce), !is_few, arena,
                         is_few ? int64_t(BITLEAN_FLOAT32) : input.dtype);
    scratches = arena.take<Scratch>(is_few ? 0 : runtime.threads);
  };
  return with_workspace(lay_out, [&] {
    bool ok = true;
    for (int64_t first = 0; ok && first < input.count; first += kRowsAtOnce) {
      const int64_t rows = least(kRowsAtOnce, input.count - first);
      const Epilogue epilogue{input.dtype, bias,
                              address_of(output, input.dtype, first * weight.rows)};
      ok = for_each_tile(runtime, rows, [&](int64_t row, int64_t count, int64_t) {
        packed.put_rows(row, count, input.data, input.dtype, (first + row) * weight.columns);
      });
      ok = ok && (is_few ? gemv(runtime, packed, rows, weight, epilogue)
                         : gemm(runtime, packed, rows, weight, epilogue, scratches));
    }
    return ok;
  });
}

// The sums of one macro-tile of input * weight, still rotated. Here a piece is rows of the weight.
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

inline float dot(const float* a, const float* b, int64_t count) {
  Floats sums = splat(0.0f);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sums = multiply_add(load(a + i), load(b + i), sums);
  float sum = first_lane(sum_of_lanes(sums));
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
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
