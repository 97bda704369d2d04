// Multiplies rows by a panel of integers.
//
// Each step's dot product is exact, and joins its float sum as fma(dot, weight scale * input scale,
// sum). So the registers and the AMX tiles, which take over from a few rows up, give the same bits.
#pragma once

#include "matmul/amx.h"
#include "matmul/matrix.h"

namespace surefoot {

struct InputScale {
  float scale, minus_sum;  // The sum is that of the 32 integers.
};

// Rows rounded to int8 in groups of 32, laid out as [step][row].
struct IntegerInputs {
  int8_t* values;
  InputScale* scales;
  int rows_per_step;

  size_t index(int step, int row) const { return size_t(step) * rows_per_step + row; }
  int8_t* at(int step, int row) const { return values + index(step, row) * kBlock; }
  InputScale& scale(int step, int row) const { return scales[index(step, row)]; }
  IntegerInputs from(int step, int row) const {
    return {at(step, row), &scale(step, row), rows_per_step};
  }

  INLINE void set(int step, int row, const float* x) const {
    Ints magnitude{}, sum{};  // Compared as integers, so that a NaN wins and reaches the result.
    UNROLL for (int k = 0; k < kBlock; k += kLanes) {
      magnitude = larger(magnitude, load<Ints>(x + k) & 0x7fffffff);
    }
    float largest = std::bit_cast<float>(largest_of(magnitude));
    float factor = largest > 1e-30f ? 127 / largest : 0;
    UNROLL for (int k = 0; k < kBlock; k += kLanes) {
      Ints rounded = nearest(load(x + k) * factor);
      store(at(step, row) + k, narrow(rounded));
      sum = (Ints)((Words)sum + (Words)rounded);
    }
    scale(step, row) = {largest * (1.0f / 127), -float(sum_of(sum))};
  }
};

constexpr int kIntegerTileRows = kTileRows * 2 / 3;

template <Format F, int R>
[[gnu::noinline]] void multiply_integers_in_registers(IntegerInputs inputs, const Panel& panel,
                                                      int steps, float* sums, Prefetch& prefetch) {
  constexpr int V = kTileVectors, kQuadBytes = 4 * kBlock;
  constexpr float kOffset = F == Format::int4 ? 8 : kByteBias;  // Of the values as multiplied.
  std::fill_n(sums, R * kBlock, 0.0f);
  for (int step = 0; step < steps; ++step) {
    prefetch.step();
    const int8_t* x = inputs.at(step, 0);
    const InputScale* scales = &inputs.scale(step, 0);
    for (int output = 0; output < kBlock; output += V * kLanes) {
      Ints dot[R][V] = {};
      const std::byte* weights = panel(step) + 4 * output;
      UNROLL for (int quad = 0; quad < 8; ++quad) {
        Words w[V];
        UNROLL for (int v = 0; v < V; ++v) {
          w[v] = load<Words>(weights + quad % bits_of(F) * kQuadBytes + v * sizeof(Words));
          if constexpr (F == Format::int4) w[v] = (quad < 4 ? w[v] : w[v] >> 4) & 0x0f0f0f0f;
        }
        UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) {
          Ints four = splat(load<int32_t>(x + r * kBlock + 4 * quad));
          dot[r][v] = (F == Format::int4 ? dot_nibbles : dot_bytes)(dot[r][v], w[v], four);
          keep_in_register(dot[r][v]);
        }
      }
      UNROLL for (int v = 0; v < V; ++v) {
        int lane = output + v * kLanes;
        Floats scale = panel.scale(step, lane), zero = panel.zero(step, lane) + kOffset;
        UNROLL for (int r = 0; r < R; ++r) {
          Floats raw = to_floats(F == Format::int4 ? finish_nibbles(dot[r][v]) : dot[r][v]);
          Floats exact = fma(zero, splat(scales[r].minus_sum), raw);
          float* sum = sums + r * kBlock + lane;
          store(sum, fma(exact, scale * scales[r].scale, load(sum)));
        }
      }
    }
  }
}

#ifdef SUREFOOT_AMX

constexpr int kIntegerRows = kAmxRows;  // The rows that share one read of a block.
constexpr int kFewestRowsForAmx = 6;

// The tiles multiply a run of steps into a buffer, while the vector units scale the run before.
template <bool kZeros>
[[gnu::noinline]] void multiply_integers_in_tiles(IntegerInputs inputs, int rows,
                                                  const Panel& panel, int steps, float* sums,
                                                  Prefetch& prefetch) {
  constexpr int kRun = kAmxRows / 2;
  alignas(64) int32_t dots[2][kRun][kAmxRows][kBlock];
  std::fill_n(sums, rows * kBlock, 0.0f);
  for (int first = -kRun; first < steps; first += kRun) {
    int ready = first < 0 ? 0 : std::min(kRun, steps - first);
    auto& done = dots[first / kRun & 1];
    auto& next = dots[~(first / kRun) & 1];
    Floats scale[kRun][2];
    UNROLL for (int s = 0; s < kRun; ++s) UNROLL for (int v = 0; v < 2; ++v) {
      scale[s][v] = s < ready ? panel.scale(first + s, v * kLanes) : Floats{};
    }
    auto add_row = [&](int row, int count) __attribute__((always_inline)) {
      Floats sum[2] = {load(sums + row * kBlock), load(sums + row * kBlock + kLanes)};
      UNROLL for (int s = 0; s < kRun; ++s) {
        if (s >= count) break;
        InputScale input = inputs.scale(first + s, row);
        UNROLL for (int v = 0; v < 2; ++v) {
          Floats exact = to_floats(load<Ints>(&done[s][row][v * kLanes]));
          if (kZeros) exact = fma(panel.zero(first + s, v * kLanes), splat(input.minus_sum), exact);
          sum[v] = fma(exact, scale[s][v] * input.scale, sum[v]);
        }
      }
      store(sums + row * kBlock, sum[0]), store(sums + row * kBlock + kLanes, sum[1]);
    };
    tile_fence();
    for (int s = 0; s < kRun; ++s) {
      int step = first + kRun + s;
      if (step < steps) {
        _tile_zero(0);
        _tile_zero(1);
        _tile_loadd(4, inputs.at(step, 0), kBlock);
        _tile_loadd(6, panel(step), 4 * kBlock);
        _tile_loadd(7, panel(step) + 64, 4 * kBlock);
        _tile_dpbssd(0, 4, 6);
        _tile_dpbssd(1, 4, 7);
        prefetch.step();
      }
      for (int row = 2 * s; row < std::min(rows, 2 * s + 2); ++row) {
        if (ready == kRun) add_row(row, kRun);
        else add_row(row, ready);
      }
      if (step < steps) {
        _tile_stored(0, &next[s][0][0], sizeof next[s][0]);
        _tile_stored(1, &next[s][0][kLanes], sizeof next[s][0]);
      }
    }
    tile_fence();
  }
}

// The same weights as int8, which is all that the tiles multiply.
inline Panel widen_nibbles(Panel panel, int steps, Prefetch& prefetch) {
  thread_local Scratch scratch;
  constexpr size_t kHalf = block_bytes(Format::int4);
  std::byte* blocks = scratch.get<std::byte>(steps * 2 * kHalf);
  for (int step = 0; step < steps; ++step) {
    prefetch.step();
    UNROLL for (size_t at = 0; at < kHalf; at += sizeof(Words)) {
      Words pairs = load<Words>(panel(step) + at);
      store(blocks + step * 2 * kHalf + at, (PackedBytes)(pairs & 0x0f0f0f0f) - 8);
      store(blocks + step * 2 * kHalf + at + kHalf, (PackedBytes)(pairs >> 4 & 0x0f0f0f0f) - 8);
    }
  }
  panel.blocks = blocks;
  panel.bytes_per_block = 2 * kHalf;
  return panel;
}

#else
constexpr int kIntegerRows = kIntegerTileRows;
#endif

// Multiplies groups of up to kIntegerRows rows by one panel.
template <Format F>
class IntegerKernel {
 public:
  IntegerKernel(const Panel& panel, int steps, Prefetch& prefetch)
      : panel_(panel), steps_(steps), prefetch_(prefetch) {}

  // Fills `sums`, [rows][32].
  void multiply(IntegerInputs inputs, int rows, float* sums) {
#ifdef SUREFOOT_AMX
    if (rows >= kFewestRowsForAmx) {
      if (!bytes_.blocks) {
        shape_tiles<F>();
        bytes_ = F == Format::int4 ? widen_nibbles(panel_, steps_, prefetch_) : panel_;
      }
      auto kernel = panel_.zeros ? multiply_integers_in_tiles<true> : multiply_integers_in_tiles<false>;
      return kernel(inputs, rows, bytes_, steps_, sums, prefetch_);
    }
    constexpr int kMostRows = kFewestRowsForAmx - 1;
#else
    constexpr int kMostRows = kIntegerRows;
#endif
    with_rows<kMostRows>(rows, [&]<int R>() {
      multiply_integers_in_registers<F, R>(inputs, panel_, steps_, sums, prefetch_);
    });
  }

 private:
  Panel panel_, bytes_{};
  int steps_;
  Prefetch& prefetch_;
};

}  // namespace surefoot
