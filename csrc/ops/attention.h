#pragma once

#include "base/machine.h"
#include "ops/kv_cache.h"

namespace surefoot {

constexpr int kMaxHeadDim = 1024;

// As in backends/ops.py. The cache gives the number of KV heads and their sizes.
struct Attention {
  int heads;
  float scale;
  int window = INT32_MAX;
  In rope;  // For each position, the cosines and then the sines.
  int rope_positions = 0;
  const float *q_norm = nullptr, *k_norm = nullptr;
  float norm_eps = 0;
  int skip = 0;  // The first positions, which no later row sees.
  bool borrows = false;
  const float* sinks = nullptr;
  bool latent = false;
  bool bidirectional = false;
  In position_bias;  // A row for each head.

  bool is_windowed() const { return window < INT32_MAX; }
  int oldest_seen(int position) const {
    return std::max(std::min(skip, position), position - (window - 1));
  }
  int newest_seen(const Row& row) const { return row.position + (bidirectional ? row.ahead : 0); }
};

void attend(Machine& machine, const Attention& layer, const Rows& rows, KVCache& cache, In qkv,
            Out out);

}  // namespace surefoot
