// A sequence's key-value cache, in pages. engine/cache.py allocates them.
#pragma once

#include "gemm/shorts.h"
#include "quant/rotation.h"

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

// What one key-value head of one layer has in each page. Heads are padded to whole groups.
//
// As floats, keys are [element][token] and values [token][element]. Rounded, they are the right
// factors of gemm/shorts.h, followed by a scale for each key and each value. Values are then int8,
// and keys are rotated and int8 or int16.
class CachedHead {
 public:
  CachedHead(const BlockCache& cache, const BitleanAttention& spec, int64_t sequence, int64_t head)
      : pages_(cache.pages(sequence)),
        code_bytes_(cache.cache->is_rounded ? cache.cache->places[cache.block].key_bytes : 4),
        size_(spec.head_size),
        width_(round_up(size_, kGroup)),
        key_bytes_(kPage * width_ * code_bytes_),
        value_bytes_(kPage * width_ * (is_rounded() ? 1 : 4)),
        bytes_(key_bytes_ + value_bytes_ + (is_rounded() ? 2 * kPage * 4 : 0)),
        offset_(cache.offset() + head * bytes_) {}

  bool is_rounded() const { return code_bytes_ < 4; }

  // `room` is for a padded head.
  void put(int64_t position, const float* key, const float* value, float* room) const {
    char *keys = start(position), *values = keys + key_bytes_;
    const int64_t token = position % kPage;
    if (!is_rounded()) {
      for (int64_t i = 0; i < size_; ++i)
        reinterpret_cast<float*>(keys)[i * kPage + token] = key[i];
      read_floats(value, BITLEAN_FLOAT32, 0, size_,
                  reinterpret_cast<float*>(values) + token * width_);
      return;
    }
    auto code = [&](int64_t i) {
      int16_t found;
      memcpy(&found, reinterpret_cast<const char*>(room) + 2 * i, 2);
      return found;
    };
    float* scales = scales_of(position);
    scales[token] = rotate_and_round(key, key_levels(), room);
    with_key_type([&](auto type) {
      auto* to = reinterpret_cast<decltype(type)*>(keys) + 2 * token;
      for (int64_t i = 0; i < width_; i += 2)
        to[i * kPage] = code(i), to[i * kPage + 1] = code(i + 1);
    });
    read_floats(value, BITLEAN_FLOAT32, 0, size_, room);
    scales[kPage + token] = round_to_shorts(room, width_, 127, room);
    int8_t* to = reinterpret_cast<int8_t*>(values) + token / 2 * 2 * width_ + token % 2;
    for (int64_t i = 0; i < width_; ++i) to[2 * i] = int8_t(code(i));
  }

  // Makes a query the left factor for these keys, and gives its scale.
  float prepare_query(const float* query, float scale, float* __restrict to) const {
    if (is_rounded())
      return rotate_and_round(query, levels_beside(key_levels(), width_), to) * scale;
    for (int64_t i = 0; i < size_; ++i) to[i] = query[i] * scale;
    return 1;
  }

  // The following take `count` tokens from a page's first on. Those that take `next` fetch their
  // part of that token's page meanwhile, unless it is negative.
  void score(ShortRows queries, int64_t rows, int64_t position, int64_t count, int64_t next,
             Sums scores) const {
    Prefetcher ahead = fetcher(next, 0, key_bytes_, rows, kPage);
    const char* keys = start(position);
    if (!is_rounded()) {
      return float_gemm(queries.codes, rows, {reinterpret_cast<const float*>(keys), kPage}, size_,
                        count, scores, ahead);
    }
    with_key_type([&](auto type) {
      using Code = decltype(type);
      short_gemm<Code>(queries, rows,
                       {reinterpret_cast<const Code*>(keys), kPage, scales_of(position)},
                       width_ / 2, count, scores, ahead);
    });
  }

  // Rounded weights include the values' scales.
  void add_values(ShortRows weights, int64_t rows, int64_t position, int64_t count, int64_t next,
                  Sums sums) const {
    Prefetcher ahead = fetcher(next, key_bytes_, bytes_ - key_bytes_, rows, width_);
    const char* values = start(position) + key_bytes_;
    if (!is_rounded()) {
      return float_gemm(weights.codes, rows, {reinterpret_cast<const float*>(values), width_},
                        count, width_, sums, ahead);
    }
    short_gemm<int8_t>(weights, rows, {reinterpret_cast<const int8_t*>(values), width_, nullptr},
                       ceil_div(count, 2), width_, sums, ahead);
  }

  const float* value_scales(int64_t position) const { return scales_of(position) + kPage; }

 private:
  char* start(int64_t position) const {
    return static_cast<char*>(pages_[position / kPage]) + offset_;
  }
  float* scales_of(int64_t position) const {
    return reinterpret_cast<float*>(start(position) + key_bytes_ + value_bytes_);
  }

  template <class Body>
  BITLEAN_INLINE void with_key_type(const Body& body) const {
    code_bytes_ == 1 ? body(int8_t()) : body(int16_t());
  }
  float key_levels() const { return code_bytes_ == 1 ? 127 : even_levels(width_); }

  // The rotation spreads the few large elements that keys have, and changes no product.
  float rotate_and_round(const float* head, float levels, float* to) const {
    read_floats(head, BITLEAN_FLOAT32, 0, size_, to);
    rotate(to, width_, least(width_ & -width_, kBlock));
    return round_to_shorts(to, width_, levels, to);
  }

  Prefetcher fetcher(int64_t position, int64_t first, int64_t bytes, int64_t rows,
                     int64_t columns) const {
    if (position < 0) return {};
    return {uintptr_t(start(position) + first), bytes,
            ceil_div(rows, kTileRows) * ceil_div(columns, kPanel)};
  }

  void* const* pages_;
  int64_t code_bytes_, size_, width_, key_bytes_, value_bytes_, bytes_, offset_;
};

}  // namespace bitlean::BITLEAN_ISA
