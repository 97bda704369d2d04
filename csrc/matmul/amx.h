// The shapes of Intel's eight tile registers. A tile multiply computes each row on its own.
#pragma once

#include "matmul/block.h"

namespace surefoot {

#ifdef SUREFOOT_AMX

constexpr int kAmxRows = 16;

struct alignas(64) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// Tiles 0 to 3 hold sums, 4 and 5 inputs, 6 and 7 weights.
constexpr TileShapes tile_shapes(int input_bytes) {
  TileShapes shapes;
  for (int tile = 0; tile < 8; ++tile) {
    shapes.row_bytes[tile] = tile == 4 || tile == 5 ? input_bytes : 64;
    shapes.rows[tile] = tile >= 6 ? input_bytes / 4 : kAmxRows;
  }
  return shapes;
}

// GCC does not know that tile instructions touch memory.
INLINE void tile_fence() { asm volatile("" ::: "memory"); }

#endif

// Every task calls this before it multiplies, since other libraries reshape this thread's tiles.
template <Format F>
INLINE void shape_tiles() {
#ifdef SUREFOOT_AMX
  if constexpr (F == Format::bf16 || is_integer(F)) {
    static constexpr TileShapes shapes = tile_shapes(F == Format::bf16 ? 2 * kBlock : kBlock);
    _tile_loadconfig(&shapes);
  }
#endif
}

}  // namespace surefoot
