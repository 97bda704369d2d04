// Multiplies rows by a panel of integers.
//
// Each step's dot product is exact, and joins its float sum by one formula for any number of rows.
// So the registers and the AMX tiles, which take over from a few rows up, give the same bits.
#pragma once

#include "matmul/amx.h"
#include "matmul/matrix.h"
#include "matmul/prefetch.h"
#include "matmul/terms.h"

namespace surefoot {

struct InputScale {
  float scale, minus_sum;  // The sum is that of the 32 integers.
  union {
    int32_t
        corrections[2];     // For each part of a block. They take the weights' offset out of a dot.
    float late_correction;  // The same, times the scale.
  };
};

// Rows rounded to int8 in groups of 32, laid out as [step][row].
template <Format F>
struct IntegerInputs {
  static constexpr size_t kValueBytes = kSplitsSigns<F> ? 2 * kBlock : kBlock;
  static constexpr size_t kStepBytes = kValueBytes + sizeof(InputScale);

  int8_t* values;
  InputScale* scales;
  int rows_per_step;

  size_t index(int step, int row) const { return size_t(step) * rows_per_step + row; }
  int8_t* at(int step, int row) const { return values + index(step, row) * kValueBytes; }
  InputScale& scale(int step, int row) const { return scales[index(step, row)]; }
  IntegerInputs from(int step) const { return {at(step, 0), &scale(step, 0), rows_per_step}; }

  INLINE void set(int step, int row, const float* x) const {
    Words sums[2]{}, negatives{};  // Unsigned, since the levels of a NaN overflow them.
    Ints magnitude{};  // Compared as integers, so that a NaN wins and reaches the result.
    UNROLL for (int k = 0; k < kBlock; k += kLanes) {
      magnitude = larger(magnitude, load<Ints>(x + k) & 0x7fffffff);
    }
    float largest = std::bit_cast<float>(largest_of(magnitude));
    float factor = largest > 1e-30f ? 127 / largest : 0;
    int8_t* to = at(step, row);
    UNROLL for (int k = 0; k < kBlock; k += kLanes) {
      Ints rounded = nearest(load(x + k) * factor);
      store(to + k, narrow(rounded));
      sums[k * parts_of(F) / kBlock] += (Words)rounded;
      negatives += (Words)((rounded < 0) & rounded);
    }
    if constexpr (kSplitsSigns<F>) {
      auto bytes = load<PackedBytes>(to);
      store(to, bytes < 0 ? -bytes : bytes), store(to + kBlock, bytes < 0);
    }
    InputScale& own = scale(step, row);
    own = {
        largest * (kScaleUnit<F> / 127),
        -float(int32_t(sum_of(sums[0]))),
        {{correction_for<F>(kSplitsSigns<F> ? negatives : sums[0]), correction_for<F>(sums[1])}}};
    if (kCorrectsLate<F>) own.late_correction = own.corrections[0] * own.scale;
  }
};

constexpr bool is_always_plain(Format format) { return is_fp4(format) || is_two_level(format); }

// Whether a panel has its format's usual scales, and no zeros. Each loop has a copy for that case.
template <Format F>
INLINE bool is_plain(const Panel& panel) {
  return is_always_plain(F) || (!panel.zeros && panel.scale_format == Format::f16);
}

// What scales the dots of one vector of outputs, over one part of a block.
template <Format F, bool kPlain>
struct WeightScales {
  Floats scale, zero;  // With mins, `zero` is what is subtracted from each scaled weight.

  WeightScales() = default;
  INLINE WeightScales(const Panel& panel, int step, int output, int part)
      : scale(kPlain ? panel.usual_scale<F>(step, output, part) : panel.scale(step, output)),
        zero(kPlain ? Floats{} : panel.zero(step, output)) {
    if constexpr (has_mins(F)) zero = panel.min<F>(step, output);
    if constexpr (F == Format::q5_k) zero = fma(scale, splat(-1.0f * weight_offset(F)), zero);
  }

  // Of two parts, the first waits in `first_part` for the second, to share the input's scale.
  INLINE void add_dot(Ints dot, InputScale input, int part, Floats& first_part, void* sum) const {
    Floats exact = to_floats(finish_dot<F>(dot)), factor = scale * input.scale;
    if constexpr (has_mins(F)) {
      exact = fma(zero, splat(input.minus_sum), exact * scale), factor = splat(input.scale);
    } else if constexpr (kCorrectsLate<F>) {
      exact = fma(exact, splat(input.scale), splat(input.late_correction)), factor = scale;
      if (!kPlain) exact = fma(zero, splat(input.minus_sum * input.scale), exact);
    } else if constexpr (parts_of(F) == 2) {
      if (part == 0) return void(first_part = exact * scale);
      exact = fma(exact, scale, first_part), factor = splat(input.scale);
    } else if constexpr (!kPlain) {
      exact = fma(zero, splat(input.minus_sum), exact);
    }
    store(sum, fma(exact, factor, load(sum)));
  }
};

template <Format F>
INLINE void add_term(Ints& dot, Words w, TermInputs<F> x, int term, const InputScale& input) {
  constexpr int kPartTerms = kTerms / parts_of(F);
  dot = term % kPartTerms ? x.add(dot, w) : x.begin(w, input.corrections[term / kPartTerms]);
  keep_in_register(dot);
}

#ifdef SUREFOOT_AVX2
constexpr int kDotVectors = kBlockVectors;
#else
constexpr int kDotVectors = kTileVectors;
#endif

constexpr int terms_per_tick(Format format) {
  return 2 * kCacheLine * 8 / (kDotVectors * sizeof(Words) * bits_of(format));
}

// How often a block's multiplication ticks its prefetch: its weights, and each part's scales.
constexpr int integer_ticks(Format format) {
  return kBlockVectors / kDotVectors * (kTerms / terms_per_tick(format) + parts_of(format));
}

#ifdef SUREFOOT_AVX2

// How many rows share one unpacking of a block.
template <Format F>
constexpr int kTermRows = 24;

// Sixteen registers hold too small a tile. So the rows take turns on a block, which they read from
// the nearest cache. The first turn leaves it there unpacked.
template <Format F, bool kPlain>
[[gnu::noinline]] void multiply_integers_by_row(IntegerInputs<F> inputs, Panel panel, int steps,
                                                float* sums, PanelPrefetch& shared_prefetch) {
  PanelPrefetch prefetch = shared_prefetch;  // A copy can stay in registers.
  static_assert(integer_ticks(F) * 2 * kCacheLine > block_bytes(F), "the ticks would skip lines");
  constexpr int V = kBlockVectors, kParts = parts_of(F), kPartTerms = kTerms / kParts;
  // Rows in a turn. Two share the loads of unpacked weights, where the registers allow it.
  constexpr int kTurn = kSplitsSigns<F> || is_fp4(F) || kParts > 1 ? 1 : 2;
  const int rows = inputs.rows_per_step;
  constexpr bool kPacked = F != Format::int8;
  alignas(64) std::byte unpacked[kTerms * kTermBytes];
  const int8_t* x = inputs.values;
  const InputScale* input = inputs.scales;
  float* end = sums + inputs.rows_per_step * kBlock;
  std::fill(sums, end, 0.0f);
  for (int step = 0; step < steps; ++step) {
    const std::byte* block = panel.blocks + step * block_bytes(F);
    WeightScales<F, kPlain> scales[parts_of(F)][V];
    UNROLL for (int part = 0; part < kParts; ++part) UNROLL for (int v = 0; v < V; ++v) {
      scales[part][v] = {panel, step, v * kLanes, part};
    }
    float* to = sums;
    auto add_rows = [&]<int R, bool kFirst>() __attribute__((always_inline)) {
      Ints dots[R][V];
      Floats first_part[R][V];
      const std::byte* from = kFirst || !kPacked ? block : unpacked;
      UNROLL for (int term = 0; term < kTerms; ++term) {
        if (kFirst && term % terms_per_tick(F) == 0) prefetch.tick();
        forget_origin(from);
        TermInputs<F> four[R];
        UNROLL for (int r = 0; r < R; ++r) four[r] = {x + r * inputs.kValueBytes, term};
        UNROLL for (int v = 0; v < V; ++v) {
          size_t at = term * kTermBytes + v * sizeof(Words);
          Words w =
              kFirst ? term_weights<F>(from + v * sizeof(Words), term) : load<Words>(from + at);
          if (kFirst && kPacked) store(unpacked + at, w);
          if (R > 1) keep_in_register(w);
          UNROLL for (int r = 0; r < R; ++r) add_term(dots[r][v], w, four[r], term, input[r]);
        }
        if ((term + 1) % kPartTerms) continue;
        if (kFirst) prefetch.tick();
        int part = term / kPartTerms;
        UNROLL for (int r = 0; r < R; ++r) {
          InputScale own = input[r];
          UNROLL for (int v = 0; v < V; ++v) {
            float* sum = to + r * kBlock + v * kLanes;
            scales[part][v].add_dot(dots[r][v], own, part, first_part[r][v], sum);
          }
        }
      }
      x += R * inputs.kValueBytes, input += R, to += R * kBlock;
    };
    if (rows % kTurn == 0) add_rows.template operator()<kTurn, true>();
    else add_rows.template operator()<1, true>();
    while (to < end) add_rows.template operator()<kTurn, false>();
  }
  shared_prefetch = prefetch;
}

#else

// How many rows the registers hold.
template <Format F>
constexpr int kTermRows = kTileVectors == kBlockVectors ? kTileRows / 2 : kTileRows * 2 / 3;

template <Format F, int R>
[[gnu::noinline]] void multiply_integers_in_registers(IntegerInputs<F> inputs, const Panel& panel,
                                                      int steps, float* sums,
                                                      PanelPrefetch& shared_prefetch) {
  PanelPrefetch prefetch = shared_prefetch;  // A copy can stay in registers.
  static_assert(integer_ticks(F) * 2 * kCacheLine > block_bytes(F), "the ticks would skip lines");
  constexpr int V = kTileVectors, kPartTerms = kTerms / parts_of(F);
  const bool plain = is_plain<F>(panel);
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
      Ints dots[R][V];
      Floats first_part[R][V];
      auto add_dots = [&]<bool kPlain>(int part) __attribute__((always_inline)) {
        WeightScales<F, kPlain> weights[V];
        UNROLL for (int v = 0; v < V; ++v)
            weights[v] = {panel, step, int(output) + v * kLanes, part};
        UNROLL for (int r = 0; r < R; ++r) {
          InputScale input = scales[r];
          UNROLL for (int v = 0; v < V; ++v) {
            void* sum = kHoldsSums ? (void*)&held[r][v] : to + r * kBlock + v * kLanes;
            weights[v].add_dot(dots[r][v], input, part, first_part[r][v], sum);
          }
        }
      };
      UNROLL for (int term = 0; term < kTerms; ++term) {
        if (term % terms_per_tick(F) == 0) prefetch.tick();
        Words w[V];
        UNROLL for (int v = 0; v < V; ++v) w[v] = term_weights<F>(block + v * sizeof(Words), term);
        UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) {
          add_term<F>(dots[r][v], w[v], {x + r * kBlock, term}, term, scales[r]);
        }
        if ((term + 1) % kPartTerms) continue;
        prefetch.tick();
        if (plain) [[likely]]
          add_dots.template operator()<true>(term / kPartTerms);
        else add_dots.template operator()<is_always_plain(F)>(term / kPartTerms);
      }
    }
  }
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) {
    if (kHoldsSums) store(sums + r * kBlock + v * kLanes, held[r][v]);
  }
  shared_prefetch = prefetch;
}

#endif

#ifdef SUREFOOT_AMX

// The rows that share one read of a block. A tile sums a whole block, so it needs a single scale.
template <Format F>
constexpr int kIntegerRows = parts_of(F) == 1 ? kAmxRows : kTermRows<F>;

// Fewer rows are faster in the registers. Nibbles must first be widened for the tiles.
constexpr int fewest_rows_for_tiles(Format format) { return has_nibbles(format) ? 13 : 9; }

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
template <Format F, bool kPlain>
[[gnu::noinline]] void multiply_integers_in_tiles(IntegerInputs<F> inputs, int rows, Panel panel,
                                                  int steps, float* sums, Prefetch& prefetch) {
  constexpr int kRun = 4, kRowsPerStep = kAmxRows / kRun;
  alignas(64) Dots buffers[2][kRun];
  Dots *done = buffers[0], *next = buffers[1];
  std::fill_n(sums, rows * kBlock, 0.0f);
  tile_fence();
  start_dots(0, inputs.at(0, 0), panel(0));

  // Adds `count` finished steps from `first` on, and moves the tiles on by a run.
  auto advance = [&](int first, int count, bool far_from_end) __attribute__((always_inline)) {
    WeightScales<F, kPlain> scales[kRun][2] = {};
    UNROLL for (int s = 0; s < kRun; ++s) UNROLL for (int v = 0; v < 2 && s < count; ++v) {
      scales[s][v] = {panel, first + s, v * kLanes, 0};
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
          Ints dot = load<Ints>(done[s][row] + v * kLanes);
          Floats no_first_part;
          scales[s][v].add_dot(dot, inputs.scale(first + s, row), 0, no_first_part, &sum[v]);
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
  constexpr size_t kHalf = block_bytes(Format::int4);
  constexpr int8_t kOffset = is_signed(F) ? 0 : weight_offset(F);
  std::byte* blocks = scratch.get<std::byte>(steps * 2 * kHalf);
  for (int step = 0; step < steps; ++step) {
    UNROLL for (size_t at = 0; at < kHalf; at += sizeof(Words)) {
      UNROLL for (int half = 0; half < 2; ++half) {
        int term = half * kTerms / 2 + at / kTermBytes;
        auto bytes = (PackedBytes)term_weights<F>(panel(step) + at % kTermBytes, term);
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

  // Fills `sums`, [rows][32], from `steps` steps that begin at `first`.
  INLINE void multiply(IntegerInputs<F> inputs, int first, int steps, float* sums) {
    inputs = inputs.from(first);
#ifdef SUREFOOT_AVX2
    auto kernel = is_plain<F>(panel_) ? multiply_integers_by_row<F, true>
                                      : multiply_integers_by_row<F, is_always_plain(F)>;
    kernel(inputs, panel_.from<F>(first), steps, sums, prefetch_);
#else
    int rows = inputs.rows_per_step;
#ifdef SUREFOOT_AMX
    if (parts_of(F) == 1 && rows >= fewest_rows_for_tiles(F)) {
      if (!bytes_.blocks) {
        shape_tiles<F>();
        if constexpr (has_nibbles(F)) bytes_ = widen_nibbles<F>(panel_, steps_);
        else bytes_ = panel_;
      }
      auto kernel = is_plain<F>(panel_) ? multiply_integers_in_tiles<F, true>
                                        : multiply_integers_in_tiles<F, is_always_plain(F)>;
      return kernel(inputs, rows, bytes_.from<F>(first), steps, sums, prefetch_);
    }
    constexpr int kMostRows = std::min(kIntegerRows<F>, fewest_rows_for_tiles(F) - 1);
#else
    constexpr int kMostRows = kIntegerRows<F>;
#endif
    with_rows<kMostRows>(rows, [&]<int R>() {
      multiply_integers_in_registers<F, R>(inputs, panel_.from<F>(first), steps, sums, prefetch_);
    });
#endif
  }

 private:
  Panel panel_, bytes_{};
  int steps_;
  PanelPrefetch& prefetch_;
};

}  // namespace surefoot
