// The encoder's forward pass over some sequences. backends/reference/encoder.py is the
// specification.
#pragma once

#include "ops/attention.h"
#include "ops/norm.h"

namespace bitlean::BITLEAN_ISA {

// Holds the activations of up to `capacity` tokens, on which all of `runtime`'s threads work.
class Forward {
 public:
  Forward(const BitleanRuntime& runtime, const BitleanEncoder& encoder, const BitleanBatch& batch,
          int64_t capacity, int64_t longest, Arena& arena)
      : runtime_(runtime),
        encoder_(encoder),
        batch_(batch),
        capacity_(capacity),
        longest_(longest),
        width_(encoder.heads * encoder.head_size) {
    hidden_ = arena.take<float>(capacity * encoder.hidden);
    qkv_ = arena.take<float>(capacity * 3 * width_ + kLanes);
    context_ = arena.take<float>(capacity * width_);
    int64_t narrow = 0, wide = 0;
    for (const auto* layer = encoder.layers; layer < encoder.layers + encoder.layer_count;
         ++layer) {
      narrow = greatest(narrow, greatest(bytes_for(layer->qkv), bytes_for(layer->expand)));
      wide = greatest(wide, greatest(bytes_for(layer->dense), bytes_for(layer->project)));
    }
    after_norm_ = arena.take<char>(narrow);
    before_norm_ = arena.take<char>(wide);
    Arena one_attention;
    Attention(encoder.head_size, longest, one_attention);
    attention_bytes_ = one_attention.bytes_needed();
    attentions_ = arena.take<char>(runtime.threads * attention_bytes_);
    scratches_ = arena.take<Scratch>(runtime.threads);
  }

  // Returns a BitleanStatus.
  int32_t run(int64_t first_sequence, int64_t end_sequence) {
    first_ = first_sequence, count_ = end_sequence - first_sequence;
    rows_ = start_of(count_);
    PackedInput input = operand_for(encoder_.layers[0].qkv, after_norm_);
    each_tile([&](int64_t first, int64_t rows) {
      for (int64_t row = first; row < first + rows; ++row) {
        embed(encoder_, batch_, batch_.starts[first_] + row, hidden(row));
      }
      normalize_into(first, rows, encoder_.embedding_norm, &input);
    });

    for (int64_t index = 0; index < encoder_.layer_count && !status_; ++index) {
      const BitleanEncoderLayer& layer = encoder_.layers[index];
      const bool is_last = index + 1 == encoder_.layer_count;
      apply(layer.qkv, input, {BITLEAN_FLOAT32, layer.qkv.bias, qkv_});
      attend(layer.qkv.weight.run_norm, is_last && wants_only_first_tokens());

      const PackedInput context = operand_for(layer.dense, before_norm_);
      each_tile([&](int64_t row, int64_t rows) {
        context.put_rows(row, rows, context_, BITLEAN_FLOAT32, row * width_);
      });
      add_to_hidden(layer.dense, context);
      input = operand_for(layer.expand, after_norm_);
      each_tile([&](int64_t row, int64_t rows) {
        normalize_into(row, rows, layer.attention_norm, &input);
      });

      const PackedInput inner = operand_for(layer.project, before_norm_);
      apply(layer.expand, input,
            {BITLEAN_FLOAT32, layer.expand.bias, nullptr, encoder_.activation, nullptr, &inner});
      add_to_hidden(layer.project, inner);
      if (!is_last) input = operand_for(encoder_.layers[index + 1].qkv, after_norm_);
      each_tile([&](int64_t row, int64_t rows) {
        normalize_into(row, rows, layer.output_norm, is_last ? nullptr : &input);
      });
    }
    if (!status_) write_output();
    return status_;
  }

 private:
  int64_t bytes_for(const BitleanLinear& linear) const {
    Arena measure;
    PackedInput(linear.weight, capacity_, true, measure);
    return measure.bytes_needed();
  }
  PackedInput operand_for(const BitleanLinear& linear, char* room) const {
    Arena arena(room);
    return PackedInput(linear.weight, capacity_, true, arena);
  }

  float* hidden(int64_t row) const { return hidden_ + row * encoder_.hidden; }
  int64_t start_of(int64_t sequence) const {
    return batch_.starts[first_ + sequence] - batch_.starts[first_];
  }
  bool wants_only_first_tokens() const {
    return batch_.pooling_count == 1 && batch_.poolings[0] == BITLEAN_FIRST && !batch_.unpooled;
  }

  void require(bool threads_worked) {
    if (!threads_worked) status_ = BITLEAN_THREADS_FAILED;
  }
  template <class Body>
  void each_tile(const Body& body) {
    require(for_each_tile(runtime_, rows_,
                          [&](int64_t row, int64_t rows, int64_t) { body(row, rows); }));
  }

  void normalize_into(int64_t row, int64_t rows, const BitleanNorm& norm,
                      const PackedInput* next) const {
    normalize(hidden(row), rows, encoder_.hidden, norm, float(encoder_.epsilon));
    if (next) next->put_rows(row, rows, hidden(row), BITLEAN_FLOAT32, 0);
  }

  void apply(const BitleanLinear& linear, const PackedInput& input, const Epilogue& epilogue) {
    require(gemm(runtime_, input, rows_, linear.weight, epilogue, scratches_));
  }

  // Each rank has a part of the product; the first adds the bias and the residual.
  void add_to_hidden(const BitleanLinear& linear, const PackedInput& input) {
    const bool is_first = encoder_.rank == 0;
    apply(linear, input,
          {BITLEAN_FLOAT32, is_first ? linear.bias : nullptr, hidden_, BITLEAN_IDENTITY,
           is_first ? hidden_ : nullptr});
    if (!encoder_.sum_over_ranks || status_) return;
    if (encoder_.sum_over_ranks(hidden_, rows_ * encoder_.hidden)) status_ = BITLEAN_SUM_FAILED;
  }

  // With `only_first`, each sequence is from here on one row: its first token's.
  void attend(bool follows_int8, bool only_first) {
    // Beside the rounding of int8 inputs, that to bfloat16 is slight.
    const int64_t dtype =
        follows_int8 && encoder_.head_size % kGroup == 0 ? BITLEAN_BFLOAT16 : BITLEAN_FLOAT32;
    require(for_each_index(runtime_, count_ * encoder_.heads, [&](int64_t index, int64_t worker) {
      const int64_t sequence = index / encoder_.heads,
                    column = index % encoder_.heads * encoder_.head_size;
      const int64_t start = start_of(sequence), length = start_of(sequence + 1) - start;
      Arena room(attentions_ + worker * attention_bytes_);
      const Attention attention(encoder_.head_size, longest_, room);
      with_lanes(dtype, [&](auto lanes) {
        attention.run<decltype(lanes)>({qkv_ + start * 3 * width_ + column, 3 * width_}, width_,
                                       length, only_first ? 1 : length,
                                       context_ + (only_first ? sequence : start) * width_ + column,
                                       width_);
      });
    }));
    if (!only_first) return;
    rows_ = count_;
    for (int64_t i = 1; i < count_; ++i) {
      memmove(hidden(i), hidden(start_of(i)), encoder_.hidden * sizeof(float));
    }
  }

  void write_output() {
    const int64_t width = encoder_.hidden;
    if (!batch_.pooling_count || wants_only_first_tokens()) {
      const int64_t first_row = batch_.pooling_count ? first_ : batch_.starts[first_];
      memcpy(batch_.output + first_row * width, hidden_, rows_ * width * sizeof(float));
      return;
    }
    require(for_each_index(runtime_, count_, [&](int64_t sequence, int64_t) {
      const int64_t start = start_of(sequence), length = start_of(sequence + 1) - start;
      for (int64_t i = 0; i < batch_.pooling_count; ++i) {
        pool(batch_.poolings[i], hidden(start), least(batch_.unpooled, length - 1), length, width,
             batch_.output + ((first_ + sequence) * batch_.pooling_count + i) * width);
      }
    }));
  }

  const BitleanRuntime& runtime_;
  const BitleanEncoder& encoder_;
  const BitleanBatch& batch_;
  const int64_t capacity_, longest_, width_;
  float *hidden_, *qkv_, *context_;
  char *after_norm_, *before_norm_;  // room for the operands of the products
  char* attentions_;
  int64_t attention_bytes_;
  Scratch* scratches_;
  int64_t first_ = 0, count_ = 0, rows_ = 0;
  int32_t status_ = BITLEAN_OK;
};

}  // namespace bitlean::BITLEAN_ISA
