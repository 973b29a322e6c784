// The inner loops. Each adds the product of a few rows and a panel to a tile of sums. An element's
// terms are added in the same order whatever the tile's size, so a row's bits ignore its
// neighbours.
#pragma once

#include "gemm/packed_input.h"
#ifdef BITLEAN_I8MM
#include "gemm/smmla.h"
#endif

namespace bitlean::BITLEAN_ISA {

constexpr int kPanel = kTileVectors * kLanes;

#if defined(BITLEAN_VNNI) && defined(__AVX512F__)  // unrolled further, GCC spills its 24 sums
#define BITLEAN_UNROLL_GROUP BITLEAN_UNROLL_BY(2)
#else
#define BITLEAN_UNROLL_GROUP BITLEAN_UNROLL
#endif

// Walks through the weights that come next, so that memory is busy while the tiles compute.
class Prefetcher {
 public:
  Prefetcher() = default;
  // Rows of `width` bytes, evenly over `steps` calls of `fetch`.
  Prefetcher(uintptr_t start, int64_t width, int64_t steps, int64_t rows = 1, int64_t stride = 0)
      : next_(start),
        row_end_(start + width),
        width_(width),
        stride_(stride),
        lines_(rows * ceil_div(width, 64)),
        pace_(ceil_div(lines_, steps)) {}

  BITLEAN_INLINE void fetch() {
    for (const int64_t later = greatest(lines_ - pace_, 0); lines_ > later; --lines_) {
      __builtin_prefetch((const void*)next_, 0, 2);
      if ((next_ += 64) >= row_end_) next_ = (row_end_ += stride_) - width_;
    }
  }

 private:
  uintptr_t next_ = 0, row_end_ = 0;
  int64_t width_ = 0, stride_ = 0, lines_ = 0, pace_ = 0;
};

// Adds the products of one group of columns, and moves `panel` past them. Rows of `codes` are
// kStride apart.
template <int kStride = kBlock, int kRows>
BITLEAN_INLINE void add_group(Ints (&totals)[kRows][kTileVectors], const int8_t* codes,
                              const uint8_t*& panel, Prefetcher& ahead) {
  ahead.fetch();
  BITLEAN_UNROLL_GROUP
  for (int k = 0; k < kGroup; k += 4, panel += 4 * kPanel) {
    Ints weights[kTileVectors];
    BITLEAN_UNROLL for (int v = 0; v < kTileVectors; ++v) weights[v] =
        load_quads(panel + 4 * kLanes * v);
    BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
      uint32_t quad;
      memcpy(&quad, codes + r * kStride + k, 4);
      BITLEAN_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        totals[r][v] = add_products(totals[r][v], weights[v], splat(quad));
      }
    }
  }
}

// The same for one or more groups, whose codes are `apart`.
template <int kStride, int kRows>
BITLEAN_INLINE void add_groups(Ints (&totals)[kRows][kTileVectors], const int8_t* codes,
                               int64_t apart, int64_t groups, const uint8_t*& panel,
                               Prefetcher& ahead) {
#ifdef BITLEAN_I8MM
  if constexpr (kRows > 2)
    return add_groups_by_matrices<kStride>(totals, codes, apart, groups, panel, ahead);
#endif
  do {
    add_group<kStride>(totals, codes, panel, ahead);
  } while (codes += apart, --groups);
}

template <int kRows, class Body>
BITLEAN_INLINE void for_each_vector(const Body& body) {
  BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
    BITLEAN_UNROLL for (int v = 0; v < kTileVectors; ++v) body(r, v);
  }
}

// One block of a panel that has scales for each block. Its floats hold four codes each.
struct PanelBlock {
  float scales[kPanel];
  float quads[kBlock / 4][kPanel];
};

// Where a product goes. It is small enough to be passed in registers.
struct Sums {
  float* data;
  bool is_fresh;  // they count as zero, whatever is there
  int32_t stride = kBlock;

  Sums from(int64_t row, int64_t column) const {
    return {data + row * stride + column, is_fresh, stride};
  }
};

alignas(64) inline constexpr float kZeros[kTileRows * kBlock] = {};

// Adds a tile of integer sums, times the scales of their rows and, if any, of their columns.
template <int kRows, int kVectors>
BITLEAN_INLINE void store_scaled(Ints (&totals)[kRows][kVectors], const float* row_scales,
                                 const float* column_scales, Sums sums) {
  Floats scales[kVectors];
  BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) scales[v] =
      column_scales ? load(column_scales + v * kLanes) : splat(1.0f);
  const float* earlier = sums.is_fresh ? kZeros : sums.data;
  const int64_t earlier_stride = sums.is_fresh ? 0 : sums.stride;
  BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
    const Floats scale = splat(row_scales[r]);
    BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) {
      BITLEAN_KEEP_IN_REGISTER(totals[r][v].v);  // or the loop would keep two copies of each
      const Floats total = signed_to_float(totals[r][v]) * scales[v];
      store(sums.data + r * sums.stride + v * kLanes,
            multiply_add(total, scale, load(earlier + r * earlier_stride + v * kLanes)));
    }
  }
}

// `panel` is [depth / 4][kPanel][4] codes plus 128, or PanelBlocks if kHasScales. Rows of `sums`
// are kBlock apart.
template <int kRows, bool kHasScales = false>
__attribute__((noinline)) void int8_microkernel(const CodeTile* tile, const uint8_t* panel,
                                                int64_t depth, Sums sums, Prefetcher& ahead) {
  const float* earlier = sums.is_fresh ? kZeros : sums.data;
  for (; depth > 0; depth -= kBlock, ++tile, earlier = sums.data) {
    const int64_t groups = least(depth, kBlock) / kGroup;
    const float* scales = reinterpret_cast<const float*>(panel);
    if constexpr (kHasScales) panel += sizeof(PanelBlock::scales);
    Ints totals[kRows][kTileVectors];
    auto start = [&](int64_t group) BITLEAN_INLINE_LAMBDA {
      for_each_vector<kRows>([&](int r, int v) {
        totals[r][v] = splat(kSumsHaveOffset ? tile->starts[r][group] : 0);
      });
    };
    Ints wide[kRows][kTileVectors];
    start(0);
    add_groups<kBlock>(totals, tile->codes[0], kGroup, kNarrowSums ? 1 : groups, panel, ahead);
    for_each_vector<kRows>([&](int r, int v) { wide[r][v] = widen_sums(totals[r][v]); });
    BITLEAN_UNROLL_BY(1) for (int64_t group = 1; kNarrowSums && group < groups; ++group) {
      asm volatile("" : "+m"(wide));  // no registers are left for them
      start(group);
      add_group(totals, tile->codes[0] + group * kGroup, panel, ahead);
      for_each_vector<kRows>(
          [&](int r, int v) { wide[r][v] = wide[r][v] + widen_sums(totals[r][v]); });
    }
    for_each_vector<kRows>([&](int r, int v) {
      const int place = r * kBlock + v * kLanes;
      Floats total = signed_to_float(wide[r][v]);
      if constexpr (kHasScales) total = total * load(scales + v * kLanes);
      store(sums.data + place, multiply_add(total, splat(tile->scales[r]), load(earlier + place)));
    });
    asm volatile("" ::: "memory");  // nor for the float sums
  }
}

struct FloatRows {
  const float* data;
  int64_t stride;

  const float* row(int64_t index) const { return data + index * stride; }
};

template <int kRows, int kVectors, class Lanes>
__attribute__((noinline)) void float_microkernel(FloatRows input, FloatRows panel, int64_t depth,
                                                 Sums sums, Prefetcher& ahead) {
  // From zero, not from `sums`: shorter chains round less.
  Floats totals[kRows][kVectors];
  BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
    BITLEAN_UNROLL for (Floats& total : totals[r]) total = splat(0.0f);
  }
  auto step = [&](int64_t k) BITLEAN_INLINE_LAMBDA {
    Floats weights[kVectors];
    BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) {
      weights[v] = load(panel.data + k * panel.stride + v * kLanes);
    }
    BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats value = splat(input.data[r * input.stride + k]);
      BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) {
        totals[r][v] = Lanes::add_product(value, weights[v], totals[r][v]);
      }
    }
  };
  for (int64_t k = 0; k < depth;) {
    ahead.fetch();
    // Unrolled in the source, its sums would change registers from step to step, and spill.
    BITLEAN_UNROLL_BY(4) for (const int64_t end = least(k + kGroup, depth); k < end; ++k) step(k);
  }
  BITLEAN_UNROLL for (int r = 0; r < kRows; ++r) {
    float* row = sums.data + r * sums.stride;
    const float* earlier = sums.is_fresh ? kZeros : row;
    BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(row + v * kLanes, load(earlier + v * kLanes) + totals[r][v]);
    }
  }
}

// Calls body(row, column, Constant<rows>, Constant<vectors>) for each tile of a result.
template <class Body>
BITLEAN_INLINE void for_each_tile_of(int64_t rows, int64_t width, const Body& body) {
  const int64_t height = ceil_div(rows, ceil_div(greatest(rows, 1), kTileRows));  // 8 are 4 and 4
  for (int64_t column = 0; column < width; column += kPanel) {
    with_constant<kTileVectors>(ceil_div(width - column, kLanes), [&](auto vectors) {
      for (int64_t row = 0; row < rows; row += height) {
        with_constant<kTileRows>(least(height, rows - row),
                                 [&](auto count) { body(row, column, count, vectors); });
      }
    });
  }
}

// sums[rows][width] += input[rows][depth] * right[depth][width], the width in whole vectors. The
// depth counts lanes.
template <class Lanes = Singles>
void float_gemm(FloatRows input, int64_t rows, FloatRows right, int64_t depth, int64_t width,
                Sums sums, Prefetcher& ahead) {
  for_each_tile_of(rows, width, [&](int64_t row, int64_t column, auto height, auto vectors) {
    float_microkernel<height.value, vectors.value, Lanes>({input.row(row), input.stride},
                                                          {right.data + column, right.stride},
                                                          depth, sums.from(row, column), ahead);
  });
}

}  // namespace bitlean::BITLEAN_ISA
