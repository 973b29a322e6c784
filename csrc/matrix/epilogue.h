// What is fused into a product: scales, float columns, bias, activation and residual.
#pragma once

#include "matrix/activations.h"
#include "matrix/operand.h"

namespace bitlean::BITLEAN_ISA {

// Of a result. Its first row starts a tile, and it is at most kBlockRows by kSpan.
struct Block {
  int64_t row, rows, column, columns;
};

// activation(product + bias) + residual goes to `next`, if there is one, else to `output`.
struct Epilogue {
  int64_t dtype;  // of bias and output
  const void* bias;
  void* output;
  int64_t activation = BITLEAN_IDENTITY;
  const float* residual = nullptr;
  const Operand* next = nullptr;  // needs blocks that start a span
};

// A block's rows are too far apart for the processor to guess the next.
BITLEAN_INLINE void prefetch_output(void* output, int64_t dtype, int64_t first, int64_t count) {
  const int size = dtype == BITLEAN_FLOAT32 ? 4 : 2;
  char* start = static_cast<char*>(output) + first * size;
  for (int i = 0; i < count * size; i += 64) __builtin_prefetch(start + i, 1);
}

// What a block's columns bring to its sums.
struct alignas(64) ColumnTerms {
  float scales[kSpan], biases[kSpan], exact[BITLEAN_MAX_FLOAT_COLUMNS][kSpan];
};

// `kept` has `float_count` values for each row.
template <int kRows>
void apply_terms(const ColumnTerms& terms, const float* kept, int64_t float_count, int64_t columns,
                 float (*spans)[kSpan]) {
  for (int first = 0; first < columns; first += 2 * kLanes) {
    Floats values[kRows][2];
    auto each = [&](const auto& body) BITLEAN_INLINE_LAMBDA {
      BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
        body(values[r][0], r, first), body(values[r][1], r, first + kLanes);
      }
    };
    each([&](Floats& x, int r, int i) {
      x = multiply_add(load(spans[r] + i), load(terms.scales + i), load(terms.biases + i));
    });
    for (int64_t j = 0; j < float_count; ++j) {
      each([&](Floats& x, int r, int i) {
        x = multiply_add(splat(kept[r * float_count + j]), load(terms.exact[j] + i), x);
      });
    }
    each([&](Floats& x, int r, int i) { store(spans[r] + i, x); });
  }
}

// Takes a block's sums through the epilogue. Unless `is_scaled`, they lack the weight's scales.
inline void finish_block(const Operand& input, const BitleanWeight& weight, const Block& block,
                         const Epilogue& epilogue, float (*sums)[kSpan], bool is_scaled) {
  const int64_t count = block.columns, padded = round_up(count, kGroup);
  const int64_t stored_row = weight.first_row + block.column, end = block.row + block.rows;
  ColumnTerms terms;
  for (int i = 0; i < padded; i += kLanes) {
    store(terms.scales + i, splat(1.0f)), store(terms.biases + i, splat(0.0f));
  }
  if (!is_scaled) read_floats(weight.scales, BITLEAN_FLOAT32, stored_row, count, terms.scales);
  if (epilogue.bias) read_floats(epilogue.bias, epilogue.dtype, block.column, count, terms.biases);
  for (int64_t j = 0; j < weight.float_count; ++j) {
    read_floats(weight.float_values, BITLEAN_FLOAT32, j * weight.stored_rows + stored_row, count,
                terms.exact[j]);
  }

  for (int64_t top = block.row; top < end; top += kTileRows) {
    const int64_t rows = least(kTileRows, end - top);
    auto* spans = sums + (top - block.row);
    with_constant<kTileRows>(rows, [&](auto height) {
      apply_terms<decltype(height)::value>(terms, input.kept(top), weight.float_count, padded,
                                           spans);
    });
    for (int64_t row = top; row < top + rows; ++row) {
      float* __restrict span = spans[row - top];
      const int64_t place = row * weight.rows + block.column;
      if (epilogue.output && row + kTileRows < end) {
        prefetch_output(epilogue.output, epilogue.dtype, place + kTileRows * weight.rows, count);
      }
      activate(span, padded, epilogue.activation);
      if (epilogue.residual) {
        for (int64_t i = 0; i < count; ++i) span[i] += epilogue.residual[place + i];
      }
      if (epilogue.next) {
        for (int64_t i = count; i < padded; ++i) span[i] = 0;
      } else {
        write_floats(span, count, epilogue.output, epilogue.dtype, place);
      }
    }
    if (epilogue.next) epilogue.next->put_spans(top, rows, block.column, spans);
  }
}

}  // namespace bitlean::BITLEAN_ISA
