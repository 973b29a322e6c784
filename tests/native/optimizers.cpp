#include <cmath>

#include "check.h"

namespace {

struct Rule {
  const char* name;
  std::vector<int> code_sizes;
  bool starts_linear;  // then its first grids are bytes
};

const Rule kRules[] = {
    {"descent", {}, false},
    {"momentum", {1}, false},
    {"nesterov", {1}, false},
    {"lion", {1}, false},
    {"adagrad", {1}, false},
    {"rmsprop", {1}, false},
    {"rmsprop_momentum", {1, 1}, false},
    {"rmsprop_centered", {1, 2}, false},
    {"rmsprop_centered_momentum", {1, 2, 1}, false},
    {"adam", {1, 1}, true},
    {"amsgrad", {1, 2, 1}, true},
    {"ademamix", {1, 1, 2}, true},
};

Floats awkward_gradient(int64_t count, int64_t dtype, int step) {
  Floats values = normal(count);
  for (float& value : values) {
    value = std::ldexp(value, -int(generator() % (1 + 30 * step)));
    if (generator() % 5 == 0) value = 0;
    if (step == 2 && dtype != BITLEAN_FLOAT16 && generator() % 200 == 0)
      value = one_of({NAN, INFINITY, -1e30f, 3e38f});
  }
  return values;
}

Floats run(const BitleanRuntime& runtime, const Rule& rule, int64_t storage, int64_t dtype,
           bool has_options) {
  const int64_t rows = storage == BITLEAN_BLOCKWISE ? one_of({1, 3}) : 1;
  const int64_t length = one_of({1, 31, 64, 255, 288, 300, 513}), count = rows * length;
  const int64_t gap = has_options ? one_of({1, 2}) : 1, geometry[] = {1, count, gap, 1};
  const int64_t blocks = storage == BITLEAN_TENSORWISE ? 1 : rows * ((length + 255) / 256);
  Bytes param = to_bytes(normal((count - 1) * gap + 1), dtype);
  BitleanUpdate update{bitlean_find_rule(rule.name),
                       1,
                       0,
                       1,
                       0,
                       0,
                       0.99f,
                       0.01f,
                       {0.9f, 0.1f, 0.9f, 0.1f, 1e-8f, 0.99f, 0.01f, 2}};
  if (has_options) update.stochastic_rounding = 0, update.l2 = update.direction_decay = 0.1f;
  BitleanJob job{&update, nullptr, nullptr, param.data(), gap > 1 ? geometry : nullptr,
                 dtype,   storage, 5,       rows,         length,
                 {}};
  std::vector<Bytes> values, grids;
  for (size_t s = 0; s < rule.code_sizes.size(); ++s) {
    values.emplace_back(count * (storage == BITLEAN_FLOAT ? 4 : rule.code_sizes[s]));
    grids.emplace_back(blocks * (s == 0 && rule.starts_linear ? 1 : 2));
    job.slots[s] = {values[storage == BITLEAN_NIBBLE_PAIRS ? 0 : s].data(), grids[s].data()};
  }

  Floats results;
  for (int step = 0; step < 4; ++step) {
    const Bytes grad = to_bytes(awkward_gradient(count, dtype, step), dtype);
    job.grad = grad.data(), job.gate = has_options ? job.grad : nullptr;
    update.noise_phase += 0x9E376A09;
    BitleanSquaredNorms norms;
    require_ok(bitlean_optimizer_measure(&runtime, &job, 1, &norms));
    require_ok(bitlean_optimizer_step(&runtime, &job, 1));
    results.insert(results.end(),
                   {float(std::sqrt(norms.param)), float(std::sqrt(norms.direction))});
  }
  auto append = [&](const auto& more) { results.insert(results.end(), more.begin(), more.end()); };
  append(to_floats(param, dtype));
  for (size_t s = 0; s < values.size(); ++s) {
    storage == BITLEAN_FLOAT ? append(to_floats(values[s], BITLEAN_FLOAT32)) : append(values[s]);
    append(grids[s]);
  }
  return results;
}

}  // namespace

void check_optimizers() {
  for (const Rule& rule : kRules) {
    const int64_t last =
        rule.name == std::string("adam") ? BITLEAN_NIBBLE_PAIRS : BITLEAN_TENSORWISE;
    for (int64_t storage = 0; storage <= (rule.code_sizes.empty() ? 0 : last); ++storage) {
      for (int turn = 0; turn < 12; ++turn) {
        compare(rule.name, 0, [&](const BitleanRuntime& runtime) {
          return run(runtime, rule, storage, turn % 3, turn % 2);
        });
      }
    }
  }
}
