// The check at first use, for kernels that have run only under emulation.
#include <math.h>

#include <vector>

#include "api.h"

namespace {

// Enough for whole and partial tiles of every microkernel, in a few milliseconds.
constexpr int kRows = 41, kColumns = 160, kOutputs = 64;

// Of a weight that is quantized and multiplied on `isa`. Empty if a kernel fails.
std::vector<float> product(int32_t isa, int64_t kind, int64_t run_norm, int64_t rows) {
  const BitleanRuntime runtime{nullptr, 1, isa};
  std::vector<float> floats((kOutputs + kRows) * kColumns), scales(kOutputs),
      output(rows * kOutputs);
  for (uint32_t i = 0; i < floats.size(); ++i) floats[i] = int32_t(i * i * 0x9E3779B1u) * 0x1p-31f;
  std::vector<uint8_t> codes(kOutputs * kColumns), panels(codes.size());
  BitleanWeight weight{};
  weight.kind = BITLEAN_INT8, weight.rows = weight.stored_rows = kOutputs;
  weight.columns = kColumns, weight.rotation = 32, weight.has_signs = 1, weight.run_norm = run_norm;
  weight.codes = codes.data(), weight.scales = scales.data();
  const BitleanRows source{floats.data(), BITLEAN_FLOAT32, kOutputs},
      input{floats.data() + kOutputs * kColumns, BITLEAN_FLOAT32, rows};
  if (bitlean_quantize(&runtime, &source, &weight, nullptr)) return {};
  if (kind == BITLEAN_INT8_PANELS) {
    const int width = bitlean_panel_width(&runtime);
    for (int i = 0; i < kOutputs * kColumns; ++i) {
      const int row = i / kColumns, k = i % kColumns;
      panels[(row / width * kColumns + k / 4 * 4) * width + row % width * 4 + k % 4] =
          codes[i] ^ 128;
    }
    weight.kind = kind, weight.codes = panels.data();
  }
  if (bitlean_linear(&runtime, &weight, &input, nullptr, BITLEAN_IDENTITY, output.data()))
    return {};
  return output;
}

}  // namespace

int32_t bitlean_check_isa(int32_t isa) {
  const int64_t cases[][3] = {{BITLEAN_INT8_PANELS, 181, kRows},
                              {BITLEAN_INT8, 181, 11},
                              {BITLEAN_INT8, 0, 7},
                              {BITLEAN_INT8, 0, 1}};
  for (const auto& [kind, run_norm, rows] : cases) {
    // Sets whose sums have 16 bits round the inputs of panels another way.
    if (kind == BITLEAN_INT8_PANELS && (isa == BITLEAN_AVX2 || isa == BITLEAN_AVX512BW)) continue;
    const std::vector<float> actual = product(isa, kind, run_norm, rows),
                             expected = product(BITLEAN_SCALAR, kind, run_norm, rows);
    if (actual.empty() || expected.empty()) return false;
    for (size_t i = 0; i < actual.size(); ++i) {
      if (!(fabsf(actual[i] - expected[i]) < 1e-4f)) return false;  // one code moves it by more
    }
  }
  return true;
}
