// One layer's keys and values, stored as blocks so that attention is two matmuls.
#pragma once

#include "matmul/float_kernel.h"
#include "ops/rows.h"

namespace surefoot {

template <class Visit>
void with_kv_format(Format format, const Visit& visit) {
  with_float_format(format, visit);
  if (format == Format::fp8) visit.template operator()<Format::fp8>();
  if (format == Format::int8) visit.template operator()<Format::int8>();
}

// One head's keys in a page, or its values: `steps` blocks, and in an 8-bit format then a bf16
// scale for each token. The tokens are the outputs of a block of keys, and the inputs of one of
// values.
struct HalfPage {
  HalfPage(Format format, int dim)
      : dim(dim),
        steps(ceil_div(dim, kBlock)),
        scales_at(steps * block_bytes(format)),
        bytes(scales_at + (is_scaled(format) ? kPageSize * sizeof(uint16_t) : 0)) {}

  uint16_t* scales(std::byte* start) const {
    return reinterpret_cast<uint16_t*>(start + scales_at);
  }

  const int dim, steps;
  const size_t scales_at, bytes;
};

// Every stored value is finite, and so is its scale. A slot that a row must not see gets a weight
// of zero, which then adds exactly nothing, whatever an earlier sequence left there.
class KVCache {
 public:
  KVCache(Format format, int pages, int heads, int key_dim, int value_dim)
      : format(format), pages(pages), heads(heads), key(format, key_dim), value(format, value_dim) {
    require(bits_of(format) >= 8, "the KV holds at least 8 bits");
    require(pages > 0 && heads > 0 && key_dim > 0 && value_dim > 0, "the KV cannot be empty");
    // The first pages and the drafts' slots, which come last, are touched in every layer at once.
    memory_ = map_memory(pages * page_bytes(format, heads, key_dim, value_dim), kHugePage);
  }

  static size_t page_bytes(Format format, int heads, int key_dim, int value_dim) {
    return heads * (HalfPage(format, key_dim).bytes + HalfPage(format, value_dim).bytes);
  }

  const Format format;
  const int pages, heads;
  const HalfPage key, value;

  std::byte* keys(int page, int head) const {
    return memory_.get() + (size_t(page) * heads + head) * (key.bytes + value.bytes);
  }
  std::byte* values(int page, int head) const { return keys(page, head) + key.bytes; }

  // Both vectors are padded with zeros to whole blocks.
  template <Format F>
  void write(int slot, int head, const float* new_key, const float* new_value) {
    int page = slot / kPageSize, token = slot % kPageSize;
    auto* key_block = reinterpret_cast<Element<F>*>(keys(page, head));
    auto* value_block = reinterpret_cast<Element<F>*>(values(page, head));
    float key_scale = scale_of<F>(new_key, key), value_scale = scale_of<F>(new_value, value);
    constexpr int kRun = F == Format::bf16 ? 2 : 1;
    Element<F> run[kBlock];
    bool finite = true;
    for (int first = 0; first < key.dim; first += kBlock) {
      round_block<F>(new_key + first, key_scale, run);
      UNROLL for (int d = 0; d < kBlock; d += kRun) {
        std::memcpy(key_block + key_place<F>(token, first + d), run + d, kRun * sizeof *run);
      }
    }
    for (int first = 0; first < value.dim; first += kBlock) {
      if (!round_block<F>(new_value + first, value_scale, run)) {
        std::fill_n(run, kBlock, 0), finite = false;
      }
      Element<F>* to = value_block + value_place<F>(token, first);
      UNROLL for (int d = 0; d < kBlock; ++d) to[d * kRun] = run[d];
    }
    // The key carries a value's fault instead, to just those rows that do see this slot.
    if constexpr (is_scaled(F)) {
      finite = std::isfinite(key_scale + value_scale);
      key.scales(keys(page, head))[token] = to_bf16(finite ? key_scale : NAN);
      value.scales(values(page, head))[token] = to_bf16(finite ? value_scale : 0);
    } else if (!finite) {
      key_block[key_place<F>(token, 0)] = round_to<F>(NAN);
    }
  }

  // Copies one head's value from a slot to a token of any page of values.
  template <Format F>
  INLINE void copy_value(int slot, int head, std::byte* page, int token) const {
    std::byte* from = values(slot / kPageSize, head);
    int source = slot % kPageSize;
    if constexpr (is_scaled(F)) value.scales(page)[token] = value.scales(from)[source];
    for (int step = 0; step < value.steps; ++step, from += block_bytes(F), page += block_bytes(F)) {
      if constexpr (F == Format::bf16) {  // Two tokens share each lane.
        UNROLL for (size_t at = 0; at < 4 * kBlock; at += sizeof(Words)) {
          Words bits = load<Words>(from + source / 2 * 4 * kBlock + at) >> source % 2 * 16 & 0xffff;
          std::byte* to = page + token / 2 * 4 * kBlock + at;
          store(to, (load<Words>(to) & 0xffff0000u >> token % 2 * 16) | bits << token % 2 * 16);
        }
      } else {
        constexpr size_t kBytes = kBlock * sizeof(Element<F>);
        std::memmove(page + token * kBytes, from + source * kBytes, kBytes);
      }
    }
  }

  void copy_slot(int source, int target) {
    int from_token = source % kPageSize, to_token = target % kPageSize;
    with_kv_format(format, [&]<Format F>() {
      for (int head = 0; head < heads; ++head) {
        copy_value<F>(source, head, values(target / kPageSize, head), to_token);
        std::byte *from = keys(source / kPageSize, head), *to = keys(target / kPageSize, head);
        if constexpr (is_scaled(F)) key.scales(to)[to_token] = key.scales(from)[from_token];
        for (int d = 0; d < key.dim; ++d) {
          reinterpret_cast<Element<F>*>(to)[key_place<F>(to_token, d)] =
              reinterpret_cast<Element<F>*>(from)[key_place<F>(from_token, d)];
        }
      }
    });
  }

 private:
  template <Format F>
  INLINE static int key_place(int token, int dimension) {
    return place_in_float_block(F, dimension, token);  // Blocks in a run continue the inputs.
  }

  template <Format F>
  INLINE static int value_place(int token, int dimension) {
    return dimension / kBlock * kBlock * kBlock +
           place_in_float_block(F, token, dimension % kBlock);
  }

  // The scale that takes a vector's largest magnitude to the format's. Its rounding to bf16 moves
  // that by less than half a step, so nothing is clipped.
  template <Format F>
  INLINE static float scale_of(const float* vector, const HalfPage& half) {
    if constexpr (!is_scaled(F)) return 1;
    Ints magnitude = (Ints)splat(1e-30f);  // Compared as integers, so that a NaN wins.
    for (int d = 0; d < half.dim; d += kLanes) {
      magnitude = larger(magnitude, load<Ints>(vector + d) & 0x7fffffff);
    }
    float largest = std::bit_cast<float>(largest_of(magnitude));
    return from_bf16(to_bf16(largest / (F == Format::fp8 ? 448 : 127)));
  }

  // Returns whether all results are finite, which bytes always are.
  template <Format F>
  INLINE static bool round_block(const float* from, float scale, Element<F>* to) {
    constexpr uint32_t kExponent = F == Format::f32   ? 0x7f800000
                                   : F == Format::f16 ? 0x7c00
                                                      : 0x7f80;
    int broken = 0;
    for (int d = 0; d < kBlock; ++d) {
      to[d] = round_to<F>(is_scaled(F) ? from[d] / scale : from[d]);
      broken |= (to[d] & kExponent) == kExponent;
    }
    return !broken;
  }

  template <Format F>
  INLINE static Element<F> round_to(float value) {
    if constexpr (F == Format::f32) return std::bit_cast<uint32_t>(value);
    else if constexpr (F == Format::int8) return std::bit_cast<uint32_t>(value + kRounder);
    else if constexpr (F == Format::fp8) return to_normal_fp8(value);
    else return F == Format::f16 ? to_f16(value) : to_bf16(value);
  }

  Memory memory_;
};

// Moves the top bit of each unit's index to the bottom.
template <class Unit>
INLINE void interleave_halves(const void* __restrict from, void* __restrict to, int units) {
  for (int i = 0; i < units / 2; ++i) {
    static_cast<Unit*>(to)[2 * i] = static_cast<const Unit*>(from)[i];
    static_cast<Unit*>(to)[2 * i + 1] = static_cast<const Unit*>(from)[units / 2 + i];
  }
}

// Lays a block of values out as one of keys: five such moves swap the tokens and the dimensions.
template <Format F>
void transpose_block(const std::byte* from, std::byte* to) {
  using Unit = std::conditional_t<F == Format::bf16, uint32_t, Element<F>>;
  constexpr int kUnits = block_bytes(F) / sizeof(Unit);
  alignas(64) std::byte between[block_bytes(F)];
  interleave_halves<Unit>(from, to, kUnits), interleave_halves<Unit>(to, between, kUnits);
  interleave_halves<Unit>(between, to, kUnits), interleave_halves<Unit>(to, between, kUnits);
  // In bf16 those moved pairs of tokens, and the last move pairs the dimensions instead.
  constexpr int kLast = F == Format::bf16 ? 2 * kBlock : kBlock * kBlock;
  for (size_t at = 0; at < block_bytes(F); at += kLast * sizeof(Element<F>)) {
    interleave_halves<Element<F>>(between + at, to + at, kLast);
  }
}

}  // namespace surefoot
