// An integer block is multiplied in eight terms: vectors of weights by four of a row's inputs.
#pragma once

#include <array>

#include "matmul/block.h"

namespace surefoot {

constexpr int kTerms = kBlock / 4, kTermBytes = 4 * kBlock;

using TileDots = Ints[kTileVectors];
using TileWeights = Words[kTileVectors];

// The weights are multiplied as if they were this much larger.
constexpr int weight_offset(Format format) {
  return is_fp4(format) ? 12 : format == Format::int4 ? 8 : kByteBias;
}

// What each fp4 nibble is multiplied as, repeated to fill a vector.
alignas(sizeof(Words)) inline constexpr auto kFp4Table = [] {
  std::array<int8_t, sizeof(Words)> table{};
  for (size_t i = 0; i < table.size(); ++i) {
    table[i] = kDoubledFp4[i % 16] + weight_offset(Format::mxfp4);
  }
  return table;
}();

// What each set defines below:
//   kTermRows<F>                       how many rows the registers hold
//   term_weights<F>(block, term)       one vector of weights
//   correction_for<F>(sums)            from the sums, lane by lane, of the inputs of a dot
//   add_term<F>(dots, w, x, first, c)  adds one row's products to its dots, or begins them
//   finish_dot<F>(dot)                 a dot as 32-bit integers
//   kOffsetLeft<F>                     the offset still in it: none, if it began at correction c

#ifndef SUREFOOT_AVX2

template <Format F>
constexpr int kTermRows = kTileVectors == kBlockVectors ? kTileRows / 2 : kTileRows * 2 / 3;

template <Format F>
INLINE Words term_weights(const std::byte* block, int term) {
  Words w = load<Words>(block + term % bits_of(F) * kTermBytes);
  if constexpr (bits_of(F) == 4) w = (term < 4 ? w : w >> 4) & 0x0f0f0f0f;
  if constexpr (is_fp4(F)) w = look_up(load<Words>(kFp4Table.data()), w);
  return w;
}

template <Format F>
INLINE int32_t correction_for(Words sums) {
  return sum_of(sums) * -weight_offset(F);
}

template <Format F>
INLINE void add_term(TileDots& dots, const TileWeights& w, const int8_t* x, bool first,
                     int32_t correction) {
  UNROLL for (int v = 0; v < kTileVectors; ++v) {
    auto add = bits_of(F) == 4 ? dot_nibbles : dot_bytes;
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
constexpr int kTermRows = bits_of(F) == 4 ? 6 : 4;

template <Format F>
INLINE Words term_weights(const std::byte* block, int term) {
  const auto& bytes = *reinterpret_cast<const __m256i_u*>(block + term % bits_of(F) * kTermBytes);
  Words w;
  asm volatile("vmovdqu %1, %0" : "=x"(w) : "m"(bytes));
  if constexpr (bits_of(F) == 4) {
    if (term >= 4) asm volatile("vpsrlw $4, %0, %0" : "+x"(w));
    asm volatile("vpand %1, %0, %0" : "+x"(w) : "m"(kLowNibbles));
  }
  if constexpr (is_fp4(F)) {
    Words table;
    asm volatile("vmovdqa %2, %1; vpshufb %0, %1, %0" : "+x"(w), "=&x"(table) : "m"(kFp4Table));
  }
  return w;
}

// Nibbles are summed in the two 16-bit halves of a lane. With fp4's offset a half may wrap around,
// so each gets its own correction, after which it is within 16 * 12 * 127 of zero.
template <Format F>
INLINE int32_t correction_for(Words sums) {
  uint32_t halves = sum_of(sums << Words{0, 0, 16, 16, 0, 0, 16, 16}) * -weight_offset(F);
  return halves + 2 * (halves & 0x8000);  // A negative low half has borrowed from the high one.
}

template <Format F>
INLINE void add_term(TileDots& dots, const TileWeights& w, const int8_t* x, bool first,
                     int32_t correction) {
  const auto& four = *reinterpret_cast<const int32_t*>(x);
  Ints left, right;
  if constexpr (bits_of(F) == 4) {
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
  if (first && is_fp4(F)) {
    dots[0] = (Ints)_mm256_add_epi16((__m256i)left, _mm256_set1_epi32(correction));
    dots[1] = (Ints)_mm256_add_epi16((__m256i)right, _mm256_set1_epi32(correction));
    keep_in_register(dots[0]), keep_in_register(dots[1]);
  } else if (first) {
    dots[0] = left, dots[1] = right;
  } else if constexpr (bits_of(F) == 4) {  // 8 terms * 2 products * 15 * 127 just fits 16 bits.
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
  return bits_of(F) == 4 ? (Ints)_mm256_madd_epi16((__m256i)dot, _mm256_set1_epi16(1)) : dot;
}

template <Format F>
constexpr float kOffsetLeft = is_fp4(F) ? 0 : weight_offset(F);

#endif

}  // namespace surefoot
