// Matrices that are stacked on each other, in any formats, read as the floats that they stand for.
#pragma once

#include "quant/formats.h"
#include "quant/rotation.h"

namespace bitlean::BITLEAN_ISA {

class Source {
 public:
  Source(const BitleanWeight* parts, int64_t count) : parts_(parts), count_(count) {}

  bool is_readable() const {
    for (int64_t i = 0; i < count_; ++i) {
      if (!is_stored(parts_[i]) && !is_float_rows(parts_[i])) return false;
    }
    return true;
  }
  int64_t columns() const { return parts_->columns; }
  int64_t rows() const {
    int64_t rows = 0;
    for (int64_t i = 0; i < count_; ++i) rows += parts_[i].rows;
    return rows;
  }
  // Reading starts at a multiple of this, and ends at one or with the row.
  int64_t alignment() const {
    int64_t alignment = 1;
    for (int64_t i = 0; i < count_; ++i) alignment = greatest(alignment, parts_[i].rotation);
    return alignment;
  }

  // Returns `count` values with zeros up to a whole group: where they lie, or else in `room`.
  const float* read(int64_t row, int64_t column, int64_t count, float* room) const {
    const BitleanWeight* part = parts_;
    for (; row >= part->rows; ++part) row -= part->rows;
    if (is_float_rows(*part)) {
      const int64_t dtype = part->kind - BITLEAN_FLOAT_ROWS, first = row * part->columns + column;
      if (dtype == BITLEAN_FLOAT32 && count % kGroup == 0)
        return static_cast<const float*>(part->codes) + first;
      return read_floats(part->codes, dtype, first, count, room), room;
    }
    with_decoder(*part, [&](const auto& decoder) {
      for (int64_t i = 0; i < count; i += kGroup) {
        Floats group[kGroupVectors];
        decode_scaled(decoder, row, column + i, group);
        BITLEAN_UNROLL for (int v = 0; v < kGroupVectors; ++v)
            store(room + i + v * kLanes, group[v]);
      }
    });
    rotate(room, round_up(count, kGroup), part->rotation);
    for (int64_t i = 0; part->has_signs && i < count; ++i)
      room[i] *= kSigns.values[(column + i) % kBlock];
    for (int64_t i = count; i % kGroup; ++i) room[i] = 0;
    for (int64_t i = 0; i < part->outlier_count; ++i) {
      const uint64_t place = part->outlier_columns[i] - column;
      if (place < uint64_t(count))
        room[place] = part->outlier_values[i * part->stored_rows + part->first_row + row];
    }
    return room;
  }

  // Transposes `count` columns, at most a block, into rows of `to`, which are padded to whole
  // groups and follow each other. Values are multiplied by their row's factor. `totals` is
  // optional, and gets each column's sum.
  void read_transposed(int64_t column, int64_t count, const float* factors, float* to,
                       float* totals) const {
    constexpr int kRows = greatest(kLanes, 16);
    const int64_t depth = rows(), padded = round_up(depth, kGroup), stride = columns();
    const int64_t wanted = least(round_up(count, kGroup), columns() - column);
    alignas(64) static constexpr float kNone[kBlock] = {};
    alignas(64) float rooms[kRows][kBlock], sums[kBlock] = {};
    for (int64_t first = 0; first < padded; first += kRows) {
      const float* from[kRows];
      float scales[kRows];
      for (int r = 0; r < kRows; ++r) {
        const bool is_row = first + r < depth;
        from[r] = is_row ? read(first + r, column, wanted, rooms[r]) : kNone;
        scales[r] = is_row ? factors[first + r] : 1;
      }
      for (int64_t i = 0; i < count; i += kLanes) {
        Floats sum = splat(0.0f);
        for (int top = 0; top < kRows; top += kLanes) {
          Floats square[kLanes];
          BITLEAN_UNROLL for (int r = 0; r < kLanes; ++r) square[r] = load(from[top + r] + i);
          BITLEAN_UNROLL for (int r = 0; r < kLanes; ++r) {
            sum = sum + square[r];
            if (i % 16 == 0) prefetch(from[top + r] + i, 2 * kRows * stride);
          }
          transpose(square);
          const Floats scale = load(scales + top);
          BITLEAN_UNROLL for (int r = 0; r < kLanes; ++r)
              store(to + (i + r) * padded + first + top, square[r] * scale);
        }
        store(sums + i, load(sums + i) + sum);
      }
    }
    if (totals) memcpy(totals + column, sums, count * sizeof(float));
  }

 private:
  const BitleanWeight* parts_;
  int64_t count_;
};

}  // namespace bitlean::BITLEAN_ISA
