// Norms of one vector. `out` may be `x`.
#pragma once

#include "base/numeric.h"

namespace surefoot {

inline void rms_norm(const float* x, int width, const float* weight, float eps, float* out) {
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    Floats value = load_some(x + i, width - i);
    squares = fma(value, value, squares);
  }
  float factor = 1 / std::sqrt(sum_of(squares) / width + eps);
  for (int i = 0; i < width; i += kLanes) {
    int left = width - i;
    store_some(out + i, load_some(x + i, left) * factor * load_some(weight + i, left), left);
  }
}

inline void layer_norm(const float* x, int width, const float* weight, const float* bias, float eps,
                       float* out) {
  Floats sum{};
  for (int i = 0; i < width; i += kLanes) sum += load_some(x + i, width - i);
  float mean = sum_of(sum) / width;
  for (int i = 0; i < width; ++i) out[i] = x[i] - mean;
  rms_norm(out, width, weight, eps, out);
  for (int i = 0; i < width; ++i) out[i] += bias[i];
}

}  // namespace surefoot
