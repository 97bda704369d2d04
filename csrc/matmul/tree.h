// A sum that ranks may share is cut into leaves. Each is summed from zero, and they are added in
// pairs, as the ranks' results are. So one rank gets the bits that several would.
#pragma once

#include <bit>

#include "matmul/matrix.h"

namespace surefoot {

// The sums of some rows over one panel, as a stack: finished subtrees, and then the open leaf.
struct SumTree {
  static constexpr int kMostLevels = std::bit_width(unsigned{kMostLeaves});
  static int levels(const Matrix& matrix) { return std::bit_width(matrix.leaf_ends.size()); }

  const Matrix& matrix;
  int panel, rows;
  float* sums;  // [level][stride]. After the last step, level 0 holds the result.
  int stride;

  // Adds the steps from `step` up to `end`, by multiply(step, count, sums, resume) in each leaf.
  template <class Multiply>
  INLINE void add(int step, int end, const Multiply& multiply) const {
    const int* ends = matrix.leaf_ends.data();
    for (unsigned leaf = 0; step < end; ++leaf) {
      if (ends[leaf] <= step) continue;
      int stop = std::min(end, ends[leaf]);
      float* open = sums + std::popcount(leaf) * stride;
      multiply(step, stop - step, open, step > (leaf ? ends[leaf - 1] : 0));
      if (stop == ends[leaf]) close(open, std::countr_one(leaf));
      step = stop;
    }
  }

 private:
  // Scales a finished leaf, and adds it to the subtrees that it completes.
  INLINE void close(float* leaf, int subtrees) const {
    int count = rows * kBlock;
    if (!matrix.output_scales.empty()) {
      const float* scales = &matrix.output_scales[panel * kBlock];
      for (int i = 0; i < count; i += kLanes) {
        store(leaf + i, load(leaf + i) * load(scales + i % kBlock));
      }
    }
    for (float* right = leaf; subtrees--; right -= stride) {
      float* left = right - stride;
      for (int row = 0; row < count; row += kBlock) {
        UNROLL for (int i = 0; i < kBlock; i += kLanes) {
          store(left + row + i, load(left + row + i) + load(right + row + i));
        }
      }
    }
  }
};

}  // namespace surefoot
