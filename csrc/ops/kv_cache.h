// One layer's keys and values, stored as blocks so that attention is two matmuls.
#pragma once

#include "ops/rows.h"

namespace surefoot {

// A head's page is `steps` blocks of keys, whose outputs are the page's tokens, and then `steps`
// blocks of values, whose inputs are.
//
// Every stored value is finite. A slot that a row must not see gets a weight of zero, which then
// adds exactly nothing, whatever an earlier sequence left there.
class KVCache {
 public:
  KVCache(Format format, int pages, int heads, int head_dim)
      : format(format), pages(pages), heads(heads), head_dim(head_dim) {
    require(!is_scaled(format), "the KV holds floats");
    require(pages > 0 && heads > 0 && head_dim > 0, "the KV cannot be empty");
    // The first pages and the drafts' slots, which come last, are touched in every layer at once.
    memory_ = map_memory(pages * page_bytes(format, heads, head_dim), kHugePage);
  }

  static size_t page_bytes(Format format, int heads, int head_dim) {
    return 2 * block_bytes(format) * heads * ceil_div(head_dim, kBlock);
  }

  const Format format;
  const int pages, heads, head_dim;
  const int steps = ceil_div(head_dim, kBlock);
  const size_t half_bytes = steps * block_bytes(format);  // Of one head's keys, or its values.

  std::byte* keys(int page, int head) const {
    return memory_.get() + (size_t(page) * heads + head) * 2 * half_bytes;
  }
  std::byte* values(int page, int head) const { return keys(page, head) + half_bytes; }

  // Both vectors are padded with zeros to whole blocks.
  template <Format F>
  void write(int slot, int head, const float* key, const float* value) {
    constexpr Element<F> kExponent = F == Format::f32   ? 0x7f800000
                                     : F == Format::f16 ? 0x7c00
                                                        : 0x7f80;
    int page = slot / kPageSize, token = slot % kPageSize;
    auto* key_block = reinterpret_cast<Element<F>*>(keys(page, head));
    auto* value_block = reinterpret_cast<Element<F>*>(values(page, head));
    bool finite = true;
    for (int step = 0; step < steps; ++step) {
      Element<F> k[kBlock], v[kBlock];
      for (int d = 0; d < kBlock; ++d) k[d] = round_to<F>(key[step * kBlock + d]);
      for (int d = 0; d < kBlock; ++d) v[d] = round_to<F>(value[step * kBlock + d]);
      int broken = 0;
      for (auto bits : v) broken |= (bits & kExponent) == kExponent;
      if (broken) std::fill_n(v, kBlock, 0), finite = false;
      constexpr int kRun = F == Format::bf16 ? 2 : 1;
      UNROLL for (int d = 0; d < kBlock; d += kRun) {
        std::memcpy(key_block + key_place<F>(token, step * kBlock + d), k + d, kRun * sizeof *k);
      }
      Element<F>* to = value_block + value_place<F>(token, step * kBlock);
      UNROLL for (int d = 0; d < kBlock; ++d) to[d * kRun] = v[d];
    }
    // The key carries the fault instead, to just those rows that do see this slot.
    if (!finite) key_block[key_place<F>(token, 0)] = round_to<F>(NAN);
  }

  // Copies one head's value from a slot to a token of any page of values.
  template <Format F>
  INLINE void copy_value(int slot, int head, std::byte* page, int token) const {
    const std::byte* from = values(slot / kPageSize, head);
    int source = slot % kPageSize;
    for (int step = 0; step < steps; ++step, from += block_bytes(F), page += block_bytes(F)) {
      if constexpr (F == Format::bf16) {  // Two tokens share each lane.
        UNROLL for (size_t at = 0; at < 4 * kBlock; at += sizeof(Words)) {
          Words value =
              load<Words>(from + source / 2 * 4 * kBlock + at) >> source % 2 * 16 & 0xffff;
          std::byte* to = page + token / 2 * 4 * kBlock + at;
          store(to, (load<Words>(to) & 0xffff0000u >> token % 2 * 16) | value << token % 2 * 16);
        }
      } else {
        constexpr size_t kBytes = kBlock * sizeof(Element<F>);
        std::memmove(page + token * kBytes, from + source * kBytes, kBytes);
      }
    }
  }

  void copy_slot(int source, int target) {
    with_float_format(format, [&]<Format F>() {
      for (int head = 0; head < heads; ++head) {
        copy_value<F>(source, head, values(target / kPageSize, head), target % kPageSize);
        auto* from = reinterpret_cast<Element<F>*>(keys(source / kPageSize, head));
        auto* to = reinterpret_cast<Element<F>*>(keys(target / kPageSize, head));
        for (int d = 0; d < head_dim; ++d) {
          to[key_place<F>(target % kPageSize, d)] = from[key_place<F>(source % kPageSize, d)];
        }
      }
    });
  }

 private:
  template <Format F>
  INLINE static int key_place(int token, int dimension) {
    return place_in_block(F, dimension, token);  // Blocks that follow in a run continue the inputs.
  }

  template <Format F>
  INLINE static int value_place(int token, int dimension) {
    return dimension / kBlock * kBlock * kBlock + place_in_block(F, token, dimension % kBlock);
  }

  template <Format F>
  INLINE static Element<F> round_to(float value) {
    if constexpr (F == Format::f32) return std::bit_cast<uint32_t>(value);
    else return F == Format::f16 ? to_f16(value) : to_bf16(value);
  }

  Memory memory_;
};

}  // namespace surefoot
