// The GEMM of weights that have a scale for each group, with int8 inputs that have one too.
//
// A group of some weight rows is unpacked into registers, and stays there while all input rows pass
// it. So one loop serves every format, from one row to many, and a row's bits ignore the others.
//
// Where sums are narrow, widening each pair of products would take a third of the time. So half a
// group adds up in 16 bits, 8 products to a sum. Weights of up to 6 bits are small enough for that.
// IQ4_NL's values reach 127, so for them the magnitudes of those 8 input codes add up to 258 at
// most.
#pragma once

#include "gemm/epilogue.h"
#include "parallel.h"
#include "quant/group_format.h"

namespace bitlean::BITLEAN_ISA {

// An integer sum that starts from these bits is a float as it stands, which spares converting it.
constexpr uint32_t kFloatStart = 0x4B400000;
constexpr float kFloatStartValue = 0x1.8p23f;

// One group of an input row.
struct InputGroup {
  int8_t codes[kGroup];
  // Of the whole and of each half; they cancel the 128 that weights have. Where sums are narrow,
  // a half's is two of 16 bits.
  uint32_t starts[3];
  float scale, bias;     // the bias takes off the start's value
  float sum, first_sum;  // of the whole and of its first half, which minima multiply
};

class GroupCodes {
 public:
  GroupCodes() = default;
  GroupCodes(const BitleanWeight& weight, int64_t rows, Arena& arena)
      : columns_(weight.columns),
        groups_(padded_columns(weight) / kGroup),
        is_bounded_(kNarrowSums && weight.groups.is_nonlinear) {
    // A band's input stays in the second-level cache, and its sums in the first.
    const int64_t most =
        least(greatest((1 << 19) / (groups_ * int64_t(sizeof(InputGroup))), 32), kMostRows);
    height_ = round_up(ceil_div(rows, ceil_div(rows, most)), 4);
    inputs_ = arena.take<InputGroup>(round_up(rows, height_) * groups_);
  }

  static constexpr int kMostRows = 128;
  int64_t height() const { return height_; }
  // The rows of a band follow each other.
  InputGroup* band(uint32_t index) const { return inputs_ + index * groups_ * height_; }

  void put_rows(int64_t row, int64_t rows, const void* data, int64_t dtype) const {
    alignas(64) float block[kBlock];
    for (int64_t r = 0; r < rows; ++r) {
      const uint32_t place = row + r, height = height_;
      InputGroup* to = band(place / height) + place % height;
      for (int64_t column = 0; column < columns_; column += kBlock) {
        const int64_t count = least(kBlock, columns_ - column);
        read_floats(data, dtype, r * columns_ + column, count, block);
        for (int i = 0; i < count; i += kGroup, to += height_) round_group(block + i, *to);
      }
    }
  }

 private:
  BITLEAN_INLINE void round_group(const float* values, InputGroup& to) const {
    Floats x[kGroupVectors];
    Ints absmaxes = splat(0u), codes[kGroupVectors], sums = splat(0u);
    BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) x[i] = load(values + i * kLanes);
    BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      absmaxes = max(absmaxes, magnitude_bits(x[i]));
      // Or a pair of products could saturate.
      if constexpr (kNarrowSums) absmaxes = max(absmaxes, magnitude_bits(x[i] + partners<1>(x, i)));
    }
    if (is_bounded_) {
      Floats sizes[kGroupVectors];
      BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
        sizes[i] = from_bits(magnitude_bits(x[i])) * splat(0.5f);  // to 254, and rounding adds 4
      }
      add_partners<8>(sizes), add_partners<4>(sizes), add_partners<1>(sizes);
      BITLEAN_UNROLL for (Floats some : sizes) absmaxes = max(absmaxes, bits_of(some));
    }
    const float absmax = first_lane(from_bits(splat(reduce_max(absmaxes))));
    const Grid grid = full_grid(absmax);
    BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      codes[i] = grid.levels ? round_to_signed(x[i] * splat(127 / absmax)) : splat(0u);
      sums = sums + (codes[i] << (i * kLanes / 16 * 16));
    }
    store_group(to.codes, codes);
    const uint32_t both = reduce_sum(sums);
    const int32_t first = int16_t(both), second = int32_t(both - first) >> 16;
    const int32_t parts[] = {first + second, first, second};
    for (int i = 0; i < 3; ++i) to.starts[i] = kFloatStart - 128 * kSumsHaveOffset * parts[i];
    if constexpr (kNarrowSums) {
      const uint32_t lower =
          reduce_sum(zero_where((lane_numbers() & splat(2u)) == splat(2u), sums));
      const int32_t in_first = int16_t(lower), in_second = int32_t(lower - in_first) >> 16;
      to.starts[1] = narrow_start(in_first, first - in_first);
      to.starts[2] = narrow_start(in_second, second - in_second);
    }
    // Two bits shorter, its product with the start's value is exact.
    to.scale = first_lane(from_bits(bits_of(splat(grid.scale)) & splat(~3u)));
    to.bias = -kFloatStartValue * to.scale, to.sum = to.scale * parts[0];
    to.first_sum = to.scale * first;
  }

  static uint32_t narrow_start(uint32_t lower, uint32_t upper) {
    return (lower * -128 & 0xFFFF) | upper * -128 << 16;
  }

  int64_t columns_ = 0, groups_ = 0, height_ = 0;
  bool is_bounded_ = false;
  InputGroup* inputs_ = nullptr;
};

// AVX2 has half as many registers. From so many rows on, it pays there to unpack two vectors all
// the same, into memory: each input is then broadcast half as often.
constexpr int kHeldVectors = kLanes == 8 ? 1 : 2, kRowsToStore = 5;
constexpr bool kMayStore = kNarrowSums && kLanes == 8;
enum class Terms { kScale, kMinimum, kHalves, kHalvesAndMinima };
constexpr int count_of(Terms terms) {
  return terms == Terms::kScale ? 1 : terms == Terms::kHalvesAndMinima ? 4 : 2;
}

// 128 - 32 + 16 * h, where h is the first or the second pair of the index's bits.
inline constexpr uint8_t kUppers[2][16] = {
    {96, 112, 128, 144, 96, 112, 128, 144, 96, 112, 128, 144, 96, 112, 128, 144},
    {96, 96, 96, 96, 112, 112, 112, 112, 128, 128, 128, 128, 144, 144, 144, 144}};

// One group of some weight rows, unpacked.
template <int kVectors>
struct HeldGroup {
  Ints quads[kVectors][kQuads];
  Floats scales[kVectors][4];

  template <int kBits>
  BITLEAN_INLINE void unpack_short(int v, const uint8_t* planes, const ByteTable& table) {
    BITLEAN_UNROLL for (int i = 0; i < kQuads; ++i) {
      Ints codes = load_quads(planes + i % 2 * kPlane) >> i / 2 * 2 & splat(0x03030303u);
      if constexpr (kBits == 3) {
        const Ints high = load_quads(planes + 2 * kPlane);
        codes = codes | ((i < 2 ? high << (2 - i) : high >> (i - 2)) & splat(0x04040404u));
      }
      quads[v][i] = table.look_up(codes);
    }
  }

  // Q6_K, which most heads have. Two bits of a code's byte are looked up as its upper nibble.
  BITLEAN_INLINE void unpack_six(int v, const uint8_t* planes, const ByteTable (&uppers)[2]) {
    const Ints low = splat(0x0F0F0F0Fu), even = splat(0x55555555u);
    const Ints fifth = load_quads(planes + 4 * kPlane), sixth = load_quads(planes + 5 * kPlane);
    const Ints traded = (fifth >> 1 ^ sixth) & even;
    const Ints pairs[] = {fifth ^ traded << 1, sixth ^ traded};  // of even quads, and of odd ones
    BITLEAN_UNROLL for (int i = 0; i < kQuads; ++i) {
      const Ints lower = load_quads(planes + i % 4 * kPlane) >> i / 4 * 4 & low;
      quads[v][i] = lower | uppers[i / 2 % 2].look_up(pairs[i % 2] >> i / 4 * 4 & low);
    }
  }

  BITLEAN_INLINE void unpack(int v, const uint8_t* planes, int64_t bits, const ByteTable& table) {
    if (bits == 8) {
      BITLEAN_UNROLL for (int i = 0; i < kQuads; ++i) quads[v][i] = load_quads(planes + i * kPlane);
      return;
    }
    BITLEAN_UNROLL for (int i = 0; i < 4; ++i) {
      const Ints pairs = load_quads(planes + i * kPlane), low = splat(0x0F0F0F0Fu);
      quads[v][i] = table.look_up(pairs & low), quads[v][i + 4] = table.look_up(pairs >> 4 & low);
    }
    if (bits == 4) return;
    const Ints high = load_quads(planes + 4 * kPlane);
    BITLEAN_UNROLL for (int i = 0; i < kQuads; ++i) quads[v][i] =
        quads[v][i] + ((i < 4 ? high << (4 - i) : high >> (i - 4)) & splat(0x10101010u));
  }

  // Rows of `totals` are two strips wide.
  template <Terms kTerms, bool kIsNarrow, int kRows>
  BITLEAN_INLINE void add(const InputGroup* inputs, float* totals) const {
    constexpr int kRuns = kTerms == Terms::kHalves || kTerms == Terms::kHalvesAndMinima ? 2 : 1;
    auto each = [](const auto& body) BITLEAN_INLINE_LAMBDA {
      BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
        BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) body(r, v);
      }
    };
    BITLEAN_UNROLL for (int run = 0; run < kRuns; ++run) {
      Ints sums[kRows][kVectors], narrow[kRows][kVectors];
      each([&](int r, int v) {
        sums[r][v] = splat(kIsNarrow ? kFloatStart : inputs[r].starts[kRuns - 1 + run]);
      });
      BITLEAN_UNROLL for (int i = run * kQuads / kRuns; i < (run + 1) * kQuads / kRuns; ++i) {
        each([&](int r, int v) {
          uint32_t quad;
          memcpy(&quad, inputs[r].codes + 4 * i, 4);
          if constexpr (kIsNarrow) {
            if (i % 4 == 0) narrow[r][v] = splat(inputs[r].starts[1 + i / 4]);
            narrow[r][v] = add_products(narrow[r][v], quads[v][i], splat(quad));
            if (i % 4 == 3) sums[r][v] = sums[r][v] + widen_sums(narrow[r][v]);
          } else if constexpr (kNarrowSums) {
            sums[r][v] = sums[r][v] + widen_sums(add_products(splat(0u), quads[v][i], splat(quad)));
            BITLEAN_KEEP_IN_REGISTER(sums[r][v].v);
          } else {
            sums[r][v] = add_products(sums[r][v], quads[v][i], splat(quad));
          }
        });
      }
      each([&](int r, int v) {
        const Floats sum = from_bits(sums[r][v]), scale = splat(inputs[r].scale);
        const Floats term =
            kLanes == 1 ? (sum - splat(kFloatStartValue)) * scale  // it has no fused multiply-add
                        : multiply_add(sum, scale, splat(inputs[r].bias));
        float* to = totals + r * 2 * kStrip + v * kLanes;
        Floats total = multiply_add(term, scales[v][run], load(to));
        if constexpr (kTerms == Terms::kMinimum)
          total = multiply_add(splat(inputs[r].sum), scales[v][1], total);
        if constexpr (kTerms == Terms::kHalvesAndMinima) {
          const float half = run ? inputs[r].sum - inputs[r].first_sum : inputs[r].first_sum;
          total = multiply_add(splat(half), scales[v][2 + run], total);
        }
        store(to, total);
      });
    }
  }
};

// Adds the products of a band of rows with two strips. kBits is theirs, or 0 for 4 or 5.
template <Terms kTerms, int kBits, int kVectors>
__attribute__((noinline)) void grouped_microkernel(const InputGroup* inputs, int64_t height,
                                                   int64_t rows, const Strips strips,
                                                   const int64_t (&numbers)[2], float* totals) {
  constexpr int kAhead = 8;  // groups
  constexpr bool kIsNarrow = kNarrowSums && kBits < 8;
  constexpr bool kIsStored = kVectors > kHeldVectors;
  constexpr int kRows = kIsStored ? 3 : kIsNarrow ? 2 : 4;  // whose sums fit in the registers
  const ByteTable table = strips.table(), uppers[] = {ByteTable(kUppers[0]), ByteTable(kUppers[1])};
  const int64_t bits = kBits ? kBits : strips.bits(), first = numbers[0] * strips.groups(),
                apart = (numbers[1] - numbers[0]) * strips.groups();
  for (int64_t group = first; group < first + strips.groups(); ++group, inputs += height) {
    BITLEAN_UNROLL for (int side = 0; side < 2; ++side) {
      const uintptr_t later =
          uintptr_t(strips.planes(group + side * apart)) + kAhead * bits * kPlane;
      for (int64_t i = 0; i < bits; ++i)
        __builtin_prefetch((const void*)(later + i * kPlane), 0, 3);
      strips.prefetch_scales(group + side * apart + 8 * kAhead);
    }
    BITLEAN_UNROLL_BY(1)
    for (int column = 0; column < 2 * kStrip; column += kVectors * kLanes) {
      HeldGroup<kVectors> held;
      BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t index = group + (column + v * kLanes) / kStrip * apart,
                      lane = (column + v * kLanes) % kStrip;
        if constexpr (kBits == 2 || kBits == 3) {
          held.template unpack_short<kBits>(v, strips.planes(index) + 4 * lane, table);
        } else if constexpr (kBits == 6) {
          held.unpack_six(v, strips.planes(index) + 4 * lane, uppers);
        } else {
          held.unpack(v, strips.planes(index) + 4 * lane, bits, table);
        }
        constexpr int kScales = count_of(kTerms);
        BITLEAN_UNROLL for (int i = 0; i < kScales; ++i) held.scales[v][i] =
            strips.scale<kTerms == Terms::kHalves>(index, lane, i);
      }
      int64_t row = 0;
      auto add_tiles = [&](auto height) BITLEAN_INLINE_LAMBDA {
        constexpr int kHeight = decltype(height)::value;
        for (; row + kHeight <= rows; row += kHeight) {
          if constexpr (kIsStored) asm volatile("" : "+m"(held));
          held.template add<kTerms, kIsNarrow, kHeight>(inputs + row,
                                                        totals + row * 2 * kStrip + column);
        }
      };
      add_tiles(Constant<kRows>()), add_tiles(Constant<1>());
    }
  }
}

template <Terms kTerms, int kBits = 0>
auto grouped_microkernel_for(int64_t rows) {
  if constexpr (kMayStore) {
    if (rows >= kRowsToStore) return grouped_microkernel<kTerms, kBits, 2>;
  }
  return grouped_microkernel<kTerms, kBits, kHeldVectors>;
}

// Returns false if the threads fail.
inline bool grouped_gemm(const BitleanRuntime& runtime, const GroupCodes& input, int64_t rows,
                         const BitleanWeight& weight, const Epilogue& epilogue) {
  const Strips strips(weight);
  const int64_t first = weight.first_row / kStrip,
                end = ceil_div(weight.first_row + weight.rows, kStrip);
  const int64_t pairs = ceil_div(end - first, 2), height = input.height(),
                stride = epilogue.stride_for(weight);
  return for_each_index(runtime, ceil_div(rows, height) * pairs, [&](uint32_t task, int64_t) {
    const uint32_t band = task / uint32_t(pairs);
    // A strip from each half: a thread then reads two streams that run on from task to task.
    const int64_t own = first + (task - band * pairs),
                  numbers[] = {own, own + pairs < end ? own + pairs : own};
    const int64_t top = band * height, count = least(height, rows - top);
    alignas(64) float totals[GroupCodes::kMostRows + 1][2 * kStrip], biases[2][2 * kStrip];
    BITLEAN_UNROLL for (int i = 0; i < 2 * kStrip; i += kLanes) store(biases[0] + i, splat(0.0f));
    int64_t lefts[2], skipped[2], widths[2];
    for (int side = 0; side < 2; ++side) {
      const int64_t left = numbers[side] * kStrip - weight.first_row;
      lefts[side] = greatest(left, 0), skipped[side] = side * kStrip + lefts[side] - left;
      widths[side] =
          side && numbers[1] == own ? 0 : least(left + kStrip, weight.rows) - lefts[side];
      if (!epilogue.bias) continue;
      read_floats(epilogue.bias, epilogue.dtype, lefts[side], widths[side], biases[1]);
      memcpy(biases[0] + skipped[side], biases[1], widths[side] * sizeof(float));
    }
    for (int64_t r = 0; r <= count; ++r) {
      BITLEAN_UNROLL for (int i = 0; i < 2 * kStrip; i += kLanes)
          store(totals[r] + i, load(biases[0] + i));
    }
    const auto microkernel =
        strips.bits() == 2     ? grouped_microkernel_for<Terms::kHalvesAndMinima, 2>(count)
        : strips.bits() == 3   ? grouped_microkernel_for<Terms::kHalves, 3>(count)
        : strips.has_minimum() ? grouped_microkernel_for<Terms::kMinimum>(count)
        : strips.has_halves()  ? grouped_microkernel_for<Terms::kHalves, 6>(count)
        : strips.bits() == 8   ? grouped_microkernel_for<Terms::kScale, 8>(count)
        : strips.bits() == 4   ? grouped_microkernel_for<Terms::kScale, 4>(count)
                               : grouped_microkernel_for<Terms::kScale>(count);
    microkernel(input.band(band), height, count, strips, numbers, totals[0]);
    activate(totals[0], count * 2 * kStrip, epilogue.activation);
    for (int64_t r = 0; r < count; ++r) {
      for (int side = 0; side < 2; ++side) {
        const int64_t place = (top + r) * stride + lefts[side];
        if (r + 8 < count) prefetch_output(epilogue.output, epilogue.dtype, place + 8 * stride, 1);
        epilogue.write(totals[r] + skipped[side], widths[side], place);
      }
    }
  });
}

}  // namespace bitlean::BITLEAN_ISA
