// Rounding a matrix of floats, or its transpose, into int8 panels. Where sums are narrow, codes
// keep the bound of stored weights.
#pragma once

#include "gemm/packing.h"
#include "parallel.h"
#include "quant/source.h"

namespace bitlean::BITLEAN_ISA {

inline char* panel_of(const BitleanWeight& target, int64_t row) {
  return static_cast<char*>(const_cast<void*>(target.codes)) + row * padded_columns(target);
}

class PanelWriter {
 public:
  PanelWriter(const BitleanRuntime& runtime, const Source& source, const BitleanWeight& target,
              Arena& arena)
      : runtime_(runtime), source_(source), target_(target), depth_(padded_columns(target)) {
    floats_ = arena.take<float>(runtime.threads * 2 * depth_);
    codes_ = arena.take<int8_t>(runtime.threads * kPanel * depth_);
    factors_ = arena.take<float>(depth_);
    if (!arena.only_counts()) fill_factors(target, factors_);
  }

  // Returns false if the threads fail.
  bool run() const {
    return for_each_index(
        runtime_, ceil_div(target_.rows, kPanel), [&](int64_t task, int64_t worker) {
          const int64_t top = task * kPanel, count = least(kPanel, target_.rows - top);
          float *rotated = floats_ + worker * 2 * depth_, *room = rotated + depth_;
          int8_t* codes = codes_ + worker * kPanel * depth_;
          for (int64_t r = 0; r < count; ++r) {
            round_row(source_.read(top + r, 0, target_.columns, room), top + r, rotated,
                      codes + r * depth_);
          }
          BitleanWeight rounded = target_;
          rounded.kind = BITLEAN_INT8, rounded.rows = count, rounded.codes = codes;
          // A vector of quads may reach past the depth, and so past this panel.
          alignas(64) float tail[kLanes * kPanel];
          char* panel = panel_of(target_, top);
          const int64_t whole = depth_ / (4 * kLanes) * (4 * kLanes);
          pack_int8_panel(rounded, 0, 0, whole, reinterpret_cast<float*>(panel));
          if (4 * kLanes > kGroup && whole < depth_)
            memcpy(panel + whole * kPanel, pack_int8_panel(rounded, 0, whole, kGroup, tail),
                   kGroup * kPanel);
        });
  }

 private:
  void round_row(const float* values, int64_t row, float* rotated, int8_t* codes) const {
    for (int64_t i = 0; i < target_.outlier_count; ++i) {
      const_cast<float*>(target_.outlier_values)[i * target_.rows + row] =
          values[target_.outlier_columns[i]];
    }
    const float absmax = rotate_row(values, factors_, depth_, target_.rotation, rotated);
    Grid grid = full_grid(absmax);
    if constexpr (kNarrowSums) grid = choose_grid<false>(rotated, depth_, absmax, kEvenRunNorm);
    const_cast<float*>(target_.scales)[row] = grid.scale * normalizer_of(target_.rotation);
    if (!grid.levels) return void(memset(codes, 0, depth_));
    const Floats factor = splat(grid.inverse_absmax * grid.levels);
    const char* panel = panel_of(target_, row);
    for (int64_t first = 0, depth = depth_; first < depth; first += kGroup) {
      Ints group[kGroupVectors];
      BITLEAN_UNROLL for (int i = 0; i < kGroupVectors; ++i) group[i] =
          round_to_signed(load(rotated + first + i * kLanes) * factor);
      store_group(codes + first, group);
      prefetch(panel, first);
    }
  }

  const BitleanRuntime& runtime_;
  const Source& source_;
  const BitleanWeight& target_;
  int64_t depth_;
  float *floats_, *factors_;
  int8_t* codes_;
};

// A lane for each column of the source is the panels' own layout, so nothing crosses lanes. The
// target has no outlier columns.
class TransposedPanelWriter {
 public:
  TransposedPanelWriter(const BitleanRuntime& runtime, const Source& source,
                        const BitleanWeight& target, Arena& arena)
      : runtime_(runtime),
        source_(source),
        target_(target),
        depth_(padded_columns(target)),
        width_(greatest(greatest(kPanel, kGroup), source.alignment())) {
    strips_ = arena.take<float>(runtime.threads * width_ * depth_);
  }

  // Both are optional: a factor for each of the source's rows, and room for each column's absmax.
  // Returns false if the threads fail.
  bool run(const float* factors, float* absmaxes) const {
    return for_each_index(
        runtime_, ceil_div(target_.rows, width_), [&](int64_t task, int64_t worker) {
          const int64_t left = task * width_, count = least(width_, target_.rows - left);
          Strip strip{strips_ + worker * width_ * depth_, left, count, {}, {}};
          for (int64_t top = 0; top < depth_; top += target_.rotation) {
            for (int64_t row = top; row < top + target_.rotation; row += kRun)
              start_rotation(strip, row, factors);
            target_.rotation == 128  ? end_rotation<128 / kRun>(strip, top)
            : target_.rotation == 64 ? end_rotation<64 / kRun>(strip, top)
                                     : end_rotation<32 / kRun>(strip, top);
          }
          if (absmaxes) memcpy(absmaxes + left, strip.of_source, count * sizeof(float));
          for (int64_t first = 0; first < count; first += kPanel) round_panel(strip, first);
        });
  }

 private:
  static constexpr int kRun = 8;  // rows that are mixed as they are read

  struct alignas(64) Strip {
    float* values;  // [depth][width]
    int64_t left, count;
    alignas(64) float of_source[kBlock], of_rotated[kBlock];  // absmaxes
  };

  static BITLEAN_INLINE void raise(float* absmaxes, const Floats* values, int count) {
    Ints most = bits_of(load(absmaxes));
    BITLEAN_UNROLL for (int r = 0; r < count; ++r) most = max(most, magnitude_bits(values[r]));
    store(absmaxes, from_bits(most));
  }

  void start_rotation(Strip& strip, int64_t top, const float* factors) const {
    alignas(64) float rooms[kRun][kBlock];
    const float* from[kRun];
    Floats scales[kRun];
    const int64_t stride = source_.columns(), filled = round_up(strip.count, kGroup),
                  width = width_;
    for (int r = 0, rows = source_.rows(); r < kRun; ++r) {
      const bool is_row = top + r < rows;
      from[r] = is_row ? source_.read(top + r, strip.left, strip.count, rooms[r]) : kZeros;
      scales[r] = splat((is_row && factors ? factors[top + r] : 1) *
                        (target_.has_signs ? kSigns.values[(top + r) % kBlock] : 1));
    }
    for (int64_t i = 0; i < width; i += kLanes) {
      Floats x[kRun];
      BITLEAN_UNROLL for (int r = 0; r < kRun; ++r) {
        x[r] = load((i < filled ? from[r] : kZeros) + i);
        if (i % 16 == 0 && from[r] != rooms[r]) prefetch(from[r] + i, 3 * kRun * stride);
      }
      raise(strip.of_source + i, x, kRun);
      BITLEAN_UNROLL for (int r = 0; r < kRun; ++r) x[r] = x[r] * scales[r];
      butterflies<kRun, kLanes>(x);
      BITLEAN_UNROLL for (int r = 0; r < kRun; ++r)
          store(strip.values + (top + r) * width + i, x[r]);
    }
  }

  template <int kRuns>
  void end_rotation(Strip& strip, int64_t top) const {
    const int64_t width = width_;
    const char* panels = panel_of(target_, strip.left) + top * width;
    for (int64_t row = 0; row < kRun; ++row) {
      float* values = strip.values + (top + row) * width;
      for (int64_t i = 0; i < width; i += kLanes) {
        Floats x[kRuns];
        BITLEAN_UNROLL for (int r = 0; r < kRuns; ++r) x[r] = load(values + r * kRun * width + i);
        butterflies<kRuns, kLanes>(x);
        raise(strip.of_rotated + i, x, kRuns);
        BITLEAN_UNROLL for (int r = 0; r < kRuns; ++r) store(values + r * kRun * width + i, x[r]);
        for (int byte = 0; byte < kRuns * kLanes; byte += 64)
          prefetch(panels, (row * width + i) * kRuns + byte);
      }
    }
  }

  // The greatest squared norm of a run of numerics/int8_codes.py, in each lane.
  Floats run_norms(const float* values, Floats inverses) const {
    Floats most = splat(0.0f);
    for (int64_t group = 0; group < depth_; group += kGroup) {
      Floats sums[2] = {};
      BITLEAN_UNROLL for (int k = 0; k < kGroup; ++k) {
        const Floats x = load(values + (group + k) * width_) * inverses;
        sums[k / 2 % 2] = multiply_add(x, x, sums[k / 2 % 2]);
      }
      most = max(most, max(sums[0], sums[1]));
    }
    return most;
  }

  void round_panel(const Strip& strip, int64_t first) const {
    float scales[kPanel];
    Floats factors[kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) {
      const Floats absmaxes = load(strip.of_rotated + first + v * kLanes);
      const Mask is_lost = signed_less(bits_of(splat(0x1p126f)), bits_of(absmaxes)),
                 is_zero = signed_less(bits_of(absmaxes), bits_of(splat(0x1p-118f)));
      const Floats inverses = select(is_zero, splat(0.0f), splat(1.0f) / absmaxes);
      Floats levels = splat(127.0f);
      if constexpr (kNarrowSums) {
        const Floats norms = sqrt(run_norms(strip.values + first + v * kLanes, inverses));
        levels = signed_to_float(
            truncate_to_signed(min(splat(kEvenRunNorm - kRoundingMargin) / norms, levels)));
      }
      factors[v] = select(is_lost, splat(0.0f), inverses * levels);
      const Floats scale = absmaxes / levels * splat(normalizer_of(target_.rotation));
      store(scales + v * kLanes,
            select(is_lost, splat(__builtin_nanf("")), select(is_zero, splat(0.0f), scale)));
    }
    memcpy(const_cast<float*>(target_.scales) + strip.left + first, scales,
           least(kPanel, strip.count - first) * sizeof(float));
    auto* quads = reinterpret_cast<float*>(panel_of(target_, strip.left + first));
    const float* values = strip.values + first;
    for (int64_t k = 0, width = width_, depth = depth_; k < depth; k += 4, quads += kPanel) {
      BITLEAN_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        Ints bytes = splat(0x80808080u);
        BITLEAN_UNROLL for (int r = 0; r < 4; ++r) {
          const Floats x = load(values + (k + r) * width + v * kLanes) * factors[v];
          bytes = bytes + (round_to_signed(max(x, splat(-127.0f))) << 8 * r);  // never a NaN
        }
        store(quads + v * kLanes, from_bits(bytes));
      }
    }
  }

  const BitleanRuntime& runtime_;
  const Source& source_;
  const BitleanWeight& target_;
  int64_t depth_, width_;
  float* strips_;
};

}  // namespace bitlean::BITLEAN_ISA
