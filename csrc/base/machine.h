// What the ops of one backend share. It serves one caller at a time.
#pragma once

#include "base/memory.h"
#include "base/pool.h"

namespace surefoot {

struct Machine {
  explicit Machine(int threads, const std::vector<std::vector<int>>& cpus = {})
      : pool(threads, cpus) {}

  // Calls visit(row) for each row, on more than one thread only if that repays waking them.
  template <class Visit>
  void for_each_row(int rows, int width, const Visit& visit) {
    int batch = std::max(1, (1 << 14) / std::max(width, 1));
    pool.for_each(ceil_div(rows, batch), [&](int task) {
      for (int row = task * batch; row < std::min(rows, (task + 1) * batch); ++row) visit(row);
    });
  }

  Pool pool;
  Arena weights;
  Scratch inputs, partial_sums, expert_rows;
};

// Rows of floats, end to end.
template <class T>
struct RowsOf {
  T* data = nullptr;
  int width = 0;

  T* operator[](int row) const { return data + size_t(row) * width; }
  RowsOf from(int row) const { return {data ? (*this)[row] : nullptr, width}; }
  explicit operator bool() const { return data; }
  operator RowsOf<const T>() const { return {data, width}; }
};

using In = RowsOf<const float>;
using Out = RowsOf<float>;

}  // namespace surefoot
