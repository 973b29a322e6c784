// The fastest GEMM: input codes of full range with one scale for a whole row, times int8 panels.
// All of a sum then stays in a register, as an integer, and the epilogue starts from there.
#pragma once

#include "gemm/gemm.h"
#ifdef BITLEAN_TILES
#include "gemm/amx.h"
#endif

namespace bitlean::BITLEAN_ISA {

// Without signs, a block's mean would land in one code and set its whole row's scale. The bound on
// the depth keeps sums within 32 bits.
inline bool can_scale_rows(const BitleanWeight& weight) {
  return !kNarrowSums && weight.kind == BITLEAN_INT8_PANELS && weight.has_signs &&
         weight.rotation > 1 && weight.rows % 64 == 0 && weight.columns <= 1 << 17;
}

// What a tile's rows have beside their codes.
struct RowTerms {
  uint32_t starts[kTileRows];  // as in CodeTile
  float scales[kTileRows], outliers[BITLEAN_MAX_OUTLIERS][kTileRows];
};

class RowCodes {
 public:
  RowCodes() = default;
  RowCodes(const BitleanWeight& weight, int64_t rows, const BitleanRuntime& runtime, Arena& arena)
      : weight_(&weight),
        depth_(padded_columns(weight)),
        stride_(depth_),
        is_for_amx_(runtime.isa == BITLEAN_AMX && rows > kTileRows) {
    // AMX reads whole tiles. An odd number of cache lines keeps their rows in different sets.
    if (is_for_amx_) stride_ = round_up(depth_, 64) | 64;
    codes_ = arena.take<int8_t>((is_for_amx_ ? rows + 16 : round_up(rows, kTileRows)) * stride_);
    terms_ = arena.take<RowTerms>(ceil_div(rows, kTileRows));
    factors_ = arena.take<float>(depth_);
    rotated_ = arena.take<float>(runtime.threads * 2 * depth_);
    if (!arena.only_counts()) fill_factors(weight, factors_);
  }

  bool is_for_amx() const { return is_for_amx_; }
  int64_t stride() const { return stride_; }
  // Of the tile that `row` starts. Its codes are [group][row][kGroup], or for AMX plain rows.
  const int8_t* codes(int64_t row) const { return codes_ + row * stride_; }
  const RowTerms& terms(int64_t row) const { return terms_[row / kTileRows]; }

  // Takes the rows of one tile, which follow each other.
  void put_rows(int64_t row, int64_t rows, const float* values, int64_t worker) const {
    RowTerms& terms = terms_[row / kTileRows];
    // A row is rounded after the next is rotated, so that nothing waits for its absmax.
    float absmaxes[2];
    for (int64_t r = 0; r <= rows; ++r, values += weight_->columns) {
      auto room = [&](int64_t turn) { return rotated_ + (2 * worker + turn % 2) * depth_; };
      if (r < rows) {
        const float* padded = values;
        if (weight_->columns < depth_)
          read_floats(values, BITLEAN_FLOAT32, 0, weight_->columns, room(r)), padded = room(r);
        absmaxes[r % 2] = rotate_row(padded, factors_, depth_, weight_->rotation, room(r));
        for (int64_t i = 0; i < weight_->outlier_count; ++i) {
          terms.outliers[i][r] = values[weight_->outlier_columns[i]];
        }
      }
      if (r) round_row(room(r - 1), absmaxes[(r - 1) % 2], codes_ + row * stride_, r - 1, terms);
    }
  }

 private:
  void round_row(const float* values, float absmax, int8_t* tile, int row, RowTerms& terms) const {
    const Grid grid = full_grid(absmax);
    terms.scales[row] = grid.scale * normalizer_of(weight_->rotation), terms.starts[row] = 0;
    if (!grid.levels) return;  // its scale hides whatever codes are there
    const Floats factor = splat(127 / absmax);
    Ints sums = splat(0u);
    int8_t* to = tile + row * (is_for_amx_ ? stride_ : kGroup);
    const int64_t apart = is_for_amx_ ? kGroup : kTileRows * kGroup;
    for (int64_t first = 0, depth = depth_; first < depth; first += kGroup, to += apart) {
      Ints codes[kGroupVectors];
      BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
        codes[i] = round_to_signed(load(values + first + i * kLanes) * factor);
        sums = sums + codes[i];
      }
      store_group(to, codes);
    }
    if constexpr (kSumsHaveOffset) terms.starts[row] = reduce_sum(sums) * -128;
  }

  const BitleanWeight* weight_ = nullptr;
  int64_t depth_ = 0, stride_ = 0;
  bool is_for_amx_ = false;
  int8_t* codes_ = nullptr;
  RowTerms* terms_ = nullptr;
  float* factors_ = nullptr;
  float* rotated_ = nullptr;
};

// Takes one tile's sums to their place in the output.
template <int kRows>
BITLEAN_INLINE void finish_tile(const Ints (&totals)[kRows][kTileVectors], const RowTerms& terms,
                                const BitleanWeight& weight, int64_t column,
                                const Epilogue& epilogue, float* output) {
  const int64_t stride = epilogue.stride_for(weight), stored = weight.first_row + column;
  const float* biases = epilogue.bias ? static_cast<const float*>(epilogue.bias) + column : kZeros;
  Floats x[kRows][kTileVectors];
  for_each_vector<kRows>([&](int r, int v) {
    x[r][v] = multiply_add(signed_to_float(totals[r][v]) * splat(terms.scales[r]),
                           load(weight.scales + stored + v * kLanes), load(biases + v * kLanes));
  });
  for (int64_t i = 0; i < weight.outlier_count; ++i) {
    const float* exact = weight.outlier_values + i * weight.stored_rows + stored;
    for_each_vector<kRows>([&](int r, int v) {
      x[r][v] = multiply_add(splat(terms.outliers[i][r]), load(exact + v * kLanes), x[r][v]);
    });
  }
  auto finish = [&](const auto& combine) BITLEAN_INLINE_LAMBDA {
    for_each_vector<kRows>([&](int r, int v) {
      float* to = output + r * stride + v * kLanes;
      store(to, combine(x[r][v], to));
    });
  };
  if (epilogue.combine == Combine::kAdd) {
    finish([](Floats value, const float* to) { return value + load(to); });
  } else if (epilogue.combine == Combine::kMultiply) {
    finish([](Floats value, const float* to) { return value * load(to); });
  } else {
    finish([](Floats value, const float*) { return value; });
  }
}

template <int kRows>
__attribute__((noinline)) void row_scaled_microkernel(const RowCodes& input, int64_t row,
                                                      const BitleanWeight& weight, int64_t column,
                                                      const Epilogue& epilogue,
                                                      Prefetcher& prefetcher) {
  const int64_t depth = padded_columns(weight), stride = epilogue.stride_for(weight);
  const RowTerms& terms = input.terms(row);
  float* output = static_cast<float*>(epilogue.output) + row * stride + column;
  Ints totals[kRows][kTileVectors];
  for_each_vector<kRows>([&](int r, int v) {
    totals[r][v] = splat(terms.starts[r]);
    if (v * kLanes % 16 == 0) __builtin_prefetch(output + r * stride + v * kLanes, 1);
  });
  const uint8_t* panel =
      static_cast<const uint8_t*>(weight.codes) + (weight.first_row + column) * depth;
  Prefetcher ahead = prefetcher;  // a copy stays in registers
  add_groups<kGroup>(totals, input.codes(row), kTileRows * kGroup, depth / kGroup, panel, ahead);
  prefetcher = ahead;
  finish_tile(totals, terms, weight, column, epilogue, output);
}

#ifdef BITLEAN_TILES
// The rows from `top` to `end` times one panel.
inline void multiply_on_amx(const RowCodes& input, int64_t top, int64_t end,
                            const BitleanWeight& weight, int64_t column, const Epilogue& epilogue) {
  constexpr int kBand = 96;  // whole tiles of both kinds
  const int64_t depth = padded_columns(weight), stride = epilogue.stride_for(weight);
  const uint8_t* panel =
      static_cast<const uint8_t*>(weight.codes) + (weight.first_row + column) * depth;
  Prefetcher ahead(uintptr_t(panel) + kPanel * depth, kPanel * depth,
                   2 * ceil_div(end - top, kAmxRows) * ceil_div(depth, kAmxDepth));
  alignas(64) uint32_t sums[kBand][kPanel];
  const tiles::Lease lease;
  for (; top < end; top += kBand) {
    const int64_t height = least(kBand, end - top);
    for (int64_t row = 0; row < height; row += kAmxRows) {
      (height - row > 16 ? amx_microkernel<true>
                         : amx_microkernel<false>)(input.codes(top + row), input.stride(), panel,
                                                   depth, sums + row, ahead);
    }
    for (int64_t row = 0; row < height; row += kTileRows) {
      const RowTerms& terms = input.terms(top + row);
      float* output = static_cast<float*>(epilogue.output) + (top + row) * stride + column;
      with_constant<kTileRows>(height - row, [&](auto count) {
        constexpr int kRows = decltype(count)::value;
        Ints totals[kRows][kTileVectors];
        for_each_vector<kRows>([&](int r, int v) {
          totals[r][v] = load(sums[row + r] + v * kLanes) + splat(terms.starts[r]);
        });
        finish_tile(totals, terms, weight, column, epilogue, output);
      });
      activate<true>(output, kPanel, epilogue.activation, least(kTileRows, height - row), stride);
    }
  }
}
#endif

// The output is float32, and is not both activated and combined with. Returns false if the threads
// fail.
inline bool row_scaled_gemm(const BitleanRuntime& runtime, const RowCodes& input, int64_t rows,
                            const BitleanWeight& weight, const Epilogue& epilogue) {
  constexpr int kWidth = 64;
  const int64_t depth = padded_columns(weight), across = weight.rows / kWidth;
  const int64_t height = round_up(ceil_div(rows, ceil_div(rows, kMacroRows)), kTileRows);
  return for_each_index(runtime, ceil_div(rows, height) * across, [&](int64_t index, int64_t) {
    const int64_t top = index / across * height, end = least(top + height, rows),
                  left = index % across * kWidth;
#ifdef BITLEAN_TILES
    if (input.is_for_amx()) return multiply_on_amx(input, top, end, weight, left, epilogue);
#endif
    // After its last panel comes the first of the next weight, if they were laid out in order.
    Prefetcher ahead(uintptr_t(weight.codes) + (weight.first_row + left + kWidth) * depth,
                     kWidth * depth,
                     ceil_div(end - top, kTileRows) * kWidth / kPanel * depth / kGroup);
    for (int64_t row = top; row < end; row += kTileRows) {
      with_constant<kTileRows>(end - row, [&](auto count) {
        for (int64_t column = left; column < left + kWidth; column += kPanel) {
          row_scaled_microkernel<decltype(count)::value>(input, row, weight, column, epilogue,
                                                         ahead);
        }
      });
      activate<true>(
          static_cast<float*>(epilogue.output) + row * epilogue.stride_for(weight) + left, kWidth,
          epilogue.activation, least(kTileRows, end - row), epilogue.stride_for(weight));
    }
  });
}

}  // namespace bitlean::BITLEAN_ISA
