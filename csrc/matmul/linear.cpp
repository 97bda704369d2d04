// Threads split the panels, never the inputs: each sum keeps one order for any number of threads.
#include "matmul/linear.h"

#include <unistd.h>

#include "matmul/float_kernel.h"
#include "matmul/integer_kernel.h"
#include "matmul/tree.h"

namespace surefoot {
namespace {

// Every panel reads all of the inputs at hand, so those should stay in a core's own cache.
size_t input_budget() {
  static const size_t bytes = [] {
    long cache = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return std::max(cache, 512L << 10) / 2;
  }();
  return bytes;
}

// The size of equal parts, of at most about `most`, in multiples of `unit`.
int even_part(int count, int most, int unit) {
  return round_up(ceil_div(count, ceil_div(count, std::max(most, unit))), unit);
}

// Groups of rows share the prefetching of the next panel equally, so they should be equally long.
// But an AMX tile, of 16, costs the same however few rows it holds.
int group_size(int rows, int most) { return most % 16 == 0 ? most : even_part(rows, most, 1); }

// The rows of a product that one pass over its weights serves.
struct Part : Product {
  int rows_before;  // Those of the earlier parts of its batch.

  // Calls put(step, inputs) with each 32 inputs of a row, in the matrix's order.
  template <class Put>
  INLINE void read_row(int row, const Put& put) const {
    const float* inputs = x[row];
    int whole = matrix.order.empty() ? matrix.columns / kBlock : 0;
    for (int step = 0; step < whole; ++step) put(step, inputs + step * kBlock);
    for (int step = whole; step < matrix.steps; ++step) {
      float picked[kBlock] = {};
      for (int k = step * kBlock; k < std::min((step + 1) * kBlock, matrix.columns); ++k) {
        picked[k % kBlock] = inputs[matrix.order.empty() ? k : matrix.order[k]];
      }
      put(step, picked);
    }
  }

  // Rows lie pages apart, where the hardware fetches nothing ahead, so `write` would wait for each.
  INLINE void prefetch_results(int panel, int first_row, int count) const {
    int first = panel * matrix.panel_width;
    for (int row = first_row; row < first_row + count; ++row) {
      for (int i = first; i < first + matrix.panel_width; i += kCacheLine / sizeof(float)) {
        __builtin_prefetch(out[row] + i, 1);
        if (residual) __builtin_prefetch(residual[row] + i);
      }
      if (addend) prefetch_floats(addend[row] + panel * kBlock, kBlock);
    }
  }

  // Turns some rows' finished sums over one panel into results.
  // It overwrites the sums. Each stage is a loop of its own, in which many vectors are in flight.
  void write(int panel, int first_row, int count, float* sums) const {
    float* end = sums + count * kBlock;
    auto update = [=]<int kWidth>(const auto& change) {
      for (float* row = sums; row < end; row += kBlock) {
        UNROLL for (int i = 0; i < kWidth; i += kLanes) store(row + i, change(row + i, i));
      }
    };
    for (int row = 0; addend && row < count; ++row) {
      const float* own = addend[first_row + row] + panel * kBlock;
      float* sum = sums + row * kBlock;
      UNROLL for (int i = 0; i < kBlock; i += kLanes) store(sum + i, load(sum + i) + load(own + i));
    }
    if (!matrix.bias.empty()) {
      const float* bias = &matrix.bias[panel * kBlock];
      update.operator()<kBlock>([=](float* sum, int i) { return load(sum) + load(bias + i); });
    }
    if (Activation kind = matrix.activation; matrix.gated) {
      update.operator()<kBlock / 2>(
          [=](float* sum, int) { return activate_gated(kind, load(sum), load(sum + kBlock / 2)); });
    } else if (kind != Activation::none) {
      update.operator()<kBlock>([=](float* sum, int) { return activate(kind, load(sum)); });
    }
    int first = panel * matrix.panel_width;
    int width = std::min(matrix.panel_width, matrix.width - first);
    Out to = out.from(first_row);
    In add = residual.from(first_row);
    for (int row = 0; row < count; ++row, sums += kBlock) {
      for (int i = 0; i < width; i += kLanes) {
        Floats value = load(sums + i);
        if (add) value += load_some(add[row] + first + i, width - i);
        store_some(to[row] + first + i, value, width - i);
      }
    }
  }
};

// Parts whose matrices have one shape and format. All their panels go into one parallel loop.
struct Batch {
  std::vector<Part> parts;

  const Matrix& shape() const { return parts[0].matrix; }
  int rows() const { return parts.empty() ? 0 : parts.back().rows_before + parts.back().rows; }
  int panels() const { return int(parts.size()) * shape().panels; }
  const Part& part_of(int panel) const { return parts[panel / shape().panels]; }

  bool accepts(const Matrix& matrix) const {
    const Matrix& own = shape();
    return matrix.format == own.format && matrix.steps == own.steps &&
           matrix.panels == own.panels && matrix.leaf_ends == own.leaf_ends;
  }

  // Calls visit(part, row) for each row of each part.
  template <class Visit>
  void for_each_row(Machine& machine, int width, const Visit& visit) const {
    machine.for_each_row(rows(), width, [&](int row) {
      const Part& part = *std::prev(std::ranges::upper_bound(parts, row, {}, &Part::rows_before));
      visit(part, row - part.rows_before);
    });
  }
};

template <Format F>
constexpr int kFloatPartRows = kUsesAmx<F> ? 256 : 96;

// All rows multiply one piece of a panel while the next piece is fetched. Two long panels would not
// fit into a core's own cache. Pieces are measured only with AVX2, so the other sets take it whole.
constexpr int kWhole = 1 << 24;
#ifdef SUREFOOT_AVX2
template <Format F>
constexpr int kPieceSteps = (64 << 10) / block_bytes(F);
#else
template <Format F>
constexpr int kPieceSteps = kWhole;
#endif

// What to fetch while `rows` multiply `steps` blocks of a panel: as many from `ahead`, if any
// follow.
template <Format F>
PanelPrefetch plan_prefetch([[maybe_unused]] const Panel& panel, const std::byte* ahead, int steps,
                            int rows) {
  size_t bytes = steps * block_bytes(F);
#ifdef SUREFOOT_AMX
  // One tile of rows only waits for memory. Sparse hints just ahead of it then measure best.
  if (kUsesAmx<F> && rows <= kAmxRows) return {panel(4), bytes, steps, 1, 8 * kCacheLine};
#elif defined(SUREFOOT_BF16_DOT)
  // So few rows take so few instructions that the hardware alone fetches ahead best.
  if (F == Format::bf16 && rows <= kTileRows / 2) return {};
#endif
  if (!ahead) return {};
  return prefetch_panel(ahead, bytes, steps * float_passes<F>(rows),
                        steps * ceil_div(rows, kFloatRows<F>) * float_ticks(F), 4);
}

template <Format F>
void multiply_by_floats(Machine& machine, const Batch& batch) {
  int steps = batch.shape().steps, panels = batch.shape().panels;
  auto* data = machine.inputs.get<Input<F>>(size_t(batch.rows()) * steps * kBlock);
  auto group_at = [&](const Part& part, int row, int group) {
    size_t first = size_t(part.rows_before + row) * steps;
    return Inputs<F>{data + first * kBlock, std::min(group, part.rows - row)};
  };
  batch.for_each_row(machine, batch.shape().columns, [&](const Part& part, int row) {
    int group = group_size(part.rows, kFloatRows<F>);
    Inputs<F> inputs = group_at(part, row / group * group, group);
    part.read_row(row, [&](int step, const float* x) {
      Input<F>* to = inputs.at(step, row % group);
      UNROLL for (int k = 0; k < kBlock; k += kLanes) store_input(to + k, load(x + k));
    });
  });

  // Long rows go in stretches. The sums wait in memory between them, for a run of panels at a time.
  size_t most_rows = std::ranges::max_element(batch.parts, {}, &Part::rows)->rows;
  int stretch = even_part(steps, input_budget() / (most_rows * kBlock * sizeof *data), 1);
  int run = stretch < steps ? even_part(batch.panels(), 512, 1) : batch.panels();
  int row_sums = SumTree::levels(batch.shape()) * kBlock;
  size_t panel_sums = round_up(most_rows, kFloatRows<F>) * row_sums;
  float* partial = stretch < steps ? machine.partial_sums.get<float>(run * panel_sums) : nullptr;

  auto multiply = [&](int first_panel, int task, int first) {
    const Part& part = batch.part_of(first_panel + task);
    int rows = part.rows, group = group_size(rows, kFloatRows<F>);
    int index = (first_panel + task) % panels, end = std::min(first + stretch, steps);
    int piece = even_part(end - first, kPieceSteps<F>, 1);
    shape_tiles<F>();
    constexpr int kOwnRows = kPieceSteps<F> < kWhole ? kFloatPartRows<F> : kFloatRows<F>;
    alignas(64) float own[kOwnRows * SumTree::kMostLevels * kBlock];
    for (int step = first; step < end; step += piece) {
      int count = std::min(piece, end - step);
      bool is_last = step + count == steps;
      Panel panel = part.matrix.panel(index);
      const std::byte* ahead = step + count < end ? panel(step + count) : nullptr;
      if (int next = first_panel + Pool::upcoming(); !ahead && next >= first_panel) {
        ahead = batch.part_of(next).matrix.panel(next % panels)(first);
      }
      PanelPrefetch prefetch = plan_prefetch<F>(panel.from<F>(step), ahead, count, rows);
      for (int row = 0; row < rows; row += group) {
        Inputs<F> inputs = group_at(part, row, group);
        float* sums = partial         ? partial + task * panel_sums + row * row_sums
                      : piece < steps ? own + row * row_sums
                                      : own;
        if (is_last) part.prefetch_results(index, row, inputs.rows_per_step);
        SumTree tree{part.matrix, index, inputs.rows_per_step, sums, group * kBlock};
        tree.add(step, step + count, [&](int from, int length, float* to, bool resume) {
          multiply_floats<F>(inputs.from(from, 0), tree.rows, panel.from<F>(from), length, to,
                             resume, prefetch);
        });
        if (is_last) part.write(index, row, inputs.rows_per_step, sums);
      }
    }
  };
  for (int panel = 0; panel < batch.panels(); panel += run) {
    for (int first = 0; first < steps; first += stretch) {
      int count = std::min(run, batch.panels() - panel);
      machine.pool.for_each(count, [&](int task) { multiply(panel, task, first); });
    }
  }
}

template <Format F>
void multiply_by_integers(Machine& machine, const Batch& batch) {
  int steps = batch.shape().steps, panels = batch.shape().panels;
  constexpr size_t kValueBytes = IntegerInputs<F>::kValueBytes;
  size_t runs = size_t(batch.rows()) * steps;
  auto* values = machine.inputs.get<int8_t>(runs * IntegerInputs<F>::kStepBytes);
  auto* scales = reinterpret_cast<InputScale*>(values + runs * kValueBytes);
  auto group_at = [&](const Part& part, int row, int group) {
    size_t first = size_t(part.rows_before + row) * steps;
    return IntegerInputs<F>{values + first * kValueBytes, scales + first,
                            std::min(group, part.rows - row)};
  };
  batch.for_each_row(machine, 2 * batch.shape().columns, [&](const Part& part, int row) {
    int group = group_size(part.rows, kIntegerRows<F>);
    IntegerInputs<F> inputs = group_at(part, row / group * group, group);
    part.read_row(row, [&](int step, const float* x) { inputs.set(step, row % group, x); });
  });

  machine.pool.for_each(batch.panels(), [&](int task) {
    const Part& part = batch.part_of(task);
    int index = task % panels, rows = part.rows, group = group_size(rows, kIntegerRows<F>);
    PanelPrefetch prefetch;
    if (int next = Pool::upcoming(); next >= 0) {
      const Matrix& ahead = batch.part_of(next).matrix;
      int blocks = steps * ceil_div(rows, group);
      prefetch = prefetch_panel(ahead.panel(next % panels).scales, ahead.panel_bytes(), blocks,
                                blocks * integer_ticks(F), 2);
    }
    IntegerKernel<F> kernel(part.matrix.panel(index), steps, prefetch);
    alignas(64) float sums[kIntegerRows<F> * SumTree::kMostLevels * kBlock];
    for (int row = 0; row < rows; row += group) {
      IntegerInputs<F> inputs = group_at(part, row, group);
      part.prefetch_results(index, row, inputs.rows_per_step);
      SumTree tree{part.matrix, index, inputs.rows_per_step, sums, group * kBlock};
      tree.add(0, steps, [&](int from, int length, float* to, bool) {
        kernel.multiply(inputs, from, length, to);
      });
      part.write(index, row, inputs.rows_per_step, sums);
    }
  });
}

void multiply(Machine& machine, const Batch& batch) {
  with_format(batch.shape().format, [&]<Format F>() {
    if constexpr (is_integer(F)) multiply_by_integers<F>(machine, batch);
    else multiply_by_floats<F>(machine, batch);
  });
}

// Enough rows to hide the reading of the weights behind the arithmetic.
int part_size(const Matrix& matrix, int rows) {
  int size = 0;
  with_format(matrix.format, [&]<Format F>() {
    size = is_integer(F)
               ? even_part(rows, input_budget() / (matrix.steps * IntegerInputs<F>::kStepBytes),
                           kIntegerRows<F>)
               : even_part(rows, kFloatPartRows<F>, kFloatRows<F>);
  });
  return size;
}

}  // namespace

void linear(Machine& machine, std::span<const Product> products) {
  constexpr int kBatchRows = 64;  // From here on, a barrier costs little beside the arithmetic.
  Batch batch;
  for (const auto& [matrix, x, rows, out, residual, addend] : products) {
    int size = rows ? part_size(matrix, rows) : 0;
    for (int row = 0; row < rows; row += size) {
      int count = std::min(size, rows - row);
      if (batch.rows() && (batch.rows() + count > kBatchRows || !batch.accepts(matrix))) {
        multiply(machine, batch);
        batch.parts.clear();
      }
      batch.parts.push_back(
          {{matrix, x.from(row), count, out.from(row), residual.from(row), addend.from(row)},
           batch.rows()});
    }
  }
  if (batch.rows()) multiply(machine, batch);
}

}  // namespace surefoot
