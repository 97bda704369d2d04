#include "matmul/matrix.h"

#include <bit>

namespace surefoot {
namespace {

constexpr int middle_of(Format format) { return format == Format::int4 ? 8 : 128; }

// Copies one output's inputs to their places in a block, a lane's worth at a time.
template <Format F>
INLINE void pack_output(const Element<F>* values, Element<F>* block, int output) {
  auto to = [&](int k) { return block + place_in_block(F, k, output); };
  auto word = [&](int k) { return load<uint32_t>(values + k); };
  if constexpr (has_nibbles(F)) {
    UNROLL for (int k = 0; k < kBlock / 2; k += 4) {
      store(to(k), (word(k) & 0x0f0f0f0f) | (word(k + kBlock / 2) & 0x0f0f0f0f) << 4);
    }
    if (bits_of(F) == 4) return;
    UNROLL for (int k = 0; k < kBlock; k += 4) {
      auto [at, shift] = high_place(F, k, output);
      uint32_t high = word(k) >> 4 & high_mask(F) * 0x01010101;
      store(block + at, (shift ? load<uint32_t>(block + at) : 0) | high << shift);
    }
  } else if constexpr (F == Format::int8) {
    UNROLL for (int k = 0; k < kBlock; k += 4) store(to(k), word(k) ^ 0x80808080);
  } else if constexpr (F == Format::bf16) {
    UNROLL for (int k = 0; k < kBlock; k += 2) store(to(k), word(k));
  } else {
    UNROLL for (int k = 0; k < kBlock; ++k) * to(k) = values[k];
  }
}

template <Format F>
float read_weight(const Element<F>* block, int input, int output) {
  Element<F> bits = block[place_in_block(F, input, output)];
  if constexpr (F == Format::f32) return std::bit_cast<float>(bits);
  if constexpr (F == Format::f16) return from_f16(bits);
  if constexpr (F == Format::bf16) return from_bf16(bits);
  if constexpr (F == Format::fp8) return from_fp8_scaled(int8_t(bits) - Bytes{})[0] * 256;
  if constexpr (F == Format::int8) return int8_t(bits);
  int nibble = input < kBlock / 2 ? bits & 15 : bits >> 4;
  if constexpr (F == Format::iq4) return kIq4Levels[nibble];
  if constexpr (F == Format::q4_k) return nibble;
  if constexpr (F == Format::q5_k || F == Format::q6_k) {
    auto [at, shift] = high_place(F, input, output);
    return (nibble | (block[at] >> shift & high_mask(F)) << 4) - (F == Format::q6_k ? 32 : 0);
  }
  return is_fp4(F) ? kDoubledFp4[nibble] * kScaleUnit<F> : nibble - 8;
}

}  // namespace

Matrix::Matrix(Machine& machine, const Unpacked& source)
    : format(source.format),
      activation(source.activation),
      gated(source.gated),
      columns(source.columns),
      steps(ceil_div(columns, kBlock)),
      width(gated ? source.outputs / 2 : source.outputs),
      panel_width(gated ? kBlock / 2 : kBlock),
      panels(ceil_div(width, panel_width)),
      order(source.order.begin(), source.order.end()),
      output_scales(source.output_scales ? panels * kBlock : 0),
      bias(source.bias ? panels * kBlock : 0),
      scale_format_(source.scale_format),
      has_zeros_(source.zeros),
      group_starts_(steps) {
  require(width > 0 && columns > 0, "a matrix cannot be empty");
  require(!gated || source.outputs % 2 == 0, "a gated matrix needs an even number of outputs");
  require(order.empty() || int(order.size()) == columns, "the order needs one input per column");
  require(is_scaled(format) == bool(source.scales) || !source.values,
          "quantized matrices alone have scales");
  require((is_integer(format) && !is_fp4(format)) || !has_zeros_, "zeros need integers");
  if (is_two_level(format)) require(scale_format_ == Format::int8, "the scales must be int8");
  else
    require(is_fp4(format) ? scale_format_ == Format::fp8 : !is_scaled(scale_format_),
            "scales must be floats, of a byte each for fp4 alone");
  for (int input : order) {
    require(input >= 0, "the order names a negative input");
    last_input_ = std::max(last_input_, input);
  }
  if (is_scaled(format)) {
    int size = source.group_size;
    if (is_fp4(format) || is_two_level(format))
      require(size == kBlock / parts_of(format), "this format has a fixed group size");
    else
      require(size > 0 && (size % kBlock == 0 || size >= columns), "groups must be whole blocks");
    require(source.groups == ceil_div(columns, size), "the scales do not match the groups");
    for (int step = 0; step < steps; ++step) group_starts_[step] = step * kBlock / size * kBlock;
  }
  lay_out_leaves(source.leaves);
  size_t scales = round_up(source.groups, parts_of(format)) * kBlock;
  zeros_offset_ = scales * bits_of(scale_format_) / 8;
  blocks_offset_ = round_up(zeros_offset_ + (has_zeros_ ? scales : 0), kCacheLine);
  if (is_two_level(format)) lay_out_two_levels(source);
  memory_ = machine.weights.take(panels * panel_bytes());
  if (!source.values) return;
  with_format(format, [&]<Format F>() {
    machine.pool.for_each(panels, [&](int panel) { pack<F>(source, panel); });
  });
}

void Matrix::lay_out_leaves(std::span<const int> leaves) {
  if (leaves.empty()) return leaf_ends.push_back(steps);
  require(std::has_single_bit(leaves.size()) && leaves.size() <= kMostLeaves,
          "a sum has 1, 2, 4 or 8 leaves");
  int end = 0;
  for (int size : leaves) {
    require(size > 0 && size % kBlock == 0 && size <= columns - end,
            "leaves must be whole blocks of the matrix");
    leaf_ends.push_back((end += size) / kBlock);
  }
  require(end == columns, "the leaves must cover the columns");
}

void Matrix::lay_out_two_levels(const Unpacked& source) {
  int size = source.super_size, super_rows = 1 + has_mins(format);
  require(columns % kBlock == 0, "two levels of scales need whole blocks");
  require(source.super_scales && size > 0 && size % kBlock == 0,
          "two levels of scales need super-groups of whole blocks");
  require(has_zeros_ == has_mins(format) && has_zeros_ == bool(source.super_mins),
          "q4_k and q5_k alone have mins, on both levels");
  for (int step = 0; step < steps; ++step) {
    group_starts_[step] = step * kBlock / size * super_rows * kBlock;
  }
  has_zeros_ = true;
  zeros_offset_ = size_t(steps) * byte_rows(format) * kBlock;
  size_t supers = group_starts_.back() + super_rows * kBlock;
  blocks_offset_ = round_up(zeros_offset_ + supers * sizeof(uint16_t), kCacheLine);
}

void Matrix::pack_two_levels(const Unpacked& source, size_t output, std::byte* start,
                             int lane) const {
  const auto* scales = static_cast<const std::byte*>(source.scales) + output * source.groups;
  auto* supers = reinterpret_cast<uint16_t*>(start + zeros_offset_) + lane;
  size_t first_super = output * ceil_div(columns, source.super_size);
  for (int step = 0, parts = parts_of(format); step < steps; ++step) {
    std::byte* bytes = start + size_t(step) * byte_rows(format) * kBlock + lane;
    size_t super = first_super + step * kBlock / source.super_size;
    for (int part = 0; part < parts; ++part) bytes[part * kBlock] = scales[step * parts + part];
    supers[group_starts_[step]] = source.super_scales[super];
    if (!has_mins(format)) continue;
    bytes[kBlock] = std::byte(source.zeros[output * steps + step]);
    supers[group_starts_[step] + kBlock] = source.super_mins[super];
  }
}

Panel Matrix::panel(int index) const {
  const std::byte* start = memory_.get() + index * panel_bytes();
  const std::byte* zeros = has_zeros_ ? start + zeros_offset_ : nullptr;
  return {start,
          zeros,
          start + blocks_offset_,
          block_bytes(format),
          scale_format_,
          group_starts_.data()};
}

// Padding stays zero. Padded inputs are zero as well, so it adds nothing to any sum.
template <Format F>
void Matrix::pack(const Unpacked& source, int panel) {
  std::byte* start = memory_.get() + panel * panel_bytes();
  size_t scale_bytes = bits_of(scale_format_) / 8;
  for (int lane = 0; lane < kBlock; ++lane) {
    size_t output = panel * panel_width + lane % panel_width;
    if (int(output) >= width) continue;
    if (lane >= panel_width) output += width;

    const auto* values = static_cast<const Element<F>*>(source.values) + output * columns;
    for (int step = 0; step < steps; ++step, values += kBlock) {
      auto* block = reinterpret_cast<Element<F>*>(start + blocks_offset_ + step * block_bytes(F));
      if (int left = columns - step * kBlock; left >= kBlock) {
        pack_output<F>(values, block, lane);
      } else {
        Element<F> padded[kBlock] = {};
        std::copy_n(values, left, padded);
        pack_output<F>(padded, block, lane);
      }
    }
    if (is_two_level(F)) pack_two_levels(source, output, start, lane);
    for (int group = 0; !is_two_level(F) && group < source.groups; ++group) {
      size_t from = output * source.groups + group, to = group * kBlock + lane;
      const auto* scale = static_cast<const std::byte*>(source.scales) + from * scale_bytes;
      std::memcpy(start + to * scale_bytes, scale, scale_bytes);
      if (has_zeros_) start[zeros_offset_ + to] = std::byte(source.zeros[from] - middle_of(F));
    }
    if (source.output_scales) output_scales[panel * kBlock + lane] = source.output_scales[output];
    if (source.bias) bias[panel * kBlock + lane] = source.bias[output];
  }
}

void Matrix::read(int output, float* weights) const {
  Panel blocks = panel(output / kBlock);
  int lane = output % kBlock, vector = lane / kLanes * kLanes;
  with_format(format, [&]<Format F>() {
    constexpr int kPart = kBlock / parts_of(F);
    for (int first = 0; first < columns; first += kPart) {
      int step = first / kBlock;
      const auto* block = reinterpret_cast<const Element<F>*>(blocks(step));
      Floats scales = splat(1.0f);
      if (is_fp4(F) || is_two_level(F))
        scales = blocks.usual_scale<F>(step, vector, first % kBlock / kPart);
      else if (is_scaled(F)) scales = blocks.scale(step, vector);
      float scale = scales[lane % kLanes];
      float zero = is_two_level(F) ? 0 : blocks.zero(step, vector)[lane % kLanes];
      float min = has_mins(F) ? blocks.min<F>(step, vector)[lane % kLanes] : 0;
      for (int k = first; k < std::min(first + kPart, columns); ++k) {
        weights[k] = (read_weight<F>(block, k % kBlock, lane) - zero) * scale - min;
      }
    }
  });
  for (int k = 0; k < columns && !output_scales.empty(); ++k) weights[k] *= output_scales[output];
}

}  // namespace surefoot
