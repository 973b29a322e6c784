// The layers' entry points, as api.h describes them.
#pragma once

#include <stdlib.h>
#include "matrix/few_rows.h"

namespace bitlean::BITLEAN_ISA {

// Rows are prepared this many at a time, so that the workspace does not grow with the batch.
constexpr int64_t kRowsAtOnce = 4 * kBlockRows;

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
      weight.kind < BITLEAN_INT8_PANELS && input.count <= (weight.run_norm ? 2 : kFewRows);
  Operand operand;
  Scratch* scratches;
  auto lay_out = [&](Arena& arena) {
    operand = Operand(weight, least(input.count, kRowsAtOnce), !is_few, arena,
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
        operand.put_rows(row, count, input.data, input.dtype, (first + row) * weight.columns);
      });
      ok = ok && (is_few ? multiply_few_rows(runtime, operand, rows, weight, epilogue)
                         : multiply(runtime, operand, rows, weight, epilogue, scratches));
    }
    return ok;
  });
}

// The sums of one block of input * weight, still rotated. Here a piece is rows of the weight.
template <class Packing>
void add_backward_tiles(FloatRows input, const BitleanWeight& weight, const Block& block,
                        Scratch& scratch) {
  constexpr int kPerLane = Packing::kPerLane;
  constexpr int kWidth = greatest(kPanel, kGroup), kDepth = kPieceBytes / 4 / kWidth * kPerLane;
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
        store(to + v * kLanes, Packing::across(vectors[v]));
      }
    };
    for (int64_t k = 0; k < weight.rows; k += kDepth) {
      const int64_t depth = least(kDepth, weight.rows - k);
      for (int64_t first = 0; first < block.columns; first += kWidth) {
        const int64_t width = least(kWidth, round_up(block.columns, kGroup) - first);
        for (int64_t row = 0; row < depth; ++row) {
          const int64_t later = least(k + row + kDepth, weight.rows - 1);
          __builtin_prefetch(decoder.address(later, block.column + first), 0, 2);
          for (int i = 0; row % kPerLane == 0 && i < width; i += kGroup) {
            lay_out(k + row, block.column + first + i, scratch.piece + row / kPerLane * kWidth + i);
          }
        }
        add_float_product<Packing>(
            {input.data + block.row * input.stride + k / kPerLane, input.stride}, block.rows,
            {scratch.piece, kWidth}, pieces(depth, kPerLane), width,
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

// What one row of a backward product has in the weight's float columns.
using ExactColumns = float[BITLEAN_MAX_FLOAT_COLUMNS];

inline void multiply_float_columns(const float* row, const BitleanWeight& weight,
                                   ExactColumns& to) {
  for (int64_t i = 0; i < weight.float_count; ++i) {
    to[i] = dot(row, weight.float_values + i * weight.stored_rows + weight.first_row, weight.rows);
  }
}

inline void finish_backward(const ExactColumns* exact, const BitleanWeight& weight,
                            const Block& block, int64_t dtype, void* output, Scratch& scratch) {
  for (int64_t row = block.row; row < block.row + block.rows; ++row) {
    float* span = scratch.sums[row - block.row];
    rotate(span, round_up(block.columns, kGroup), weight.rotation);
    for (int64_t i = 0; i < weight.float_count; ++i) {
      const uint64_t place = weight.float_columns[i] - block.column;
      if (place < uint64_t(block.columns)) span[place] = exact[row][i];
    }
    if (row + 4 < block.row + block.rows) {
      prefetch_output(output, dtype, (row + 4) * weight.columns + block.column, block.columns);
    }
    write_floats(span, block.columns, output, dtype, row * weight.columns + block.column);
  }
}

inline int32_t linear_backward(const BitleanRuntime& runtime, const BitleanWeight& weight,
                               const BitleanRows& input, void* output) {
  const int64_t stride = round_up(weight.rows, kGroup) + 16;
  float* floats;
  ExactColumns* exact;
  Scratch* scratches;
  auto lay_out = [&](Arena& arena) {
    floats = arena.take<float>(least(input.count, kRowsAtOnce) * stride);
    exact = arena.take<ExactColumns>(least(input.count, kRowsAtOnce));
    scratches = arena.take<Scratch>(runtime.threads);
  };
  return with_workspace(lay_out, [&] {
    bool ok = true;
    for (int64_t first = 0; ok && first < input.count; first += kRowsAtOnce) {
      const int64_t rows = least(kRowsAtOnce, input.count - first);
      ok = for_each_row(runtime, rows, [&](int64_t row, int64_t) {
        float* values = floats + row * stride;
        read_floats(input.data, input.dtype, (first + row) * weight.rows, weight.rows, values);
        multiply_float_columns(values, weight, exact[row]);
        with_packing(input.dtype, [&](auto packing) {
          pack<decltype(packing)>(values, round_up(weight.rows, kGroup), values);
        });
      });
      const Blocks blocks(rows, weight.columns, runtime.threads, weight.rotation > 1);
      void* to = address_of(output, input.dtype, first * weight.columns);
      ok = ok && for_each_index(runtime, blocks.count(), [&](int64_t index, int64_t worker) {
             with_packing(input.dtype, [&](auto packing) {
               add_backward_tiles<decltype(packing)>({floats, stride}, weight, blocks[index],
                                                     scratches[worker]);
             });
             finish_backward(exact, weight, blocks[index], input.dtype, to, scratches[worker]);
           });
    }
    return ok;
  });
}

}  // namespace bitlean::BITLEAN_ISA
