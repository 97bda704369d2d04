// Rows of one adapter share a read of its weights. Each sums its even and its odd inputs in order.
#include "ops/adapters.h"

#include <algorithm>

namespace surefoot {
namespace {

using Strip = ThinMatrix::Strip;
constexpr int kStrip = ThinMatrix::kStrip, kVectors = kStrip / kLanes;
constexpr int kRows = kTileRows / 2;     // In registers, with two sums for each output.
constexpr int kGroupRows = 3 * kRows;    // Of a task.
constexpr int kStripsPerTask = 32;       // Of `b`, whose strips are short.
constexpr size_t kPrefetchBytes = 2048;  // Strips lie end to end, so this runs on into the next.

// `source(output)` gives an output's row of `values`, or a negative number for padding.
template <Format F, class Source>
ThinMatrix pack(Arena& arena, const void* values, int inputs, int outputs, const Source& source) {
  auto row = [&](int output) {
    int index = source(output);
    return index < 0 ? nullptr : static_cast<const Element<F>*>(values) + size_t(index) * inputs;
  };
  ThinMatrix thin;
  size_t size = 0;
  for (int output = 0; output < outputs; output += kStrip) {
    int first = inputs, end = 0;
    for (int i = 0; i < kStrip; ++i) {
      const Element<F>* weights = row(output + i);
      for (int k = 0; weights && k < first; ++k) first = weights[k] ? k : first;
      for (int k = inputs; weights && k > end; --k) end = weights[k - 1] ? k : end;
    }
    thin.strips.push_back({end ? first : 0, end ? end - first : 0, nullptr});
    size += size_t(round_up(thin.strips.back().depth, 2)) * kStrip;
  }
  thin.memory = arena.take(size * sizeof(Element<F>));
  auto* to = reinterpret_cast<Element<F>*>(thin.memory.get());
  for (int output = 0; auto& [first, depth, packed] : thin.strips) {
    packed = reinterpret_cast<std::byte*>(to);
    for (int i = 0; i < kStrip; ++i) {
      const Element<F>* weights = row(output++);
      for (int k = 0; weights && k < depth; ++k) {
        to[F == Format::bf16 ? (k / 2 * kStrip + i) * 2 + k % 2 : k * kStrip + i] =
            weights[first + k];
      }
    }
    to += size_t(round_up(depth, 2)) * kStrip;
  }
  return thin;
}

// One vector of the weights of the first or the second of a pair of inputs.
template <Format F>
INLINE Floats load_weights(const Element<F>* pair, int odd, int vector) {
  if constexpr (F == Format::bf16) {
    Words both = load<Words>(pair + 2 * vector * kLanes);
    return (Floats)(odd ? both & 0xffff0000u : both << 16);
  }
  const Element<F>* at = pair + odd * kStrip + vector * kLanes;
  return F == Format::f16 ? from_f16(load<Halves>(at)) : load(at);
}

template <Format F, int R>
void multiply_strips(std::span<const Strip> strips, const float* const* x, float* const* out,
                     int output) {
  for (auto [first, depth, packed] : strips) {
    auto* pair = reinterpret_cast<const Element<F>*>(packed);
    Floats sum[2][R][kVectors] = {};
    auto add = [&](int k, int odd) __attribute__((always_inline)) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats w = load_weights<F>(pair, odd, v);
        UNROLL for (int r = 0; r < R; ++r) sum[odd][r][v] = fma(splat(x[r][k]), w, sum[odd][r][v]);
      }
    };
    for (int k = first; k + 1 < first + depth; k += 2, pair += 2 * kStrip) {
      __builtin_prefetch(reinterpret_cast<const std::byte*>(pair) + kPrefetchBytes);
      add(k, 0), add(k + 1, 1);
    }
    if (depth % 2) add(first + depth - 1, 0);
    UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < kVectors; ++v) {
      store(out[r] + output + v * kLanes, sum[0][r][v] + sum[1][r][v]);
    }
    output += kStrip;
  }
}

// Some strips of a thin matrix, for some rows that have one term.
struct Task {
  Format format;
  const ThinMatrix* thin;
  int first_strip, strips, first_row, rows;

  void run(const float* const* x, float* const* out) const {
    std::span own = std::span(thin->strips).subspan(first_strip, strips);
    with_float_format(format, [&]<Format F>() {
      for (int row = first_row; row < first_row + rows; row += kRows) {
        with_rows<kRows>(std::min(kRows, first_row + rows - row), [&]<int R>() {
          multiply_strips<F, R>(own, x + row, out + row, first_strip * kStrip);
        });
      }
    });
  }
};

struct AdaptedRow {
  const LowRank* term;  // None if only other rows of the product have one.
  size_t product;
  int row;
};

}  // namespace

void Adapter::add(std::shared_ptr<const Matrix> matrix, Format format, int inputs, int rank,
                  const void* a, const void* b) {
  auto of_rank = [&](int output) { return output < rank ? output : -1; };
  auto of_panels = [&, width = matrix->width, panel_width = matrix->panel_width](int output) {
    int column = output / kBlock * panel_width + output % panel_width;
    return column < width ? column + output % kBlock / panel_width * width : -1;
  };
  with_float_format(format, [&]<Format F>() {
    terms_[matrix.get()] = {matrix, format, inputs, pack<F>(arena_, a, inputs, rank, of_rank),
                            pack<F>(arena_, b, rank, matrix->panels * kBlock, of_panels)};
  });
}

void AdapterRows::apply(Machine& machine, std::span<Product> products, const Origin& origin) {
  if (rows.empty()) return;
  auto addend_width = [&](size_t product) { return products[product].matrix.panels * kBlock; };
  std::vector<AdaptedRow> adapted;
  adapted.reserve(rows.size());
  size_t addend_floats = 0, inner_floats = 0;
  for (size_t product = 0; product < products.size(); ++product) {
    size_t before = adapted.size(), inner_before = inner_floats;
    for (int row = 0; row < products[product].rows; ++row) {
      size_t own = origin ? origin(product, row) : row;
      const LowRank* term =
          own < rows.size() && rows[own] ? rows[own]->find(products[product].matrix) : nullptr;
      require(!term || term->inputs <= products[product].x.width, "an adapter does not fit");
      adapted.push_back({term, product, row});
      inner_floats += term ? term->a.outputs() : 0;
    }
    if (inner_floats == inner_before) adapted.resize(before);
    std::ranges::sort(adapted.begin() + before, adapted.end(), {},
                      [](const AdaptedRow& each) { return std::pair(each.term, each.row); });
    addend_floats += (adapted.size() - before) * addend_width(product);
  }
  if (adapted.empty()) return;

  float* next_addend = results_.get<float>(addend_floats + inner_floats);
  float* next_inner = next_addend + addend_floats;
  int count = int(adapted.size());
  std::vector<const float*> x(count);
  std::vector<float*> inner(count), out(count);
  std::vector<Task> by_a, by_b;
  by_a.reserve(4 * count), by_b.reserve(8 * count);
  std::vector<int> plain;
  Out addend;
  for (int i = 0, group = 0; i < count; ++i) {
    auto [term, product, row] = adapted[i];
    if (i == 0 || product != adapted[i - 1].product) {
      products[product].addend = addend = {next_addend, addend_width(product)};
      next_addend = addend[products[product].rows];
    }
    x[i] = products[product].x[row], inner[i] = next_inner, out[i] = addend[row];
    if (!term) {
      plain.push_back(i), group = i + 1;
      continue;
    }
    next_inner += term->a.outputs();
    if (i + 1 < count && adapted[i + 1].term == term && i + 1 - group < kGroupRows) continue;
    auto split = [&, format = term->format](std::vector<Task>& tasks, auto& thin, int size) {
      for (int first = 0, all = int(thin.strips.size()); first < all; first += size) {
        tasks.push_back({format, &thin, first, std::min(size, all - first), group, i + 1 - group});
      }
    };
    split(by_a, term->a, 1), split(by_b, term->b, kStripsPerTask);
    group = i + 1;
  }

  // Adding -0 changes no bit of any number, not even of a zero.
  machine.for_each_row(int(plain.size()), addend.width, [&](int i) {
    std::fill_n(out[plain[i]], addend_width(adapted[plain[i]].product), -0.0f);
  });
  machine.pool.for_each(int(by_a.size()), [&](int i) { by_a[i].run(x.data(), inner.data()); });
  machine.pool.for_each(int(by_b.size()), [&](int i) { by_b[i].run(inner.data(), out.data()); });
}

}  // namespace surefoot
