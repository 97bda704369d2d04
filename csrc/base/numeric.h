// Reductions, elementary functions and number formats, each with one fixed order of operations.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/simd.h"

namespace surefoot {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
constexpr size_t round_up(size_t count, size_t unit) { return (count + unit - 1) / unit * unit; }

template <class V>
INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

// Both bounds let a NaN through.
INLINE Floats clamp(Floats x, float low, float high) {
  x = x < low ? splat(low) : x;
  return x > high ? splat(high) : x;
}

template <int kDistance, class V, int... kLane>
INLINE V swap_lanes(V v, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(v, v, (kLane ^ kDistance)...);
}

template <int kDistance = kLanes / 2, class V, class Combine>
INLINE auto reduce(V v, Combine combine) {
  v = combine(v, swap_lanes<kDistance>(v, std::make_integer_sequence<int, kLanes>{}));
  if constexpr (kDistance > 1) return reduce<kDistance / 2>(v, combine);
  else return +v[0];
}

template <class V>
INLINE auto sum_of(V v) {
  return reduce(v, [](V a, V b) { return a + b; });
}

template <class V>
INLINE auto largest_of(V v) {
  return reduce(v, [](V a, V b) { return larger(a, b); });
}

// Adding this leaves a small float's nearest integer in its low bits.
constexpr float kRounder = 0x1.8p23f;
INLINE Ints nearest(Floats x) { return (Ints)((Words)(x + kRounder) - (Words)splat(kRounder)); }

// Zero below e^-60, which keeps slow subnormals out of the sums that follow.
INLINE Floats exp(Floats x) {
  Floats bounded = x > 88.0f ? splat(88.0f) : x;
  Floats shifted = fma(bounded, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
  Floats series = splat(1.0f / 720);
  UNROLL for (float c : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(c));
  }
  return x < -60.0f ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

// For positive, normal x.
INLINE Floats log(Floats x) {
  Ints exponent = ((Ints)x - 0x3f3504f3) >> 23;  // Leaves a mantissa within sqrt(2) of one.
  Floats mantissa = (Floats)((Words)x - ((Words)exponent << 23));
  Floats s = (mantissa - 1.0f) / (mantissa + 1.0f), series = splat(2.0f / 9);
  UNROLL for (float c : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = fma(series, s * s, splat(c));
  return fma(to_floats(exponent), splat(0.693147181f), series * s);
}

enum class Activation { none, silu, gelu_tanh, gelu, sigmoid, relu2, clamped_swiglu };

constexpr float kSwigluLimit = 7;

INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::silu:
      return x / (1.0f + exp(-x));
    case Activation::gelu_tanh:
      return x / (1.0f + exp(x * fma(x * x, splat(-0.0713548163f), splat(-1.59576912f))));
    case Activation::gelu: {  // erfc by Abramowitz and Stegun, 7.1.26.
      Floats t = 1.0f / fma(larger(x, -x), splat(0.231641888f), splat(1.0f)), series{};
      for (float c : {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
        series = (series + c) * t;
      }
      Floats tail = 0.5f * series * exp(-0.5f * x * x);
      return x * (x < 0.0f ? tail : 1.0f - tail);
    }
    case Activation::sigmoid:
      return 1.0f / (1.0f + exp(-x));
    case Activation::relu2:
      return x < 0.0f ? Floats{} : x * x;
    case Activation::clamped_swiglu:
      x = x > kSwigluLimit ? splat(kSwigluLimit) : x;
      return x / (1.0f + exp(x * -1.702f));
  }
  return x;
}

INLINE Floats activate_gated(Activation activation, Floats gate, Floats up) {
  if (activation == Activation::clamped_swiglu) up = clamp(up, -kSwigluLimit, kSwigluLimit) + 1.0f;
  return activate(activation, gate) * up;
}

INLINE Floats from_bf16(Halves v) { return (Floats)(widen(v) << 16); }

// An e4m3 number is a half with a shorter exponent, so this gives its value divided by 256.
INLINE Floats from_fp8_scaled(Bytes v) { return from_f16((to_halves(v) << 7) & 0xbfff); }

// The same as a float, which is quicker: its value divided by 2^120. For normal numbers and zero.
INLINE Floats from_fp8_tiny(Bytes v) { return (Floats)((Words)widen(v) << 20 & 0x87f00000); }

INLINE float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
INLINE float from_f16(uint16_t bits) { return from_f16(bits - Halves{})[0]; }

INLINE uint16_t to_bf16(float value) {
  uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE uint16_t to_f16(float value) {
  uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
  float magnitude = std::fabs(value);
  uint32_t bits = std::bit_cast<uint32_t>(magnitude);
  if (!(magnitude < 65520.0f)) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
  if (magnitude < 0x1p-14f) return sign | (std::bit_cast<uint32_t>(magnitude + 0.5f) & 0x7ff);
  return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

// For magnitudes below 464. Those below the smallest normal number become zero.
INLINE uint8_t to_normal_fp8(float value) {
  uint32_t sign = std::bit_cast<uint32_t>(value) >> 24 & 0x80;
  uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7fffffff;
  return bits < 121u << 23 ? 0 : sign | (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
}

}  // namespace surefoot
