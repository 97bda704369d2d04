#pragma once

#include "matmul/matrix.h"

namespace surefoot {

// out = activation(x * matrix + bias) + residual. The residual may be missing.
void linear(Machine& machine, const Matrix& matrix, In x, int rows, Out out, In residual = {});

// Rounds float weights to symmetric integers of 4 or 8 bits, in groups of 32 with f16 scales.
void quantize(Machine& machine, In weights, int outputs, int bits, uint8_t* values,
              uint16_t* scales);

}  // namespace surefoot
