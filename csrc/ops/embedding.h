// A token's row, before the first block.
#pragma once

#include "quant/source.h"

namespace bitlean::BITLEAN_ISA {

inline void embed(const BitleanModel& model, const BitleanBatch& batch, int64_t token, float* row) {
  auto add = [&](const BitleanRows& table, int64_t index, float scale) {
    alignas(64) float block[kBlock];
    for (int64_t first = 0; table.count && first < model.hidden; first += kBlock) {
      const int64_t count = least(kBlock, model.hidden - first);
      read_floats(table.data, table.dtype, index * model.hidden + first, count, block);
      for (int64_t i = 0; i < count; ++i) row[first + i] += block[i] * scale;
    }
  };
  memset(row, 0, model.hidden * sizeof(float));
  for (int64_t first = 0; model.quantized_words.rows && first < model.hidden; first += kBlock) {
    alignas(64) float block[kBlock];
    const int64_t count = least(kBlock, model.hidden - first);
    Source(&model.quantized_words, 1).read(batch.words[token], first, count, block);
    for (int64_t i = 0; i < count; ++i) row[first + i] = block[i] * float(model.embedding_scale);
  }
  add(model.words, batch.words[token], float(model.embedding_scale));
  add(model.types, batch.types[token], 1);
  add(model.positions, batch.positions[token], 1);
}

}  // namespace bitlean::BITLEAN_ISA
