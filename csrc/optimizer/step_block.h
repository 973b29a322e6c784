// The fused optimizer step, block by block: decode the state, apply the rule, move the weights,
// choose new grids, encode. backends/reference/optimizer_step.py is the specification.
#pragma once

#include "optimizer/update_rules.h"

namespace bitlean::BITLEAN_ISA {

// Blocks that follow each other in memory. Each is a multiple of kGroup elements.
struct BlockRun {
  void* param;
  const void* grad;
  const void* gate;
  void* values[BITLEAN_MAX_SLOTS];
  int64_t first_block, end_block;  // among the job's blocks
  int64_t first_index;             // among the job's elements
  int64_t column, row_length;      // of the first element; no block crosses a row
};

// What stays the same from block to block of a task.
struct StepContext {
  const BitleanJob& job;
  const Tally* whole;  // for tensor-wise storage
  Tally* tally;        // if set, the step is only measured
  Floats coefficients[BITLEAN_MAX_COEFFICIENTS];
};

// Squares that are not finite count as zero, so that one lost element does not take the rest.
BITLEAN_INLINE Floats finite_square(Floats x) {
  const Floats square = x * x;
  return select(signed_less(magnitude_bits(square), splat(255 * kOctave)), square, splat(0.0f));
}

// Adds in the same order on every instruction set.
inline double sum_in_double(const float* values, int count) {
  constexpr int kChains = 16;
  double sums[kChains] = {};
  for (int i = 0; i < count; i += kChains) {
    for (int j = 0; j < kChains; ++j) sums[j] += values[i + j];
  }
  for (int j = 0; j < 8; ++j) sums[j] += sums[j + 8];
  for (int j = 0; j < 4; ++j) sums[j] += sums[j + 4];
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

template <class Coder>
BITLEAN_INLINE typename Coder::Grid& grid_of(const BitleanJob& job, int slot, int64_t block) {
  auto* grids = static_cast<typename Coder::Grid*>(job.slots[slot].grids);
  return grids[job.storage == BITLEAN_TENSORWISE ? 0 : block];
}

// Asks for memory two blocks ahead. The hardware's prefetchers fall behind while a loop works on
// buffers alone, and stop at the end of each page.
template <class T>
BITLEAN_INLINE void prefetch_group(const T* group) {
  for (size_t byte = 0; byte < kGroup * sizeof(T); byte += 64) {
    __builtin_prefetch((const void*)(uintptr_t(group) + 2 * kBlockSize * sizeof(T) + byte));
  }
}

// kPlain compiles out the options that most steps do not use; `is_plain` says when it may be set.
template <class Rule, class Weight, bool kQuantized, bool kPlain>
class BlockStep {
 public:
  // One loop over everything would wait on its own chain of a root and a division, which is longer
  // than a core can look ahead. Two loops are a fifth faster on Zen 3.
  static void run(const StepContext& context, const BlockRun& run) {
    Buffers buffers;
    BlockStep step(context, run, buffers);
    int64_t column = run.column;
    for (; step.block_.number < run.end_block || step.earlier_.count; step.go_to_next_block()) {
      const bool is_past_end = step.block_.number == run.end_block;
      const int count =
          is_past_end ? 0 : int(smaller<int64_t>(kBlockSize, run.row_length - column));
      if ((column += count) == run.row_length) column = 0;
      step.begin_block(count);
      if (count) step.advance_state();
      step.move_weights();
      if (count) step.finish();
    }
  }

 private:
  static constexpr int kSlots = Rule::kSlots ? Rule::kSlots : 1;
  static constexpr bool kDivides = Rule::kDenominator != kNoSlot;
  static constexpr bool kDirectionIsPending = kQuantized && Rule::kReturnsFirstSlot;
  // A block is then encoded while the next one's weights move, which gives the core other work as
  // it divides. With AVX2's 16 registers that is slower.
  static constexpr bool kEncodesLate = kQuantized && kLanes == 16;

  struct alignas(64) Buffers {
    float directions[kBlockSize];
    float pending[1 + kEncodesLate][kSlots][kBlockSize];
    float param_squares[kBlockSize];
  };

  struct Block {
    int64_t number, start;  // the start counts from the run's
    int count;
    uint32_t noise_key;
    float (*pending)[kBlockSize];  // new values on their way to being encoded
    uint64_t new_grids;            // 16 bits for each slot: an array would be kept in memory
  };

  BITLEAN_INLINE BlockStep(const StepContext& context, const BlockRun& run, Buffers& buffers)
      : context_(context),
        run_(run),
        update_(*context.job.update),
        buffers_(buffers),
        block_{run.first_block, 0, 0, 0, buffers.pending[0], 0},
        earlier_(block_) {}

  BITLEAN_INLINE void begin_block(int count) {
    block_.count = count;
    block_.new_grids = 0;
    block_.pending = buffers_.pending[kEncodesLate ? block_.number & 1 : 0];
    block_.noise_key =
        noise_key(uint32_t(run_.first_index + block_.start), uint32_t(context_.job.seed));
    BITLEAN_UNROLL for (RangeFinder& finder : finders_) finder = {};
  }

  BITLEAN_INLINE void go_to_next_block() {
    if (kEncodesLate && !measuring()) earlier_ = block_;
    block_.start += block_.count;
    ++block_.number;
  }

  BITLEAN_INLINE bool measuring() const { return !kPlain && context_.tally; }
  BITLEAN_INLINE bool gated() const { return !kPlain && run_.gate; }
  BITLEAN_INLINE Mask is_closed(int i) const {
    return load(static_cast<const Weight*>(run_.gate) + block_.start + i) == splat(0.0f);
  }
  BITLEAN_INLINE Ints noise_at(const Block& block, int i) const {
    return noise(block.noise_key, update_.noise_phase, i);
  }
  BITLEAN_INLINE Weight* param() const { return static_cast<Weight*>(run_.param) + block_.start; }
  template <class Slot>
  BITLEAN_INLINE auto* values_of(const Block& block, Slot, int s) const {
    if constexpr (kQuantized) {
      return static_cast<typename Slot::Coder::Code*>(run_.values[s]) + block.start;
    } else {
      return static_cast<float*>(run_.values[s]) + block.start;
    }
  }

  BITLEAN_INLINE void advance_state() {
    int32_t grids[kSlots] = {};
    if constexpr (kQuantized) {
      Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
        grids[s] = grid_of<typename decltype(slot)::Coder>(context_.job, s, block_.number);
      });
    }
    const Weight* const grads = static_cast<const Weight*>(run_.grad) + block_.start;
    for (int group = 0; group < block_.count; group += kGroup) {
      prefetch_group(grads + group);
      Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
        prefetch_group(values_of(block_, slot, s) + group);
      });
      BITLEAN_UNROLL for (int j = 0; j < kGroup; j += kLanes)
          advance_vector(group + j, load(grads + group + j), grids);
    }
  }

  BITLEAN_INLINE void advance_vector(int i, Floats grad, const int32_t* grids) {
    // `stored` is the state as it is kept, `state` as the rule sees it.
    Floats stored[kSlots], state[kSlots];
    Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
      if constexpr (kQuantized) {
        Ints code = load(values_of(block_, slot, s) + i);
        if constexpr (Rule::kIsNibblePair) code = NibblePair::code_of(s, code);
        stored[s] = typename decltype(slot)::Coder(grids[s]).decode(code);
      } else {
        stored[s] = load(values_of(block_, slot, s) + i);
      }
    });
    Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
      using Slot = decltype(slot);
      state[s] = stored[s];
      if constexpr (kQuantized && Slot::kRoot) state[s] = stored[s] * stored[s];
      if constexpr (kQuantized && Slot::kDivisor != kNoSlot) {
        state[s] = stored[s] * stored[Slot::kDivisor];
      }
    });
    if constexpr (!kPlain) {
      grad = grad * splat(update_.grad_scale);
      if (update_.l2 != 0) grad = grad + load(param() + i) * splat(update_.l2);
    }
    const Floats direction = Rule::advance(context_.coefficients, grad, state);
    if constexpr (!kDirectionIsPending) store(buffers_.directions + i, direction);

    Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
      Floats fresh = kQuantized && decltype(slot)::kRoot ? sqrt(state[s]) : state[s];
      if (gated()) fresh = select(is_closed(i), stored[s], fresh);
      if constexpr (kQuantized) {
        store(block_.pending[s] + i, fresh);
      } else {
        if (!measuring()) store(values_of(block_, slot, s) + i, fresh);
        if (s == Rule::kDenominator) store(block_.pending[s] + i, sqrt(fresh));
      }
    });
  }

  BITLEAN_INLINE void move_weights() {
    for (int group = 0; group < larger(block_.count, earlier_.count); group += kGroup) {
      if (group < block_.count) {
        prefetch_group(param() + group);
        BITLEAN_UNROLL for (int j = 0; j < kGroup; j += kLanes) {
          move_vector(group + j);
          if constexpr (kQuantized) ready_for_encoding(group + j);
        }
      }
      if constexpr (kEncodesLate) {
        if (group < earlier_.count) encode_group(earlier_, group);
      }
    }
  }

  BITLEAN_INLINE void move_vector(int i) {
    const Floats weight = load(param() + i);
    Floats direction = load((kDirectionIsPending ? block_.pending[0] : buffers_.directions) + i);
    if constexpr (kDivides) {
      const Floats root = load(block_.pending[Rule::kDenominator] + i);
      direction = direction / (root + context_.coefficients[Rule::kEps]);
    }
    if (!kPlain && update_.direction_decay != 0) {
      direction = direction + weight * splat(update_.direction_decay);
    }
    if (measuring()) {
      if (gated()) direction = select(is_closed(i), splat(0.0f), direction);
      store(buffers_.directions + i, finite_square(direction));
      store(buffers_.param_squares + i, finite_square(weight));
      return;
    }
    Floats moved = weight * splat(update_.retention) - direction * splat(update_.rate);
    if (gated()) moved = select(is_closed(i), weight, moved);
    // Only float32 state can bring in a NaN whose low bits are set.
    if constexpr (!kQuantized && sizeof(Weight) == 2) moved = with_plain_nan(moved);
    store_rounded(param() + i, moved, noise_at(block_, i), kPlain || update_.stochastic_rounding);
  }

  BITLEAN_INLINE void ready_for_encoding(int i) {
    Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
      using Slot = decltype(slot);
      Floats value = load(block_.pending[s] + i);
      if constexpr (Slot::kDivisor != kNoSlot) {
        const Floats root = load(block_.pending[Slot::kDivisor] + i);
        const Floats ratio = value / max(splat(0x1p-63f), root);
        value = gated() ? select(is_closed(i), value, ratio) : ratio;
        store(block_.pending[s] + i, value);
      }
      finders_[s].see(Slot::Coder::kSigned ? magnitude_bits(value) : bits_of(value));
    });
  }

  BITLEAN_INLINE void finish() {
    if (measuring()) {
      context_.tally->norms.param += sum_in_double(buffers_.param_squares, block_.count);
      context_.tally->norms.direction += sum_in_double(buffers_.directions, block_.count);
    }
    if constexpr (kQuantized) {
      Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
        using Coder = typename decltype(slot)::Coder;
        Range range = finders_[s].range();
        // Signed codes do not ask for the minimum, and this lets the compiler drop its search.
        if (Coder::kSigned) range.low = 0;
        const bool low_is_hidden = !Coder::kSigned && range.low == 0 && range.high != 0;
        if (low_is_hidden || range.high >= kTooLarge) {
          range = storable_range(block_.pending[s], block_.count);
        }
        if (measuring()) {
          context_.tally->ranges[s] = merged(context_.tally->ranges[s], range);
        } else {
          const auto grid = new_grid<Coder>(s, range);
          block_.new_grids |= uint64_t(uint16_t(grid)) << 16 * s;
          Coder(grid).prepare(block_.pending[s], block_.count, range);
        }
      });
      if constexpr (!kEncodesLate) {
        if (measuring()) return;
        for (int group = 0; group < block_.count; group += kGroup) encode_group(block_, group);
      }
    }
  }

  template <class Coder>
  BITLEAN_INLINE typename Coder::Grid new_grid(int s, Range range) {
    if (context_.job.storage == BITLEAN_TENSORWISE)
      return Coder::tensor_grid(context_.whole->ranges[s]);
    return grid_of<Coder>(context_.job, s, block_.number) =
               Coder::block_grid(range, block_.pending[s], block_.count);
  }

  BITLEAN_INLINE void encode_group(const Block& block, int group) const {
    constexpr int kVectors = kGroup / kLanes;
    Ints codes[kSlots][kVectors];
    BITLEAN_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int i = group + v * kLanes;
      const Ints dither = noise_at(block, i);
      Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
        const typename decltype(slot)::Coder coder(block.new_grids >> 16 * s);
        codes[s][v] = coder.encode(load(block.pending[s] + i), dither);
      });
      // Both slots get the bytes, since a caller may hold a copy for each.
      if constexpr (Rule::kIsNibblePair) {
        codes[0][v] = codes[1][v] = NibblePair::byte_of(codes[0][v], codes[1][v]);
      }
    }
    Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
      store_group(values_of(block, slot, s) + group, codes[s]);
    });
  }

  const StepContext& context_;
  // Copies, since for all the compiler knows a store to a tensor could change the originals.
  const BlockRun run_;
  const BitleanUpdate update_;
  Buffers& buffers_;
  Block block_, earlier_;  // the earlier one's count is zero if it has nothing to encode
  RangeFinder finders_[kSlots];
};

inline bool is_plain(const StepContext& context) {
  const BitleanUpdate& update = *context.job.update;
  return !context.tally && !context.job.gate && update.grad_scale == 1 && update.l2 == 0 &&
         update.direction_decay == 0 &&
         (update.stochastic_rounding || context.job.dtype == BITLEAN_FLOAT32);
}

}  // namespace bitlean::BITLEAN_ISA
