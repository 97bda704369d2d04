// The unit of all weights and of the KV: a block of 32 inputs by 32 outputs.
//
// Within a block the outputs run along the lanes, and inputs are broadcast against them. Each lane
// thus owns one output and sums its inputs in order, however many rows are multiplied at once.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

#include "base/memory.h"

namespace surefoot {

constexpr int kBlock = 32;
constexpr int kBlockVectors = kBlock / kLanes;

// f32, f16 and fp8 blocks are [input][output]. The others fill each 32-bit lane with one output's
// neighbouring inputs, as the dot-product instructions want: bf16 is [input / 2][output][2] and
// int8 is [input / 4][output][4], signed. int4 is like int8, with input k + 16 in input k's high
// nibble. The fp4 formats lie like int4, and count as integers, since their values doubled are.
//
// The last four are GGUF's. They lie like int4 too, and are followed by any fifth and sixth bits: a
// byte in the same place has those of every fourth input, first for the lower inputs.
enum class Format { f32, f16, bf16, fp8, int8, int4, mxfp4, nvfp4, iq4, q4_k, q5_k, q6_k };

constexpr int8_t kDoubledFp4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};

constexpr bool is_fp4(Format format) { return format == Format::mxfp4 || format == Format::nvfp4; }
constexpr bool is_integer(Format format) { return format >= Format::int8; }
constexpr bool is_scaled(Format format) { return format >= Format::fp8; }

// A group's scale is a signed byte times a float16, which a super-group shares. So is its min, which
// is subtracted from each weight.
constexpr bool is_two_level(Format format) { return format >= Format::iq4; }
constexpr bool has_mins(Format format) { return format == Format::q4_k || format == Format::q5_k; }

constexpr int bits_of(Format format) {
  if (format >= Format::q5_k) return format == Format::q5_k ? 5 : 6;
  return format == Format::f32 ? 32 : format >= Format::int4 ? 4 : is_scaled(format) ? 8 : 16;
}

// A block's inputs fall into this many equal parts, each with a scale of its own.
constexpr int parts_of(Format format) {
  return format == Format::nvfp4 || format == Format::q6_k ? 2 : 1;
}

constexpr bool has_nibbles(Format format) { return bits_of(format) < 8; }

constexpr size_t block_bytes(Format format) { return kBlock * kBlock * bits_of(format) / 8; }

// Counted in the format's elements; for nibbles, in bytes.
constexpr int place_in_block(Format format, int input, int output) {
  int run = format == Format::bf16 ? 2 : is_integer(format) ? 4 : 1;
  if (has_nibbles(format)) input %= kBlock / 2;
  return (input / run * kBlock + output) * run + input % run;
}

constexpr int high_mask(Format format) { return (1 << bits_of(format) % 4) - 1; }

// Where an input's bits above the fourth lie: a byte of the block, and a shift within that.
constexpr std::pair<int, int> high_place(Format format, int input, int output) {
  int bit = input / 4 * (bits_of(format) - 4);
  return {(kBlock / 8 + bit / 8) * 4 * kBlock + 4 * output + input % 4, bit % 8};
}

template <Format F>
using Element = std::conditional_t<F == Format::f32, uint32_t,
                                   std::conditional_t<is_scaled(F), uint8_t, uint16_t>>;

// Calls visit.operator()<F>() with the format as a constant.
template <class Visit>
void with_float_format(Format format, const Visit& visit) {
  if (format == Format::f32) visit.template operator()<Format::f32>();
  if (format == Format::f16) visit.template operator()<Format::f16>();
  if (format == Format::bf16) visit.template operator()<Format::bf16>();
}

template <class Visit>
void with_format(Format format, const Visit& visit) {
  with_float_format(format, visit);
  if (format == Format::fp8) visit.template operator()<Format::fp8>();
  if (format == Format::int8) visit.template operator()<Format::int8>();
  if (format == Format::int4) visit.template operator()<Format::int4>();
  if (format == Format::mxfp4) visit.template operator()<Format::mxfp4>();
  if (format == Format::nvfp4) visit.template operator()<Format::nvfp4>();
  if (format == Format::iq4) visit.template operator()<Format::iq4>();
  if (format == Format::q4_k) visit.template operator()<Format::q4_k>();
  if (format == Format::q5_k) visit.template operator()<Format::q5_k>();
  if (format == Format::q6_k) visit.template operator()<Format::q6_k>();
}

// Calls visit.operator()<R>() with a row count of at most kMost as a constant.
template <int kMost, class Visit>
INLINE void with_rows(int rows, const Visit& visit) {
  if (rows == kMost) return visit.template operator()<kMost>();
  if constexpr (kMost > 1) with_rows<kMost - 1>(rows, visit);
}

}  // namespace surefoot
