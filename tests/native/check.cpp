#include "check.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

namespace {

std::vector<int32_t> instruction_sets;
int comparisons = 0, every = 1;
std::minstd_rand sampler;

// Each worker in turn, the last first: it shows up a worker's buffers that are too few.
int32_t in_turn(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*),
                void* context) {
  for (int64_t i = end - 1; i >= begin; --i) body(i, i + 1, context);
  return 0;
}

int32_t at_once(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*),
                void* context) {
  std::vector<std::thread> threads;
  for (int64_t i = begin; i < end; ++i) threads.emplace_back(body, i, i + 1, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

}  // namespace

Floats normal(int64_t count, float deviation) {
  Floats values(count);
  std::normal_distribution<float> distribution(0, deviation);
  for (float& value : values) value = distribution(generator);
  return values;
}

int size_of(int64_t dtype) { return dtype == BITLEAN_FLOAT32 ? 4 : 2; }

Bytes to_bytes(const Floats& values, int64_t dtype) {
  Bytes bytes(values.size() * size_of(dtype));
  for (size_t i = 0; i < values.size(); ++i) {
    uint32_t bits;
    const float value = dtype == BITLEAN_FLOAT16 ? values[i] * 0x1p-112f : values[i];
    memcpy(&bits, &value, 4);
    if (dtype == BITLEAN_BFLOAT16) bits >>= 16;
    if (dtype == BITLEAN_FLOAT16) bits = (bits >> 16 & 0x8000) | (bits >> 13 & 0x7FFF);
    memcpy(&bytes[i * size_of(dtype)], &bits, size_of(dtype));
  }
  return bytes;
}

Floats to_floats(const Bytes& bytes, int64_t dtype) {
  Floats values(bytes.size() / size_of(dtype));
  for (size_t i = 0; i < values.size(); ++i) {
    uint32_t bits = 0;
    memcpy(&bits, &bytes[i * size_of(dtype)], size_of(dtype));
    if (dtype == BITLEAN_BFLOAT16) bits <<= 16;
    if (dtype == BITLEAN_FLOAT16) {
      bits = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13 |
             ((bits & 0x7C00) == 0x7C00 ? 0x7F800000 : 0);
    }
    memcpy(&values[i], &bits, 4);
    if (dtype == BITLEAN_FLOAT16) values[i] *= 0x1p112f;
  }
  return values;
}

void require_ok(int32_t status) {
  if (status == BITLEAN_OK) return;
  printf("a kernel returned status %d\n", status);
  exit(1);
}

void compare(const std::string& name, float tolerance,
             const std::function<Floats(const BitleanRuntime&)>& work) {
  if (sampler() % every) return;
  const int32_t threads = one_of({1, 3});
  const BitleanParallelFor ways[] = {in_turn, at_once, bitlean_pool_parallel_for};
  const BitleanParallelFor parallel_for = ways[comparisons % 3];
  const std::mt19937 start = generator;
  const Floats expected = work({in_turn, threads, BITLEAN_SCALAR});
  float peak = 0;
  for (float value : expected)
    peak = std::isfinite(value) ? std::fmax(peak, std::fabs(value)) : peak;
  Floats of_vnni;
  for (int32_t isa : instruction_sets) {
    generator = start;
    const Floats actual = work({parallel_for, threads, isa});
    if (isa == BITLEAN_AVX512) of_vnni = actual;
    if (isa == BITLEAN_AMX && memcmp(actual.data(), of_vnni.data(), 4 * actual.size())) {
      printf("%s: AMX has other bits than VNNI\n", name.c_str());
      exit(1);
    }
    for (size_t i = 0; i < expected.size(); ++i) {
      const float a = actual.at(i), b = expected[i];
      if (a == b || std::fabs(a - b) <= tolerance * peak || (a != a && b != b)) continue;
      printf("%s: set %d has %.9g at %zu, and the scalar kernel %.9g\n", name.c_str(), isa, a, i,
             b);
      exit(1);
    }
  }
  ++comparisons;
}

// Checks the instruction sets that are named, or else all that this processor has. With EVERY=n in
// the environment, on about one case in n.
int main(int count, char** arguments) {
  if (const char* given = getenv("EVERY")) every = std::max(atoi(given), 1);
  const char* const names[] = {"scalar",     "avx2", "avxvnni",   "avx512bw", "avx512",
                               "avx512bf16", "amx",  "neon-base", "neon-dot", "neon"};
  const std::vector<std::string> wanted(arguments + 1, arguments + count);
  for (int32_t isa = BITLEAN_AVX2; isa <= BITLEAN_NEON; ++isa) {
    if (count > 1 && !std::count(wanted.begin(), wanted.end(), names[isa])) continue;
    if (!bitlean_supports_isa(isa) || !bitlean_request_isa(isa)) continue;
    instruction_sets.push_back(isa);
    const BitleanRuntime runtime{at_once, 2, isa};
    require_ok(bitlean_run_at_peak(&runtime, 1));
    if (!bitlean_check_isa(isa)) return printf("%s fails its self-check\n", names[isa]), 1;
  }
  if (instruction_sets.size() < wanted.size()) {
    printf("found only %zu of those instruction sets\n", instruction_sets.size());
    return 1;
  }
  check_optimizers();
  check_products();
  check_transformer();
  check_training();
  printf("%d cases agree on %zu instruction sets\n", comparisons, instruction_sets.size());
}
