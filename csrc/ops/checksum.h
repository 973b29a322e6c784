// A checksum of every byte of a tensor, by which training knows whether a weight has changed.
#pragma once

#include "parallel.h"
#include "simd/rows.h"

namespace bitlean::BITLEAN_ISA {

// SplitMix64's output function. It is one to one, so a change of a single word always shows.
inline uint64_t scrambled(uint64_t word) {
  word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
  word = (word ^ word >> 27) * 0x94d049bb133111eb;
  return word ^ word >> 31;
}

// Each word is scrambled with its place, so that moving values shows too. A sum has no order, so
// the result depends neither on the threads nor on the width of the vectors.
inline int32_t checksum(const BitleanRuntime& runtime, const BitleanChecksum& job) {
  constexpr uint64_t kStride = 0x9e3779b97f4a7c15;
  constexpr int64_t kWordsAtOnce = 8192;
  const char* bytes = static_cast<const char*>(job.data);
  const int64_t words = job.bytes / 8;
  uint64_t rest = 0;
  __builtin_memcpy(&rest, bytes + 8 * words, job.bytes % 8);
  *job.result = scrambled(rest + words * kStride);
  const bool ok = for_each_index(runtime, ceil_div(words, kWordsAtOnce), [&](int64_t run, int64_t) {
    const int64_t first = run * kWordsAtOnce, end = least(first + kWordsAtOnce, words);
    uint64_t sum = 0, place = first * kStride;
    for (int64_t i = first; i < end; ++i, place += kStride) {
      uint64_t word;
      __builtin_memcpy(&word, bytes + 8 * i, 8);
      sum += scrambled(word + place);
    }
    __atomic_fetch_add(job.result, sum, __ATOMIC_RELAXED);
  });
  return ok ? BITLEAN_OK : BITLEAN_THREADS_FAILED;
}

}  // namespace bitlean::BITLEAN_ISA
