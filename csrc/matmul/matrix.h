// Weights, packed once into the order in which they are read.
#pragma once

#include <span>
#include <vector>

#include "base/machine.h"
#include "matmul/block.h"

namespace surefoot {

constexpr int kMostLeaves = 8;

// A matrix as Python hands it over: [outputs][columns], with a whole byte for each quantized value.
struct Unpacked {
  Format format;
  int outputs, columns;
  const void* values;  // If null, the weights and the scales are left for the caller to write.
  const float* bias = nullptr;
  Activation activation = Activation::none;
  bool gated = false;           // The first half of the outputs gates the second.
  std::span<const int> leaves;  // The columns of each leaf of a sum (tree.h). None stands for one.

  Format scale_format = Format::f32;  // Under fp4 it is fp8: e8m0 for mxfp4, e4m3 for nvfp4.
  int groups = 0, group_size = 0;
  const void* scales = nullptr;          // [outputs][groups]
  const uint8_t* zeros = nullptr;        // Likewise. Without them, the middle of the range is zero.
  std::span<const int32_t> order;        // The input that each column multiplies.
  const float* output_scales = nullptr;  // A second scale, for all of an output's weights.

  // With two levels, the scales are int8, and `zeros` holds the mins.
  int super_size = 0;
  const uint16_t *super_scales = nullptr, *super_mins = nullptr;  // [outputs][super-groups]
};

// What a product still lacks: fp4 values are doubled, and nvfp4's scales are read as 1/256 of
// theirs.
template <Format F>
constexpr float kScaleUnit = F == Format::nvfp4   ? 128
                             : F == Format::mxfp4 ? 0.5
                                                  : 1;

// With two levels, a step has a row of 32 bytes for each part's scales, and then one for any mins.
constexpr int byte_rows(Format format) { return parts_of(format) + has_mins(format); }

// The blocks of 32 outputs, one for each step along the inputs, and their scales and zeros.
struct Panel {
  const std::byte *scales, *zeros, *blocks;
  size_t bytes_per_block;
  Format scale_format;
  // For each step, where its group's 32 scales and zeros begin. With two levels, `zeros` holds the
  // super-groups' scales and mins, and this points into those: each step has its own groups.
  const int* group_starts;

  INLINE const std::byte* operator()(int step) const { return blocks + step * bytes_per_block; }

  INLINE Floats scale(int step, int output) const {
    if (scale_format == Format::f16) return usual_scale<Format::int4>(step, output);
    size_t index = group_starts[step] + output;
    if (scale_format == Format::f32) return load(scales + 4 * index);
    return from_bf16(load<Halves>(scales + 2 * index));
  }

  // Without asking how the scales are stored: fp4 has only one way, and the others usually f16.
  template <Format F>
  INLINE Floats usual_scale(int step, size_t output, int part = 0) const {
    if constexpr (is_two_level(F)) return product<F>(step, output, part, 0);
    size_t index = group_starts[step] + part * kBlock + output;
    if (F == Format::mxfp4) return (Floats)((Words)widen(load<Bytes>(scales + index)) << 24 >> 1);
    if (F == Format::nvfp4) return from_fp8_scaled(load<Bytes>(scales + index));
    return from_f16(load<Halves>(scales + 2 * index));
  }

  template <Format F>
  INLINE Floats min(int step, size_t output) const {
    return product<F>(step, output, 1, 1);
  }

  // One of a step's rows of bytes, times one of its super-group's rows. The product is exact.
  template <Format F>
  INLINE Floats product(int step, size_t output, int row, int super_row) const {
    const std::byte* factors = scales + (size_t(step) * byte_rows(F) + row) * kBlock + output;
    const std::byte* supers = zeros + 2 * (group_starts[step] + super_row * kBlock + output);
    return to_floats(widen(load<Bytes>(factors))) * from_f16(load<Halves>(supers));
  }

  // Measured from the middle of the range.
  INLINE Floats zero(int step, int output) const {
    return zeros ? to_floats(widen(load<Bytes>(zeros + group_starts[step] + output))) : Floats{};
  }

  template <Format F>
  Panel from(int step) const {
    const std::byte* own = is_two_level(F) ? scales + size_t(step) * byte_rows(F) * kBlock : scales;
    return {own, zeros, (*this)(step), bytes_per_block, scale_format, group_starts + step};
  }
};

// A gated panel holds 16 gates and then the 16 outputs that they gate.
class Matrix {
 public:
  Matrix(Machine& machine, const Unpacked& source);

  // A copy of a float matrix, rounded without unpacking it. Defined in quantize.cpp.
  Matrix to_int4(Machine& machine) const;

  const Format format;
  const Activation activation;
  const bool gated;
  const int columns, steps;
  const int width;  // Of the result.
  const int panel_width, panels;
  const std::vector<int32_t> order;
  std::vector<float> output_scales, bias;  // [panels][32], or empty.
  std::vector<int> leaf_ends;              // In steps.

  bool accepts(int inputs) const {
    return order.empty() ? inputs == columns : inputs > last_input_;
  }
  size_t panel_bytes() const { return blocks_offset_ + steps * block_bytes(format); }
  Panel panel(int index) const;

  // Unpacks one output's weights: an embedding.
  void read(int output, float* weights) const;

 private:
  template <Format F>
  void pack(const Unpacked& source, int panel);
  void lay_out_leaves(std::span<const int> leaves);
  void lay_out_two_levels(const Unpacked& source);
  void pack_two_levels(const Unpacked& source, size_t output, std::byte* start, int lane) const;

  Format scale_format_;
  bool has_zeros_;
  int last_input_ = 0;
  size_t zeros_offset_, blocks_offset_;
  std::vector<int> group_starts_;
  Memory memory_;
};

}  // namespace surefoot
