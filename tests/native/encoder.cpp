#include <list>

#include "check.h"

namespace {

Floats encoded(const BitleanRuntime& runtime, int64_t kind, int64_t activation) {
  const int64_t heads = one_of({1, 3}), head_size = one_of({5, 26, 32}), hidden = heads * head_size;
  const int64_t inner = one_of({7, 131});
  std::list<Floats> vectors;
  std::list<Weight> weights;
  auto vector = [&](int64_t count) { return vectors.emplace_back(normal(count, 0.5f)).data(); };
  auto norm = [&] { return BitleanNorm{vector(hidden), vector(hidden)}; };
  auto linear = [&](int64_t rows, int64_t columns) {
    Weight& weight = weights.emplace_back(kind, rows, columns, kind == BITLEAN_INT8);
    if (kind == BITLEAN_INT8) {
      weight.quantize(runtime, to_bytes(normal(rows * columns, 0.1f), BITLEAN_FLOAT32),
                      BITLEAN_FLOAT32);
      weight.pack(runtime);
    }
    return BitleanLinear{weight.view, vector(rows)};
  };
  auto table = [&] { return BitleanRows{vector(9 * hidden), BITLEAN_FLOAT32, 9}; };
  std::vector<BitleanEncoderLayer> layers;
  while (layers.size() < 2) {
    layers.push_back({linear(3 * hidden, hidden), linear(hidden, hidden), linear(inner, hidden),
                      linear(hidden, inner), norm(), norm()});
  }
  const BitleanEncoder encoder{hidden,  heads,  head_size,     activation, 1e-5, table(), table(),
                               table(), norm(), layers.data(), 2,          0,    nullptr};

  const std::vector<int64_t> starts = {0, 1, 6, 23, 56};
  std::vector<int32_t> numbers(starts.back()), poolings(one_of({0, 1, 6}));
  for (int32_t& number : numbers) number = generator() % 9;
  for (size_t i = 0; i < poolings.size(); ++i) poolings[i] = i;
  Floats output(hidden * (poolings.empty() ? starts.back() : 4 * poolings.size()));
  const BitleanBatch batch{numbers.data(),
                           numbers.data(),
                           numbers.data(),
                           starts.data(),
                           4,
                           poolings.data(),
                           int64_t(poolings.size()),
                           0,
                           output.data()};
  int64_t bytes = 0;
  bitlean_encode(&runtime, &encoder, &batch, nullptr, &bytes);
  Bytes workspace(bytes);
  require_ok(bitlean_encode(&runtime, &encoder, &batch, workspace.data(), &bytes));
  return output;
}

}  // namespace

void check_encoder() {
  for (int64_t activation = BITLEAN_GELU; activation <= BITLEAN_SILU; ++activation) {
    for (int64_t kind : {BITLEAN_INT8, BITLEAN_INT8, BITLEAN_NIBBLES, BITLEAN_E4M3}) {
      // With int8 inputs, a last bit can move a code by one.
      compare("the encoder", kind == BITLEAN_INT8 ? 0.02f : 1e-4f,
              [&](const BitleanRuntime& runtime) { return encoded(runtime, kind, activation); });
    }
  }
}
