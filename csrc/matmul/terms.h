// An integer block is multiplied in eight terms: vectors of weights by four of a row's inputs.
#pragma once

#include "matmul/block.h"

namespace surefoot {

constexpr int kTerms = kBlock / 4, kTermBytes = 4 * kBlock;

using TileDots = Ints[kTileVectors];
using TileWeights = Words[kTileVectors];

// The weights are multiplied as if they were this much larger.
constexpr int weight_offset(Format format) { return format == Format::int4 ? 8 : kByteBias; }

// What each set defines below:
//   kTermRows<F>                       how many rows the registers hold
//   term_weights<F>(block, term)       one vector of weights
//   add_term<F>(dots, w, x, first, c)  adds one row's products to its dots, or begins them
//   finish_dot<F>(dot)                 a dot as 32-bit integers
//   kOffsetLeft<F>                     the offset still in it: none, if it began at correction c

#ifndef SUREFOOT_AVX2

template <Format F>
constexpr int kTermRows = kTileVectors == kBlockVectors ? kTileRows / 2 : kTileRows * 2 / 3;

template <Format F>
INLINE Words term_weights(const std::byte* block, int term) {
  Words w = load<Words>(block + term % bits_of(F) * kTermBytes);
  return F == Format::int8 ? w : (term < 4 ? w : w >> 4) & 0x0f0f0f0f;
}

template <Format F>
INLINE void add_term(TileDots& dots, const TileWeights& w, const int8_t* x, bool first,
                     int32_t correction) {
  UNROLL for (int v = 0; v < kTileVectors; ++v) {
    auto add = F == Format::int4 ? dot_nibbles : dot_bytes;
    dots[v] = add(first ? splat(correction) : dots[v], w[v], splat(load<int32_t>(x)));
    keep_in_register(dots[v]);
  }
}

template <Format F>
INLINE Ints finish_dot(Ints dot) {
  return dot;
}

template <Format F>
constexpr float kOffsetLeft = 0;

#else

// A tile takes all sixteen registers. Left to itself, the compiler shuffles and spills them.

inline constexpr Words kLowNibbles = Words{} + 0x0f0f0f0f;

template <Format F>
constexpr int kTermRows = F == Format::int4 ? 6 : 4;

template <Format F>
INLINE Words term_weights(const std::byte* block, int term) {
  const auto& bytes = *reinterpret_cast<const __m256i_u*>(block + term % bits_of(F) * kTermBytes);
  Words w;
  asm volatile("vmovdqu %1, %0" : "=x"(w) : "m"(bytes));
  if constexpr (F == Format::int4) {
    if (term >= 4) asm volatile("vpsrlw $4, %0, %0" : "+x"(w));
    asm volatile("vpand %1, %0, %0" : "+x"(w) : "m"(kLowNibbles));
  }
  return w;
}

template <Format F>
INLINE void add_term(TileDots& dots, const TileWeights& w, const int8_t* x, bool first, int32_t) {
  const auto& four = *reinterpret_cast<const int32_t*>(x);
  Ints left, right;
  if constexpr (F == Format::int4) {
    asm volatile("vpbroadcastd %2, %1; vpmaddubsw %1, %3, %0; vpmaddubsw %1, %4, %1"
                 : "=&x"(left), "=&x"(right)
                 : "m"(four), "x"(w[0]), "x"(w[1]));
  } else {  // Moving w's sign to x keeps each pair of products within 16 bits.
    asm volatile(
        "vpbroadcastd %2, %1; vpsignb %3, %1, %0; vpsignb %4, %1, %1;"
        "vpmaddubsw %0, %5, %0; vpmaddubsw %1, %6, %1; vpmaddwd %7, %0, %0; vpmaddwd %7, %1, %1"
        : "=&x"(left), "=&x"(right)
        : "m"(four), "x"(w[0]), "x"(w[1]), "x"(_mm256_abs_epi8((__m256i)w[0])),
          "x"(_mm256_abs_epi8((__m256i)w[1])), "x"(_mm256_set1_epi16(1)));
  }
  if (first) {
    dots[0] = left, dots[1] = right;
  } else if constexpr (F == Format::int4) {  // 8 terms * 2 products * 15 * 127 just fits 16 bits.
    asm volatile("vpaddw %2, %0, %0; vpaddw %3, %1, %1"
                 : "+x"(dots[0]), "+x"(dots[1])
                 : "x"(left), "x"(right));
  } else {
    asm volatile("vpaddd %2, %0, %0; vpaddd %3, %1, %1"
                 : "+x"(dots[0]), "+x"(dots[1])
                 : "x"(left), "x"(right));
  }
}

template <Format F>
INLINE Ints finish_dot(Ints dot) {
  return F == Format::int4 ? (Ints)_mm256_madd_epi16((__m256i)dot, _mm256_set1_epi16(1)) : dot;
}

template <Format F>
constexpr float kOffsetLeft = weight_offset(F);

#endif

}  // namespace surefoot
