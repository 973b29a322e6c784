#include <algorithm>
#include <cmath>

#include "check.h"

namespace {

// A vector follows the rows, as attention asks.
Floats rows_of(int64_t rows, int64_t width) { return normal(rows * width + 16); }

void append(Floats& results, const Floats& values) {
  results.insert(results.end(), values.begin(), values.end());
}

struct Kept {
  Kept(int64_t rows, int64_t width, int64_t dtype)
      : bytes(rows * (dtype == BITLEAN_KEPT_INT8 ? (width + 127) / 128 * BITLEAN_KEPT_BLOCK_BYTES
                                                 : width * size_of(dtype))),
        view{bytes.data(), dtype, rows} {}
  Bytes bytes;
  BitleanRows view;
};

Floats gemms(const BitleanRuntime& runtime) {
  const int64_t rows = one_of({1, 33, 70}), inputs = one_of({5, 64, 97}),
                outputs = one_of({3, 32, 64});
  const Weight first(one_of({BITLEAN_NIBBLES, BITLEAN_INT8}), outputs, inputs, false);
  Floats floats = normal(outputs * inputs), input = normal(rows * inputs),
         grad = normal(rows * 2 * outputs), results;
  BitleanWeight parts[] = {first.view, {}}, &plain = parts[1];
  plain.kind = BITLEAN_FLOAT_ROWS, plain.rows = plain.stored_rows = outputs;
  plain.columns = inputs, plain.rotation = 1, plain.codes = floats.data();
  for (int64_t is_transposed : {0, 1}) {
    const int64_t width = is_transposed ? inputs : 2 * outputs,
                  depth = is_transposed ? 2 * outputs : inputs;
    Weight panels(BITLEAN_INT8, width, depth, true);
    panels.pack(runtime);
    Floats absmaxes(inputs), output = normal(rows * width);
    const BitleanPacking packing{parts, 2, is_transposed, panels.view, absmaxes.data()};
    require_ok(bitlean_pack_panels(&runtime, &packing));
    const BitleanGemm gemm{{panels.view, nullptr, 0},
                           {is_transposed ? grad.data() : input.data(), BITLEAN_FLOAT32, rows},
                           is_transposed,
                           output.data()};
    require_ok(bitlean_packed_gemm(&runtime, &gemm));
    append(results, output), append(results, absmaxes);
  }
  // Of the same size as the rest, since the tolerance is a share of the greatest.
  const float size = *std::max_element(results.begin(), results.end());
  Floats of_weight(2 * outputs * inputs), of_bias(2 * outputs);
  const BitleanWeightGradient job{grad.data(), input.data(),     rows,          2 * outputs, inputs,
                                  0,           of_weight.data(), of_bias.data()};
  require_ok(bitlean_gradient_of_weight(&runtime, &job));
  append(of_weight, of_bias);
  const float theirs = *std::max_element(of_weight.begin(), of_weight.end());
  for (float value : of_weight) results.push_back(value * std::fabs(size / theirs));
  return results;
}

Floats adapters(const BitleanRuntime& runtime) {
  const int64_t rows = one_of({1, 50}), inputs = one_of({5, 64, 131}), outputs = one_of({3, 40}),
                rank = one_of({1, 17}), stride = (rank + 15) / 16 * 16;
  Floats input = normal(rows * inputs), output = normal(rows * (1 + outputs)), low(rows * stride),
         of_low(low), down = normal(rank * inputs), up = normal(outputs * rank), of_down(down),
         of_up(up), results;
  const BitleanAdapter adapter{rank,
                               1,
                               outputs,
                               stride,
                               0.1,
                               {one_of({0.0, 0.3}), 4},
                               down.data(),
                               up.data(),
                               low.data(),
                               of_low.data(),
                               of_down.data(),
                               of_up.data()};
  BitleanAdapterPass job{&adapter, 1, rows, inputs, 1 + outputs, 0, input.data(), output.data()};
  require_ok(bitlean_through_adapters(&runtime, &job));
  job.is_backward = 1;
  require_ok(bitlean_through_adapters(&runtime, &job));
  require_ok(bitlean_gradient_of_adapters(&runtime, &job));
  for (const Floats& some : {input, output, of_down, of_up}) append(results, some);
  return results;
}

Floats row_passes(const BitleanRuntime& runtime, int64_t dtype) {
  const int64_t rows = one_of({1, 35}), width = one_of({7, 128, 131}), halves = one_of({1, 2});
  Floats input = normal(rows * width), other = normal(rows * width), gain = normal(width),
         output(input.size());
  Floats sum(input.size()), of_gain(width), of_bias(width), results;
  Kept kept(rows, width, dtype), kept_wide(rows * halves, width, dtype);
  const BitleanNormPass pass{width,      one_of({0, 1}),
                             1e-5,       {gain.data(), gain.data()},
                             {0.2, 5},   {input.data(), BITLEAN_FLOAT32, rows},
                             kept.view,  other.data(),
                             sum.data(), output.data()};
  require_ok(bitlean_norm_forward(&runtime, &pass));
  const BitleanNormGradient gradient{pass,         other.data(),   output.data(), sum.data(),
                                     input.data(), of_gain.data(), of_bias.data()};
  require_ok(bitlean_norm_backward(&runtime, &gradient));
  for (const Floats& some : {output, sum, input, of_gain, of_bias}) append(results, some);

  Floats wide = normal(rows * halves * width), losses(rows);
  kept_wide.view.count = rows;
  BitleanActivationPass activation{width,          halves - 1,  one_of({1, 2, 3, 4}), {0.1, 6},
                                   kept_wide.view, wide.data(), output.data(),        nullptr};
  require_ok(bitlean_activation_pass(&runtime, &activation));
  // A code that is rounded to zero changes the slope of a ReLU outright.
  if (dtype == BITLEAN_KEPT_INT8 && activation.activation == BITLEAN_RELU)
    activation.activation = BITLEAN_GELU;
  activation.grad = other.data();
  require_ok(bitlean_activation_pass(&runtime, &activation));
  const std::vector<int64_t> labels(rows, width - 1);
  const BitleanCrossEntropy loss{other.data(), labels.data(), rows, width, losses.data()};
  require_ok(bitlean_cross_entropy(&runtime, &loss));
  for (const Floats& some : {output, wide, other, losses}) append(results, some);
  return results;
}

Floats attention(const BitleanRuntime& runtime, bool is_rounded) {
  const bool has_buckets = generator() % 3 == 0, has_norms = generator() % 2;
  const int64_t heads = 2, kv_heads = has_buckets ? 2 : 1, size = is_rounded ? 32 : one_of({6, 18}),
                longest = 37;
  const std::vector<int64_t> starts = {0, 1, 1 + longest};
  const int64_t rows = starts.back(), width = (heads + 2 * kv_heads) * size,
                distances = 2 * longest - 1, before = one_of({3, 99});
  std::vector<int32_t> buckets(distances), positions(rows, 1);
  for (int64_t i = 0; i < distances; ++i) buckets[i] = std::clamp<int>(longest + 15 - i, 0, 31);
  Floats gain = normal(size), bias = normal(heads * distances), table = normal(heads * size * 32),
         rope = normal(2 * size, 0.7f);
  Floats qkv = rows_of(rows, width), context = rows_of(rows, heads * size), of_gains(2 * size),
         by_distance(2 * bias.size());
  Floats of_queries(rows * heads * 32), of_keys(of_queries), results;
  const BitleanNorm norm{has_norms ? gain.data() : nullptr, nullptr};
  Kept kept(rows, width, is_rounded ? BITLEAN_BFLOAT16 : BITLEAN_FLOAT32);
  const BitleanAttentionPass job{
      {heads,
       kv_heads,
       size,
       before,
       one_of<int64_t>({0, before}),
       -1,
       6,
       norm,
       norm,
       {longest - 1, 32, bias.data(), has_buckets ? buckets.data() : nullptr, table.data(),
        table.data()},
       0,
       {}},
      is_rounded,
      1e-5,
      {0.1, 7},
      starts.data(),
      2,
      positions.data(),
      rope.data(),
      kept.view,
      qkv.data(),
      context.data(),
      of_gains.data(),
      by_distance.data(),
      of_queries.data(),
      of_keys.data()};
  require_ok(bitlean_attention_forward(&runtime, &job));
  require_ok(bitlean_attention_backward(&runtime, &job));
  for (const Floats& some : {context, qkv, of_gains, by_distance, of_queries, of_keys})
    append(results, some);
  return results;
}

Floats checksum(const BitleanRuntime& runtime) {
  Bytes bytes(one_of({1, 8, 70, 65536, 200003}));
  for (uint8_t& byte : bytes) byte = generator();
  uint64_t result;
  const BitleanChecksum job{bytes.data(), int64_t(bytes.size()), &result};
  require_ok(bitlean_checksum(&runtime, &job));
  Floats quarters;  // which a float holds exactly
  for (int shift : {0, 16, 32, 48}) quarters.push_back(uint16_t(result >> shift));
  return quarters;
}

}  // namespace

void check_training() {
  for (int turn = 0; turn < 8; ++turn) {
    compare("checksums", 0, checksum);
    // Instruction sets round to int8 differently.
    compare("the GEMMs of training", 0.04f, gemms);
    compare("adapters", 1e-5f, adapters);
    compare("the row passes", turn % 2 ? 0.02f : 1e-5f, [&](const BitleanRuntime& runtime) {
      return row_passes(runtime, turn % 2 ? int(BITLEAN_KEPT_INT8) : int(BITLEAN_FLOAT32));
    });
    compare("attention in training", turn % 4 ? 1e-5f : 0.02f,
            [&](const BitleanRuntime& runtime) { return attention(runtime, turn % 4 == 0); });
  }
}
