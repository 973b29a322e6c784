// What is fused into a GEMM: scales, outlier columns, bias, activation and residual.
#pragma once

#include "gemm/microkernels.h"
#include "ops/activations.h"

namespace bitlean::BITLEAN_ISA {

// Of a result. Its first row starts a tile, and it is at most kMacroRows by kBlock.
struct MacroTile {
  int64_t row, rows, column, columns;
};

// What becomes of the floats that are in the output already.
enum class Combine { kReplace, kAdd, kMultiply };

// activation(sums + bias) goes to `output`. Only an output of float32 can be combined with.
struct Epilogue {
  int64_t dtype;  // of bias and output
  const void* bias;
  void* output;
  int64_t activation = BITLEAN_IDENTITY;
  Combine combine = Combine::kReplace;
  int64_t stride = 0;  // of the output, if it is wider than the result

  int64_t stride_for(const BitleanWeight& weight) const { return stride ? stride : weight.rows; }

  // Of a cache line in each of some rows, which are too far apart for the processor to guess.
  Prefetcher fetcher(int64_t place, int64_t rows, int64_t apart, int64_t steps) const {
    const int size = dtype == BITLEAN_FLOAT32 ? 4 : 2;
    return {uintptr_t(output) + place * size, 1, steps, rows, apart * size};
  }

  // A vector of floats must follow the values.
  BITLEAN_INLINE void write(const float* __restrict values, int64_t count, int64_t place) const {
    if (dtype != BITLEAN_FLOAT32) return write_floats(values, count, output, dtype, place);
    float* __restrict to = static_cast<float*>(output) + place;
    auto combined = [&](auto value, auto earlier) {
      return combine == Combine::kAdd ? earlier + value : earlier * value;
    };
    const bool replaces = combine == Combine::kReplace;
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes)
      store(to + i, replaces ? load(values + i) : combined(load(values + i), load(to + i)));
    for (; i < count; ++i) to[i] = replaces ? values[i] : combined(values[i], to[i]);
  }
};

// A macro-tile's rows are too far apart for the processor to guess the next.
BITLEAN_INLINE void prefetch_output(void* output, int64_t dtype, int64_t first, int64_t count) {
  const int size = dtype == BITLEAN_FLOAT32 ? 4 : 2;
  char* start = static_cast<char*>(output) + first * size;
  for (int i = 0; i < count * size; i += 64) __builtin_prefetch(start + i, 1);
}

// What a macro-tile's columns bring to its sums.
struct alignas(64) ColumnTerms {
  float scales[kBlock], biases[kBlock], exact[BITLEAN_MAX_OUTLIERS][kBlock];
};

// `outliers` has `outlier_count` values for each row.
template <int kRows>
void apply_terms(const ColumnTerms& terms, const float* outliers, int64_t outlier_count,
                 int64_t columns, float (*blocks)[kBlock]) {
  for (int first = 0; first < columns; first += 2 * kLanes) {
    Floats values[kRows][2];
    auto each = [&](const auto& body) BITLEAN_INLINE_LAMBDA {
      BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
        body(values[r][0], r, first), body(values[r][1], r, first + kLanes);
      }
    };
    each([&](Floats& x, int r, int i) {
      x = multiply_add(load(blocks[r] + i), load(terms.scales + i), load(terms.biases + i));
    });
    for (int64_t j = 0; j < outlier_count; ++j) {
      each([&](Floats& x, int r, int i) {
        x = multiply_add(splat(outliers[r * outlier_count + j]), load(terms.exact[j] + i), x);
      });
    }
    each([&](Floats& x, int r, int i) { store(blocks[r] + i, x); });
  }
}

// Takes a macro-tile's sums through the epilogue. Unless `is_scaled`, they lack the weight's
// scales.
inline void apply_epilogue(const PackedInput& input, const BitleanWeight& weight,
                           const MacroTile& tile, const Epilogue& epilogue, float (*sums)[kBlock],
                           bool is_scaled) {
  const int64_t count = tile.columns, padded = round_up(count, kGroup);
  const int64_t stored_row = weight.first_row + tile.column, end = tile.row + tile.rows;
  ColumnTerms terms;
  for (int i = 0; i < padded; i += kLanes) {
    store(terms.scales + i, splat(1.0f)), store(terms.biases + i, splat(0.0f));
  }
  if (!is_scaled) read_floats(weight.scales, BITLEAN_FLOAT32, stored_row, count, terms.scales);
  if (epilogue.bias) read_floats(epilogue.bias, epilogue.dtype, tile.column, count, terms.biases);
  for (int64_t j = 0; j < weight.outlier_count; ++j) {
    read_floats(weight.outlier_values, BITLEAN_FLOAT32, j * weight.stored_rows + stored_row, count,
                terms.exact[j]);
  }

  for (int64_t top = tile.row; top < end; top += kTileRows) {
    const int64_t rows = least(kTileRows, end - top);
    auto* blocks = sums + (top - tile.row);
    with_constant<kTileRows>(rows, [&](auto height) {
      apply_terms<decltype(height)::value>(terms, input.outliers(top), weight.outlier_count, padded,
                                           blocks);
    });
    for (int64_t row = top; row < top + rows; ++row) {
      float* __restrict block = blocks[row - top];
      const int64_t place = row * epilogue.stride_for(weight) + tile.column;
      if (row + kTileRows < end) {
        prefetch_output(epilogue.output, epilogue.dtype,
                        place + kTileRows * epilogue.stride_for(weight), count);
      }
      (input.has_codes() ? activate<true> : activate<false>)(block, padded, epilogue.activation, 1,
                                                             0);
      epilogue.write(block, count, place);
    }
  }
}

}  // namespace bitlean::BITLEAN_ISA
