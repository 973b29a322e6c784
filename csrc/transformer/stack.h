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
    layer_inputs_ = arena.take<float>(capacity * layer_input_width());
    single_starts_ = arena.take<int64_t>(capacity + 1);
    positions_ = arena.take<int32_t>(capacity), rope_rows_ = arena.take<int32_t>(capacity);
    adapters_ = arena.take<const BitleanAdapted*>(batch.adapters ? capacity : 0);
    Arena of_head, of_projection;
    if (batch.head) Gemm(runtime, *batch.head, capacity, BITLEAN_FLOAT32, false, of_head);
    if (model.layer_inputs.size) {
      Gemm(runtime, model.layer_inputs.projection.weight, capacity, BITLEAN_FLOAT32, false,
           of_projection);
      projection_layer(of_projection);
    }
    int64_t bytes = greatest(of_head.bytes_needed(), of_projection.bytes_needed());
    for (int64_t i = 0; i < model.block_count; ++i) {
      Arena counter;
      Block(runtime, model, model.blocks[i], capacity, longest, batch, counter);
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
    if (model_.layer_inputs.size) ok = ok && make_layer_inputs(first_token, sequences.rows());
    if (!ok) return BITLEAN_THREADS_FAILED;
    const Wanted wanted = wanted_rows(first_sequence, end_sequence);
    if (const int32_t failure = run_blocks(sequences, first_sequence, wanted)) return failure;
    const int64_t rows = batch_.head              ? keep_for_head(sequences, first_sequence, wanted)
                         : wanted == Wanted::kAll ? sequences.rows()
                                                  : sequences.count;
    if (!rows) return BITLEAN_OK;
    ok = !model_.final_norm.gain ||
         for_each_tile(runtime_, rows, [&](int64_t top, int64_t count, int64_t) {
           normalize(model_.final_norm, top, count);
         });

    const int64_t first_row = batch_.head            ? batch_.logit_starts[first_sequence]
                              : batch_.pooling_count ? first_sequence
                                                     : first_token;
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
  int32_t run_blocks(Sequences sequences, int64_t first_sequence, Wanted wanted) const {
    const int64_t first_token = *sequences.starts;
    // After the last block that keeps anything of its tokens, only the wanted rows go on.
    int64_t narrowing = model_.block_count - 1;
    while (narrowing > 0 && model_.blocks[narrowing].sublayers->attention.extras.shares_keys)
      --narrowing;
    Tokens tokens{batch_.positions + first_token, batch_.rope_rows + first_token, batch_.ropes,
                  nullptr, layer_input_width(), adapters_from(first_token)};
    for (int64_t i = 0; i < model_.block_count; ++i) {
      Arena arena(block_room_);
      Block block(runtime_, model_, model_.blocks[i], capacity_, longest_, batch_, arena);
      if (model_.layer_inputs.size)
        tokens.layer_inputs = layer_inputs_ + i * model_.layer_inputs.size;
      const Wanted own = i == narrowing ? wanted : Wanted::kAll;
      if (const int32_t failure =
              block.mix(sequences, tokens, {batch_.cache, first_sequence, i}, own, hidden_))
        return failure;
      if (own != Wanted::kAll) narrow(own, sequences, tokens);
      if (const int32_t failure = block.finish(sequences.rows(), tokens, hidden_)) return failure;
    }
    return BITLEAN_OK;
  }

  void narrow(Wanted wanted, Sequences& sequences, Tokens& tokens) const {
    keep_wanted(sequences, wanted, tokens.positions, 1, positions_);
    keep_wanted(sequences, wanted, tokens.rope_rows, 1, rope_rows_);
    keep_wanted(sequences, wanted, layer_inputs_, layer_input_width(), layer_inputs_);
    if (tokens.adapters) {
      keep_wanted(sequences, wanted, tokens.adapters, 1, adapters_);
      tokens.adapters = adapters_;
    }
    for (int64_t i = 0; i <= sequences.count; ++i) single_starts_[i] = i;
    tokens.positions = positions_, tokens.rope_rows = rope_rows_, sequences.starts = single_starts_;
  }

  // Moves the rows whose logits are asked for to the front, and returns their number.
  int64_t keep_for_head(const Sequences& sequences, int64_t first_sequence, Wanted wanted) const {
    const Sequences kept{batch_.logit_starts + first_sequence, sequences.count};
    for (int64_t i = 0, width = model_.hidden; i < sequences.count; ++i) {
      const int64_t end = wanted == Wanted::kAll ? sequences.start(i + 1) : i + 1;
      memmove(hidden_ + kept.start(i) * width, hidden_ + (end - kept.length(i)) * width,
              kept.length(i) * width * sizeof(float));
    }
    return kept.rows();
  }

  const BitleanAdapted* const* adapters_from(int64_t token) const {
    return batch_.adapters ? batch_.adapters + token : nullptr;
  }

  AdaptedLayers projection_layer(Arena& arena) const {
    if (!batch_.adapters) return {};
    return {runtime_, {}, capacity_, 0, layer_input_width(), arena};
  }

  int64_t layer_input_width() const { return model_.block_count * model_.layer_inputs.size; }

  bool make_layer_inputs(int64_t first_token, int64_t rows) const {
    const BitleanLinear& linear = model_.layer_inputs.projection;
    Arena arena(block_room_);
    const Gemm gemm(runtime_, linear.weight, capacity_, BITLEAN_FLOAT32, false, arena);
    return gemm.put_all(rows, hidden_) &&
           projection_layer(arena).run(gemm, linear,
                                       {hidden_, rows, {}, adapters_from(first_token)},
                                       {BITLEAN_FLOAT32, nullptr, layer_inputs_}) &&
           for_each_row(runtime_, rows, [&](int64_t row, int64_t) {
             finish_layer_inputs(model_, batch_.words[first_token + row],
                                 layer_inputs_ + row * layer_input_width());
           });
  }

  Wanted wanted_rows(int64_t first_sequence, int64_t end_sequence) const {
    if (batch_.head) {
      const Sequences kept{batch_.logit_starts + first_sequence, end_sequence - first_sequence};
      return longest_of(kept) > 1 || !model_.block_count ? Wanted::kAll : Wanted::kLast;
    }
    if (batch_.pooling_count != 1 || !model_.block_count) return Wanted::kAll;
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
  float *hidden_, *layer_inputs_;
  // Of the wanted rows, once only those go on.
  int64_t* single_starts_;
  int32_t *positions_, *rope_rows_;
  const BitleanAdapted** adapters_;
  char* block_room_;
};

}  // namespace bitlean::BITLEAN_ISA
