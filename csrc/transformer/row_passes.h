// What training does to each row between a block's GEMMs, forward and backward.
#pragma once

#include "ops/activations.h"
#include "ops/dropout.h"
#include "ops/norm.h"
#include "parallel.h"
#include "quant/kept.h"

namespace bitlean::BITLEAN_ISA {

// Calls body(row, rooms, sums) for each row, with `room_count` rooms for `width` floats, in whole
// blocks, one after the other. `totals` gets the sum of all that rows added to their `sums`, in an
// order that does not depend on the threads.
template <class Body>
int32_t row_pass(const BitleanRuntime& runtime, int64_t rows, int64_t width, int room_count,
                 const Body& body, int64_t sum_count = 0, float* const* totals = nullptr,
                 int total_count = 0) {
  constexpr int64_t kRows = 32;
  const int64_t room = room_count * round_up(width, kBlock), tasks = ceil_div(rows, kRows),
                stride = round_up(sum_count, 16);
  float *rooms, *sums;
  auto lay_out = [&](Arena& arena) {
    rooms = arena.take<float>(runtime.threads * room), sums = arena.take<float>(tasks * stride);
  };
  return with_workspace(lay_out, [&] {
    const bool ok = for_each_index(runtime, tasks, [&](int64_t task, int64_t worker) {
      memset(sums + task * stride, 0, stride * sizeof(float));
      for (int64_t row = task * kRows; row < least((task + 1) * kRows, rows); ++row)
        body(row, rooms + worker * room, sums + task * stride);
    });
    for (int64_t task = 1; task < tasks; ++task) {
      for (int64_t i = 0; i < stride; i += kLanes)
        store(sums + i, load(sums + i) + load(sums + task * stride + i));
    }
    for (int i = 0; i < total_count; ++i)
      write_row(sums + i * sum_count / total_count, sum_count / total_count, totals[i], 0);
    return ok;
  });
}

inline void add_row(const float* rows, int64_t row, int64_t width, float* __restrict values) {
  for (int64_t i = 0; rows && i < width; ++i) values[i] += rows[row * width + i];
}

inline int32_t norm_forward(const BitleanRuntime& runtime, const BitleanNormPass& job) {
  const int64_t width = job.width;
  const Normalizer normalizer{bool(job.is_rms), float(job.epsilon)};
  return row_pass(runtime, job.input.count, width, 1, [&](int64_t row, float* values, float*) {
    restore_row(job.input, row, width, values);
    Dropout(job.dropout, row).apply(values, width);
    add_row(job.residual, row, width, values);
    write_row(values, width, job.sum, row);
    if (job.kept.data)
      keep_row(values, width, job.kept, row,
               static_cast<const float*>(job.input.data) + (row + 1) * width);
    if (job.output) normalizer.apply(job.norm, values, 1, width, job.output + row * width);
  });
}

inline int32_t norm_backward(const BitleanRuntime& runtime, const BitleanNormGradient& job) {
  const BitleanNormPass& pass = job.pass;
  const int64_t width = pass.width;
  const Normalizer normalizer{bool(pass.is_rms), float(pass.epsilon)};
  float* const totals[] = {job.gain, job.bias};
  auto body = [&](int64_t row, float* grad, float* sums) {
    read_row(job.grad, row, width, grad);
    if (pass.norm.gain) {
      float* input = grad + round_up(width, kBlock);
      restore_row(pass.kept, row, width, input);
      normalizer.backward(pass.norm, input, width, grad, sums, sums + width);
    }
    add_row(job.other, row, width, grad);
    write_row(grad, width, job.sum, row);
    if (job.input) Dropout(pass.dropout, row).apply(grad, width);
    write_row(grad, width, job.input, row);
  };
  return row_pass(runtime, pass.kept.count, width, 2, body, 2 * width, totals, 2);
}

inline int32_t activation_pass(const BitleanRuntime& runtime, const BitleanActivationPass& job) {
  const int64_t inner = job.inner, halves = 1 + job.is_gated, padded = round_up(inner, kBlock);
  return row_pass(
      runtime, job.kept.count, inner, 4, [&](int64_t row, float* __restrict values, float*) {
        float *gated = values + padded, *slopes = gated + padded, *grad = slopes + padded;
        const Dropout dropout(job.dropout, row);
        // Each half is kept as a row of its own.
        for (int64_t half = 0; half < halves; ++half) {
          float* to = values + half * padded;
          if (job.grad) {
            restore_row(job.kept, row * halves + half, inner, to);
            continue;
          }
          read_row(job.input, row * halves + half, inner, to);
          if (job.kept.data)
            keep_row(to, inner, job.kept, row * halves + half,
                     job.input + (row * halves + half + 1) * inner);
        }
        if (job.grad) {
          activate_with_slopes(values, round_up(inner, kGroup), job.activation, slopes);
          read_row(job.grad, row, inner, grad);
          dropout.apply(grad, inner);
          float* __restrict to = job.input + row * halves * inner;
          if (job.is_gated) {
            for (int64_t i = 0; i < inner; ++i)
              to[i] = grad[i] * slopes[i] * gated[i], to[inner + i] = grad[i] * values[i];
          } else {
            for (int64_t i = 0; i < inner; ++i) to[i] = grad[i] * slopes[i];
          }
        } else {
          activate(values, round_up(inner, kGroup), job.activation);
        }
        for (int64_t i = 0; job.is_gated && i < inner; ++i) values[i] *= gated[i];
        dropout.apply(values, inner);
        write_row(values, inner, job.output, row);
      });
}

}  // namespace bitlean::BITLEAN_ISA
