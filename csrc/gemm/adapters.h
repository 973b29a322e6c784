// LoRA's small GEMMs, in float32. All adapters of a linear layer take some rows while those are in
// the cache.
#pragma once

#include "gemm/microkernels.h"
#include "ops/dropout.h"
#include "parallel.h"

namespace bitlean::BITLEAN_ISA {

// Some columns of a matrix, and their dropout.
struct Span {
  float* data;
  int64_t stride, width;
  BitleanDropout dropout;

  // Adds zeros up to a whole group.
  void read(int64_t row, int64_t column, int64_t count, float* to) const {
    read_floats(data, BITLEAN_FLOAT32, row * stride + column, count, to);
    if (dropout.probability > 0) Dropout(dropout, row).apply(to, count, column);
  }
};

// An adapter's two sides: its input with `down`, and its output with `up`. A weight has a step for
// each column of its side, and one for each rank.
struct AdapterSide {
  Span span;
  const float* weight;
  float* of_weight;
  int64_t column_step, rank_step;

  AdapterSide(const BitleanAdapterPass& job, const BitleanAdapter& adapter, bool is_output) {
    if (is_output) {
      span = {job.output + adapter.first_output, job.outputs, adapter.outputs, {}};
      weight = adapter.up, of_weight = adapter.of_up, column_step = adapter.rank, rank_step = 1;
    } else {
      span = {job.input, job.inputs, job.inputs, adapter.dropout};
      weight = adapter.down, of_weight = adapter.of_down, column_step = 1, rank_step = job.inputs;
    }
  }
};

// to[row][column] = scale * from[row * row_step + column * column_step], in rows of `stride`.
inline void gather(const float* from, int64_t row_step, int64_t column_step, int64_t rows,
                   int64_t columns, float scale, float* __restrict to, int64_t stride) {
  for (int64_t row = 0; row < rows; ++row, from += row_step, to += stride) {
    for (int64_t i = 0; i < columns; ++i) to[i] = from[i * column_step] * scale;
    for (int64_t i = columns; i < stride; ++i) to[i] = 0;
  }
}

// Forward from the input to the output, or from the output's gradient to the input's.
inline int32_t through_adapters(const BitleanRuntime& runtime, const BitleanAdapterPass& job) {
  constexpr int64_t kRows = 4 * kTileRows;
  const int64_t widest = round_up(greatest(job.inputs, job.outputs), kGroup) + 16;
  int64_t ranks = 0;
  for (int64_t i = 0; i < job.count; ++i) ranks = greatest(ranks, job.adapters[i].low_stride);
  float *packed, *rooms;
  auto lay_out = [&](Arena& arena) {
    packed = arena.take<float>(job.count * 2 * ranks * widest);
    rooms = arena.take<float>(runtime.threads * kRows * widest);
  };
  auto pack = [&](int64_t index, int64_t) {
    const BitleanAdapter& adapter = job.adapters[index / 2];
    const AdapterSide side(job, adapter, index % 2 != job.is_backward);
    float* to = packed + index * ranks * widest;
    if (index % 2) {
      gather(side.weight, side.rank_step, side.column_step, adapter.rank, side.span.width, 1, to,
             round_up(side.span.width, kGroup) + 16);
    } else {
      gather(side.weight, side.column_step, side.rank_step, side.span.width, adapter.rank,
             float(adapter.scale), to, adapter.low_stride);
    }
  };
  auto multiply = [&](int64_t task, int64_t worker) {
    const int64_t top = task * kRows, rows = least(kRows, job.rows - top);
    float* room = rooms + worker * kRows * widest;
    Prefetcher none;
    for (int64_t i = 0; i < job.count; ++i) {
      const BitleanAdapter& adapter = job.adapters[i];
      const Span from = AdapterSide(job, adapter, job.is_backward).span,
                 to = AdapterSide(job, adapter, !job.is_backward).span;
      const int64_t stride = adapter.low_stride;
      float* low = (job.is_backward ? adapter.of_low : adapter.low) + top * stride;
      FloatRows left{from.data + top * from.stride, from.stride};
      if (from.dropout.probability > 0) {
        for (int64_t r = 0; r < rows; ++r) from.read(top + r, 0, from.width, room + r * widest);
        left = {room, widest};
      }
      const float *first = packed + 2 * i * ranks * widest, *second = first + ranks * widest;
      float_gemm(left, rows, {first, stride}, from.width, stride, {low, true, int32_t(stride)},
                 none);

      const FloatRows right{second, round_up(to.width, kGroup) + 16};
      const int64_t whole = to.dropout.probability > 0 ? 0 : to.width / kLanes * kLanes,
                    rest = to.width - whole;
      float* sums = to.data + top * to.stride;
      float_gemm({low, stride}, rows, right, adapter.rank, whole, {sums, false, int32_t(to.stride)},
                 none);
      float_gemm({low, stride}, rows, {second + whole, right.stride}, adapter.rank, rest,
                 {room, true, int32_t(widest)}, none);
      for (int64_t r = 0; rest && r < rows; ++r) {
        float* __restrict terms = room + r * widest;
        Dropout(to.dropout, top + r).apply(terms, rest, whole);
        for (int64_t k = 0; k < rest; ++k) sums[r * to.stride + whole + k] += terms[k];
      }
    }
  };
  return with_workspace(lay_out, [&] {
    return for_each_index(runtime, 2 * job.count, pack) &&
           for_each_index(runtime, ceil_div(job.rows, kRows), multiply);
  });
}

// of_down = of_low^T * input, and of_up^T = low^T * the output's gradient.
inline int32_t gradient_of_adapters(const BitleanRuntime& runtime, const BitleanAdapterPass& job) {
  constexpr int64_t kDepth = 48;
  int64_t ranks = 0, widest = job.inputs;
  for (int64_t i = 0; i < job.count; ++i) {
    ranks = greatest(ranks, job.adapters[i].rank),
    widest = greatest(widest, job.adapters[i].outputs);
  }
  const int64_t strips = ceil_div(widest, kBlock), depth = job.rows | 16;
  float *lows, *all_sums;
  auto lay_out = [&](Arena& arena) {
    lows = arena.take<float>(job.count * 2 * ranks * depth);
    all_sums = arena.take<float>(runtime.threads * ranks * kBlock);
  };
  auto transpose_low = [&](int64_t index, int64_t) {
    const BitleanAdapter& adapter = job.adapters[index / 2];
    gather(index % 2 ? adapter.low : adapter.of_low, 1, adapter.low_stride, adapter.rank, job.rows,
           1, lows + index * ranks * depth, depth);
  };
  auto multiply = [&](int64_t task, int64_t worker) {
    const int64_t index = task % (2 * job.count), left = task / (2 * job.count) * kBlock,
                  rank = job.adapters[index / 2].rank;
    const AdapterSide side(job, job.adapters[index / 2], index % 2);
    const int64_t width = least(kBlock, side.span.width - left);
    alignas(64) float strip[kDepth][kBlock];
    float* sums = all_sums + worker * ranks * kBlock;
    for (int64_t top = 0; width > 0 && top < job.rows; top += kDepth) {
      const int64_t rows = least(kDepth, job.rows - top), stride = side.span.stride;
      for (int64_t r = 0; r < rows; ++r) side.span.read(top + r, left, width, strip[r]);
      Prefetcher ahead(uintptr_t(side.span.data + left) + 4 * (top + kDepth) * stride, 4 * width,
                       ceil_div(rank, kTileRows) * ceil_div(width, kPanel) * ceil_div(rows, kGroup),
                       kDepth, 4 * stride);
      float_gemm({lows + index * ranks * depth + top, depth}, rank, {strip[0], kBlock}, rows, width,
                 {sums, top == 0}, ahead);
    }
    for (int64_t r = 0; r < rank; ++r) {
      for (int64_t i = 0; i < width; ++i)
        side.of_weight[r * side.rank_step + (left + i) * side.column_step] = sums[r * kBlock + i];
    }
  };
  return with_workspace(lay_out, [&] {
    return for_each_index(runtime, 2 * job.count, transpose_low) &&
           for_each_index(runtime, 2 * job.count * strips, multiply);
  });
}

}  // namespace bitlean::BITLEAN_ISA
