// A token's row, before the first block.
#pragma once

#include "ops/norm.h"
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

// From the projection of a token's row to each block's own input, in place.
inline void finish_layer_inputs(const BitleanModel& model, int32_t word, float* row) {
  const BitleanLayerInputs& spec = model.layer_inputs;
  // Dividing by the root of the width before the norm is the same as this epsilon.
  Normalizer{true, float(model.epsilon * model.hidden)}.apply(spec.norm, row, model.block_count,
                                                              spec.size, row);
  const float scale = __builtin_sqrtf(float(spec.size));
  for (int64_t first = 0; first < spec.words.columns; first += kBlock) {
    alignas(64) float block[kBlock];
    const int64_t count = least(kBlock, spec.words.columns - first);
    const float* own = Source(&spec.words, 1).read(word, first, count, block);
    for (int64_t i = 0; i < count; ++i)
      row[first + i] = (row[first + i] + own[i] * scale) * 0.707106781f;
  }
}

}  // namespace bitlean::BITLEAN_ISA
