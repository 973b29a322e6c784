// Rotating and rounding down the columns of a matrix, a lane for each column. It gives the bits of
// rotation.h and int8_codes.h, which work along a row.
#pragma once

#include "gemm/microkernels.h"
#include "quant/formats.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kColumnsAtOnce = greatest(kPanel, kGroup);

// One block of some columns.
struct alignas(64) ColumnBlock {
  float values[kBlock][kColumnsAtOnce];
};

// Reads rows of `weight` as they are stored. Each gets zeros up to a multiple of kGroup.
inline void read_patch(const BitleanWeight& weight, int64_t row, int64_t rows, int64_t column,
                       int64_t columns, float* to, int64_t stride) {
  // Rows are too far apart for the processor to guess the next patch.
  auto fetch = [](const void* address, int64_t skipped, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += 64) {
      __builtin_prefetch((const void*)(uintptr_t(address) + skipped + i), 0, 2);
    }
  };
  if (is_float_rows(weight)) {
    const int64_t dtype = weight.kind - BITLEAN_FLOAT_ROWS;
    return with_type(dtype, [&](auto type) {
      for (int64_t r = 0; r < rows; ++r) {
        const auto* from =
            static_cast<const decltype(type)*>(weight.codes) + (row + r) * weight.columns + column;
        fetch(from, columns * sizeof type, columns * sizeof type);
        if (columns == kColumnsAtOnce) {
          BITLEAN_UNROLL for (int i = 0; i < kColumnsAtOnce; i += kLanes) {
            store(to + r * stride + i, load(from + i));
          }
        } else {
          read_floats(from, dtype, 0, columns, to + r * stride);
        }
      }
    });
  }
  with_decoder(weight, [&](const auto& decoder) {
    for (int64_t r = 0; r < rows; ++r) {
      fetch(decoder.address(row + r, column), 128, 64);
      for (int64_t i = 0; i < columns; i += kGroup) {
        Floats group[kGroupVectors];
        decode_scaled(decoder, row + r, column + i, group);
        BITLEAN_UNROLL for (int v = 0; v < kGroupVectors; ++v) {
          store(to + r * stride + i + v * kLanes, group[v]);
        }
      }
    }
  });
}

// Fills a column block with rows from `row` on, each times its factor if there are any, and with
// zeros.
inline void read_columns(const BitleanWeight& weight, int64_t row, int64_t column,
                         const float* factors, ColumnBlock& source) {
  const int64_t rows = least(kBlock, weight.rows - row);
  const int64_t columns = least(kColumnsAtOnce, weight.columns - column);
  if (rows % kGroup || columns < kColumnsAtOnce) memset(&source, 0, sizeof source);
  read_patch(weight, row, rows, column, columns, source.values[0], kColumnsAtOnce);
  for (int64_t r = 0; factors && r < rows; ++r) {
    BITLEAN_UNROLL for (int i = 0; i < kColumnsAtOnce; i += kLanes) {
      store(source.values[r] + i, load(source.values[r] + i) * splat(factors[row + r]));
    }
  }
}

// The same for the transpose of `weight`.
inline void read_transposed_columns(const BitleanWeight& weight, int64_t column, int64_t row,
                                    ColumnBlock& source) {
  const int64_t columns = least(kBlock, weight.columns - column);
  const int64_t rows = least(kColumnsAtOnce, weight.rows - row);
  alignas(64) float patch[kColumnsAtOnce][kBlock];
  if (rows < kColumnsAtOnce) memset(patch, 0, sizeof patch);
  read_patch(weight, row, rows, column, columns, patch[0], kBlock);
  for (int lane = 0; lane < kColumnsAtOnce; lane += kLanes) {
    for (int64_t k = 0; k < round_up(columns, kGroup); k += kLanes) {
      Floats square[kLanes];
      BITLEAN_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(patch[lane + i] + k);
      transpose(square);
      BITLEAN_UNROLL for (int i = 0; i < kLanes; ++i) store(source.values[k + i] + lane, square[i]);
    }
  }
}

// kLanes columns of a column block, `count` rows long: a multiple of kGroup.
class Columns {
 public:
  BITLEAN_INLINE Columns(ColumnBlock& source, int first, int count)
      : top_(source.values[0] + first), count_(count) {}

  // Rotates them, and leaves them ready for `quads`. Returns their scales.
  template <bool kLimitPairs>
  BITLEAN_INLINE Floats prepare(int64_t rotation) {
    const Ints absmax_bits = rotation == 128  ? rotate<128>()
                             : rotation == 64 ? rotate<64>()
                             : rotation == 32 ? rotate<32>()
                                              : rotate<1>();
    const Floats absmaxes = from_bits(absmax_bits);
    const Mask is_lost = signed_less(bits_of(splat(0x1p126f)), absmax_bits);
    const Mask is_zero = signed_less(absmax_bits, bits_of(splat(0x1p-118f)));
    const Floats inverses = select(is_zero, splat(0.0f), splat(1.0f) / absmaxes);

    Floats squared_norms = splat(0.0f), pair_sums = splat(1.0f);
    for (int group = 0; group < count_; group += kGroup) {
      BITLEAN_UNROLL for (int run = group; run < group + 4; run += 2) {
        Floats squares[2][8];
        BITLEAN_UNROLL for (int i = 0; i < 8; ++i) {
          Floats pair[2];
          BITLEAN_UNROLL for (int j = 0; j < 2; ++j) {
            float* address = at(run + 4 * i + j);
            pair[j] = from_bits(zero_where(is_lost, bits_of(load(address) * inverses)));
            store(address, pair[j]);
            squares[j][i] = pair[j] * pair[j];
          }
          if (kLimitPairs) pair_sums = max(pair_sums, from_bits(magnitude_bits(pair[0] + pair[1])));
        }
        auto sum = [](const Floats* s) {
          return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
        };
        squared_norms = max(squared_norms, sum(squares[0]) + sum(squares[1]));
      }
    }
    const Floats most =
        min(splat(kEvenRunNorm - kRoundingMargin) / sqrt(squared_norms), splat(127.0f) / pair_sums);
    levels_ = signed_to_float(truncate_to_signed(most));
    return select(is_lost, splat(__builtin_nanf("")),
                  select(is_zero, splat(0.0f), absmaxes / levels_));
  }

  // The codes of four rows, each plus 128, as bytes. `sums` gains those of the first two and of the
  // last two.
  BITLEAN_INLINE Ints quads(int row, Ints (&sums)[2]) const {
    Ints codes[4];
    BITLEAN_UNROLL for (int i = 0; i < 4; ++i) {
      codes[i] = round_to_signed(load(at(row + i)) * levels_);
      sums[i / 2] = sums[i / 2] + codes[i];
    }
    return splat(0x80808080u) + codes[0] + (codes[1] << 8) + (codes[2] << 16) + (codes[3] << 24);
  }

 private:
  BITLEAN_INLINE float* at(int row) const { return top_ + row * kColumnsAtOnce; }

  // Some stages of the rotation, in registers, among kCount rows that are kApart apart.
  template <int kCount, int kApart, class Finish>
  BITLEAN_INLINE void mix(int first, const Finish& finish) const {
    Floats x[kCount];
    BITLEAN_UNROLL for (int i = 0; i < kCount; ++i) x[i] = load(at(first + i * kApart));
    butterflies<kCount, kLanes>(x);
    BITLEAN_UNROLL for (int i = 0; i < kCount; ++i) store(at(first + i * kApart), finish(x[i]));
  }

  // Returns the greatest magnitudes.
  template <int kSize>
  Ints rotate() const {
    Ints absmaxes = splat(0u);
    auto normalize = [&](Floats x) BITLEAN_INLINE_LAMBDA {
      x = x * splat(normalizer_of(kSize));
      absmaxes = max(absmaxes, magnitude_bits(x));
      return x;
    };
    for (int block = 0; block < count_; block += kSize) {
      if constexpr (kSize == 1) {
        normalize(load(at(block)));
      } else {
        for (int i = 0; i < kSize; i += 8) mix<8, 1>(block + i, [](Floats x) { return x; });
        for (int i = 0; i < 8; ++i) mix<kSize / 8, 8>(block + i, normalize);
      }
    }
    return absmaxes;
  }

  float* top_;
  int count_;
  Floats levels_;
};

// Rounds a column block into one block of each of its panels, which are `stride` blocks apart.
inline void quantize_to_panels(ColumnBlock& source, int count, int64_t rotation, PanelBlock* blocks,
                               int64_t stride) {
  for (int first = 0; first < kColumnsAtOnce; first += kLanes) {
    PanelBlock& block = blocks[first / kPanel * stride];
    Columns columns(source, first, count);
    store(block.scales + first % kPanel, columns.prepare<false>(rotation));
    Ints unused[2] = {};
    for (int row = 0; row < count; row += 4) {
      store(block.quads[row / 4] + first % kPanel, from_bits(columns.quads(row, unused)));
    }
  }
}

// Rounds a column block's first `rows` columns into as many rows of a packed input, from `row` on.
inline void quantize_to_rows(ColumnBlock& source, int count, int64_t rotation,
                             const PackedInput& packed, int64_t row, int64_t rows, int64_t column) {
  for (int first = 0; first < rows; first += kLanes) {
    Columns columns(source, first, count);
    float scales[kLanes], starts[kBlock / kIntegerDepth][kLanes] = {};
    store(scales, columns.prepare<true>(rotation));
    Floats quads[kBlock / 4] = {};
    for (int start = 0; start < count; start += kIntegerDepth) {
      Ints sums[2] = {};
      for (int k = start; k < least(start + kIntegerDepth, count); k += 4) {
        quads[k / 4] = from_bits(columns.quads(k, sums) ^ splat(0x80808080u));
      }
      const Ints lower = splat(0u) - (sums[0] << 7), upper = splat(0u) - (sums[1] << 7);
      store(starts[start / kIntegerDepth],
            from_bits(kNarrowSums ? (lower & splat(0xFFFFu)) | upper << 16 : lower + upper));
    }
    for (int k = 0; k < kBlock / 4; k += kLanes) transpose(quads + k);
    for (int lane = 0; lane < least(kLanes, rows - first); ++lane) {
      CodeTile& tile = *packed.tile(row + first + lane, column);
      const int place = (row + first + lane) % kTileRows;
      for (int k = 0; k < kBlock / 4; k += kLanes) {
        memcpy(tile.codes[place] + 4 * k, quads + k + lane, sizeof(Floats));
      }
      for (int i = 0; i < kBlock / kIntegerDepth; ++i) {
        memcpy(&tile.starts[place][i], &starts[i][lane], 4);
      }
      tile.scales[place] = scales[lane];
    }
  }
}

}  // namespace bitlean::BITLEAN_ISA
