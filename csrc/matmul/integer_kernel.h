// Multiplies rows by a panel of integers.
//
// Each step's dot product is exact, and joins its float sum as fma(dot, weight scale * input scale,
// sum). So the registers and the AMX tiles, which take over from a few rows up, give the same bits.
#pragma once

#include "matmul/amx.h"
#include "matmul/matrix.h"
#include "matmul/prefetch.h"
#include "matmul/terms.h"

namespace surefoot {

struct InputScale {
  float scale, minus_sum;  // The sum is that of the 32 integers.
  int32_t corrections[2];  // For each part of a block. They take the weights' offset out of a dot.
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

  template <Format F>
  INLINE void set(int step, int row, const float* x) const {
    Words sums[2]{};   // Unsigned, since the levels of a NaN overflow them.
    Ints magnitude{};  // Compared as integers, so that a NaN wins and reaches the result.
    UNROLL for (int k = 0; k < kBlock; k += kLanes) {
      magnitude = larger(magnitude, load<Ints>(x + k) & 0x7fffffff);
    }
    float largest = std::bit_cast<float>(largest_of(magnitude));
    float factor = largest > 1e-30f ? 127 / largest : 0;
    UNROLL for (int k = 0; k < kBlock; k += kLanes) {
      Ints rounded = nearest(load(x + k) * factor);
      store(at(step, row) + k, narrow(rounded));
      sums[k * parts_of(F) / kBlock] += (Words)rounded;
    }
    scale(step, row) = {largest * (kScaleUnit<F> / 127),
                        -float(int32_t(sum_of(sums[0]))),
                        {correction_for<F>(sums[0]), correction_for<F>(sums[1])}};
  }
};

constexpr int terms_per_tick(Format format) {
  return 2 * kCacheLine * 8 / (sizeof(TileWeights) * bits_of(format));
}

// How often a block's multiplication ticks its prefetch: its weights, and each part's scales.
constexpr int integer_ticks(Format format) {
  return kBlockVectors / kTileVectors * (kTerms / terms_per_tick(format) + parts_of(format));
}

template <Format F, int R>
[[gnu::noinline]] void multiply_integers_in_registers(IntegerInputs inputs, const Panel& panel,
                                                      int steps, float* sums,
                                                      PanelPrefetch& shared_prefetch) {
  PanelPrefetch prefetch = shared_prefetch;  // A copy can stay in registers.
  static_assert(integer_ticks(F) * 2 * kCacheLine > block_bytes(F), "the ticks would skip lines");
  constexpr int V = kTileVectors;
  constexpr int kPartTerms = kTerms / parts_of(F);
  const bool plain = is_fp4(F) || (!panel.zeros && panel.scale_format == Format::f16);
  // Where a tile spans the block, the registers have room for the sums beside the dots.
  constexpr bool kHoldsSums = V == kBlockVectors && R <= kTermRows<F>;
  Floats held[R][V] = {};
  if (!kHoldsSums) std::fill_n(sums, R * kBlock, 0.0f);
  for (int step = 0; step < steps; ++step) {
    prefetch.step();
    const int8_t* x = inputs.at(step, 0);
    const InputScale* scales = &inputs.scale(step, 0);
    for (size_t output = 0; output < kBlock; output += V * kLanes) {
      const std::byte* block = panel.blocks + step * block_bytes(F) + 4 * output;
      float* to = sums + output;
      forget_origin(block), forget_origin(x), forget_origin(to);
      TileDots dots[R];
      Floats first_part[R][V];  // Of two, it waits for the second, to share the input's scale.
      auto add_dots = [&](int part, bool is_plain) __attribute__((always_inline)) {
        Floats scale[V], zero[V];
        UNROLL for (int v = 0; v < V; ++v) {
          int lane = output + v * kLanes;
          scale[v] = is_plain ? panel.usual_scale<F>(step, lane, part) : panel.scale(step, lane);
          zero[v] = (is_plain ? Floats{} : panel.zero(step, lane)) + kOffsetLeft<F>;
        }
        UNROLL for (int r = 0; r < R; ++r) {
          InputScale input = scales[r];
          UNROLL for (int v = 0; v < V; ++v) {
            Floats exact = to_floats(finish_dot<F>(dots[r][v]));
            if (!is_plain || kOffsetLeft<F>) exact = fma(zero[v], splat(input.minus_sum), exact);
            Floats factor = scale[v] * input.scale;
            if constexpr (parts_of(F) == 2) {
              if (part == 0) {
                first_part[r][v] = exact * scale[v];
                continue;
              }
              exact = fma(exact, scale[v], first_part[r][v]), factor = splat(input.scale);
            }
            void* sum = kHoldsSums ? (void*)&held[r][v] : to + r * kBlock + v * kLanes;
            store(sum, fma(exact, factor, load(sum)));
          }
        }
      };
      UNROLL for (int term = 0; term < kTerms; ++term) {
        if (term % terms_per_tick(F) == 0) prefetch.tick();
        int part = term / kPartTerms;
        TileWeights w;
        UNROLL for (int v = 0; v < V; ++v) w[v] = term_weights<F>(block + v * sizeof(Words), term);
        UNROLL for (int r = 0; r < R; ++r) {
          add_term<F>(dots[r], w, x + r * kBlock + 4 * term, term % kPartTerms == 0,
                      scales[r].corrections[part]);
        }
        if ((term + 1) % kPartTerms) continue;
        prefetch.tick();
        if (plain) [[likely]]
          add_dots(part, true);
        else add_dots(part, false);
      }
    }
  }
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) {
    if (kHoldsSums) store(sums + r * kBlock + v * kLanes, held[r][v]);
  }
  shared_prefetch = prefetch;
}

#ifdef SUREFOOT_AMX

// The rows that share one read of a block. A tile sums a whole block, so it needs a single scale.
template <Format F>
constexpr int kIntegerRows = parts_of(F) == 1 ? kAmxRows : kTermRows<F>;

// Fewer rows are faster in the registers. Nibbles must first be widened for the tiles.
constexpr int fewest_rows_for_tiles(Format format) { return bits_of(format) == 4 ? 13 : 9; }

using Dots = int32_t[kAmxRows][kBlock];

// Tile numbers must be literals. Even and odd steps take different tiles, so that one step's
// products are stored while the next step's are computed.
#define MULTIPLY_STEP(left, right, input, x, block) \
  _tile_zero(left);                                 \
  _tile_zero(right);                                \
  _tile_loadd(input, x, kBlock);                    \
  _tile_loadd(6, block, 4 * kBlock);                \
  _tile_dpbssd(left, input, 6);                     \
  _tile_loadd(7, block + 64, 4 * kBlock);           \
  _tile_dpbssd(right, input, 7)

INLINE void start_dots(int parity, const int8_t* x, const std::byte* block) {
  if (parity) {
    MULTIPLY_STEP(2, 3, 5, x, block);
  } else {
    MULTIPLY_STEP(0, 1, 4, x, block);
  }
}

INLINE void store_dots(int parity, Dots& dots) {
  if (parity) {
    _tile_stored(2, dots[0], sizeof dots[0]);
    _tile_stored(3, dots[0] + kLanes, sizeof dots[0]);
  } else {
    _tile_stored(0, dots[0], sizeof dots[0]);
    _tile_stored(1, dots[0] + kLanes, sizeof dots[0]);
  }
}

// The tiles multiply a run of steps into a buffer, while the vector units scale the run before.
template <Format F, bool kZeros>
[[gnu::noinline]] void multiply_integers_in_tiles(IntegerInputs inputs, int rows, Panel panel,
                                                  int steps, float* sums, Prefetch& prefetch) {
  constexpr int kRun = 4, kRowsPerStep = kAmxRows / kRun;
  alignas(64) Dots buffers[2][kRun];
  Dots *done = buffers[0], *next = buffers[1];
  std::fill_n(sums, rows * kBlock, 0.0f);
  tile_fence();
  start_dots(0, inputs.at(0, 0), panel(0));

  // Adds `count` finished steps from `first` on, and moves the tiles on by a run.
  auto advance = [&](int first, int count, bool far_from_end) __attribute__((always_inline)) {
    Floats scale[kRun][2] = {}, zero[kRun][2] = {};
    UNROLL for (int s = 0; s < kRun; ++s) UNROLL for (int v = 0; v < 2 && s < count; ++v) {
      scale[s][v] = is_fp4(F) ? panel.usual_scale<F>(first + s, v * kLanes)
                              : panel.scale(first + s, v * kLanes);
      if (kZeros) zero[s][v] = panel.zero(first + s, v * kLanes);
    }
    UNROLL for (int turn = 0; turn < kRun; ++turn) {
      int step = first + kRun + turn;
      if (far_from_end || step + 1 < steps)
        start_dots(~turn & 1, inputs.at(step + 1, 0), panel(step + 1));
      if (far_from_end || step < steps) store_dots(turn & 1, next[turn]), prefetch.step();
      UNROLL for (int row = turn * kRowsPerStep; row < (turn + 1) * kRowsPerStep; ++row) {
        if (row >= rows) break;
        Floats sum[2] = {load(sums + row * kBlock), load(sums + row * kBlock + kLanes)};
        UNROLL for (int s = 0; s < kRun; ++s) UNROLL for (int v = 0; v < 2 && s < count; ++v) {
          InputScale input = inputs.scale(first + s, row);
          Floats exact = to_floats(load<Ints>(done[s][row] + v * kLanes));
          if (kZeros) exact = fma(zero[s][v], splat(input.minus_sum), exact);
          sum[v] = fma(exact, scale[s][v] * input.scale, sum[v]);
        }
        store(sums + row * kBlock, sum[0]), store(sums + row * kBlock + kLanes, sum[1]);
      }
      tile_fence();
    }
    std::swap(done, next);
  };
  advance(-kRun, 0, false);
  int first = 0;
  for (; first + 2 * kRun < steps; first += kRun) advance(first, kRun, true);
  for (; first < steps; first += kRun) advance(first, std::min(kRun, steps - first), false);
}

// The same weights as int8, which is all that the tiles multiply.
template <Format F>
Panel widen_nibbles(Panel panel, int steps) {
  thread_local Scratch scratch;
  constexpr size_t kHalf = block_bytes(F);
  constexpr int8_t kOffset = weight_offset(F);
  std::byte* blocks = scratch.get<std::byte>(steps * 2 * kHalf);
  for (int step = 0; step < steps; ++step) {
    UNROLL for (size_t at = 0; at < kHalf; at += sizeof(Words)) {
      UNROLL for (int half = 0; half < 2; ++half) {
        auto bytes = (PackedBytes)term_weights<F>(panel(step) + at, half * kTerms / 2);
        store(blocks + (2 * step + half) * kHalf + at, bytes - kOffset);
      }
    }
  }
  panel.blocks = blocks;
  panel.bytes_per_block = 2 * kHalf;
  return panel;
}

#else
template <Format F>
constexpr int kIntegerRows = kTermRows<F>;
#endif

// Multiplies groups of up to kIntegerRows rows by one panel.
template <Format F>
class IntegerKernel {
 public:
  IntegerKernel(const Panel& panel, int steps, PanelPrefetch& prefetch)
      : panel_(panel), steps_(steps), prefetch_(prefetch) {}

  // Fills `sums`, [rows][32].
  void multiply(IntegerInputs inputs, int rows, float* sums) {
#ifdef SUREFOOT_AMX
    if (parts_of(F) == 1 && rows >= fewest_rows_for_tiles(F)) {
      if (!bytes_.blocks) {
        shape_tiles<F>();
        if constexpr (bits_of(F) == 4) bytes_ = widen_nibbles<F>(panel_, steps_);
        else bytes_ = panel_;
      }
      auto kernel =
          panel_.zeros ? multiply_integers_in_tiles<F, true> : multiply_integers_in_tiles<F, false>;
      return kernel(inputs, rows, bytes_, steps_, sums, prefetch_);
    }
    constexpr int kMostRows = std::min(kIntegerRows<F>, fewest_rows_for_tiles(F) - 1);
#else
    constexpr int kMostRows = kIntegerRows<F>;
#endif
    with_rows<kMostRows>(rows, [&]<int R>() {
      multiply_integers_in_registers<F, R>(inputs, panel_, steps_, sums, prefetch_);
    });
  }

 private:
  Panel panel_, bytes_{};
  int steps_;
  PanelPrefetch& prefetch_;
};

}  // namespace surefoot
