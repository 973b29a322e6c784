// The backward pass of ops/delta_rule.h, which needs no stored states.
//
// G, the gradient of the state, goes back through the tokens and never meets the state. That gives
// the gradient of each u, and a part of each key's. The state then goes forward again, from the
// kept errors, and gives the rest. The gradient of a decay's log follows from those as a running
// sum. Whatever needs a matrix times a vector from the right runs on its transpose, so that all
// sums go down the columns of a strip.
#pragma once

#include <initializer_list>

#include "ops/delta_rule.h"

namespace bitlean::BITLEAN_ISA {

// One thread's room for sequences of up to `longest` tokens.
class DeltaRuleBackward {
 public:
  DeltaRuleBackward(const BitleanDeltaRule& rule, int64_t longest, Arena& arena)
      : heads_{rule}, keys_(heads_.padded_keys()), values_(heads_.padded_values()) {
    // One more row, of zeros, stands for the token after the last.
    for (float** rows : {&q_, &k_, &of_q_, &of_k_})
      *rows = arena.take<float>((longest + 1) * keys_);
    for (float** rows : {&u_, &of_output_, &of_read_})
      *rows = arena.take<float>((longest + 1) * values_);
    for (float** numbers : {&decays_, &rates_, &of_rates_, &changes_})
      *numbers = arena.take<float>(longest + 1);
    strip_ = arena.take<float>(greatest(keys_, values_) * kStripColumns);
  }

  // `rows.output` has the output's gradient. The other two are laid out as the input and the gates.
  void run(const DeltaRows& rows, int64_t key_head, float* of_input, float* of_gates) {
    const int64_t stride = heads_.input_width();
    length_ = rows.length;
    for (float* sums : {q_, k_, of_q_, of_k_})
      memset(sums, 0, (length_ + 1) * keys_ * sizeof(float));
    for (int64_t t = 0; t < length_; ++t)
      heads_.read_keys(rows.input + t * stride, key_head, q_ + t * keys_, k_ + t * keys_);
    for (int64_t i = 0; i < heads_.group(); ++i)
      run_head(rows, key_head * heads_.group() + i, of_input, of_gates);
    for (int64_t t = 0; t < length_; ++t) {
      const int64_t query = t * stride + key_head * heads_.rule.key_size,
                    key = query + heads_.key_width();
      unscale(rows.input + query, of_q_ + t * keys_, heads_.query_scale(), of_input + query);
      unscale(rows.input + key, of_k_ + t * keys_, 1, of_input + key);
    }
  }

 private:
  void run_head(const DeltaRows& rows, int64_t head, float* of_input, float* of_gates) {
    const int64_t size = heads_.rule.value_size;
    for (int64_t t = 0; t < length_; ++t) {
      const float* gates = rows.gates + t * rows.gate_stride;
      rates_[t] = gates[head], decays_[t] = heads_.decay(gates, head);
      of_rates_[t] = changes_[t] = 0;
      const int64_t place = t * heads_.value_width() + head * size;
      read_floats(rows.errors, BITLEAN_FLOAT32, place, size, u_ + t * values_);
      read_floats(rows.output, BITLEAN_FLOAT32, place, size, of_output_ + t * values_);
    }
    decays_[length_] = 0, memset(of_read_ + length_ * values_, 0, values_ * sizeof(float));
    for (int64_t column = 0; column < size; column += kStripColumns) to_values(column);
    for (int64_t column = 0; column < heads_.rule.key_size; column += kStripColumns)
      to_keys(column), replay(column);

    double of_log = 0;
    for (int64_t t = length_ - 1; t >= 0; --t) {
      float* gates = of_gates + t * rows.gate_stride;
      gates[head] = of_rates_[t];
      gates[heads_.rule.value_heads + head] = float(of_log += changes_[t]);
      float* of_values = of_input + t * heads_.input_width() + 2 * heads_.key_width() + head * size;
      for (int64_t i = 0; i < size; ++i) of_values[i] = -of_read_[t * values_ + i];
    }
  }

  // strip = decay * strip + both outer products. Returns strip^T * by.
  BITLEAN_INLINE StripRow step_back(int64_t rows, float decay, const float* const (&columns)[2],
                                    const StripRow first, const StripRow second,
                                    const float* by) const {
    StripRow sum = {};
    float* strip = strip_;
    for (int64_t i = 0; i < rows; ++i, strip += kStripColumns) {
      const StripRow some =
          StripRow::at(strip).times(decay).plus(columns[0][i], first).plus(columns[1][i], second);
      some.put(strip);
      sum = sum.plus(by[i], some);
    }
    return sum;
  }

  // Some columns of G. It gives the gradients of the rates and of what the keys read, and turns
  // the errors into u.
  void to_values(int64_t column) {
    memset(strip_, 0, keys_ * kStripColumns * sizeof(float));
    for (int64_t t = length_ - 1; t >= 0; --t) {
      const int64_t place = t * values_ + column;
      const float decay = decays_[t + 1], *key = k_ + t * keys_;
      const StripRow of_u = step_back(heads_.rule.key_size, decay, {key + keys_, q_ + t * keys_},
                                      StripRow::at(of_read_ + place + values_).times(decay),
                                      StripRow::at(of_output_ + place), key);
      const StripRow error = StripRow::at(u_ + place);
      of_rates_[t] += of_u.dot(error);
      of_u.times(-rates_[t]).put(of_read_ + place), error.times(rates_[t]).put(u_ + place);
    }
  }

  // Some columns of G^T: the gradient of the keys as they write.
  void to_keys(int64_t column) {
    memset(strip_, 0, values_ * kStripColumns * sizeof(float));
    for (int64_t t = length_ - 1; t >= 0; --t) {
      const int64_t place = t * keys_ + column, row = t * values_;
      const StripRow of_key = step_back(heads_.rule.value_size, decays_[t + 1],
                                        {of_read_ + row + values_, of_output_ + row},
                                        StripRow::at(k_ + place + keys_).times(decays_[t + 1]),
                                        StripRow::at(q_ + place), u_ + row);
      add(of_k_ + place, of_key);
      changes_[t] -= of_key.dot(StripRow::at(k_ + place));
    }
  }

  // Some columns of S^T: the gradients of the queries, and of the keys as they read.
  void replay(int64_t column) {
    memset(strip_, 0, values_ * kStripColumns * sizeof(float));
    StripRow read[2] = {};
    for (int64_t t = 0; t < length_; ++t) {
      const int64_t place = t * keys_ + column, row = t * values_;
      const StripRow key = StripRow::at(k_ + place), of_key = read[1].times(decays_[t]);
      update_and_read(strip_, heads_.rule.value_size, decays_[t], u_ + row, key,
                      {of_output_ + row, of_read_ + row + values_}, read);
      add(of_k_ + place, of_key), add(of_q_ + place, read[0]);
      changes_[t] += of_key.dot(key) + read[0].dot(StripRow::at(q_ + place));
    }
  }

  static BITLEAN_INLINE void add(float* sums, const StripRow& terms) {
    StripRow::at(sums).plus(1, terms).put(sums);
  }

  // From the gradient of `head` at a length of `scale` to its own.
  void unscale(const float* head, const float* grad, float scale, float* __restrict to) const {
    const int64_t size = heads_.rule.key_size;
    const float inverse = heads_.inverse_length(head),
                along = dot(head, grad, size) * inverse * inverse;
    for (int64_t i = 0; i < size; ++i) to[i] = (grad[i] - head[i] * along) * inverse * scale;
  }

  DeltaHeads heads_;
  int64_t keys_, values_, length_ = 0;
  float *q_, *k_, *of_q_, *of_k_, *u_, *of_output_, *of_read_;
  float *decays_, *rates_, *of_rates_, *strip_;
  float* changes_;  // from the next token's gradient of its decay's log to this one's
};

}  // namespace bitlean::BITLEAN_ISA
