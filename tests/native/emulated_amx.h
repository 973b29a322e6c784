// A model of the tile instructions in csrc/simd/amx.h. It aborts where a processor would fault.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

namespace emulated::tiles {

struct Tile {
  int rows, bytes;
  uint8_t data[16][64];
};
inline thread_local Tile registers[8];

inline Tile& configured(int number) {
  if (!registers[number].rows || !registers[number].bytes) abort();
  return registers[number];
}

inline void release() { memset(registers, 0, sizeof registers); }

// Byte 0 is the palette. Each tile's bytes per row start at 16, as words, and its rows at 48.
inline void configure(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  release();
  for (int i = 0; i < 64; ++i) {
    const bool is_shape = (i >= 16 && i < 32 && i % 2 == 0) || (i >= 48 && i < 56);
    if (is_shape ? bytes[i] > (i < 32 ? 64 : 16) : bytes[i] != (i == 0)) abort();
  }
  for (int t = 0; t < 8; ++t)
    registers[t].bytes = bytes[16 + 2 * t], registers[t].rows = bytes[48 + t];
}

template <int kTile>
void zero() {
  memset(configured(kTile).data, 0, sizeof(Tile::data));
}

template <int kTile>
void load(const void* from, int64_t stride) {
  Tile& tile = configured(kTile);
  for (int r = 0; r < tile.rows; ++r)
    memcpy(tile.data[r], static_cast<const char*>(from) + r * stride, tile.bytes);
}

template <int kTile>
void store(void* to, int64_t stride) {
  const Tile& tile = configured(kTile);
  for (int r = 0; r < tile.rows; ++r)
    memcpy(static_cast<char*>(to) + r * stride, tile.data[r], tile.bytes);
}

// TDPBSUD. Its sums wrap round.
__attribute__((noinline, optimize("O2"), no_sanitize("address", "undefined"))) inline void
add_products(Tile& sums, const Tile& a, const Tile& b) {
  if (a.rows != sums.rows || a.bytes != 4 * b.rows || b.bytes != sums.bytes) abort();
  for (int m = 0; m < sums.rows; ++m) {
    uint32_t row[16];
    memcpy(row, sums.data[m], sizeof row);
    for (int k = 0; k < a.bytes; ++k) {
      for (int n = 0; n < sums.bytes / 4; ++n)
        row[n] += int8_t(a.data[m][k]) * b.data[k / 4][4 * n + k % 4];
    }
    memcpy(sums.data[m], row, sizeof row);
  }
}

template <int kSums, int kSignedRows, int kUnsignedQuads>
void add_products() {
  static_assert(kSums != kSignedRows && kSums != kUnsignedQuads && kSignedRows != kUnsignedQuads);
  add_products(configured(kSums), configured(kSignedRows), configured(kUnsignedQuads));
}

}  // namespace emulated::tiles
