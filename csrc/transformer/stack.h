// A whole model over some sequences of a batch: embeddings, blocks, and pooling or logits.
#pragma once

#include "ops/embedding.h"
#include "ops/pooling.h"
#include "transformer/block.h"

namespace bitlean::BITLEAN_ISA {

// Holds the activations of up to `capacity` tokens, on which all of `runtime`'s threads work.
class Stack {
 public:
  Stack(const BitleanRuntime& runtime, const BitleanModel& model, const BitleanBatch& batch,
        int64_t capacity, int64_t longest, Arena& arena)
      : runtime_(runtime), model_(model), batch_(batch), capacity_(capacity), longest_(longest) {
    hidden_ = arena.take<float>(capacity * model.hidden);
    Arena of_head;
    if (batch.head) Gemm(runtime, *batch.head, capacity, BITLEAN_FLOAT32, false, of_head);
    int64_t bytes = of_head.bytes_needed();
    for (int64_t i = 0; i < model.block_count; ++i) {
      Arena counter;
      Block(runtime, model, model.blocks[i], capacity, longest, batch.cache, counter);
      bytes = greatest(bytes, counter.bytes_needed());
    }
    block_room_ = arena.take<char>(bytes);
  }

  // Returns a BitleanStatus.
  int32_t run(int64_t first_sequence, int64_t end_sequence) const {
    const Sequences sequences{batch_.starts + first_sequence, end_sequence - first_sequence};
    const int64_t first_token = *sequences.starts, width = model_.hidden;
    bool ok = for_each_tile(runtime_, sequences.rows(), [&](int64_t top, int64_t rows, int64_t) {
      for (int64_t row = top; row < top + rows; ++row)
        embed(model_, batch_, first_token + row, hidden_ + row * width);
      normalize(model_.embedding_norm, top, rows);
    });
    const Wanted wanted = wanted_of_last_block();
    for (int64_t i = 0; ok && i < model_.block_count; ++i) {
      Arena arena(block_room_);
      Block block(runtime_, model_, model_.blocks[i], capacity_, longest_, batch_.cache, arena);
      const int32_t failure =
          block.run(sequences, batch_.positions + first_token, batch_.ropes, {first_sequence, i},
                    i + 1 == model_.block_count ? wanted : Wanted::kAll, hidden_);
      if (failure) return failure;
    }
    const int64_t rows = wanted == Wanted::kAll ? sequences.rows() : sequences.count;
    ok = ok && (!model_.final_norm.gain ||
                for_each_tile(runtime_, rows, [&](int64_t top, int64_t count, int64_t) {
                  normalize(model_.final_norm, top, count);
                }));

    const int64_t first_row = batch_.pooling_count ? first_sequence : first_token;
    if (const BitleanWeight* head = batch_.head) {
      Arena arena(block_room_);
      const Gemm gemm(runtime_, *head, capacity_, BITLEAN_FLOAT32, false, arena);
      ok =
          ok && gemm.put_all(rows, hidden_) &&
          gemm.run(rows, *head, {BITLEAN_FLOAT32, nullptr, batch_.output + first_row * head->rows});
    } else if (!batch_.pooling_count || wanted != Wanted::kAll) {
      memcpy(batch_.output + first_row * width, hidden_, rows * width * sizeof(float));
    } else {
      ok = ok && for_each_index(runtime_, sequences.count, [&](int64_t index, int64_t) {
             const int64_t length = sequences.length(index);
             for (int64_t i = 0; i < batch_.pooling_count; ++i) {
               pool(batch_.poolings[i], hidden_ + sequences.start(index) * width,
                    least(batch_.unpooled, length - 1), length, width,
                    batch_.output + ((first_sequence + index) * batch_.pooling_count + i) * width);
             }
           });
    }
    return ok ? BITLEAN_OK : BITLEAN_THREADS_FAILED;
  }

 private:
  Wanted wanted_of_last_block() const {
    if (batch_.pooling_count != 1) return Wanted::kAll;
    if (batch_.poolings[0] == BITLEAN_LAST) return Wanted::kLast;
    return batch_.poolings[0] == BITLEAN_FIRST && !batch_.unpooled ? Wanted::kFirst : Wanted::kAll;
  }

  void normalize(const BitleanNorm& norm, int64_t row, int64_t rows) const {
    float* values = hidden_ + row * model_.hidden;
    if (norm.gain)
      Normalizer{bool(model_.is_rms), float(model_.epsilon)}.apply(norm, values, rows,
                                                                   model_.hidden, values);
  }

  const BitleanRuntime& runtime_;
  const BitleanModel& model_;
  const BitleanBatch& batch_;
  const int64_t capacity_, longest_;
  float* hidden_;
  char* block_room_;
};

}  // namespace bitlean::BITLEAN_ISA
