// Gumbel noise as a function of the seed, the position and the token. Every backend computes this.
#pragma once

#include "base/numeric.h"

namespace surefoot {

class Noise {
 public:
  Noise(uint64_t seed, uint64_t position) : key_(mix(mix(seed + 0x9e3779b97f4a7c15) + position)) {}

  // The noise lies between -2.9 and 22.9, so a token this far behind the best can never win.
  static constexpr float kReach = 26;

  INLINE Floats operator()(Ints tokens) const { return gumbel(uniform(tokens)); }

  // In (0, 1). The smaller it is, the larger the noise.
  INLINE Floats uniform(Ints tokens) const {
    Words bits = mix(mix((Words)tokens ^ uint32_t(key_)) + uint32_t(key_ >> 32));
    Floats v = to_floats((Ints)(bits >> 16)) * 0x1p-16f +
               (to_floats((Ints)(bits & 0xffff)) + 0.5f) * 0x1p-32f;
    return v < 1.0f ? v : splat(1 - 0x1p-24f);
  }

  INLINE static Floats gumbel(Floats v) {
    // The largest noise comes from the smallest v, whose digits 1 - v would lose.
    Floats series = splat(1.0f / 5);
    UNROLL for (float c : {1.0f / 4, 1.0f / 3, 0.5f, 1.0f}) series = fma(series, v, splat(c));
    return -log(v < 0x1p-4f ? series * v : -log(1.0f - v));
  }

  // Cheap, and above gumbel(v): that is below -log(v), and a float's bits underestimate its log2.
  INLINE static Floats upper_bound(Floats v) {
    constexpr float kLog2 = 0.6931472f, kRounding = 0.01f;
    return fma(to_floats((Ints)v), splat(-kLog2 * 0x1p-23f), splat(127 * kLog2 + kRounding));
  }

 private:
  static uint64_t mix(uint64_t z) {  // SplitMix64's finalizer.
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

  INLINE static Words mix(Words h) {  // MurmurHash3's.
    h = (h ^ h >> 16) * 0x85ebca6b;
    h = (h ^ h >> 13) * 0xc2b2ae35;
    return h ^ h >> 16;
  }

  uint64_t key_;
};

}  // namespace surefoot
