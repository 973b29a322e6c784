// Checks each instruction set against the scalar kernels, through the C ABI and without Python, so
// that it runs under an emulator or a sanitizer. Every buffer has its exact size.
#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "training_api.h"

using Bytes = std::vector<uint8_t>;
using Floats = std::vector<float>;

inline std::mt19937 generator;

template <class T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[generator() % choices.size()];
}

Floats normal(int64_t count, float deviation = 1);
int size_of(int64_t dtype);
// Truncates. For float16, values must lie within its range.
Bytes to_bytes(const Floats& values, int64_t dtype);
Floats to_floats(const Bytes& bytes, int64_t dtype);

// Runs `work` on every instruction set. Each result may differ from the scalar one by `tolerance`
// of its greatest magnitude; NaN must meet NaN.
void compare(const std::string& name, float tolerance,
             const std::function<Floats(const BitleanRuntime&)>& work);
void require_ok(int32_t status);

// A quantized matrix of any kind, with random codes or those of given floats.
struct Weight {
  Weight(int64_t kind, int64_t rows, int64_t columns, bool int8_inputs);
  Weight(const Weight&) = delete;
  void quantize(const BitleanRuntime& runtime, Bytes source, int64_t dtype,
                const float* importance = nullptr);
  // As BITLEAN_INT8_PANELS, for the instruction set.
  void pack(const BitleanRuntime& runtime);

  Bytes codes, scale_codes;
  Floats scales, outlier_values, table, scale_table, scale_offset;
  std::vector<int32_t> outlier_columns;
  BitleanWeight view{};

 private:
  void fill_groups();
};

void check_optimizers();
void check_products();
void check_transformer();
void check_training();
