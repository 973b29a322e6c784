#include <algorithm>
#include <list>

#include "check.h"

namespace {

constexpr int64_t kStateFloats = 96 + 2 * 5 * 32;

// A random model, with a random choice of all that a block can have.
Floats forward(const BitleanRuntime& runtime, int64_t kind, int64_t activation, int64_t longest,
               bool has_cache) {
  const bool has_buckets = !has_cache && generator() % 4 == 0, is_gated = generator() % 2,
             is_long = longest > 99, attends_in_int8 = is_long && kind == BITLEAN_INT8;
  const int64_t kv_heads = is_long ? 1 : one_of({1, 2}),
                heads = kv_heads * (has_buckets ? 1 : one_of({1, 2}));
  const int64_t size = attends_in_int8 ? one_of({32, 96}) : is_long ? 6 : one_of({6, 26, 32});
  const int64_t hidden = is_long && !attends_in_int8 ? 9 : one_of({37, 64});
  const int64_t inner = is_long ? 7 : one_of({7, 64, 131});
  std::list<Floats> vectors;
  std::list<Weight> weights;
  auto vector = [&](int64_t count) { return vectors.emplace_back(normal(count, 0.5f)).data(); };
  auto sometimes = [&](int64_t count) { return generator() % 2 ? vector(count) : nullptr; };
  auto norm = [&](int64_t width) { return BitleanNorm{vector(width), sometimes(width)}; };
  std::vector<BitleanAdapted> adapter(1);
  auto linear = [&](int64_t rows, int64_t columns) {
    Weight& weight = weights.emplace_back(kind, rows, columns, kind == BITLEAN_INT8);
    if (kind == BITLEAN_INT8) {
      weight.quantize(runtime, to_bytes(normal(rows * columns, 0.1f), BITLEAN_FLOAT32),
                      BITLEAN_FLOAT32);
      weight.pack(runtime);
    }
    const int64_t rank = one_of({0, 3, 33}), first = generator() % rows, slot = adapter.size();
    adapter.push_back({{{rank, first, rows - first, vector(columns * 64),
                         vector(rank * ((rows - first + 31) / 32 * 32))}}});
    return BitleanLinear{weight.view, sometimes(rows), slot};
  };
  auto table = [&](int64_t rows) {
    return BitleanRows{vector(rows * hidden), BITLEAN_FLOAT32, rows};
  };

  std::vector<int32_t> buckets(2 * longest - 1);
  for (size_t i = 0; i < buckets.size(); ++i) buckets[i] = std::clamp<int>(longest + 15 - i, 0, 31);
  // Of experts: three each of gates, ups and downs.
  std::list<std::vector<BitleanLinear>> stacks;
  auto stack = [&](int64_t rows, int64_t columns) {
    std::vector<BitleanLinear>& linears = stacks.emplace_back();
    for (int i = 0; i < 3; ++i) linears.push_back(linear(rows, columns));
    return linears.data();
  };
  auto attention = [&](BitleanSublayer& sublayer) {
    const int64_t before = one_of({3, 40, 1000});
    BitleanAttention& spec = sublayer.attention;
    spec = {
        heads,
        kv_heads,
        size,
        before,
        attends_in_int8 ? before : one_of<int64_t>({0, before}),
        one_of({-1, 0}),
        5,
        {},
        {},
        {longest - 1, 32, sometimes(heads * buckets.size()), has_buckets ? buckets.data() : nullptr,
         vector(heads * size * 32), vector(heads * size * 32)},
        one_of({0, 2}),
        {}};
    if (generator() % 2) spec.query_norm = norm(size), spec.key_norm = norm(size);
    if (has_cache && generator() % 2) spec.extras = {1, 0, 0, norm(size), vector(heads), 0.3, 20};
    sublayer.first[0] = linear(((1 + spec.extras.has_gate) * heads + 2 * kv_heads) * size, hidden);
    sublayer.last = linear(hidden, heads * size);
  };
  // Its state takes no more than kStateFloats.
  auto recurrence = [&](BitleanSublayer& sublayer) {
    const bool is_gated = sublayer.kind == BITLEAN_CONVOLUTION;
    const int64_t values = 2 * 18, channels = is_gated ? 131 : 2 * 5 + values;
    sublayer.convolution = {channels,
                            3,
                            is_gated,
                            is_gated ? BITLEAN_IDENTITY : BITLEAN_SILU,
                            vector(3 * channels),
                            sometimes(channels)};
    sublayer.delta_net = {
        {1, 2, 5, 18}, vectors.emplace_back(2, -0.3f).data(), vector(2), norm(18)};
    sublayer.first[0] = linear(is_gated ? 3 * channels : channels + values + 4, hidden);
    sublayer.last = linear(hidden, is_gated ? channels : values);
  };
  auto feed_forward = [&](BitleanSublayer& sublayer) {
    sublayer.first[0] = linear(inner, hidden), sublayer.last = linear(hidden, inner);
    if (is_gated) sublayer.first[1] = {sublayer.first[0].weight, vector(inner), 0};
    sublayer.activation = activation;
    if (sublayer.kind != BITLEAN_EXPERTS) return;
    // The bias decides the choice, so that rounding cannot.
    const float* bias = vectors.emplace_back(Floats{5, -5, 9}).data();
    sublayer.experts = {3,
                        2,
                        one_of({0, 1}),
                        one_of({0, 1}),
                        1.5,
                        one_of({0., 1.}),
                        1.7,
                        {linear(3, hidden), linear(1, hidden)},
                        bias,
                        vector(3),
                        stack(inner, hidden),
                        stack(inner, hidden),
                        stack(hidden, inner),
                        {},
                        norm(hidden),
                        {},
                        {}};
  };
  BitleanSublayer sublayers[4] = {};
  for (int i = 0; i < 4; ++i) {
    BitleanSublayer& sublayer = sublayers[i];
    sublayer.kind = i % 2 ? BITLEAN_MLP : BITLEAN_ATTENTION;
    if (has_cache && i >= 2) {
      sublayer.kind = BITLEAN_EXPERTS;
      if (i % 2 == 0) sublayer.kind = one_of({BITLEAN_CONVOLUTION, BITLEAN_DELTA_NET});
    }
    if (i % 2) {
      feed_forward(sublayer);
    } else {
      sublayer.kind == BITLEAN_ATTENTION ? attention(sublayer) : recurrence(sublayer);
    }
    (generator() % 2 ? sublayer.norms.input : sublayer.norms.sum) = norm(hidden);
    if (generator() % 2) sublayer.norms.output = norm(hidden);
    sublayer.output_scale = one_of({1., 0.5});
  }
  const BitleanBlock blocks[] = {{sublayers, 2, 0.9}, {sublayers + 2, 2, 1}};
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
                           blocks,
                           2,
                           0,
                           nullptr,
                           {}};

  const std::vector<int64_t> starts = {0, 1, 6, 23, 23 + longest};
  std::vector<int32_t> numbers(starts.back()), poolings(one_of({0, 1, 6}));
  for (int32_t& number : numbers) number = generator() % 9;
  for (size_t i = 0; i < poolings.size(); ++i) poolings[i] = i;
  if (poolings.size() == 1) poolings[0] = one_of({BITLEAN_FIRST, BITLEAN_LAST});
  const float* rope = vector((has_cache ? 1023 + longest : 9) * size);
  std::vector<int32_t> positions = numbers;
  std::list<Bytes> rooms;
  std::vector<void*> pages, states;
  std::vector<int64_t> first_pages;
  const int64_t is_rounded = kind == BITLEAN_GROUPS, key_bytes = one_of({1, 2});
  for (int64_t i = 0; has_cache && i < 4; ++i) {
    const int64_t before = one_of({0, 63, 70, 1023}),
                  token = is_rounded ? (key_bytes + 1) * 32 + 8 : 8 * 32;
    for (int64_t k = starts[i]; k < starts[i + 1]; ++k) positions[k] = before + k - starts[i];
    first_pages.push_back(pages.size());
    for (int64_t k = 0; k < before + starts[i + 1] - starts[i]; k += BITLEAN_PAGE_TOKENS)
      pages.push_back(rooms.emplace_back(kv_heads * BITLEAN_PAGE_TOKENS * token).data());
    states.push_back(rooms.emplace_back(4 * kStateFloats).data());
  }
  if (has_cache) poolings.clear();
  int64_t logit_starts[5] = {};
  for (int64_t i = 0, most = one_of({1, 3}); i < 4; ++i) {
    const int64_t count = std::min<int64_t>(generator() % (most + 1), starts[i + 1] - starts[i]);
    logit_starts[i + 1] = logit_starts[i] + count;
  }
  const BitleanCachePlace places[2] = {{0, 0, key_bytes}, {0, 0, key_bytes}};
  const BitleanCache cache{pages.data(), first_pages.data(), 1, states.data(), places, is_rounded};
  const BitleanWeight head = linear(hidden, hidden).weight;
  Floats output(hidden * (poolings.empty() ? starts.back() : 4 * poolings.size()));
  std::vector<const BitleanAdapted*> adapters(starts.back(), adapter.data());
  std::fill(adapters.begin() + starts[1], adapters.begin() + starts[2], nullptr);
  const BitleanBatch batch{numbers.data(),
                           positions.data(),
                           numbers.data(),
                           starts.data(),
                           4,
                           &rope,
                           positions.data(),
                           poolings.data(),
                           int64_t(poolings.size()),
                           0,
                           output.data(),
                           has_cache ? &cache : nullptr,
                           has_cache ? &head : nullptr,
                           logit_starts,
                           has_cache && generator() % 2 ? adapters.data() : nullptr};
  int64_t bytes = 0;
  bitlean_forward(&runtime, &model, &batch, nullptr, &bytes);
  Bytes workspace(bytes);
  require_ok(bitlean_forward(&runtime, &model, &batch, workspace.data(), &bytes));
  return output;
}

// The outputs and the gradients of both, over two sequences.
Floats recurrent_passes(const BitleanRuntime& runtime) {
  const int64_t starts[] = {0, 2, 37}, rows = 37, channels = one_of({5, 131}),
                is_gated = generator() % 2;
  const Floats input = normal(rows * 3 * channels, 1), taps = normal(4 * channels, 0.5f);
  Floats convolved(rows * channels), of_input(rows * channels * (is_gated ? 3 : 1)),
      of_taps(5 * channels);
  const BitleanConvolutionPass convolution{
      {channels, 4, is_gated, is_gated ? BITLEAN_IDENTITY : BITLEAN_SILU, taps.data(), nullptr},
      starts,
      2,
      input.data(),
      convolved.data(),
      of_input.data(),
      of_taps.data(),
      of_taps.data() + 4 * channels};
  require_ok(bitlean_convolution_forward(&runtime, &convolution));
  require_ok(bitlean_convolution_backward(&runtime, &convolution));

  const int64_t keys = one_of({5, 33}), values = one_of({7, 40});
  const Floats qkv = normal(rows * 2 * (keys + values), 1);
  Floats gates, output(rows * 2 * values), errors(output), of_qkv(qkv), of_gates(rows * 4);
  for (int64_t i = 0; i < rows * 4; ++i)
    gates.push_back((i % 4 < 2 ? 1 : -1) * (generator() % 9 / 9.0f));
  const BitleanDeltaPass delta{{1, 2, keys, values}, starts,        2,
                               qkv.data(),           gates.data(),  output.data(),
                               errors.data(),        of_qkv.data(), of_gates.data()};
  require_ok(bitlean_delta_forward(&runtime, &delta));
  require_ok(bitlean_delta_backward(&runtime, &delta));
  for (const Floats* some : {&convolved, &of_input, &of_qkv, &of_gates})
    output.insert(output.end(), some->begin(), some->end());
  return output;
}

}  // namespace

void check_transformer() {
  for (int64_t activation = BITLEAN_GELU; activation <= BITLEAN_SILU; ++activation) {
    compare("a convolution and the delta rule", 1e-4f, recurrent_passes);
    for (int64_t kind : {BITLEAN_INT8, BITLEAN_INT8, BITLEAN_INT8, BITLEAN_NIBBLES, BITLEAN_E4M3}) {
      const int64_t longest = kind == BITLEAN_E4M3 && activation % 2 ? 270 : 33;
      // Instruction sets round int8 inputs differently.
      compare("a transformer", kind == BITLEAN_INT8 ? 0.06f : 1e-4f,
              [&](const BitleanRuntime& runtime) {
                return forward(runtime, kind, activation, longest, false);
              });
    }
    compare("attention in int8", 0.06f, [&](const BitleanRuntime& runtime) {
      return forward(runtime, BITLEAN_INT8, activation, activation % 2 ? 270 : 101, false);
    });
    for (int64_t kind : {BITLEAN_GROUPS, BITLEAN_E4M3}) {
      compare("a transformer with a cache", kind == BITLEAN_GROUPS ? 0.06f : 1e-4f,
              [&](const BitleanRuntime& runtime) {
                return forward(runtime, kind, activation, activation % 2 ? 140 : 33, true);
              });
    }
  }
}
