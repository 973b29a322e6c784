// The gated delta rule over one sequence, for the value heads that share a key head. With queries
// and keys of length 1, and each value head's state S:
//
//   S *= decay;  u = rate * (v - S^T k);  S += k u^T;  output = S^T q / sqrt(key_size)
//
// The columns of S never meet. So it goes token by token, through a strip of columns that stays in
// the first-level cache, and a token's bits do not depend on how its sequence was cut into steps.
#pragma once

#include "simd/rows.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kStripColumns = 2 * kLanes;

// A strip's part of one row.
struct StripRow {
  Floats left, right;

  static BITLEAN_INLINE StripRow at(const float* values) {
    return {load(values), load(values + kLanes)};
  }
  BITLEAN_INLINE void put(float* values) const {
    store(values, left), store(values + kLanes, right);
  }
  BITLEAN_INLINE StripRow times(float factor) const {
    return {left * splat(factor), right * splat(factor)};
  }
  BITLEAN_INLINE StripRow plus(float factor, const StripRow& other) const {
    return {multiply_add(splat(factor), other.left, left),
            multiply_add(splat(factor), other.right, right)};
  }
  BITLEAN_INLINE float dot(const StripRow& other) const {
    return first_lane(sum_of_lanes(left * other.left + right * other.right));
  }
};

// strip = decay * strip + column * row^T. Then it reads the strip twice: strip^T * each of `by`.
BITLEAN_INLINE void update_and_read(float* strip, int64_t rows, float decay, const float* column,
                                    const StripRow row, const float* const (&by)[2],
                                    StripRow (&sums)[2]) {
  StripRow first = {}, second = {};
  for (int64_t i = 0; i < rows; ++i, strip += kStripColumns) {
    const StripRow some = StripRow::at(strip).times(decay).plus(column[i], row);
    some.put(strip);
    first = first.plus(by[0][i], some), second = second.plus(by[1][i], some);
  }
  sums[0] = first, sums[1] = second;
}

// What the rule reads and writes of one sequence. Gates are as in BitleanDeltaPass.
struct DeltaRows {
  const float *input, *gates;
  int64_t gate_stride, length;
  float *output, *errors;  // the errors are optional
};

// Where one key head's numbers lie in a row, and what they stand for.
struct DeltaHeads {
  BitleanDeltaRule rule;

  int64_t group() const { return rule.value_heads / rule.key_heads; }
  int64_t key_width() const { return rule.key_heads * rule.key_size; }
  int64_t value_width() const { return rule.value_heads * rule.value_size; }
  int64_t input_width() const { return 2 * key_width() + value_width(); }
  int64_t padded_keys() const { return round_up(rule.key_size, kGroup); }
  int64_t padded_values() const { return round_up(rule.value_size, kGroup); }
  // Of one value head: [strip][key_size][kStripColumns].
  int64_t state_size() const { return rule.key_size * padded_values(); }

  float query_scale() const { return 1 / __builtin_sqrtf(float(rule.key_size)); }
  float inverse_length(const float* head) const {
    return 1 / __builtin_sqrtf(dot(head, head, rule.key_size) + 1e-6f);
  }

  // A token's query and key, scaled and padded.
  void read_keys(const float* row, int64_t head, float* query, float* key) const {
    for (int side = 0; side < 2; ++side) {
      const float* from = row + side * key_width() + head * rule.key_size;
      float* __restrict to = side ? key : query;
      const float scale = inverse_length(from) * (side ? 1 : query_scale());
      read_floats(from, BITLEAN_FLOAT32, 0, rule.key_size, to);
      for (int64_t i = 0; i < rule.key_size; ++i) to[i] *= scale;
    }
  }

  // It stays clear of subnormal numbers, which are slow.
  float decay(const float* gates, int64_t value_head) const {
    const float log = gates[rule.value_heads + value_head];
    return __builtin_expf(log < -40 ? -40 : log);
  }
};

// One thread's room for the forward pass.
class DeltaRule {
 public:
  DeltaRule(const BitleanDeltaRule& rule, Arena& arena) : heads_{rule} {
    queries_ = arena.take<float>(kTokens * heads_.padded_keys());
    keys_ = arena.take<float>(kTokens * heads_.padded_keys());
    values_ = arena.take<float>(kTokens * heads_.padded_values());
    errors_ = arena.take<float>(kTokens * heads_.padded_values());
  }

  // `states` are those of the key head's value heads.
  void run(const DeltaRows& rows, int64_t key_head, float* states) const {
    const int64_t size = heads_.rule.value_size, keys = heads_.padded_keys(),
                  values = heads_.padded_values(), stride = heads_.input_width();
    for (int64_t top = 0; top < rows.length; top += kTokens) {
      const int64_t count = least(kTokens, rows.length - top);
      const float* input = rows.input + top * stride;
      for (int64_t t = 0; t < count; ++t)
        heads_.read_keys(input + t * stride, key_head, queries_ + t * keys, keys_ + t * keys);
      for (int64_t i = 0; i < heads_.group(); ++i) {
        const int64_t head = key_head * heads_.group() + i;
        float rates[kTokens], decays[kTokens];
        for (int64_t t = 0; t < count; ++t) {
          const float* gates = rows.gates + (top + t) * rows.gate_stride;
          rates[t] = gates[head], decays[t] = heads_.decay(gates, head);
          read_floats(input, BITLEAN_FLOAT32, t * stride + 2 * heads_.key_width() + head * size,
                      size, values_ + t * values);
        }
        for (int64_t column = 0; column < size; column += kStripColumns) {
          run_strip(states + i * heads_.state_size() + column * heads_.rule.key_size, column, count,
                    rates, decays);
        }
        for (int64_t t = 0; t < count; ++t) {
          const int64_t place = (top + t) * heads_.value_width() + head * size;
          memcpy(rows.output + place, values_ + t * values, size * sizeof(float));
          if (rows.errors) memcpy(rows.errors + place, errors_ + t * values, size * sizeof(float));
        }
      }
    }
  }

 private:
  static constexpr int kTokens = 32;

  // Outputs take the place of the values. Each update also reads for the next token's key.
  void run_strip(float* strip, int64_t column, int64_t count, const float* rates,
                 const float* decays) const {
    const int64_t size = heads_.rule.key_size, keys = heads_.padded_keys();
    StripRow read[2] = {};
    for (int64_t i = 0; i < size; ++i) {
      prefetch(strip, (size + i) * kStripColumns);  // the next strip
      read[1] = read[1].plus(keys_[i], StripRow::at(strip + i * kStripColumns));
    }
    for (int64_t t = 0; t < count; ++t) {
      const int64_t place = t * heads_.padded_values() + column;
      const StripRow error = StripRow::at(values_ + place).plus(-decays[t], read[1]);
      error.put(errors_ + place);
      update_and_read(strip, size, decays[t], keys_ + t * keys, error.times(rates[t]),
                      {queries_ + t * keys, keys_ + least(t + 1, count - 1) * keys}, read);
      read[0].put(values_ + place);
    }
  }

  DeltaHeads heads_;
  float *queries_, *keys_, *values_, *errors_;
};

}  // namespace bitlean::BITLEAN_ISA
