// A sequence's key-value cache, in pages. engine/cache.py allocates them.
#pragma once

#include "quant/int8_codes.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kPage = BITLEAN_PAGE_TOKENS;

// A block's part of the cache, for the sequences from `first_sequence` on.
struct BlockCache {
  const BitleanCache* cache;
  int64_t first_sequence, block;

  int64_t offset() const { return cache->places[block].offset; }
  void* const* pages(int64_t sequence) const {
    return cache->pages + cache->first_pages[(first_sequence + sequence) * cache->pools +
                                             cache->places[block].pool];
  }
  float* state(int64_t sequence) const {
    return static_cast<float*>(cache->states[first_sequence + sequence]) + offset() / 4;
  }
};

// What one key-value head of one layer has in each page: keys as [element][token], values as
// [token][padded element], and a scale for each value. Rounded, keys are float16 and values int8. A
// softmax magnifies the rounding of keys, and some models' keys are mostly a large bias.
class CachedHead {
 public:
  CachedHead(const BlockCache& cache, const BitleanAttention& spec, int64_t sequence, int64_t head)
      : pages_(cache.pages(sequence)),
        is_rounded_(cache.cache->is_rounded),
        size_(spec.head_size),
        width_(round_up(size_, kGroup)),
        key_bytes_(kPage * size_ * (is_rounded_ ? 2 : 4)),
        value_bytes_(kPage * width_ * (is_rounded_ ? 1 : 4)),
        offset_(cache.offset() + head * (key_bytes_ + value_bytes_ + kPage * 4)) {}

  void put(int64_t position, const float* key, const float* value) const {
    char *keys = start(position), *values = keys + key_bytes_;
    const int64_t token = position % kPage;
    Ints absmaxes = splat(0u);
    alignas(64) float some[kGroup];
    for (int64_t first = 0; first < size_; first += kGroup) {
      const int64_t count = least(kGroup, size_ - first);
      read_floats(key, BITLEAN_FLOAT32, first, count, some);
      if (is_rounded_) {
        Float16 halves[kGroup];
        for (int i = 0; i < kGroup; i += kLanes)
          store(halves + i, min(splat(65504.0f), max(splat(-65504.0f), load(some + i))));
        for (int i = 0; i < count; ++i)
          reinterpret_cast<Float16*>(keys)[(first + i) * kPage + token] = halves[i];
      } else {
        for (int i = 0; i < count; ++i)
          reinterpret_cast<float*>(keys)[(first + i) * kPage + token] = some[i];
      }
      read_floats(value, BITLEAN_FLOAT32, first, count, some);
      if (!is_rounded_) memcpy(values + 4 * (token * width_ + first), some, sizeof some);
      for (int i = 0; i < kGroup; i += kLanes)
        absmaxes = max(absmaxes, magnitude_bits(load(some + i)));
    }
    if (!is_rounded_) return;
    const Grid grid = full_grid(first_lane(from_bits(splat(reduce_max(absmaxes)))));
    reinterpret_cast<float*>(values + value_bytes_)[token] = grid.scale;
    for (int64_t first = 0; first < size_; first += kGroup) {
      Ints codes[kGroupVectors];
      read_floats(value, BITLEAN_FLOAT32, first, least(kGroup, size_ - first), some);
      quantize_group(some, grid, codes);
      store_group(reinterpret_cast<int8_t*>(values) + token * width_ + first, codes);
    }
  }

  // Both give floats for `count` tokens from a page's first on: where they lie, or in `room`.
  const float* keys(int64_t position, int64_t count, float* room) const {
    if (!is_rounded_) return reinterpret_cast<const float*>(start(position));
    const Float16* halves = reinterpret_cast<const Float16*>(start(position));
    for (int64_t first = 0, end = size_ * kPage, bytes = key_bytes_; first < end; first += kPage) {
      prefetch(reinterpret_cast<const char*>(halves), bytes + first);  // its values
      for (int64_t i = first; i < first + count; i += kLanes) store(room + i, load(halves + i));
    }
    return room;
  }

  const float* values(int64_t position, int64_t count, float* room) const {
    const char* values = start(position) + key_bytes_;
    if (!is_rounded_) return reinterpret_cast<const float*>(values);
    const float* scales = reinterpret_cast<const float*>(values + value_bytes_);
    for (int64_t token = 0, width = width_; token < count; ++token) {
      const Floats scale = splat(scales[token]);
      for (int64_t i = token * width; i < (token + 1) * width; i += kLanes)
        store(room + i, signed_to_float(load(reinterpret_cast<const int8_t*>(values) + i)) * scale);
    }
    return room;
  }

  uintptr_t address(int64_t position) const { return uintptr_t(start(position)); }
  int64_t key_bytes() const { return key_bytes_; }

 private:
  char* start(int64_t position) const {
    return static_cast<char*>(pages_[position / kPage]) + offset_;
  }

  void* const* pages_;
  bool is_rounded_;
  int64_t size_, width_, key_bytes_, value_bytes_, offset_;
};

}  // namespace bitlean::BITLEAN_ISA
