// An integer block is multiplied in eight terms: vectors of weights by four of a row's inputs.
#pragma once

#include <array>

#include "matmul/block.h"

namespace surefoot {

constexpr int kTerms = kBlock / 4, kTermBytes = 4 * kBlock;

// Whether the weights are multiplied as signed bytes. The others are small, and not negative.
constexpr bool is_signed(Format format) { return format == Format::int8 || format == Format::iq4; }

// The weights are multiplied as if they were this much larger.
constexpr int weight_offset(Format format) {
  if (is_signed(format)) return kByteBias;
  return is_fp4(format) ? 12 : format == Format::q4_k ? 0 : 1 << (bits_of(format) - 1);
}

// What each nibble of fp4 or iq4 is multiplied as, repeated to fill a vector.
template <Format F>
alignas(sizeof(Words)) inline constexpr auto kNibbleTable = [] {
  std::array<int8_t, sizeof(Words)> table{};
  for (size_t i = 0; i < table.size(); ++i) {
    table[i] = is_fp4(F) ? kDoubledFp4[i % 16] + weight_offset(F) : kIq4Levels[i % 16];
  }
  return table;
}();

// One vector of weights, a byte each.
template <Format F>
INLINE Words term_weights(const std::byte* block, int term) {
  Words w = load<Words>(block + place_in_block(F, 4 * term, 0));
  if constexpr (has_nibbles(F)) w = (term < 4 ? w : w >> 4) & 0x0f0f0f0f;
  if constexpr (has_nibbles(F) && bits_of(F) > 4) {
    auto [at, shift] = high_place(F, 4 * term, 0);
    Words high = load<Words>(block + at);
    w |= (shift < 4 ? high << (4 - shift) : high >> (shift - 4)) & high_mask(F) * 0x10101010;
  }
  if constexpr (is_fp4(F) || F == Format::iq4) w = look_up(load<Words>(kNibbleTable<F>.data()), w);
  return w;
}

// What each set defines below:
//   kSplitsSigns<F>            whether inputs are stored as 32 magnitudes and then 32 sign masks
//   kCorrectsLate<F>           whether a dot's correction is added as a float, or begins the dot
//   correction_for<F>(sums)    from the sums, lane by lane, of the inputs of a dot
//   TermInputs<F>(x, term)     four inputs in every lane. It has two methods:
//     begin(w, correction)     gives the first term of a dot
//     add(dot, w)              adds a later one
//   finish_dot<F>(dot)         a dot as 32-bit integers

#ifndef SUREFOOT_AVX2

template <Format F>
constexpr bool kSplitsSigns = false;
template <Format F>
constexpr bool kCorrectsLate = false;

template <Format F>
INLINE int32_t correction_for(Words sums) {
  return sum_of(sums) * -weight_offset(F);
}

template <Format F>
struct TermInputs {
  Ints four;

  INLINE TermInputs(const int8_t* x, int term) : four(splat(load<int32_t>(x + 4 * term))) {}
  INLINE Ints begin(Words w, int32_t correction) const { return add(splat(correction), w); }
  INLINE Ints add(Ints dot, Words w) const {
    return is_signed(F) ? dot_bytes(dot, w, four) : dot_nibbles(dot, w, four);
  }
};

template <Format F>
INLINE Ints finish_dot(Ints dot) {
  return dot;
}

#else

// AVX2 multiplies unsigned by signed bytes, and adds each two products in 16 bits.
//
// Nibbles are the unsigned side, and a whole dot stays in the two 16-bit halves of its lane:
// 8 terms * 2 products * 15 * 127 just fits.
//
// With bytes, the input's magnitude is the unsigned side, and its sign flips the weight's bits.
// That gives -w - 1, so the dot lacks the magnitudes of its negative inputs.
template <Format F>
constexpr bool kSplitsSigns = is_signed(F);

// A late correction saves an instruction. But with larger weights a half may wrap around, so each
// needs its own. It is then within 16 * 16 * 127 of zero, or in q6_k's parts 8 * 32 * 127.
template <Format F>
constexpr bool kCorrectsLate = is_signed(F) || (bits_of(F) == 4 && !is_fp4(F));

// Where signs are split, only the negative inputs are in the sums.
template <Format F>
INLINE int32_t correction_for(Words sums) {
  if (kCorrectsLate<F>) return sum_of(sums) * (kSplitsSigns<F> ? -1 : -weight_offset(F));
  uint32_t halves = sum_of(sums << Words{0, 0, 16, 16, 0, 0, 16, 16}) * -weight_offset(F);
  return halves + 2 * (halves & 0x8000);  // A negative low half has borrowed from the high one.
}

INLINE Ints add_halves(Ints a, Ints b) { return (Ints)_mm256_add_epi16((__m256i)a, (__m256i)b); }
INLINE Ints join_halves(Ints v) {
  return (Ints)_mm256_madd_epi16((__m256i)v, _mm256_set1_epi16(1));
}

template <Format F>
struct TermInputs {
  Ints four, signs;

  TermInputs() = default;
  INLINE TermInputs(const int8_t* x, int term)
      : four(splat(load<int32_t>(x + 4 * term))),
        signs(splat(kSplitsSigns<F> ? load<int32_t>(x + kBlock + 4 * term) : 0)) {}

  INLINE Ints products(Words w) const {
    if (!kSplitsSigns<F>) return (Ints)_mm256_maddubs_epi16((__m256i)w, (__m256i)four);
    return join_halves((Ints)_mm256_maddubs_epi16((__m256i)four, (__m256i)((Ints)w ^ signs)));
  }
  INLINE Ints begin(Words w, int32_t correction) const {
    return kCorrectsLate<F> ? products(w) : add(splat(correction), w);
  }
  INLINE Ints add(Ints dot, Words w) const {
    return kSplitsSigns<F> ? dot + products(w) : add_halves(dot, products(w));
  }
};

template <Format F>
INLINE Ints finish_dot(Ints dot) {
  return kSplitsSigns<F> ? dot : join_halves(dot);
}

#endif

}  // namespace surefoot
