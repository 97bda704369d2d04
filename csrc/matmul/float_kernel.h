// Multiplies rows by a run of float blocks. Both the linear layers and attention end here.
#pragma once

#include "matmul/amx.h"
#include "matmul/prefetch.h"

namespace surefoot {

#ifdef SUREFOOT_BF16_DOT
template <Format F>
using Input = std::conditional_t<F == Format::bf16, uint16_t, float>;
INLINE void store_input(uint16_t* to, Floats value) { store(to, to_bf16(value)); }
#else
template <Format F>
using Input = float;
#endif
INLINE void store_input(float* to, Floats value) { store(to, value); }

// Rows to be multiplied, laid out as [step][row][32]: a step is one block's inputs.
template <Format F>
struct Inputs {
  Input<F>* data;
  int rows_per_step;

  Input<F>* at(int step, int row) const {
    return data + (size_t(step) * rows_per_step + row) * kBlock;
  }
  Inputs from(int step, int row) const { return {at(step, row), rows_per_step}; }
};

// The second bf16 of each lane's pair, as a float.
INLINE Floats load_odd_bf16(const uint16_t* pairs) {
#ifdef SUREFOOT_AVX2
  // Sixteen registers have no room for the mask, nor to keep the pairs from the even ones' load.
  // The compiler would keep both, and spill sums instead.
  static constexpr Words kMask = Words{} + 0xffff0000u;
  Floats odd;
  asm("vmovups %1, %0; vandps %2, %0, %0"
      : "=&x"(odd)
      : "m"(*reinterpret_cast<const uint16_t (*)[2 * kLanes]>(pairs)), "m"(kMask));
  return odd;
#else
  return (Floats)(load<Words>(pairs) & 0xffff0000u);
#endif
}

INLINE void add_product(Floats& sum, Floats x, Floats w) {
#ifdef SUREFOOT_AVX2
  asm volatile("vfmadd231ps %1, %2, %0" : "+x"(sum) : "x"(x), "x"(w));  // Keeps it in its register.
#else
  sum = fma(x, w, sum);
#endif
}

// How often a block's multiplication ticks its prefetch, over all of its outputs.
constexpr int float_ticks(Format format) { return format == Format::f32 ? 32 : 16; }

// int8 comes here only from the KV, whose blocks lie like those of fp8.
constexpr int place_in_float_block(Format format, int input, int output) {
  return place_in_block(format == Format::int8 ? Format::fp8 : format, input, output);
}

// `blocks(step)` gives a block's address. For fp8 weights, `blocks.scale(step, output)` gives their
// scales. The KV has no such method: attention applies its scales, and undoes `from_fp8_tiny`.
template <Format F, int R, int V, class Blocks, class Ahead>
[[gnu::noinline]] void multiply_in_registers(Inputs<F> inputs, const Blocks& blocks, int steps,
                                             int output, float* sums, bool resume,
                                             Ahead& shared_prefetch) {
  Ahead prefetch = shared_prefetch;  // A copy can stay in registers.
  constexpr int kTicks = float_ticks(F) * V / kBlockVectors / (kBlock / 4);
  // float32 is chosen for accuracy. Summing each block apart loses several times less to rounding.
  constexpr bool kByBlock = F == Format::f32;
  constexpr bool kScales = F == Format::fp8 && requires { blocks.scale(0, 0); };
  sums += output;
  auto total = [&](int r, int v) { return sums + r * kBlock + v * kLanes; };
  Floats sum[R][V];
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) {
    sum[r][v] = resume ? load(total(r, v)) : Floats{};
    if (kByBlock) store(total(r, v), std::exchange(sum[r][v], Floats{}));
  }
  for (int step = 0; step < steps; ++step) {
    forget_origin(sums);
    prefetch.step();
    const Input<F>* x = inputs.at(step, 0);
    auto* block = reinterpret_cast<const Element<F>*>(blocks(step));
    block += place_in_float_block(F, 0, output);
    auto weights = [&](size_t k, int v) {  // For bf16, k is even.
      return block + k * kBlock + place_in_float_block(F, 0, v * kLanes);
    };
    Floats scale[V];
    if constexpr (kScales) {
      UNROLL for (int v = 0; v < V; ++v) scale[v] = blocks.scale(step, output + v * kLanes) * 256;
    }
    auto add_pair = [&](size_t k) __attribute__((always_inline)) {
#ifdef SUREFOOT_BF16_DOT
      if constexpr (F == Format::bf16) {
        UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) {
          Ints pair = splat(load<int32_t>(x + r * kBlock + k));
          sum[r][v] = dot_bf16(sum[r][v], load<Words>(weights(k, v)), pair);
        }
      } else
#endif
      {
        UNROLL for (int odd = 0; odd < 2; ++odd) {
          Floats w[V];
          UNROLL for (int v = 0; v < V; ++v) {
            if constexpr (F == Format::f32) w[v] = load(weights(k + odd, v));
            if constexpr (F == Format::f16) w[v] = from_f16(load<Halves>(weights(k + odd, v)));
            if constexpr (is_scaled(F)) {
              Bytes bytes = load<Bytes>(weights(k + odd, v));
              if constexpr (kScales) w[v] = from_fp8_scaled(bytes) * scale[v];
              else w[v] = F == Format::fp8 ? from_fp8_tiny(bytes) : to_floats(widen(bytes));
            }
            if constexpr (F == Format::bf16) {
              w[v] =
                  odd ? load_odd_bf16(weights(k, v)) : (Floats)(load<Words>(weights(k, v)) << 16);
            }
          }
          UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) {
            add_product(sum[r][v], splat(x[r * kBlock + k + odd]), w[v]);
          }
        }
      }
    };
    for (size_t k = 0; k < kBlock; k += 4) {
      UNROLL for (int tick = 0; tick < kTicks; ++tick) prefetch.tick();
      add_pair(k), add_pair(k + 2);
    }
    UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) {
      if (kByBlock) store(total(r, v), load(total(r, v)) + std::exchange(sum[r][v], Floats{}));
    }
  }
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) {
    if (!kByBlock) store(total(r, v), sum[r][v]);
  }
  shared_prefetch = prefetch;
}

#ifdef SUREFOOT_AMX
template <bool kTwoTiles, class Blocks>
INLINE void multiply_in_tiles(Inputs<Format::bf16> inputs, const Blocks& blocks, int steps,
                              float* sums, bool resume, Prefetch& prefetch) {
  constexpr int kStride = kBlock * sizeof(float);  // Of the sums' rows, and of the block's.
  float* lower = sums + kAmxRows * kBlock;
  tile_fence();
  if (resume) {
    _tile_loadd(0, sums, kStride);
    _tile_loadd(1, sums + kLanes, kStride);
    if (kTwoTiles) _tile_loadd(2, lower, kStride);
    if (kTwoTiles) _tile_loadd(3, lower + kLanes, kStride);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    if (kTwoTiles) _tile_zero(2);
    if (kTwoTiles) _tile_zero(3);
  }
  for (int step = 0; step < steps; ++step) {
    const std::byte* block = blocks(step);
    _tile_loadd(4, inputs.at(step, 0), 64);
    _tile_loadd(6, block, kStride);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, block + 64, kStride);
    _tile_dpbf16ps(1, 4, 7);
    if (kTwoTiles) {
      _tile_loadd(5, inputs.at(step, kAmxRows), 64);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    prefetch.step();
  }
  _tile_stored(0, sums, kStride);
  _tile_stored(1, sums + kLanes, kStride);
  if (kTwoTiles) _tile_stored(2, lower, kStride);
  if (kTwoTiles) _tile_stored(3, lower + kLanes, kStride);
  tile_fence();
}

template <Format F>
constexpr bool kUsesAmx = F == Format::bf16;
#else
template <Format F>
constexpr bool kUsesAmx = false;
#endif

// The rows that share one read of a block.
template <Format F>
constexpr int kFloatRows = kUsesAmx<F> ? 32 : kTileRows;

// A few rows take the block's whole width at once, to have enough sums in flight.
constexpr int tile_vectors(int rows) { return rows <= 2 ? kBlockVectors : kTileVectors; }

// How often `multiply_floats` steps its prefetch for each block.
template <Format F>
constexpr int float_passes(int rows) {
  return ceil_div(rows, kFloatRows<F>) * (kUsesAmx<F> ? 1 : kBlockVectors / tile_vectors(rows));
}

// Fills `sums`, [rows][32], or with `resume` goes on from them, to the bits of an unbroken run.
// AMX overwrites up to 15 rows more.
template <Format F, class Blocks, class Ahead>
INLINE void multiply_floats(Inputs<F> inputs, int rows, const Blocks& blocks, int steps,
                            float* sums, bool resume, Ahead& prefetch) {
  for (int row = 0; row < rows; row += kFloatRows<F>) {
    int count = std::min(rows - row, kFloatRows<F>);
    Inputs<F> x = inputs.from(0, row);
    float* to = sums + row * kBlock;
#ifdef SUREFOOT_AMX
    if constexpr (kUsesAmx<F>) {
      if (count > kAmxRows) multiply_in_tiles<true>(x, blocks, steps, to, resume, prefetch);
      else multiply_in_tiles<false>(x, blocks, steps, to, resume, prefetch);
    } else
#endif
      with_rows<kTileRows>(count, [&]<int R>() {
        constexpr int V = tile_vectors(R);
        for (int output = 0; output < kBlock; output += V * kLanes) {
          multiply_in_registers<F, R, V>(x, blocks, steps, output, to, resume, prefetch);
        }
      });
  }
}

}  // namespace surefoot
