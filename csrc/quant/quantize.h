// Quantizing a matrix, and decoding one. For int8, numerics/int8_weights.py is the specification.
#pragma once

#include "gemm/linear.h"
#include "quant/group_rounding.h"
#include "quant/source.h"

namespace bitlean::BITLEAN_ISA {

// Takes the columns with the greatest magnitudes, and the first of equals. `buffers` has a padded
// row for each thread.
inline bool choose_outliers(const BitleanRuntime& runtime, const BitleanRows& source,
                            const BitleanWeight& weight, float* buffers) {
  const int64_t columns = weight.columns, stride = padded_columns(weight), tasks = runtime.threads;
  auto raise = [](float* to, Floats x) {
    store(to, from_bits(max(bits_of(load(to)), magnitude_bits(x))));
  };
  auto scan = [&](int64_t task, int64_t) {
    float* absmaxes =
        static_cast<float*>(memset(buffers + task * stride, 0, stride * sizeof(float)));
    const int64_t whole = columns / kGroup * kGroup, end = (task + 1) * source.count / tasks;
    with_type(source.dtype, [&](auto type) {
      for (int64_t row = task * source.count / tasks; row < end; ++row) {
        const auto* from = static_cast<const decltype(type)*>(source.data) + row * columns;
        for (int64_t i = 0; i < whole; i += kLanes) raise(absmaxes + i, load(from + i));
        if (whole == columns) continue;
        float tail[kBlock];
        read_floats(from, source.dtype, whole, columns - whole, tail);
        for (int i = 0; i < kGroup; i += kLanes) raise(absmaxes + whole + i, load(tail + i));
      }
    });
  };
  if (!for_each_index(runtime, tasks, scan)) return false;
  for (int64_t i = stride; i < tasks * stride; i += kLanes) {
    raise(buffers + i % stride, load(buffers + i));
  }

  // As bits, NaN is the greatest, and a column that is marked with -1 the least.
  auto absmax = [&](int64_t column) {
    int32_t bits;
    memcpy(&bits, buffers + column, sizeof bits);
    return bits;
  };
  for (int64_t i = 0; i < weight.outlier_count; ++i) {
    int64_t best = 0;
    for (int64_t column = 1; column < columns; ++column) {
      if (absmax(column) > absmax(best)) best = column;
    }
    buffers[best] = -1;
  }
  int32_t* chosen = const_cast<int32_t*>(weight.outlier_columns);
  for (int32_t column = 0; column < columns; ++column) {
    if (absmax(column) < 0) *chosen++ = column;
  }
  return true;
}

inline int32_t quantize_int8(const BitleanRuntime& runtime, const BitleanRows& source,
                             const BitleanWeight& weight) {
  const int64_t depth = padded_columns(weight);
  const float norm_limit = weight.run_norm ? weight.run_norm : __builtin_inff();
  auto* all_codes = static_cast<int8_t*>(const_cast<void*>(weight.codes));
  float* buffers;
  auto lay_out = [&](Arena& arena) { buffers = arena.take<float>(runtime.threads * depth); };
  return with_workspace(lay_out, [&] {
    if (weight.outlier_count && !choose_outliers(runtime, source, weight, buffers)) return false;
    return for_each_row(runtime, source.count, [&](int64_t row, int64_t worker) {
      float* values = buffers + worker * depth;
      read_floats(source.data, source.dtype, row * weight.columns, weight.columns, values);
      for (int64_t i = 0; i < weight.outlier_count; ++i) {
        float& value = values[weight.outlier_columns[i]];
        const_cast<float*>(weight.outlier_values)[i * weight.rows + row] = value;
        value = 0;
      }
      if (weight.has_signs) apply_signs(values, depth);
      rotate(values, depth, weight.rotation);
      const Grid grid = choose_grid<false>(values, depth, absmax_of(values, depth), norm_limit);
      const_cast<float*>(weight.scales)[row] = grid.scale;
      for (int64_t k = 0; k < depth; k += kGroup) {
        Ints codes[kGroupVectors];
        quantize_group(values + k, grid, codes);
        store_group(all_codes + row * depth + k, codes);
      }
    });
  });
}

inline int32_t quantize(const BitleanRuntime& runtime, const BitleanRows& source,
                        const BitleanWeight& weight, const float* importance) {
  if (weight.kind == BITLEAN_GROUPS) return quantize_groups(runtime, source, weight, importance);
  return quantize_int8(runtime, source, weight);
}

inline int32_t dequantize(const BitleanRuntime& runtime, const BitleanWeight& weight,
                          float* output) {
  const Source source(&weight, 1);
  if (!source.is_readable()) return BITLEAN_UNKNOWN_FORMAT;
  const bool ok = for_each_row(runtime, weight.rows, [&](int64_t row, int64_t) {
    alignas(64) float room[kBlock];
    for (int64_t column = 0; column < weight.columns; column += kBlock) {
      const int64_t count = least(kBlock, weight.columns - column);
      memcpy(output + row * weight.columns + column, source.read(row, column, count, room),
             count * sizeof(float));
    }
  });
  return ok ? BITLEAN_OK : BITLEAN_THREADS_FAILED;
}

}  // namespace bitlean::BITLEAN_ISA
