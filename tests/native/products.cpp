#include <algorithm>

#include "check.h"

Weight::Weight(int64_t kind, int64_t rows, int64_t columns, bool int8_inputs) {
  const int64_t padded = (columns + 31) / 32 * 32, blocks = (rows * columns + 63) / 64;
  const bool is_nibbles = kind == BITLEAN_NIBBLES, is_nested = is_nibbles && generator() % 2;
  const int64_t rotation = kind == BITLEAN_INT8 ? std::min<int64_t>(padded & -padded, 128) : 1;
  codes = Bytes(is_nibbles ? blocks * 32 : rows * padded);
  // Without this bit, no fp8 code is NaN or infinite.
  for (uint8_t& code : codes) code = generator() & (is_nibbles ? 0xFF : 0xBF);
  scales = normal(!is_nibbles ? rows : is_nested ? (blocks + 255) / 256 : blocks, 0.1f);
  scale_codes = Bytes(is_nested * blocks);
  for (uint8_t& code : scale_codes) code = generator();
  table = normal(16), scale_table = normal(256), scale_offset = {0};
  if (columns > 64) outlier_columns = {1, int32_t(columns - 1)};
  outlier_values = normal(rows * outlier_columns.size(), 0.1f);
  view = {kind,
          0,
          rows,
          rows,
          columns,
          rotation,
          kind == BITLEAN_INT8 && generator() % 2,
          int8_inputs ? 181 : 0,
          6,
          int64_t(outlier_columns.size()),
          codes.data(),
          scales.data(),
          outlier_columns.data(),
          outlier_values.data(),
          table.data(),
          is_nested ? scale_codes.data() : nullptr,
          scale_table.data(),
          scale_offset.data(),
          {}};
  if (kind == BITLEAN_GROUPS) fill_groups();
}

// In any layout that fits its columns.
void Weight::fill_groups() {
  const BitleanGroups plain[] = {{4, 0, 1, 0, 0, 0},
                                 {4, -8, 0, 0, 0, 0},
                                 {5, 0, 0, 1, 0, 0},
                                 {8, -128, 0, 0, 0, 0},
                                 {4, 0, 0, 0, 0, 1}};
  const BitleanGroups nested[] = {{4, 0, 1, 0, 1, 0},
                                  {5, 0, 0, 1, 2, 0},
                                  {2, 0, 0, 1, 4, 0},
                                  {3, -4, 0, 0, 2, 0},
                                  {6, -32, 0, 0, 2, 0}};
  const BitleanGroups layout = view.groups =
      view.columns % 256 ? plain[generator() % 5] : nested[generator() % 5];
  const int64_t groups = (view.rows + 15) / 16 * 16 * ((view.columns + 31) / 32);
  codes = Bytes(groups * layout.bits * 4), scale_codes = Bytes(groups * layout.scale_codes);
  for (uint8_t& code : codes) code = generator();
  for (uint8_t& code : scale_codes) code = generator() % 4;
  const int64_t count = groups / (layout.scale_codes ? 8 : 1) * (1 + layout.has_minimum);
  const Bytes halves = to_bytes(
      normal(count, 0.1f / (layout.is_nonlinear ? 128 : 1 << layout.bits)), BITLEAN_FLOAT16);
  scales = Floats(count / 2);
  std::copy(halves.begin(), halves.end(), reinterpret_cast<uint8_t*>(scales.data()));
  view.codes = codes.data(), view.scales = scales.data(), view.scale_codes = scale_codes.data();
  view.outlier_count = 0;
}

void Weight::quantize(const BitleanRuntime& runtime, Bytes source, int64_t dtype,
                      const float* importance) {
  const BitleanRows rows{source.data(), dtype, view.rows};
  require_ok(bitlean_quantize(&runtime, &rows, &view, importance));
}

void Weight::pack(const BitleanRuntime& runtime) {
  const int64_t width = bitlean_panel_width(&runtime), padded = codes.size() / view.rows;
  Bytes panels((view.rows + width - 1) / width * width * padded);
  for (int64_t row = 0; row < view.rows; ++row) {
    for (int64_t k = 0; k < padded; ++k) {
      panels[row / width * width * padded + k / 4 * 4 * width + row % width * 4 + k % 4] =
          codes[row * padded + k] ^ 128;
    }
  }
  codes = std::move(panels);
  view.kind = BITLEAN_INT8_PANELS, view.codes = codes.data();
}

namespace {

struct Sizes {
  int64_t rows, inputs, outputs;
};

Floats codes_of(const BitleanRuntime& runtime, Sizes sizes, int64_t dtype) {
  Weight weight(BITLEAN_INT8, sizes.outputs, sizes.inputs, generator() % 2);
  weight.quantize(runtime, to_bytes(normal(sizes.outputs * sizes.inputs), dtype), dtype);
  Floats results = weight.scales;
  results.insert(results.end(), weight.codes.begin(), weight.codes.end());
  results.insert(results.end(), weight.outlier_values.begin(), weight.outlier_values.end());
  return results;
}

Floats group_codes_of(const BitleanRuntime& runtime, Sizes sizes, int64_t dtype) {
  const BitleanGroups layouts[] = {
      {4, 0, 1, 0, 0, 0}, {4, -8, 0, 0, 0, 0}, {8, -128, 0, 0, 0, 0}, {6, -32, 0, 0, 2, 0}};
  const BitleanGroups layout = layouts[generator() % 4];
  if (layout.scale_codes) sizes.inputs = (sizes.inputs + 255) / 256 * 256;
  Weight weight(BITLEAN_GROUPS, sizes.outputs, sizes.inputs, false);
  const int64_t groups = (sizes.outputs + 15) / 16 * 16 * ((sizes.inputs + 31) / 32);
  Bytes codes(groups * 4 * layout.bits), scales(groups * 2 / (layout.scale_codes ? 8 : 1)),
      shares(groups * layout.scale_codes);
  weight.view.groups = layout, weight.view.codes = codes.data();
  weight.view.scales = reinterpret_cast<float*>(scales.data());
  weight.view.scale_codes = shares.data();
  Floats importance = normal((sizes.inputs + 31) / 32 * 32);
  for (float& factor : importance) factor = factor * factor + 1e-3f;
  weight.quantize(runtime, to_bytes(normal(sizes.outputs * sizes.inputs), dtype), dtype,
                  generator() % 2 ? importance.data() : nullptr);
  Floats found, decoded(sizes.outputs * sizes.inputs);
  for (const Bytes& part : {codes, scales, shares})
    found.insert(found.end(), part.begin(), part.end());
  require_ok(bitlean_dequantize(&runtime, &weight.view, decoded.data()));
  found.insert(found.end(), decoded.begin(), decoded.end());
  return found;
}

Floats products_of(const BitleanRuntime& runtime, Sizes sizes, int64_t dtype, int64_t kind,
                   bool int8_inputs) {
  const int64_t rows = sizes.rows, inputs = sizes.inputs, outputs = sizes.outputs;
  // Equal values give the greatest sums, which would show an overflow.
  const bool is_constant = generator() % 4 == 0;
  auto draw = [&](int64_t count) {
    return to_bytes(is_constant ? Floats(count, 1) : normal(count), dtype);
  };
  Bytes input = draw(rows * inputs), grad = draw(rows * outputs), floats = draw(outputs * inputs);
  const Bytes bias = draw(outputs);
  Weight weight(kind, outputs, inputs, int8_inputs), kept(BITLEAN_INT8, rows, inputs, false);
  if (kind == BITLEAN_INT8) weight.quantize(runtime, floats, dtype);
  if (kind == BITLEAN_GROUPS) {  // whole numbers that no instruction set rounds
    Floats values(rows * inputs);
    for (int64_t i = 0; i < rows * inputs; ++i) {
      const int64_t column = i % inputs % 32;
      values[i] = column > 3 ? int(generator() % 17) - 8 : column % 2 ? 0 : 127;
    }
    input = to_bytes(values, dtype);
  }
  kept.view.outlier_count = 0;
  kept.quantize(runtime, input, dtype);
  BitleanWeight plain{};
  plain.kind = BITLEAN_FLOAT_ROWS + dtype, plain.rows = plain.stored_rows = outputs;
  plain.columns = inputs, plain.rotation = 1, plain.codes = floats.data();

  const BitleanRows input_rows{input.data(), dtype, rows}, grad_rows{grad.data(), dtype, rows};
  Floats results;
  auto collect = [&](int64_t count, const std::function<int32_t(void*)>& product) {
    Bytes output(count * size_of(dtype));
    require_ok(product(output.data()));
    const Floats values = to_floats(output, dtype);
    results.insert(results.end(), values.begin(), values.end());
  };
  collect(rows * outputs, [&](void* to) {
    return bitlean_linear(&runtime, &weight.view, &input_rows, bias.data(), BITLEAN_IDENTITY, to);
  });
  collect(rows * outputs, [&](void* to) {
    return bitlean_rounded_linear(&runtime, &weight.view, &input_rows, bias.data(), to);
  });
  for (auto backward : {bitlean_linear_backward, bitlean_rounded_backward}) {
    collect(rows * inputs,
            [&](void* to) { return backward(&runtime, &weight.view, &grad_rows, to); });
  }
  collect(rows * inputs,
          [&](void* to) { return bitlean_rounded_backward(&runtime, &plain, &grad_rows, to); });
  collect(outputs * inputs, [&](void* to) {
    const BitleanRows output{to, dtype, outputs};
    return bitlean_weight_gradient(&runtime, &kept.view, &grad_rows, &output);
  });
  return results;
}

Floats row_scaled(const BitleanRuntime& runtime, Sizes sizes) {
  Weight weight(BITLEAN_INT8, sizes.outputs, sizes.inputs, true);
  weight.view.has_signs = 1;
  weight.quantize(runtime, to_bytes(normal(sizes.outputs * sizes.inputs), BITLEAN_FLOAT32),
                  BITLEAN_FLOAT32);
  weight.pack(runtime);
  Floats input = normal(sizes.rows * sizes.inputs), bias = normal(sizes.outputs),
         output(sizes.rows * sizes.outputs);
  const BitleanRows rows{input.data(), BITLEAN_FLOAT32, sizes.rows};
  require_ok(bitlean_linear(&runtime, &weight.view, &rows, bias.data(),
                            one_of({BITLEAN_IDENTITY, BITLEAN_GELU}), output.data()));
  return output;
}

}  // namespace

void check_products() {
  // Each side of every tile's height, and depths of half a step of AMX.
  for (Sizes sizes : {Sizes{6, 64, 64},
                      {7, 32, 64},
                      {16, 97, 128},
                      {17, 160, 64},
                      {49, 64, 64},
                      {97, 96, 64},
                      {390, 32, 64}}) {
    compare("a scale per row", 0.04f,
            [&](const BitleanRuntime& runtime) { return row_scaled(runtime, sizes); });
  }
  std::vector<Sizes> all = {{1540, 3, 2}, {2, 3, 1540}, {5, 2100, 9}};
  while (all.size() < 40) {
    all.push_back({one_of({1, 2, 4, 7, 13, 33}), one_of({1, 31, 32, 64, 97, 128, 160, 256, 258}),
                   one_of({1, 5, 17, 64, 131})});
  }
  for (const Sizes& sizes : all) {
    const std::string name = std::to_string(sizes.rows) + " rows of " +
                             std::to_string(sizes.inputs) + " to " + std::to_string(sizes.outputs);
    const int64_t dtype = generator() % 3;
    compare("codes of " + name, 0,
            [&](const BitleanRuntime& runtime) { return codes_of(runtime, sizes, dtype); });
    const float tolerance = dtype == BITLEAN_FLOAT32   ? 1e-5f
                            : dtype == BITLEAN_FLOAT16 ? 1e-3f
                                                       : 8e-3f;
    compare("codes in groups of " + name, 0,
            [&](const BitleanRuntime& runtime) { return group_codes_of(runtime, sizes, dtype); });
    compare(name + " in groups", tolerance, [&](const BitleanRuntime& runtime) {
      return products_of(runtime, sizes, dtype, BITLEAN_GROUPS, false);
    });
    // The last turn is int8 again, with int8 inputs.
    for (int64_t turn = BITLEAN_INT8; turn <= BITLEAN_E5M2 + 1; ++turn) {
      compare(name + ", turn " + std::to_string(turn), tolerance,
              [&](const BitleanRuntime& runtime) {
                return products_of(runtime, sizes, dtype, turn % 4, turn == 4);
              });
    }
  }
}
