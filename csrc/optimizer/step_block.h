// The fused optimizer step on one block: decode the state, apply the rule, move the weights,
// choose new grids, encode. backends/reference/optimizer_step.py is the specification.
#pragma once

#include "optimizer/update_rules.h"

#define BITLEAN_INLINE_LAMBDA __attribute__((always_inline))

namespace bitlean::BITLEAN_ISA {

// Contiguous memory, and a multiple of kGroup elements.
struct Block {
  void* param;
  const void* grad;
  const void* gate;
  void* values[BITLEAN_MAX_SLOTS];
  int count;
  int64_t number;       // among the job's blocks
  int64_t first_index;  // among the job's elements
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
  static void run(const StepContext& context, const Block& block) {
    Buffers buffers;
    BlockStep step(context, block, buffers);
    step.advance_state();
    step.move_weights();
    step.finish();
  }

 private:
  static constexpr int kSlots = Rule::kSlots ? Rule::kSlots : 1;
  static constexpr bool kDivides = Rule::kDenominator != kNoSlot;
  static constexpr bool kDirectionIsPending = kQuantized && Rule::kReturnsFirstSlot;

  struct alignas(64) Buffers {
    float directions[kBlockSize];
    float pending[kSlots][kBlockSize];  // new values on their way to being encoded
    float param_squares[kBlockSize];
  };

  BITLEAN_INLINE BlockStep(const StepContext& context, const Block& block, Buffers& buffers)
      : context_(context),
        block_(block),
        update_(*context.job.update),
        buffers_(buffers),
        noise_(uint32_t(block.first_index), uint32_t(context.job.seed), update_.noise_phase) {}

  BITLEAN_INLINE bool measuring() const { return !kPlain && context_.tally; }
  BITLEAN_INLINE bool gated() const { return !kPlain && block_.gate; }
  BITLEAN_INLINE Mask is_closed(int i) const {
    return load(static_cast<const Weight*>(block_.gate) + i) == splat(0.0f);
  }
  BITLEAN_INLINE Weight* param() const { return static_cast<Weight*>(block_.param); }
  template <class Slot>
  BITLEAN_INLINE auto* values_of(Slot, int s) const {
    if constexpr (kQuantized) {
      return static_cast<typename Slot::Coder::Code*>(block_.values[s]);
    } else {
      return static_cast<float*>(block_.values[s]);
    }
  }

  BITLEAN_INLINE void advance_state() {
    int32_t grids[kSlots] = {};
    if constexpr (kQuantized) {
      Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
        grids[s] = grid_of<typename decltype(slot)::Coder>(context_.job, s, block_.number);
      });
    }
    const Weight* const grads = static_cast<const Weight*>(block_.grad);
    for (int group = 0; group < block_.count; group += kGroup) {
      prefetch_group(grads + group);
      Rule::each_slot([&](auto slot, int s)
                          BITLEAN_INLINE_LAMBDA { prefetch_group(values_of(slot, s) + group); });
      for (int j = 0; j < kGroup; j += kLanes)
        advance_vector(group + j, load(grads + group + j), grids);
    }
  }

  BITLEAN_INLINE void advance_vector(int i, Floats grad, const int32_t* grids) {
    // `stored` is the state as it is kept, `state` as the rule sees it.
    Floats stored[kSlots], state[kSlots];
    Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
      if constexpr (kQuantized) {
        Ints code = load(values_of(slot, s) + i);
        if constexpr (Rule::kIsNibblePair) code = NibblePair::code_of(s, code);
        stored[s] = typename decltype(slot)::Coder(grids[s]).decode(code);
      } else {
        stored[s] = load(values_of(slot, s) + i);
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
        store(buffers_.pending[s] + i, fresh);
      } else {
        if (!measuring()) store(values_of(slot, s) + i, fresh);
        if (s == Rule::kDenominator) store(buffers_.pending[s] + i, sqrt(fresh));
      }
    });
  }

  BITLEAN_INLINE void move_weights() {
    for (int group = 0; group < block_.count; group += kGroup) {
      prefetch_group(param() + group);
      for (int j = 0; j < kGroup; j += kLanes) {
        move_vector(group + j);
        if constexpr (kQuantized) ready_for_encoding(group + j);
      }
    }
  }

  BITLEAN_INLINE void move_vector(int i) {
    const Floats weight = load(param() + i);
    Floats direction = load((kDirectionIsPending ? buffers_.pending[0] : buffers_.directions) + i);
    if constexpr (kDivides) {
      const Floats root = load(buffers_.pending[Rule::kDenominator] + i);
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
    store_rounded(param() + i, moved, noise_.at(i), kPlain || update_.stochastic_rounding);
  }

  BITLEAN_INLINE void ready_for_encoding(int i) {
    Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
      using Slot = decltype(slot);
      Floats value = load(buffers_.pending[s] + i);
      if constexpr (Slot::kDivisor != kNoSlot) {
        const Floats root = load(buffers_.pending[Slot::kDivisor] + i);
        const Floats ratio = value / max(splat(0x1p-63f), root);
        value = gated() ? select(is_closed(i), value, ratio) : ratio;
        store(buffers_.pending[s] + i, value);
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
      Range ranges[kSlots];
      int32_t grids[kSlots];
      // All grids first, so that the second is worked out while the first slot is encoded.
      Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
        using Coder = typename decltype(slot)::Coder;
        ranges[s] = finders_[s].range();
        // Signed codes do not ask for the minimum, and this lets the compiler drop its search.
        if (Coder::kSigned) ranges[s].low = 0;
        const bool low_is_hidden = !Coder::kSigned && ranges[s].low == 0 && ranges[s].high != 0;
        if (low_is_hidden || ranges[s].high >= kTooLarge) {
          ranges[s] = storable_range(buffers_.pending[s], block_.count);
        }
        grids[s] = new_grid<Coder>(s, ranges[s]);
      });
      if (measuring()) return;
      Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
        const typename decltype(slot)::Coder coder(grids[s]);
        coder.prepare(buffers_.pending[s], block_.count, ranges[s]);
        if constexpr (!Rule::kIsNibblePair) {
          encode_block(coder, buffers_.pending[s], noise_, block_.count, values_of(slot, s));
        }
      });
      if constexpr (Rule::kIsNibblePair) {
        NibblePair::encode(NibblePair::High(grids[0]), NibblePair::Low(grids[1]), buffers_.pending,
                           noise_, block_.count, block_.values);
      }
    }
  }

  template <class Coder>
  BITLEAN_INLINE typename Coder::Grid new_grid(int s, Range range) {
    if (measuring()) {
      context_.tally->ranges[s] = merged(context_.tally->ranges[s], range);
      return 0;
    }
    if (context_.job.storage == BITLEAN_TENSORWISE)
      return Coder::tensor_grid(context_.whole->ranges[s]);
    return grid_of<Coder>(context_.job, s, block_.number) =
               Coder::block_grid(range, buffers_.pending[s], block_.count);
  }

  const StepContext& context_;
  // Copies, since for all the compiler knows a store to a tensor could change the originals.
  const Block block_;
  const BitleanUpdate update_;
  Buffers& buffers_;
  const Noise noise_;
  RangeFinder finders_[kSlots];
};

inline bool is_plain(const StepContext& context) {
  const BitleanUpdate& update = *context.job.update;
  return !context.tally && !context.job.gate && update.grad_scale == 1 && update.l2 == 0 &&
         update.direction_decay == 0 &&
         (update.stochastic_rounding || context.job.dtype == BITLEAN_FLOAT32);
}

}  // namespace bitlean::BITLEAN_ISA
