// Walks a task's blocks. Strided tensors and ragged ends pass through small buffers, so that the
// block kernel meets only whole, contiguous vectors.
#pragma once

#include "optimizer/step_block.h"

namespace bitlean::BITLEAN_ISA {

using BlockKernel = void (*)(const StepContext&, const BlockRun&);

// Calls copy(position in the block, offset in the tensor) for `count` elements in logical order.
template <class Copy>
BITLEAN_INLINE void for_each_strided(const int64_t* geometry, const int64_t* strides,
                                     int64_t first_index, int count, Copy copy) {
  const int last = int(geometry[0]) - 1;
  const int64_t* sizes = geometry + 1;
  int64_t index[BITLEAN_MAX_DIMS], offset = 0;
  for (int d = last; d >= 0; --d) {
    index[d] = first_index % sizes[d];
    first_index /= sizes[d];
    offset += index[d] * strides[d];
  }
  for (int done = 0; done < count;) {
    const int run = int(smaller<int64_t>(count - done, sizes[last] - index[last]));
    const int64_t stride = strides[last];
    for (int i = 0; i < run; ++i) copy(done + i, offset + i * stride);
    done += run;
    index[last] += run;
    offset += run * stride;
    for (int d = last; d > 0 && index[d] == sizes[d]; --d) {
      offset += strides[d - 1] - index[d] * strides[d];
      index[d] = 0;
      ++index[d - 1];
    }
  }
}

template <class Weight>
class BlockWalker {
 public:
  BlockWalker(const StepContext& context, BlockKernel kernel, int slots, const int* value_sizes)
      : context_(context), job_(context.job), kernel_(kernel), slots_(slots), sizes_(value_sizes) {}

  void walk(const Task& task) const {
    const int64_t length = job_.row_length, blocks_per_row = (length + kBlockSize - 1) / kBlockSize;
    for (int64_t number = task.first_block; number < task.end_block;) {
      const int64_t row = number / blocks_per_row, column = number % blocks_per_row * kBlockSize;
      const int64_t first_index = row * length + column;
      const int64_t ragged = length % kGroup ? (row + 1) * blocks_per_row - 1 : task.end_block;
      if (job_.geometry || number == ragged) {
        const int count = int(smaller<int64_t>(kBlockSize, length - column));
        step_through_buffers({number++, first_index, count});
      } else {
        const int64_t end = smaller(ragged, task.end_block);
        step_in_place({{}, {}, {}, {}, number, end, first_index, column, length});
        number = end;
      }
    }
  }

 private:
  struct Block {
    int64_t number, first_index;
    int count;
  };

  char* values_at(int slot, int64_t index) const {
    return static_cast<char*>(job_.slots[slot].values) + index * sizes_[slot];
  }

  void step_in_place(BlockRun run) const {
    run.param = static_cast<Weight*>(job_.param) + run.first_index;
    run.grad = static_cast<const Weight*>(job_.grad) + run.first_index;
    if (job_.gate) run.gate = static_cast<const Weight*>(job_.gate) + run.first_index;
    for (int s = 0; s < slots_; ++s) run.values[s] = values_at(s, run.first_index);
    kernel_(context_, run);
  }

  // The padding is zeros, which no rule turns into state and no grid takes notice of.
  void step_through_buffers(const Block& block) const {
    alignas(64) Weight param[kBlockSize], grad[kBlockSize], gate[kBlockSize];
    alignas(64) char values[BITLEAN_MAX_SLOTS][kBlockSize * sizeof(float)];
    const int last_group = (block.count - 1) / kGroup * kGroup;
    BlockRun padded{
        {}, {}, {}, {}, block.number, block.number + 1, block.first_index, 0, last_group + kGroup};

    auto gather = [&](Weight* buffer, const void* tensor, Operand operand) {
      memset(buffer + last_group, 0, kGroup * sizeof(Weight));
      for_each_element(block, operand, [=](int i, int64_t offset) {
        buffer[i] = static_cast<const Weight*>(tensor)[offset];
      });
      return buffer;
    };
    padded.param = gather(param, job_.param, kParam);
    padded.grad = gather(grad, job_.grad, kGrad);
    if (job_.gate) padded.gate = gather(gate, job_.gate, kGrad);
    for (int s = 0; s < slots_; ++s) {
      memset(values[s] + last_group * sizes_[s], 0, kGroup * sizeof(float));
      padded.values[s] =
          memcpy(values[s], values_at(s, block.first_index), block.count * sizes_[s]);
    }

    kernel_(context_, padded);

    if (context_.tally) return;
    Weight* const tensor = static_cast<Weight*>(job_.param);
    for_each_element(block, kParam, [&](int i, int64_t offset) { tensor[offset] = param[i]; });
    for (int s = 0; s < slots_; ++s) {
      memcpy(values_at(s, block.first_index), values[s], block.count * sizes_[s]);
    }
  }

  enum Operand { kParam = 1, kGrad = 2 };  // where its strides stand in the geometry

  template <class Copy>
  BITLEAN_INLINE void for_each_element(const Block& block, Operand operand, Copy copy) const {
    const int64_t first = block.first_index;
    const int count = block.count;
    if (const int64_t* geometry = job_.geometry) {
      for_each_strided(geometry, geometry + 1 + operand * geometry[0], first, count, copy);
    } else {
      for (int i = 0; i < count; ++i) copy(i, first + i);
    }
  }

  const StepContext& context_;
  const BitleanJob& job_;
  BlockKernel kernel_;
  int slots_;
  const int* sizes_;
};

template <class Rule, class Weight>
void run_typed_task(const StepContext& context, const Task& task) {
  const bool quantized = context.job.storage != BITLEAN_FLOAT;
  int value_sizes[BITLEAN_MAX_SLOTS] = {};
  Rule::each_slot([&](auto slot, int s) {
    value_sizes[s] = quantized ? sizeof(typename decltype(slot)::Coder::Code) : sizeof(float);
  });
  constexpr bool kHasState = Rule::kSlots > 0;
  constexpr bool kAlways = Rule::kIsNibblePair;  // its floats are Adam's
  constexpr bool kPlain = kLanes > 1;            // the scalar kernels do not repay a second copy
  const BlockKernel kernels[2][2] = {
      {BlockStep<Rule, Weight, kAlways, false>::run, BlockStep<Rule, Weight, kAlways, kPlain>::run},
      {BlockStep<Rule, Weight, kHasState, false>::run,
       BlockStep<Rule, Weight, kHasState, kPlain>::run}};
  const BlockKernel kernel = kernels[quantized][is_plain(context)];
  BlockWalker<Weight>(context, kernel, Rule::kSlots, value_sizes).walk(task);
}

template <class Rule>
void run_task(const Task& task, const Tally* whole, Tally* tally) {
  StepContext context{*task.job, whole, tally, {}};
  for (int i = 0; i < BITLEAN_MAX_COEFFICIENTS; ++i) {
    context.coefficients[i] = splat(task.job->update->coefficients[i]);
  }
  switch (task.job->dtype) {
    case BITLEAN_FLOAT32:
      return run_typed_task<Rule, float>(context, task);
    case BITLEAN_BFLOAT16:
      return run_typed_task<Rule, BFloat16>(context, task);
    case BITLEAN_FLOAT16:
      return run_typed_task<Rule, Float16>(context, task);
  }
}

template <class Rule>
void store_tensor_grids(const BitleanJob& job, const Tally& whole) {
  Rule::each_slot([&](auto slot, int s) {
    using Coder = typename decltype(slot)::Coder;
    grid_of<Coder>(job, s, 0) = Coder::tensor_grid(whole.ranges[s]);
  });
}

}  // namespace bitlean::BITLEAN_ISA
