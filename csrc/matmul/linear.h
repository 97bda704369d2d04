#pragma once

#include "matmul/matrix.h"

namespace surefoot {

// out = activation(x * matrix + addend + bias) + residual. Both extras may be missing.
struct Product {
  const Matrix& matrix;
  In x;
  int rows;
  Out out;
  In residual = {};
  In addend = {};  // [rows][panels][32], in the order of a panel's outputs.
};

// The products must be independent: small ones, like those of experts, run side by side.
void linear(Machine& machine, std::span<const Product> products);

inline void linear(Machine& machine, const Matrix& matrix, In x, int rows, Out out,
                   In residual = {}) {
  Product product{matrix, x, rows, out, residual};
  linear(machine, std::span(&product, 1));
}

// Rounds float weights to symmetric integers of 4 or 8 bits, in groups of 32 with f16 scales.
void quantize(Machine& machine, In weights, int outputs, int bits, uint8_t* values,
              uint16_t* scales);

}  // namespace surefoot
