// The AVX-512 and AMX instructions that the kernels use, in plain C++, for CPUs that lack them.
// Put this folder on the include path, in place of the compiler's flags for those sets.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#define asm(...)  // Hints about registers. This leaves `asm volatile` alone.
#define EMULATED [[gnu::noinline]] inline

namespace emulated {

template <class T, int kCount>
using Vector [[gnu::vector_size(kCount * sizeof(T))]] = T;

// Instructions on bfloat16 take subnormals for zero, and give none.
inline float flush(float x) { return std::abs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }
inline float bf16(uint16_t bits) { return flush(std::bit_cast<float>(uint32_t(bits) << 16)); }
inline float add_product(float sum, uint16_t a, uint16_t b) {
  return flush(std::fma(bf16(a), bf16(b), flush(sum)));
}

union TileRow {
  int8_t bytes[64];
  uint16_t halves[32];
  int32_t ints[16];
  float floats[16];
};

struct Tiles {
  struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } shapes;
  TileRow data[8][16];

  // Visits each row of the sums. Like the hardware, it stops on shapes that do not fit.
  template <class Visit>
  void multiply(int sums, int a, int b, const Visit& visit) {
    if (shapes.palette != 1 || shapes.rows[sums] != shapes.rows[a] ||
        shapes.row_bytes[sums] != shapes.row_bytes[b] ||
        shapes.row_bytes[a] != 4 * shapes.rows[b]) {
      std::abort();
    }
    for (int row = 0; row < shapes.rows[sums]; ++row) {
      visit(data[sums][row], data[a][row], data[b], shapes.rows[b], shapes.row_bytes[b] / 4);
    }
  }
};

inline thread_local Tiles tiles;

}  // namespace emulated

using __m128i = emulated::Vector<int8_t, 16>;
using __m256i = emulated::Vector<uint16_t, 16>;
using __m512i = emulated::Vector<int8_t, 64>;
using __m512bh = emulated::Vector<uint16_t, 32>;
using __m512 = emulated::Vector<float, 16>;
using __v16si = emulated::Vector<int32_t, 16>;

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

EMULATED uint16_t _mm512_movepi32_mask(__m512i v) {
  uint16_t mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (((__v16si)v)[i] < 0) << i;
  return mask;
}

EMULATED __v16si _mm512_cvtepi8_epi32(__m128i v) { return __builtin_convertvector(v, __v16si); }
EMULATED __v16si _mm512_cvtepu16_epi32(__m256i v) { return __builtin_convertvector(v, __v16si); }
EMULATED __m256i _mm256_cvtepi8_epi16(__m128i v) { return __builtin_convertvector(v, __m256i); }
EMULATED __m128i _mm512_cvtepi32_epi8(__m512i v) {
  return __builtin_convertvector((__v16si)v, __m128i);
}

EMULATED __m512 _mm512_cvtph_ps(__m256i v) {
  __m512 floats;
  for (int i = 0; i < 16; ++i) floats[i] = std::bit_cast<_Float16>(uint16_t(v[i]));
  return floats;
}

EMULATED __m256i _mm512_cvtneps_pbh(__m512 v) {
  __m256i halves;
  for (int i = 0; i < 16; ++i) {
    auto bits = std::bit_cast<uint32_t>(emulated::flush(v[i]));
    halves[i] = std::isnan(v[i]) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return halves;
}

EMULATED __v16si _mm512_dpbusd_epi32(__m512i start, __m512i a, __m512i b) {
  auto sums = (emulated::Vector<uint32_t, 16>)start;
  for (int i = 0; i < 64; ++i) sums[i / 4] += uint8_t(a[i]) * b[i];
  return (__v16si)sums;
}

EMULATED __m512i _mm512_shuffle_epi8(__m512i table, __m512i picks) {
  for (int i = 0; i < 64; ++i) picks[i] = picks[i] < 0 ? 0 : table[i / 16 * 16 + picks[i] % 16];
  return picks;
}

EMULATED __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  for (int i = 31; i >= 0; --i) sums[i / 2] = emulated::add_product(sums[i / 2], a[i], b[i]);
  return sums;
}

EMULATED void _tile_loadconfig(const void* shapes) {
  emulated::tiles = {};
  std::memcpy(&emulated::tiles.shapes, shapes, 64);
}

EMULATED void _tile_zero(int tile) { std::memset(emulated::tiles.data[tile], 0, 16 * 64); }

EMULATED void _tile_loadd(int tile, const void* from, size_t stride) {
  auto& [shapes, data] = emulated::tiles;
  for (int row = 0; row < shapes.rows[tile]; ++row) {
    std::memcpy(&data[tile][row], (const char*)from + row * stride, shapes.row_bytes[tile]);
  }
}

EMULATED void _tile_stored(int tile, void* to, size_t stride) {
  auto& [shapes, data] = emulated::tiles;
  for (int row = 0; row < shapes.rows[tile]; ++row) {
    std::memcpy((char*)to + row * stride, &data[tile][row], shapes.row_bytes[tile]);
  }
}

EMULATED void _tile_dpbssd(int sums, int a, int b) {
  emulated::tiles.multiply(sums, a, b, [](auto& to, auto& x, auto* w, int depth, int width) {
    for (int k = 0; k < depth; ++k) {
      for (int i = 0; i < 4 * width; ++i) to.ints[i / 4] += x.bytes[4 * k + i % 4] * w[k].bytes[i];
    }
  });
}

EMULATED void _tile_dpbf16ps(int sums, int a, int b) {
  emulated::tiles.multiply(sums, a, b, [](auto& to, auto& x, auto* w, int depth, int width) {
    float own[32] = {};  // Even and odd inputs are summed apart.
    for (int k = 0; k < depth; ++k) {
      for (int i = 0; i < 2 * width; ++i) {
        own[i] = emulated::add_product(own[i], x.halves[2 * k + i % 2], w[k].halves[i]);
      }
    }
    for (int i = 0; i < width; ++i) to.floats[i] += own[2 * i] + own[2 * i + 1];
  });
}
