// The fused optimizer step on one block: decode the state, apply the rule, move the weights,
// choose new grids, encode. backends/reference/optimizer_step.py is the specification.
#pragma once

#include "kernels/update_rules.h"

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

template <class Coder>
BITLEAN_INLINE void finish_slot(const StepContext& context, const Block& block, int slot,
                                float* values, Range range, const uint32_t* noise) {
  if (range.high >= kTooLarge) range = zero_unstorable(values, block.count);
  if (context.tally) {
    context.tally->ranges[slot] = merged(context.tally->ranges[slot], range);
    return;
  }
  typename Coder::Grid grid;
  if (context.job.storage == BITLEAN_TENSORWISE) {
    grid = Coder::tensor_grid(context.whole->ranges[slot]);
  } else {
    grid = Coder::block_grid(range, values, block.count);
    grid_of<Coder>(context.job, slot, block.number) = grid;
  }
  const Coder coder(grid);
  coder.prepare(values, block.count, range);
  encode_block(coder, values, noise, block.count,
               static_cast<typename Coder::Code*>(block.values[slot]));
}

// kPlain compiles out the options that most steps do not use; `is_plain` says when it may be set.
template <class Rule, class Weight, bool kQuantized, bool kPlain>
void step_block(const StepContext& context, const Block& shared_block) {
  constexpr int kSlots = Rule::kSlots ? Rule::kSlots : 1;
  // Copies, since for all the compiler knows a store to a tensor could change the originals.
  const Block block = shared_block;
  const BitleanUpdate update = *context.job.update;
  const bool measuring = !kPlain && context.tally;
  Weight* const param = static_cast<Weight*>(block.param);

  int32_t old_grids[kSlots] = {};
  if constexpr (kQuantized) {
    Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
      old_grids[s] = grid_of<typename decltype(slot)::Coder>(context.job, s, block.number);
    });
  }
  alignas(64) float pending[kSlots][kBlockSize], squares[2][kBlockSize];
  alignas(64) uint32_t pending_noise[kBlockSize];
  RangeFinder finders[kSlots];
  Noise noise(uint32_t(block.first_index), uint32_t(context.job.seed), update.noise_phase);

  for (int i = 0; i < block.count; i += kLanes) {
    // `stored` is the state as the codes hold it, `state` as the rule sees it.
    Floats stored[kSlots], state[kSlots];
    Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
      using Coder = typename decltype(slot)::Coder;
      if constexpr (kQuantized) {
        const auto* codes = static_cast<const typename Coder::Code*>(block.values[s]);
        stored[s] = Coder(old_grids[s]).decode(load(codes + i));
      } else {
        stored[s] = load(static_cast<const float*>(block.values[s]) + i);
      }
    });
    Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
      using Slot = decltype(slot);
      state[s] = stored[s];
      if constexpr (kQuantized && Slot::kRoot) state[s] = stored[s] * stored[s];
      if constexpr (kQuantized && Slot::kDivisor >= 0)
        state[s] = stored[s] * stored[Slot::kDivisor];
    });

    const Floats weight = load(param + i);
    Floats grad = load(static_cast<const Weight*>(block.grad) + i);
    if constexpr (!kPlain) {
      grad = grad * splat(update.grad_scale);
      if (update.l2 != 0) grad = grad + weight * splat(update.l2);
    }
    Floats direction = Rule::direction(context.coefficients, grad, state);
    if (!kPlain && update.direction_decay != 0) {
      direction = direction + weight * splat(update.direction_decay);
    }
    Floats moved = weight * splat(update.retention) - direction * splat(update.rate);

    Floats fresh[kSlots];
    Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
      using Slot = decltype(slot);
      fresh[s] = state[s];
      if constexpr (kQuantized && Slot::kRoot) fresh[s] = sqrt(state[s]);
      if constexpr (kQuantized && Slot::kDivisor >= 0) {
        fresh[s] = state[s] / max(splat(0x1p-63f), sqrt(state[Slot::kDivisor]));
      }
    });
    if (!kPlain && block.gate) {
      const Mask closed = load(static_cast<const Weight*>(block.gate) + i) == splat(0.0f);
      direction = select(closed, splat(0.0f), direction);
      moved = select(closed, weight, moved);
      for (int s = 0; s < Rule::kSlots; ++s) fresh[s] = select(closed, stored[s], fresh[s]);
    }

    const Ints random = noise.next();
    if (measuring) {
      store(squares[0] + i, finite_square(weight));
      store(squares[1] + i, finite_square(direction));
    } else {
      store_rounded(param + i, moved, random, kPlain || update.stochastic_rounding);
    }
    if constexpr (kQuantized) store(pending_noise + i, random);
    Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
      if constexpr (kQuantized) {
        store(pending[s] + i, fresh[s]);
        finders[s].see(decltype(slot)::Coder::kSigned ? magnitude_bits(fresh[s])
                                                      : bits_of(fresh[s]));
      } else if (!measuring) {
        store(static_cast<float*>(block.values[s]) + i, fresh[s]);
      }
    });
  }

  if (measuring) {
    context.tally->norms.param += sum_in_double(squares[0], block.count);
    context.tally->norms.direction += sum_in_double(squares[1], block.count);
  }
  if constexpr (kQuantized) {
    Rule::each_slot([&](auto slot, int s) BITLEAN_INLINE_LAMBDA {
      using Coder = typename decltype(slot)::Coder;
      Range range = finders[s].range();
      // Signed codes do not ask for the minimum, and this lets the compiler drop its search.
      if (Coder::kSigned) range.low = 0;
      finish_slot<Coder>(context, block, s, pending[s], range, pending_noise);
    });
  }
}

inline bool is_plain(const StepContext& context) {
  const BitleanUpdate& update = *context.job.update;
  return !context.tally && !context.job.gate && update.grad_scale == 1 && update.l2 == 0 &&
         update.direction_decay == 0 &&
         (update.stochastic_rounding || context.job.dtype == BITLEAN_FLOAT32);
}

}  // namespace bitlean::BITLEAN_ISA
