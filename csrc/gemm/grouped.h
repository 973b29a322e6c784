// The GEMM of weights that have a scale for each group, with int8 inputs that have one too.
//
// A group of some weight rows is unpacked into registers, and stays there while all input rows pass
// it. So one loop serves every format, from one row to many, and a row's bits ignore the others.
#pragma once

#include "gemm/epilogue.h"
#include "gemm/group_codes.h"
#include "parallel.h"
#include "quant/group_format.h"

namespace bitlean::BITLEAN_ISA {

// AVX2 has half as many registers. From a few rows on, it pays there to unpack two vectors all
// the same, into memory: each input is then broadcast half as often.
constexpr int kHeldVectors = kLanes == 8 ? 1 : 2;
constexpr bool kMayStore = kNarrowSums && kLanes == 8;
constexpr int kFewRows = 8;  // whose output is in a cache near by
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
  template <Terms kTerms, bool kIsCoarse, int kRows>
  BITLEAN_INLINE void add(const InputGroup* inputs, float* totals) const {
    constexpr int kParts = kTerms == Terms::kHalves || kTerms == Terms::kHalvesAndMinima ? 2 : 1;
    auto each = [](const auto& body) BITLEAN_INLINE_LAMBDA {
      BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
        BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) body(r, v);
      }
    };
    BITLEAN_UNROLL for (int part = 0; part < kParts; ++part) {
      Ints sums[kRows][kVectors];
      each([&](int r, int v) { sums[r][v] = splat(inputs[r].starts[kParts - 1 + part]); });
      BITLEAN_UNROLL for (int i = part * kQuads / kParts; i < (part + 1) * kQuads / kParts; ++i) {
        each([&](int r, int v) {
          uint32_t quad;
          memcpy(&quad, inputs[r].codes + 4 * i, 4);
          if constexpr (kNarrowSums && !kIsCoarse) {
            sums[r][v] = sums[r][v] + widen_sums(add_products(splat(0u), quads[v][i], splat(quad)));
            BITLEAN_KEEP_IN_REGISTER(sums[r][v].v);
          } else {
            sums[r][v] = add_products(sums[r][v], quads[v][i], splat(quad));
          }
        });
      }
      each([&](int r, int v) {
        Floats term = from_bits(sums[r][v]);
        if constexpr (kIsCoarse && kNarrowSums) {
          term = signed_to_float(multiply_shorts(sums[r][v], splat(inputs[r].run_scales)));
        } else if constexpr (kIsCoarse) {
          term = term + splat(inputs[r].bias);
        } else if constexpr (kLanes == 1) {  // it has no fused multiply-add
          term = (term - splat(kFloatStart)) * splat(inputs[r].scale);
        } else {
          term = multiply_add(term, splat(inputs[r].scale), splat(inputs[r].bias));
        }
        float* to = totals + r * 2 * kStrip + v * kLanes;
        Floats total = multiply_add(term, scales[v][part], load(to));
        if constexpr (kTerms == Terms::kMinimum)
          total = multiply_add(splat(inputs[r].sum), scales[v][1], total);
        if constexpr (kTerms == Terms::kHalvesAndMinima) {
          const float half = part ? inputs[r].sum - inputs[r].first_sum : inputs[r].first_sum;
          total = multiply_add(splat(half), scales[v][2 + part], total);
        }
        store(to, total);
      });
    }
  }
};

// Adds the products of a band of rows with two strips. kBits is theirs, or 0 for 4 or 5 with any
// scales. Meanwhile it fetches where each strip's results will go.
template <Terms kTerms, int kBits, int kVectors>
__attribute__((noinline)) void grouped_microkernel(const InputGroup* inputs, int64_t height,
                                                   int64_t rows, const Strips strips,
                                                   const int64_t (&numbers)[2], float* totals,
                                                   Prefetcher (&outputs)[2]) {
  constexpr int kAhead = kLanes == 16 ? 16 : 8;  // groups
  constexpr bool kHasRuns = kNarrowSums && kBits < 8;
  constexpr Scales kScales = kTerms == Terms::kHalves   ? Scales::kCodedHalves
                             : kBits == 4 || kBits == 8 ? Scales::kOneFloat
                                                        : Scales::kAny;
  constexpr int kTermCount = count_of(kTerms);
  constexpr bool kIsStored = kVectors > kHeldVectors;
  constexpr int kRows = kHasRuns    ? 2 * kVectors
                        : kIsStored ? 3
                                    : 4;  // whose sums fit in the registers
  const ByteTable table = strips.table(), uppers[] = {ByteTable(kUppers[0]), ByteTable(kUppers[1])};
  const int64_t bits = kBits ? kBits : strips.bits(), first = numbers[0] * strips.groups(),
                apart = (numbers[1] - numbers[0]) * strips.groups();
  for (int64_t group = first; group < first + strips.groups(); ++group, inputs += height) {
    BITLEAN_UNROLL for (int side = 0; side < 2; ++side) {
      const uintptr_t later =
          uintptr_t(strips.planes(group + side * apart)) + kAhead * bits * kPlane;
      for (int64_t i = 0; i < bits; ++i)
        __builtin_prefetch((const void*)(later + i * kPlane), 0, 3);
      strips.prefetch_scales<kScales>(group + side * apart + 8 * kAhead);
      if (rows > kFewRows) outputs[side].fetch();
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
        BITLEAN_UNROLL for (int i = 0; i < kTermCount; ++i) {
          held.scales[v][i] = strips.scale<kScales>(index, lane, i);
        }
      }
      auto add_tile = [&](int64_t row, auto height) BITLEAN_INLINE_LAMBDA {
        if constexpr (kIsStored) asm volatile("" : "+m"(held));
        held.template add<kTerms, (kBits < 8), height.value>(inputs + row,
                                                             totals + row * 2 * kStrip + column);
      };
      int64_t row = 0;
      for (; row + kRows <= rows; row += kRows) add_tile(row, Constant<kRows>());
      if (row == rows) continue;
      with_constant<kRows - 1>(rows - row,
                               [&](auto height) BITLEAN_INLINE_LAMBDA { add_tile(row, height); });
    }
  }
}

template <Terms kTerms, int kBits = 0>
auto grouped_microkernel_for(int64_t rows) {
  if constexpr (kMayStore) {
    if (rows >= (kBits == 8 ? 4 : 3)) return grouped_microkernel<kTerms, kBits, 2>;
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
    alignas(64) float totals[GroupCodes::kMostRows + 1][2 * kStrip], biases[2 * kStrip],
        block[kBlock];
    BITLEAN_UNROLL for (int i = 0; i < 2 * kStrip; i += kLanes) store(biases + i, splat(0.0f));
    int64_t lefts[2], skipped[2], widths[2];
    Prefetcher outputs[2];
    for (int side = 0; side < 2; ++side) {
      const int64_t left = numbers[side] * kStrip - weight.first_row;
      lefts[side] = greatest(left, 0), skipped[side] = side * kStrip + lefts[side] - left;
      widths[side] =
          side && numbers[1] == own ? 0 : least(left + kStrip, weight.rows) - lefts[side];
      if (count > kFewRows)
        outputs[side] =
            epilogue.fetcher(top * stride + lefts[side], count, stride, strips.groups());
      if (!epilogue.bias) continue;
      read_floats(epilogue.bias, epilogue.dtype, lefts[side], widths[side], block);
      memcpy(biases + skipped[side], block, widths[side] * sizeof(float));
    }
    for (int64_t r = 0; r <= count; ++r) {
      BITLEAN_UNROLL for (int i = 0; i < 2 * kStrip; i += kLanes) store(totals[r] + i, splat(0.0f));
    }
    const auto microkernel =
        strips.bits() == 2     ? grouped_microkernel_for<Terms::kHalvesAndMinima, 2>(count)
        : strips.bits() == 3   ? grouped_microkernel_for<Terms::kHalves, 3>(count)
        : strips.has_minimum() ? grouped_microkernel_for<Terms::kMinimum>(count)
        : strips.has_halves()  ? grouped_microkernel_for<Terms::kHalves, 6>(count)
        : strips.bits() == 8   ? grouped_microkernel_for<Terms::kScale, 8>(count)
        : strips.bits() == 4 && !strips.has_scale_codes()
            ? grouped_microkernel_for<Terms::kScale, 4>(count)
            : grouped_microkernel_for<Terms::kScale>(count);
    microkernel(input.band(band), height, count, strips, numbers, totals[0], outputs);
    for (int64_t r = 0; r < count; ++r) {
      const Floats scale = splat(input.row_scale(top + r));
      BITLEAN_UNROLL for (int i = 0; i < 2 * kStrip; i += kLanes)
          store(totals[r] + i, multiply_add(load(totals[r] + i), scale, load(biases + i)));
    }
    activate(totals[0], count * 2 * kStrip, epilogue.activation);
    for (int64_t r = 0; r < count; ++r) {
      for (int side = 0; side < 2; ++side) {
        epilogue.write(totals[r] + skipped[side], widths[side], (top + r) * stride + lefts[side]);
      }
    }
  });
}

}  // namespace bitlean::BITLEAN_ISA
