// Matrices are read, rotated, quantized and written in blocks: up to 128 floats of one row.
#pragma once

#include <stdlib.h>

#include "optimizer/rounding.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kBlock = 128;
constexpr int kGroupVectors = kGroup / kLanes;

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t round_up(int64_t count, int64_t size) { return ceil_div(count, size) * size; }

constexpr int64_t padded_columns(const BitleanWeight& weight) {
  return round_up(weight.columns, kGroup);
}

// Of an item that need not exist. A pass that reads a row and then computes leaves memory idle,
// unless it asks for a later row as it goes.
template <class Item>
BITLEAN_INLINE void prefetch(const Item* items, int64_t index) {
  __builtin_prefetch((const void*)(uintptr_t(items) + index * sizeof(Item)), 0, 2);
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<count>()), for a count from 1 to kMost.
template <int kMost, class Body>
BITLEAN_INLINE void with_constant(int64_t count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(Constant<kMost>());
}

// Element i of the result is element i ^ kDistance of the run of vectors; this is vector `index`.
template <int kDistance>
BITLEAN_INLINE Floats partners(const Floats* vectors, int index) {
  if constexpr (kDistance < kLanes) {
    return exchange<kDistance>(vectors[index]);
  } else {
    return vectors[index ^ kDistance / kLanes];
  }
}

BITLEAN_INLINE float first_lane(Floats x) {
  float lanes[kLanes];
  store(lanes, x);
  return lanes[0];
}

// Combines all lanes, and gives the result in each.
template <int kDistance = kLanes / 2, class Combine>
BITLEAN_INLINE Floats across_lanes(Floats x, const Combine& combine) {
  if constexpr (kDistance == 0) {
    return x;
  } else {
    return across_lanes<kDistance / 2>(combine(x, exchange<kDistance>(x)), combine);
  }
}
BITLEAN_INLINE Floats sum_of_lanes(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) { return a + b; });
}
BITLEAN_INLINE Floats max_of_lanes(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) { return max(a, b); });
}

// Each lane's own number.
BITLEAN_INLINE Ints lane_numbers() {
  static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

// Lane i gets across_lanes of vectors[i], to the bit, in a third of the steps. It uses them up.
template <int kDistance = kLanes / 2, class Combine>
BITLEAN_INLINE Floats across_each(Floats (&vectors)[kLanes], const Combine& combine) {
  if constexpr (kDistance == 0) {
    return vectors[0];
  } else {
    const Mask is_first = (lane_numbers() & splat(uint32_t(kDistance))) == splat(0u);
    BITLEAN_UNROLL for (int i = 0; i < kDistance; ++i) {
      const Floats a = vectors[i], b = vectors[i + kDistance];
      vectors[i] = combine(select(is_first, a, b), exchange<kDistance>(select(is_first, b, a)));
    }
    return across_each<kDistance / 2>(vectors, combine);
  }
}

template <class Body>
BITLEAN_INLINE void with_type(int64_t dtype, const Body& body) {
  if (dtype == BITLEAN_FLOAT32) return body(float());
  if (dtype == BITLEAN_BFLOAT16) return body(BFloat16());
  body(Float16());
}

// Reads `count` elements from `first` on, and adds zeros up to the next multiple of kGroup.
inline void read_floats(const void* data, int64_t dtype, int64_t first, int64_t count, float* to) {
  with_type(dtype, [=](auto type) BITLEAN_INLINE_LAMBDA {
    const auto* from = static_cast<const decltype(type)*>(data) + first;
    if (count == kBlock) {  // the compiler would make the loop below a call of memmove
      BITLEAN_UNROLL for (int i = 0; i < kBlock; i += kLanes) store(to + i, load(from + i));
      return;
    }
    const int64_t whole = count / kGroup * kGroup;
    for (int64_t i = 0; i < whole; i += kLanes) store(to + i, load(from + i));
    if (whole == count) return;
    decltype(type) tail[kGroup] = {};
    memcpy(tail, from + whole, (count - whole) * sizeof type);
    for (int i = 0; i < kGroup; i += kLanes) store(to + whole + i, load(tail + i));
  });
}

inline void write_floats(const float* from, int64_t count, void* data, int64_t dtype,
                         int64_t first) {
  with_type(dtype, [&](auto type) {
    auto* to = static_cast<decltype(type)*>(data) + first;
    auto round = [](auto* p, Floats x) {
      store_rounded(p, sizeof *p == 4 ? x : with_plain_nan(x), splat(0u), false);
    };
    const int64_t whole = count / kLanes * kLanes;
    for (int64_t i = 0; i < whole; i += kLanes) round(to + i, load(from + i));
    if (whole == count) return;
    decltype(type) tail[kLanes];
    round(tail, load(from + whole));
    memcpy(to + whole, tail, (count - whole) * sizeof type);
  });
}

inline float dot(const float* a, const float* b, int64_t count) {
  Floats sums = splat(0.0f);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sums = multiply_add(load(a + i), load(b + i), sums);
  float sum = first_lane(sum_of_lanes(sums));
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

// Hands out pieces of one buffer, each on its own cache lines. Without a buffer it only counts.
class Arena {
 public:
  explicit Arena(void* buffer = nullptr) : start_(round_up(intptr_t(buffer), kLine)) {}

  template <class Item>
  Item* take(int64_t count) {
    const intptr_t address = start_ + used_;
    used_ += round_up(count * sizeof(Item), kLine);
    return reinterpret_cast<Item*>(address);
  }
  bool only_counts() const { return !start_; }
  int64_t bytes_needed() const { return used_ + kLine; }

 private:
  static constexpr int kLine = 64;
  intptr_t start_;
  int64_t used_ = 0;
};

// Calls lay_out(arena) twice, to measure and to allocate, and then run(), which tells its success.
template <class LayOut, class Run>
int32_t with_workspace(const LayOut& lay_out, const Run& run) {
  Arena measure;
  lay_out(measure);
  void* buffer = malloc(measure.bytes_needed());
  if (!buffer) return BITLEAN_OUT_OF_MEMORY;
  Arena arena(buffer);
  lay_out(arena);
  const bool succeeded = run();
  free(buffer);
  return succeeded ? BITLEAN_OK : BITLEAN_THREADS_FAILED;
}

// The same for work(arena), which must only lay out if the arena only counts.
template <class Work>
int32_t with_arena(const Work& work) {
  bool succeeded = false;
  return with_workspace([&](Arena& arena) { succeeded = work(arena); }, [&] { return succeeded; });
}

}  // namespace bitlean::BITLEAN_ISA
