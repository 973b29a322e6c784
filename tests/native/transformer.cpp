#include <algorithm>
#include <list>

#include "check.h"

namespace {

// A random model, with a random choice of all that a block can have.
Floats forward(const BitleanRuntime& runtime, int64_t kind, int64_t activation, int64_t longest,
               bool has_cache) {
  const bool has_buckets = !has_cache && generator() % 4 == 0, is_gated = generator() % 2,
             is_long = longest > 99;
  const int64_t kv_heads = is_long ? 1 : one_of({1, 2}),
                heads = kv_heads * (has_buckets ? 1 : one_of({1, 2}));
  const int64_t size = is_long ? 6 : one_of({6, 26, 32}), hidden = is_long ? 9 : one_of({37, 64});
  const int64_t inner = is_long ? 7 : one_of({7, 64, 131});
  std::list<Floats> vectors;
  std::list<Weight> weights;
  auto vector = [&](int64_t count) { return vectors.emplace_back(normal(count, 0.5f)).data(); };
  auto sometimes = [&](int64_t count) { return generator() % 2 ? vector(count) : nullptr; };
  auto norm = [&](int64_t width) { return BitleanNorm{vector(width), sometimes(width)}; };
  auto linear = [&](int64_t rows, int64_t columns) {
    Weight& weight = weights.emplace_back(kind, rows, columns, kind == BITLEAN_INT8);
    if (kind == BITLEAN_INT8) {
      weight.quantize(runtime, to_bytes(normal(rows * columns, 0.1f), BITLEAN_FLOAT32),
                      BITLEAN_FLOAT32);
      weight.pack(runtime);
    }
    return BitleanLinear{weight.view, sometimes(rows)};
  };
  auto table = [&](int64_t rows) {
    return BitleanRows{vector(rows * hidden), BITLEAN_FLOAT32, rows};
  };

  std::vector<int32_t> buckets(2 * longest - 1);
  for (size_t i = 0; i < buckets.size(); ++i) buckets[i] = std::clamp<int>(longest + 15 - i, 0, 31);
  std::vector<BitleanBlock> blocks(2);
  for (BitleanBlock& block : blocks) {
    const int64_t before = one_of({3, 40, 1000});
    block.attention = {
        heads,
        kv_heads,
        size,
        before,
        one_of<int64_t>({0, before}),
        one_of({-1, 0}),
        5,
        {},
        {},
        {longest - 1, 32, sometimes(heads * buckets.size()), has_buckets ? buckets.data() : nullptr,
         vector(heads * size * 32), vector(heads * size * 32)}};
    if (generator() % 2)
      block.attention.query_norm = norm(size), block.attention.key_norm = norm(size);
    block.qkv[0] = linear((heads + 2 * kv_heads) * size, hidden),
    block.out = linear(hidden, heads * size);
    block.up = linear(inner, hidden), block.down = linear(hidden, inner);
    if (is_gated) block.gate = {block.up.weight, vector(inner)};
    block.activation = activation;
    for (BitleanNorms* norms : {&block.attention_norms, &block.mlp_norms}) {
      (generator() % 2 ? norms->input : norms->sum) = norm(hidden);
      if (generator() % 2) norms->output = norm(hidden);
    }
  }
  const BitleanModel model{hidden,
                           one_of({0, 1}),
                           1e-5,
                           1.5,
                           table(9),
                           table(has_cache ? 0 : one_of({0, 9})),
                           table(9),
                           {},
                           norm(hidden),
                           norm(hidden),
                           blocks.data(),
                           2,
                           0,
                           nullptr};

  const std::vector<int64_t> starts = {0, 1, 6, 23, 23 + longest};
  std::vector<int32_t> numbers(starts.back()), poolings(one_of({0, 1, 6}));
  for (int32_t& number : numbers) number = generator() % 9;
  for (size_t i = 0; i < poolings.size(); ++i) poolings[i] = i;
  if (poolings.size() == 1) poolings[0] = one_of({BITLEAN_FIRST, BITLEAN_LAST});
  const float* rope = vector((has_cache ? 70 + longest : 9) * size);
  std::vector<int32_t> positions = numbers;
  std::list<Bytes> rooms;
  std::vector<void*> pages;
  std::vector<int64_t> first_pages;
  const int64_t is_rounded = kind == BITLEAN_GROUPS;
  for (int64_t i = 0; has_cache && i < 4; ++i) {
    const int64_t before = one_of({0, 63, 70}),
                  token = is_rounded ? 2 * size + 32 + 4 : 4 * (size + 32 + 1);
    for (int64_t k = starts[i]; k < starts[i + 1]; ++k) positions[k] = before + k - starts[i];
    first_pages.push_back(pages.size());
    for (int64_t k = 0; k < before + starts[i + 1] - starts[i]; k += BITLEAN_PAGE_TOKENS)
      pages.push_back(rooms.emplace_back(2 * kv_heads * BITLEAN_PAGE_TOKENS * token).data());
  }
  if (has_cache) poolings.assign(generator() % 2, BITLEAN_LAST);
  const BitleanCache cache{pages.data(), first_pages.data(), is_rounded};
  const BitleanWeight head = linear(hidden, hidden).weight;
  Floats output(hidden * (poolings.empty() ? starts.back() : 4 * poolings.size()));
  const BitleanBatch batch{numbers.data(),
                           positions.data(),
                           numbers.data(),
                           starts.data(),
                           4,
                           &rope,
                           poolings.data(),
                           int64_t(poolings.size()),
                           0,
                           output.data(),
                           has_cache ? &cache : nullptr,
                           has_cache ? &head : nullptr};
  int64_t bytes = 0;
  bitlean_forward(&runtime, &model, &batch, nullptr, &bytes);
  Bytes workspace(bytes);
  require_ok(bitlean_forward(&runtime, &model, &batch, workspace.data(), &bytes));
  return output;
}

}  // namespace

void check_transformer() {
  for (int64_t activation = BITLEAN_GELU; activation <= BITLEAN_SILU; ++activation) {
    for (int64_t kind : {BITLEAN_INT8, BITLEAN_INT8, BITLEAN_INT8, BITLEAN_NIBBLES, BITLEAN_E4M3}) {
      const int64_t longest = kind == BITLEAN_E4M3 && activation % 2 ? 270 : 33;
      // Instruction sets round int8 inputs differently.
      compare("a transformer", kind == BITLEAN_INT8 ? 0.06f : 1e-4f,
              [&](const BitleanRuntime& runtime) {
                return forward(runtime, kind, activation, longest, false);
              });
    }
    for (int64_t kind : {BITLEAN_GROUPS, BITLEAN_E4M3}) {
      compare("a transformer with a cache", kind == BITLEAN_GROUPS ? 0.06f : 1e-4f,
              [&](const BitleanRuntime& runtime) {
                return forward(runtime, kind, activation, activation % 2 ? 140 : 33, true);
              });
    }
  }
}
