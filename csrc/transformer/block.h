// One transformer block over packed sequences. No row's bits depend on the others or on the
// threads.
#pragma once

#include "transformer/cached_attention.h"
#include "transformer/row_stages.h"

namespace bitlean::BITLEAN_ISA {

// Fewer rows than the first do not repay reading the weights, and the activations of more than the
// second leave the second-level cache.
constexpr int64_t kLeastRows = 96, kUsualRows = 144;

// Moves the one wanted row of each sequence to the front.
template <class Item>
void keep_wanted(const Sequences& sequences, Wanted wanted, const Item* rows, int64_t width,
                 Item* to) {
  for (int64_t i = 0; wanted != Wanted::kAll && i < sequences.count; ++i) {
    const int64_t row = wanted == Wanted::kFirst ? sequences.start(i) : sequences.start(i + 1) - 1;
    memmove(to + i * width, rows + row * width, width * sizeof(Item));
  }
}

class Block {
 public:
  // For up to `capacity` rows, in sequences of up to `longest`.
  Block(const BitleanRuntime& runtime, const BitleanModel& model, const BitleanBlock& block,
        int64_t capacity, int64_t longest, const BitleanBatch& batch, Arena& arena)
      : runtime_(runtime),
        model_(model),
        block_(block),
        mixer_(*block.sublayers),
        capacity_(capacity),
        longest_(longest),
        batch_(batch),
        // Ranks must agree on the chunks, whatever their threads.
        is_apart_(!model.sum_over_ranks &&
                  (runtime.threads == 1 || capacity >= 4 * runtime.threads * kUsualRows)),
        of_chunk_{runtime.parallel_for, is_apart_ ? 1 : runtime.threads, runtime.isa},
        chunk_rows_(least(capacity <= kGemvRows ? capacity : round_up(capacity, kTileRows),
                          is_apart_ ? 2 * kUsualRows : kRowsAtOnce)) {
    mixed_ = arena.take<float>(capacity * mixed_width(mixer_) + kLanes);
    context_ = arena.take<float>(capacity * mixer_.last.weight.columns);
    Arena of_stages, of_mixing;
    RowStages(of_chunk_, model, block, chunk_rows_, batch, of_stages);
    if (mixer_.kind != BITLEAN_ATTENTION) {
      Recurrence(runtime, mixer_, 0, capacity, of_mixing);
    } else if (batch.cache) {
      CachedAttention(runtime, mixer_.attention, of_mixing);
    } else {
      BatchAttention(runtime, mixer_.attention, longest, of_mixing);
    }
    stage_bytes_ = of_stages.bytes_needed();
    // The two are never in use together.
    room_ = arena.take<char>(
        greatest((is_apart_ ? runtime.threads : 1) * stage_bytes_, of_mixing.bytes_needed()));
  }

  // The two take `hidden` through the block, in place, and return a BitleanStatus. Unless all rows
  // are wanted, the first leaves one for each sequence, and the second takes only those.
  int32_t mix(const Sequences& sequences, const Tokens& tokens, const BlockCache& cache,
              Wanted wanted, float* hidden) {
    const int64_t width = model_.hidden;
    for_each_chunk(sequences.rows(), [&](RowStages& stages, int64_t row, int64_t rows) {
      return stages.before_mixing(hidden + row * width, rows, tokens.from(row),
                                  mixed_ + row * mixed_width(mixer_));
    });
    if (!status_ && !run_mixer(sequences, tokens.positions, cache, wanted))
      status_ = BITLEAN_THREADS_FAILED;
    keep_wanted(sequences, wanted, hidden, width, hidden);
    return status_;
  }

  int32_t finish(int64_t count, const Tokens& tokens, float* hidden) {
    for_each_chunk(count, [&](RowStages& stages, int64_t row, int64_t rows) {
      return stages.after_mixing(context_ + row * mixer_.last.weight.columns, rows,
                                 tokens.from(row), hidden + row * model_.hidden);
    });
    return status_;
  }

 private:
  bool run_mixer(const Sequences& sequences, const int32_t* positions, const BlockCache& cache,
                 Wanted wanted) const {
    Arena arena(room_);
    if (mixer_.kind != BITLEAN_ATTENTION) {
      const bool ok = Recurrence(runtime_, mixer_, float(model_.epsilon), capacity_, arena)
                          .run(sequences, cache, mixed_, context_);
      keep_wanted(sequences, wanted, context_, mixer_.last.weight.columns, context_);
      return ok;
    }
    if (batch_.cache) {
      return CachedAttention(runtime_, mixer_.attention, arena)
          .run({sequences, cache, positions, wanted, mixed_, context_});
    }
    // Where the layers' inputs are rounded, attention's may be too.
    const Rounding rounding = mixer_.first->weight.run_norm ? Rounding::kBytes : Rounding::kNone;
    return BatchAttention(runtime_, mixer_.attention, longest_, arena)
        .run(sequences, wanted, rounding, {}, mixed_, context_);
  }

  // Of many rows, each thread takes chunks of its own. Else all threads share each GEMM.
  template <class Body>
  void for_each_chunk(int64_t rows, const Body& body) {
    const int64_t takers = is_apart_ ? runtime_.threads : 1;
    const int64_t size =
        round_up(ceil_div(rows, round_up(ceil_div(rows, chunk_rows_), takers)), kTileRows);
    const BitleanRuntime outer{runtime_.parallel_for, int32_t(takers), runtime_.isa};
    auto take = [&](int64_t index, int64_t worker) {
      if (__atomic_load_n(&status_, __ATOMIC_RELAXED)) return;
      Arena arena(room_ + worker * stage_bytes_);
      RowStages stages(of_chunk_, model_, block_, chunk_rows_, batch_, arena);
      if (const int32_t failure = body(stages, index * size, least(size, rows - index * size))) {
        __atomic_store_n(&status_, failure, __ATOMIC_RELAXED);
      }
    };
    if (!for_each_index(outer, ceil_div(rows, size), take)) status_ = BITLEAN_THREADS_FAILED;
  }

  const BitleanRuntime& runtime_;
  const BitleanModel& model_;
  const BitleanBlock& block_;
  const BitleanSublayer& mixer_;
  const int64_t capacity_, longest_;
  const BitleanBatch& batch_;
  const bool is_apart_;
  const BitleanRuntime of_chunk_;
  const int64_t chunk_rows_;
  float *mixed_, *context_;
  char* room_;
  int64_t stage_bytes_;
  int32_t status_ = BITLEAN_OK;
};

}  // namespace bitlean::BITLEAN_ISA
