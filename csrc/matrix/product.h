// input * weight^T, one block of the result at a time, and what is fused into it.
#pragma once

#include "matrix/activations.h"
#include "matrix/decoders.h"
#include "matrix/tiles.h"
#include "parallel.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kBlockRows = 64 * kTileRows;
// A piece of a panel stays in the first-level cache while all rows of a block pass by it.
constexpr int kPieceBytes = kPanel > 16 ? 32768 : 16384;

// One thread's.
struct alignas(64) Scratch {
  float piece[kPieceBytes / 4];
  float sums[kBlockRows][kSpan];
};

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

inline void clear_sums(const Block& block, Scratch& scratch) {
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int i = 0; i < round_up(block.columns, greatest(kPanel, kGroup)); i += kGroup) {
      BITLEAN_UNROLL for (int j = 0; j < kGroup; j += kLanes) {
        store(scratch.sums[row] + i + j, splat(0.0f));
      }
    }
  }
}

// The panel after that of `row`, which is contiguous in every layout.
inline Prefetcher next_panel(const BitleanWeight& weight, int64_t row) {
  int64_t row_bytes = padded_columns(weight) * (weight.kind == BITLEAN_FLOAT_PANELS ? 4 : 1);
  if (weight.kind == BITLEAN_NIBBLES) row_bytes = weight.columns / 2;
  const uintptr_t start = uintptr_t(weight.codes) + weight.first_row * row_bytes;
  return {start + (row + kPanel) * row_bytes,
          start + least(row + 2 * kPanel, weight.rows) * row_bytes};
}

// Returns `depth` columns of the panel of `row`, as int8_tile reads them.
inline const uint8_t* int8_piece(const BitleanWeight& weight, int64_t row, int64_t column,
                                 int64_t depth, float* piece) {
  const int64_t stride = padded_columns(weight);
  const auto* codes = static_cast<const uint8_t*>(weight.codes) + weight.first_row * stride;
  if (weight.kind == BITLEAN_INT8_PANELS) return codes + row * stride + column * kPanel;

  constexpr int kBytes = 4 * kLanes;
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const uint8_t* rows[kLanes];  // those past the end repeat the last, and are never written out
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = codes + least(row + lane + i, weight.rows - 1) * stride + column;
    }
    for (int64_t k = 0; k < depth; k += kBytes) {
      Floats quads[kLanes];
      BITLEAN_UNROLL for (int i = 0; i < kLanes; ++i) {
        const uint8_t* from = rows[i] + k;
        uint8_t last_group[kBytes];
        if constexpr (kBytes > kGroup) {
          if (k + kBytes > depth) {
            memset(last_group, 0, kBytes);
            from = static_cast<uint8_t*>(memcpy(last_group, from, kGroup));
          }
        }
        quads[i] = from_bits(load_quads(from) ^ splat(0x80808080u));
      }
      transpose(quads);
      BITLEAN_UNROLL for (int i = 0; i < kLanes; ++i) {
        store(piece + (k / 4 + i) * kPanel + lane, quads[i]);
      }
    }
  }
  return reinterpret_cast<const uint8_t*>(piece);
}

// The same for float_tile: [depth][kPanel].
inline const float* float_piece(const BitleanWeight& weight, int64_t row, int64_t column,
                                int64_t depth, float* piece) {
  if (weight.kind == BITLEAN_FLOAT_PANELS) {
    return static_cast<const float*>(weight.codes) + row * padded_columns(weight) + column * kPanel;
  }
  with_decoder(weight, [&](const auto& decoder) {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      for (int64_t k = 0; k < depth; k += kGroup) {
        Floats groups[kLanes][kGroupVectors];
        for (int i = 0; i < kLanes; ++i) {
          decode_scaled(decoder, least(row + lane + i, weight.rows - 1), column + k, groups[i]);
        }
        for (int v = 0; v < kGroupVectors; ++v) {
          Floats square[kLanes];
          BITLEAN_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = groups[i][v];
          transpose(square);
          BITLEAN_UNROLL for (int i = 0; i < kLanes; ++i) {
            store(piece + (k + v * kLanes + i) * kPanel + lane, square[i]);
          }
        }
      }
    }
  });
  return piece;
}

inline void add_tiles(const Operand& input, const BitleanWeight& weight, const Block& block,
                      Scratch& scratch) {
  const int64_t total_depth = padded_columns(weight);
  const int64_t step = kPieceBytes / kPanel / (input.has_codes() ? 1 : 4);
  for (int64_t first = 0; first < block.columns; first += kPanel) {
    const int64_t weight_row = block.column + first;
    Prefetcher ahead = next_panel(weight, weight_row);
    for (int64_t k = 0; k < total_depth; k += step) {
      const int64_t depth = least(step, total_depth - k);
      if (!input.has_codes()) {
        const float* piece = float_piece(weight, weight_row, k, depth, scratch.piece);
        add_float_product({input.floats(block.row) + k, input.stride()}, block.rows,
                          {piece, kPanel}, depth, kPanel, scratch.sums[0] + first, kSpan, ahead);
        continue;
      }
      const uint8_t* piece = int8_piece(weight, weight_row, k, depth, scratch.piece);
      for (int64_t row = 0; row < block.rows; row += kTileRows) {
        with_constant<kTileRows>(block.rows - row, [&](auto count) {
          int8_tile<decltype(count)::value>(input.tile(block.row + row, k), piece, depth,
                                            scratch.sums[row] + first, ahead);
        });
      }
    }
  }
}

// A block's rows are too far apart for the processor to guess the next.
BITLEAN_INLINE void prefetch_output(void* output, int64_t dtype, int64_t first, int64_t count) {
  const int size = dtype == BITLEAN_FLOAT32 ? 4 : 2;
  char* start = static_cast<char*>(output) + first * size;
  for (int i = 0; i < count * size; i += 64) __builtin_prefetch(start + i, 1);
}

// Takes a block's sums through the epilogue. Unless `is_scaled`, they lack the weight's scales.
inline void finish_block(const Operand& input, const BitleanWeight& weight, const Block& block,
                         const Epilogue& epilogue, float (*sums)[kSpan], bool is_scaled) {
  const int64_t count = block.columns, padded = round_up(count, kGroup);
  const int64_t stored_row = weight.first_row + block.column, float_count = weight.float_count;
  alignas(64) float scales[kSpan], biases[kSpan] = {}, exact[BITLEAN_MAX_FLOAT_COLUMNS][kSpan];
  if (!is_scaled) read_floats(weight.scales, BITLEAN_FLOAT32, stored_row, count, scales);
  if (epilogue.bias) read_floats(epilogue.bias, epilogue.dtype, block.column, count, biases);
  for (int64_t j = 0; j < float_count; ++j) {
    read_floats(weight.float_values, BITLEAN_FLOAT32, j * weight.stored_rows + stored_row, count,
                exact[j]);
  }

  for (int64_t row = block.row; row < block.row + block.rows; ++row) {
    float* span = sums[row - block.row];
    const float* kept = input.kept(row);
    if (epilogue.output && row + 4 < block.row + block.rows) {
      prefetch_output(epilogue.output, epilogue.dtype, (row + 4) * weight.rows + block.column,
                      count);
    }
    for (int first = 0; first < padded; first += kGroup) {
      Floats group[kGroupVectors];
      BITLEAN_UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        const int i = first + v * kLanes;
        group[v] = multiply_add(load(span + i), is_scaled ? splat(1.0f) : load(scales + i),
                                load(biases + i));
      }
      for (int64_t j = 0; j < float_count; ++j) {
        BITLEAN_UNROLL for (int v = 0; v < kGroupVectors; ++v) {
          group[v] = multiply_add(splat(kept[j]), load(exact[j] + first + v * kLanes), group[v]);
        }
      }
      BITLEAN_UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        store(span + first + v * kLanes, group[v]);
      }
    }
    activate(span, padded, epilogue.activation);
    const int64_t place = row * weight.rows + block.column;
    if (epilogue.residual) {
      for (int64_t i = 0; i < count; ++i) span[i] += epilogue.residual[place + i];
    }
    if (epilogue.next) {
      for (int64_t i = count; i < padded; ++i) span[i] = 0;
      epilogue.next->put_span(row, block.column, span);
    } else {
      write_floats(span, count, epilogue.output, epilogue.dtype, place);
    }
  }
}

// Cuts a result into blocks, enough of them to keep all threads busy to the end.
class Blocks {
 public:
  Blocks(int64_t rows, int64_t columns, int64_t threads, bool whole_spans)
      : rows_(rows),
        columns_(columns),
        height_(round_up(pieces(rows, pieces(rows, kBlockRows)), kTileRows)) {
    const int64_t narrowest = whole_spans || threads == 1 ? kSpan : greatest(kPanel, kGroup);
    while (width_ > narrowest && count() < 8 * threads) width_ /= 2;
  }

  // Where the right factor needs no packing, so that low blocks cost little.
  static Blocks of_whole_spans(int64_t rows, int64_t columns, int64_t threads) {
    Blocks blocks(rows, columns, threads, true);
    while (threads > 1 && blocks.height_ > 12 * kTileRows && blocks.count() < 8 * threads) {
      blocks.height_ = round_up(pieces(blocks.height_, 2), kTileRows);
    }
    return blocks;
  }

  int64_t count() const { return pieces(rows_, height_) * pieces(columns_, width_); }

  Block operator[](int64_t index) const {
    const int64_t across = pieces(columns_, width_);
    const int64_t row = index / across * height_, column = index % across * width_;
    return {row, least(height_, rows_ - row), column, least(width_, columns_ - column)};
  }

 private:
  int64_t rows_, columns_, height_, width_ = kSpan;
};

// Calls body(row, worker) for each row. A thread takes whole tiles, whose rows share cache lines.
template <class Body>
bool for_each_row(const BitleanRuntime& runtime, int64_t rows, const Body& body) {
  return for_each_index(runtime, pieces(rows, kTileRows), [&](int64_t tile, int64_t worker) {
    const int64_t first = tile * kTileRows;
    for (int64_t row = first; row < least(first + kTileRows, rows); ++row) body(row, worker);
  });
}

// `scratches` has one for each thread. Returns false if the threads fail.
inline bool multiply(const BitleanRuntime& runtime, const Operand& input, int64_t rows,
                     const BitleanWeight& weight, const Epilogue& epilogue, Scratch* scratches) {
  const Blocks blocks(rows, weight.rows, runtime.threads, epilogue.next);
  return for_each_index(runtime, blocks.count(), [&](int64_t index, int64_t worker) {
    const Block block = blocks[index];
    clear_sums(block, scratches[worker]);
    add_tiles(input, weight, block, scratches[worker]);
    finish_block(input, weight, block, epilogue, scratches[worker].sums, !input.has_codes());
  });
}

}  // namespace bitlean::BITLEAN_ISA
