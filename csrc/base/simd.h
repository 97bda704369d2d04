// The few operations that differ between instruction sets. All else is written with the compiler's
// vector types, and the whole of csrc/ is compiled once per set.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#if defined(SUREFOOT_AVX512) || defined(SUREFOOT_AVX2)
#include <immintrin.h>
#elif defined(SUREFOOT_NEON)
#include <arm_neon.h>
#endif

#define INLINE [[gnu::always_inline]] inline
#define UNROLL _Pragma("GCC unroll 32")

namespace surefoot {

// A register tile is kTileRows rows by kTileVectors vectors: as much as the registers hold.
#if defined(SUREFOOT_AVX512)
constexpr int kLanes = 16, kTileRows = 12, kTileVectors = 2;
#elif defined(SUREFOOT_AVX2)
constexpr int kLanes = 8, kTileRows = 6, kTileVectors = 2;
#elif defined(SUREFOOT_NEON)
constexpr int kLanes = 4, kTileRows = 6, kTileVectors = 4;
#else
constexpr int kLanes = 4, kTileRows = 3, kTileVectors = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));
using PackedBytes = int8_t __attribute__((vector_size(4 * kLanes)));

template <class T = Floats>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// A loop's tail runs the body's code on a padded vector, so its bits are the body's.
INLINE Floats load_some(const float* from, int count) {
  if (count >= kLanes) return load(from);
  Floats value{};
  std::memcpy(&value, from, count * sizeof(float));
  return value;
}

INLINE void store_some(float* to, Floats value, int count) {
  if (count >= kLanes) return store(to, value);
  std::memcpy(to, &value, count * sizeof(float));
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(int32_t value) { return value - Ints{}; }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

INLINE Ints lane_numbers() {
  Ints numbers{};
  UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Stops the compiler from loading a value once for each use, or from regrouping a chain of integer
// sums into more terms than it has registers.
template <class V>
INLINE void keep_in_register([[maybe_unused]] V& value) {
#if defined(SUREFOOT_AVX2)
  asm volatile("" : "+x"(value));  // With so few registers, it must keep the source's order too.
#elif defined(__x86_64__)
  asm("" : "+v"(value));
#endif
}

// Stops the compiler from working out, and spilling, every address that a loop takes from this one.
template <class T>
INLINE void forget_origin(T*& pointer) {
  asm volatile("" : "+r"(pointer));
}

// What each set defines below:
//   fma(a, b, c)            a * b + c, fused where the hardware can
//   any(mask)               whether a comparison holds in some lane
//   widen(Bytes)            sign-extends; widen(Halves) zero-extends; narrow(Ints) truncates
//   to_halves(Bytes)        sign-extends to 16 bits
//   from_f16(halves)        IEEE halves as floats
//   dot_bytes(sum, w, x)    adds each lane's four products (w + kByteBias) * x, of signed bytes
//   dot_nibbles(sum, w, x)  the same without the bias, for w from 0 to 127
//   look_up(table, nibbles) a byte of the table for each byte. The table repeats every 16 bytes
// AVX2 has neither dot: see matmul/terms.h.

#if defined(SUREFOOT_AVX512)

constexpr int kByteBias = 128;
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE Ints widen(Bytes v) { return (Ints)_mm512_cvtepi8_epi32((__m128i)v); }
INLINE Words widen(Halves v) { return (Words)_mm512_cvtepu16_epi32((__m256i)v); }
INLINE Halves to_halves(Bytes v) { return (Halves)_mm256_cvtepi8_epi16((__m128i)v); }
INLINE Bytes narrow(Ints v) { return (Bytes)_mm512_cvtepi32_epi8((__m512i)v); }
INLINE Floats from_f16(Halves v) { return _mm512_cvtph_ps((__m256i)v); }
INLINE Ints dot_nibbles(Ints sum, Words w, Ints x) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
}
INLINE Ints dot_bytes(Ints sum, Words w, Ints x) { return dot_nibbles(sum, w ^ 0x80808080u, x); }
INLINE Words look_up(Words table, Words nibbles) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)nibbles);
}

#define SUREFOOT_BF16_DOT
INLINE Halves to_bf16(Floats v) { return (Halves)_mm512_cvtneps_pbh(v); }
INLINE Floats dot_bf16(Floats sum, Words w, Ints x) {
  return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)x);
}

#elif defined(SUREFOOT_AVX2)

constexpr int kByteBias = 0;
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE Ints widen(Bytes v) { return (Ints)_mm256_cvtepi8_epi32(__m128i{(long long)v, 0}); }
INLINE Words widen(Halves v) { return (Words)_mm256_cvtepu16_epi32((__m128i)v); }
INLINE Halves to_halves(Bytes v) { return (Halves)_mm_cvtepi8_epi16(__m128i{(long long)v, 0}); }
INLINE Bytes narrow(Ints v) {
  __m128i low = _mm256_castsi256_si128((__m256i)v), high = _mm256_extracti128_si256((__m256i)v, 1);
  __m128i shorts = _mm_packs_epi32(low, high);
  return (Bytes)_mm_packs_epi16(shorts, shorts)[0];
}
INLINE Floats from_f16(Halves v) { return _mm256_cvtph_ps((__m128i)v); }
INLINE Words look_up(Words table, Words nibbles) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)nibbles);
}

#else

constexpr int kByteBias = 0;
INLINE Ints widen(Bytes v) { return __builtin_convertvector(v, Ints); }
INLINE Words widen(Halves v) { return __builtin_convertvector(v, Words); }
INLINE Halves to_halves(Bytes v) { return __builtin_convertvector(v, Halves); }
INLINE Bytes narrow(Ints v) { return __builtin_convertvector(v, Bytes); }

#if defined(SUREFOOT_NEON)
INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask); }
INLINE Floats from_f16(Halves v) { return vcvt_f32_f16((float16x4_t)v); }
INLINE Ints dot_bytes(Ints sum, Words w, Ints x) {
  return vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x);
}
INLINE Words look_up(Words table, Words nibbles) {
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)nibbles);
}
#else
INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
INLINE Floats from_f16(Halves v) {
  Words bits = widen(v), magnitude = bits & 0x7fff;
  Words normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  Words subnormal = (Words)(to_floats((Ints)magnitude) * 0x1p-24f);
  return (Floats)((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}
INLINE Ints dot_bytes(Ints sum, Words w, Ints x) {
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sum += ((Ints)(w << shift) >> 24) * ((Ints)((Words)x << shift) >> 24);
  }
  return sum;
}
[[gnu::noinline, gnu::const]] inline Words look_up(Words table, Words nibbles) {
  auto bytes = (PackedBytes)nibbles;
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = ((PackedBytes)table)[bytes[i]];
  return (Words)bytes;
}
#endif

INLINE Ints dot_nibbles(Ints sum, Words w, Ints x) { return dot_bytes(sum, w, x); }

#endif

}  // namespace surefoot
