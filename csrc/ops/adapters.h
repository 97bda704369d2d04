// LoRA: low-rank terms that some rows add to their products with some matrices.
#pragma once

#include <functional>
#include <unordered_map>

#include "matmul/linear.h"

namespace surefoot {

// A thin matrix, in strips of 16 outputs: a usual rank, and the gates of one gated panel. A strip
// keeps only the run of inputs in which it has weights, so fusing modules costs nothing.
struct ThinMatrix {
  static constexpr int kStrip = kBlock / 2;
  struct Strip {
    int first, depth;
    const std::byte* weights;  // [input][output], or for bf16 [input / 2][output][2].
  };

  std::vector<Strip> strips;
  Memory memory;

  int outputs() const { return int(strips.size()) * kStrip; }
};

// (x * a) * b. The outputs of `b` lie as those of its matrix do, panel by panel.
struct LowRank {
  std::shared_ptr<const Matrix> matrix;  // So that no other matrix gets its address.
  Format format;
  int inputs;
  ThinMatrix a, b;
};

class Adapter {
 public:
  // `a` is [rank][inputs] and `b` is [outputs][rank], in a float format.
  void add(std::shared_ptr<const Matrix> matrix, Format format, int inputs, int rank, const void* a,
           const void* b);

  const LowRank* find(const Matrix& matrix) const {
    auto found = terms_.find(&matrix);
    return found == terms_.end() ? nullptr : &found->second;
  }

 private:
  Arena arena_;
  std::unordered_map<const Matrix*, LowRank> terms_;
};

// Which adapter each row of a batch has. Rows past the end have none.
class AdapterRows {
 public:
  std::vector<std::shared_ptr<const Adapter>> rows;

  // Gives the row of the batch from which a product's row comes.
  using Origin = std::function<int(size_t product, int row)>;

  // Sets the addends of the products to which an adapter adds. They last until the next call.
  void apply(Machine& machine, std::span<Product> products, const Origin& origin = {});

 private:
  Scratch results_;
};

}  // namespace surefoot
