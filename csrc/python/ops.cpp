// A program is a list of ops on fixed buffers. Shapes are checked as an op is added, and the number
// of rows is an argument of `run`.
#include <functional>

#include "matmul/linear.h"
#include "ops/attention.h"
#include "ops/exchange.h"
#include "ops/experts.h"
#include "ops/norms.h"
#include "ops/recurrent.h"
#include "python/bindings.h"

namespace surefoot {
namespace {

using MatrixRef = std::shared_ptr<Matrix>;
using RowsRef = std::shared_ptr<Rows>;
using Residual = std::optional<Activations>;

void require_width(const Activations& array, size_t width) {
  require(size_t(view(array).width) == width, "an activation has the wrong width");
}

void require_weights(const Vector& weights, size_t width, const Activations& out) {
  require(weights.size() == width, "a vector of weights has the wrong length");
  require_aligned(weights);
  require_apart(weights, out);
}

void require_table(const Matrix& table, const Activations& out) {
  require(!table.gated && table.order.empty(), "this matrix cannot serve as a table");
  require_width(out, table.columns);
}

void require_batch(const Rows& rows, int count) {
  require(rows.count() == count, "the batch has another number of rows");
}

// Each op's closure keeps its arrays alive.
class Program {
 public:
  explicit Program(std::shared_ptr<AdapterRows> adapters) : adapters_(std::move(adapters)) {}

  void run(Machine& machine, int rows) const {
    require(rows >= 0 && rows <= capacity_, "there are more rows than the buffers hold");
    for (const auto& op : ops_) op(machine, rows);
  }

  void embed(MatrixRef table, RowsRef batch, float scale, std::optional<int> first,
             Activations out) {
    require_table(*table, out);
    require(first.value_or(0) >= 0, "the table's first token is negative");
    append({}, out, [=](Machine& machine, int rows) {
      require_batch(*batch, rows);
      require(first || batch->last_token < table->width, "a token id lies outside the vocabulary");
      machine.for_each_row(rows, 8 * table->columns, [&](int row) {
        float* to = view(out)[row];
        int entry = batch->rows[row].token - first.value_or(0);
        if (entry >= 0 && entry < table->width) table->read(entry, to);
        else std::fill_n(to, table->columns, 0.0f);
        for (int i = 0; i < table->columns; ++i) to[i] *= scale;
      });
    });
  }

  void add_positions(Activations x, MatrixRef table, RowsRef batch, Activations out) {
    require_table(*table, out);
    require_width(x, table->columns);
    append({x}, out, [=](Machine& machine, int rows) {
      require_batch(*batch, rows);
      require(batch->last_position < table->width, "a position is past the limit");
      machine.for_each_row(rows, 8 * table->columns, [&](int row) {
        float* to = view(out)[row];
        table->read(batch->rows[row].position, to);
        for (int i = 0; i < table->columns; ++i) to[i] += view(x)[row][i];
      });
    });
  }

  void concat(std::vector<Activations> parts, Activations out) {
    size_t total = 0;
    for (const Activations& part : parts) total += view(part).width;
    require_width(out, total);
    append({parts.begin(), parts.end()}, out, [=](Machine& machine, int rows) {
      machine.for_each_row(rows, view(out).width, [&](int row) {
        float* to = view(out)[row];
        for (const auto& part : parts) to = std::copy_n(view(part)[row], view(part).width, to);
      });
    });
  }

  void columns(Activations x, int first, Activations out) {
    require(first >= 0 && first <= view(x).width - view(out).width, "the columns lie outside");
    append({x}, out, [=](Machine& machine, int rows) {
      int width = view(out).width;
      machine.for_each_row(
          rows, width, [&](int row) { std::copy_n(view(x)[row] + first, width, view(out)[row]); });
    });
  }

  void add(Activations x, Activations y, Activations out) {
    require_width(y, x.shape(1));
    for_each_row(x, {y}, out, [=](int row, const float* from, int width, float* to) {
      std::transform(from, from + width, view(y)[row], to, std::plus{});
    });
  }

  void multiply(Activations x, Activations y, Activations out) {
    if (y.shape(1) != 1) require_width(y, x.shape(1));
    for_each_row(x, {y}, out, [=](int row, const float* from, int width, float* to) {
      const float* factors = view(y)[row];
      if (y.shape(1) != 1) std::transform(from, from + width, factors, to, std::multiplies{});
      else std::transform(from, from + width, to, [by = *factors](float v) { return v * by; });
    });
  }

  void scale(Activations x, Vector weight, Activations out) {
    require_weights(weight, x.shape(1), out);
    for_each_row(x, {}, out, [=](int, const float* from, int width, float* to) {
      std::transform(from, from + width, weight.data(), to, std::multiplies{});
    });
  }

  void convolve_blocks(Activations x, Activations kernel, Activations adjustments, int size,
                       Activations out) {
    require_width(kernel, x.shape(1));
    require_apart(kernel, out);
    int taps = height(kernel), given = view(adjustments).width, groups = taps ? given / taps : 0;
    require(groups > 0 && groups * taps == given && view(x).width % groups == 0,
            "the adjustments do not match the kernel");
    require(size > 0, "a block cannot be empty");
    for_each_row(x, {adjustments}, out, [=](int row, const float*, int width, float* to) {
      std::fill_n(to, width, 0.0f);
      for (int tap = 0; tap < taps && tap <= row % size; ++tap) {
        const float *from = view(x)[row - tap], *weights = view(kernel)[tap];
        const float* added = view(adjustments)[row] + tap * groups;
        for (int first = 0, part = width / groups; first < width; first += part, ++added) {
          for (int i = first; i < first + part; ++i) to[i] += (weights[i] + *added) * from[i];
        }
      }
    });
  }

  // In place: `cap * tanh(out / cap)`.
  void soft_cap(float cap, Activations out) {
    require(cap > 0, "the cap must be positive");
    append({}, out, [=](Machine& machine, int rows) {
      int width = view(out).width;
      machine.for_each_row(rows, width, [&](int row) {
        float* values = view(out)[row];
        for (int i = 0; i < width; i += kLanes) {
          Floats growth = exp(load_some(values + i, width - i) * (2 / cap));
          store_some(values + i, (growth - 1.0f) / (growth + 1.0f) * cap, width - i);
        }
      });
    });
  }

  void activate(Activations x, Vector bias, Activation activation, Activations out) {
    require_weights(bias, x.shape(1), out);
    for_each_row(x, {}, out, [=](int, const float* from, int width, float* to) {
      for (int i = 0; i < width; i += kLanes) {
        int left = width - i;
        Floats sum = load_some(from + i, left) + load_some(bias.data() + i, left);
        store_some(to + i, surefoot::activate(activation, sum), left);
      }
    });
  }

  void rms_norm(Activations x, Vector weight, float eps, int groups, Activations out) {
    require_weights(weight, x.shape(1), out);
    require(groups > 0 && x.shape(1) % groups == 0, "the groups must divide the width");
    for_each_row(x, {}, out, [=](int, const float* from, int width, float* to) {
      for (int i = 0, size = width / groups; i < width; i += size) {
        surefoot::rms_norm(from + i, size, weight.data() + i, eps, to + i);
      }
    });
  }

  void layer_norm(Activations x, Vector weight, Vector bias, float eps, Activations out) {
    require_weights(weight, x.shape(1), out);
    require_weights(bias, x.shape(1), out);
    for_each_row(x, {}, out, [=](int, const float* from, int width, float* to) {
      surefoot::layer_norm(from, width, weight.data(), bias.data(), eps, to);
    });
  }

  void linear(Activations x, MatrixRef matrix, Residual residual, Activations out) {
    require(matrix->accepts(view(x).width), "the input does not fit the matrix");
    require_width(out, matrix->width);
    if (residual) require_width(*residual, matrix->width);
    append({x, residual}, out, [=, adapters = adapters_](Machine& machine, int rows) {
      Product product{*matrix, view(x), rows, view(out), view(residual)};
      if (adapters) adapters->apply(machine, {&product, 1});
      surefoot::linear(machine, {&product, 1});
    });
  }

  void linear_per_head(Activations x, std::vector<MatrixRef> matrices, Activations out) {
    require(!matrices.empty(), "there are no matrices");
    for (const MatrixRef& matrix : matrices) {
      require(matrix && matrix->order.empty(), "a head's matrix is missing, or in act-order");
      require_width(x, matrices.size() * matrix->columns);
      require_width(out, matrices.size() * matrix->width);
    }
    append({x}, out, [=, adapters = adapters_](Machine& machine, int rows) {
      In from = view(x);
      Out to = view(out);
      std::vector<Product> products;
      for (const MatrixRef& matrix : matrices) {
        products.push_back({*matrix, from, rows, to});
        from.data += matrix->columns, to.data += matrix->width;
      }
      if (adapters) adapters->apply(machine, products);
      surefoot::linear(machine, products);
    });
  }

  void route(Activations router_logits, int top_k, bool renormalize, bool sigmoid,
             std::optional<Vector> bias, int groups, int top_groups, float scale,
             std::optional<Vector> expert_scales, Activations out) {
    int count = view(router_logits).width;
    require(groups > 0 && count % groups == 0, "the groups must divide the experts");
    require(top_groups > 0 && top_groups <= groups, "top_groups exceeds the number of groups");
    require(top_groups == groups || count / groups >= 2, "a group needs two experts");
    require(top_k > 0 && top_k <= count / groups * top_groups,
            "top_k exceeds the number of experts to choose from");
    require_width(out, 2 * top_k);
    if (bias) require_weights(*bias, count, out);
    if (expert_scales) require_weights(*expert_scales, count, out);
    append({router_logits}, out, [=](Machine& machine, int rows) {
      const float* biases = bias ? bias->data() : nullptr;
      Routing routing{top_k, renormalize, sigmoid, biases, groups, top_groups, scale};
      if (expert_scales) routing.expert_scales = expert_scales->data();
      surefoot::route(machine, routing, view(router_logits), rows, view(out));
    });
  }

  void experts(Activations x, Activations routes, std::vector<MatrixRef> ups,
               std::vector<MatrixRef> downs, Residual residual, Activations out) {
    require(view(routes).width % 2 == 0, "each of a route's experts needs a weight");
    require(ups.empty() || downs.empty() || downs.size() == ups.size(),
            "each expert needs both of its matrices");
    int top_k = view(routes).width / 2;
    require(top_k > 0 && (!ups.empty() || view(x).width % top_k == 0),
            "the input does not fit the routes");
    for (const MatrixRef& up : ups) {
      require(up && up->accepts(view(x).width), "the input does not fit an expert");
      if (downs.empty()) require_width(out, size_t(top_k) * up->width);
    }
    for (size_t id = 0; id < downs.size(); ++id) {
      require(downs[id] && downs[id]->accepts(ups.empty() ? view(x).width / top_k : ups[id]->width),
              "the input does not fit an expert");
      require_width(out, downs[id]->width);
    }
    if (residual) require_width(*residual, out.shape(1));
    Experts experts{ups, downs};
    append({x, routes, residual}, out, [=, adapters = adapters_](Machine& machine, int rows) {
      mix_experts(machine, experts, view(x), view(routes), rows, view(out), view(residual),
                  adapters.get());
    });
  }

  void sum_ranks(Activations x, std::shared_ptr<Exchange> exchange, Activations out) {
    require_width(out, view(x).width);
    append({x}, out, [=](Machine& machine, int rows) {
      exchange->sum(machine.pool, x.data(), rows * x.shape(1), out.data());
    });
  }

  void join_ranks(Activations x, std::shared_ptr<Exchange> exchange, std::vector<int> widths,
                  int runs, Activations out) {
    int width = joined_width(*exchange, widths);
    require(runs > 0, "a row needs a run");
    require_width(x, size_t(runs) * widths[exchange->rank]);
    require_width(out, size_t(runs) * width);
    append({x}, out, [=](Machine& machine, int rows) {
      exchange->gather(machine.pool, x.data(), size_t(rows) * runs, widths, {out.data(), width});
    });
  }

  // Returns to Python, for function(x[:rows], out[:rows]).
  void call(Activations x, nb::callable function, Activations out) {
    append({x}, out, [=](Machine&, int rows) {
      nb::gil_scoped_acquire locked;
      auto start_of = [&](const Activations& array) {
        // The function may keep its arguments for longer than the program lives.
        nb::capsule owner(new Activations(array),
                          [](void* held) noexcept { delete static_cast<Activations*>(held); });
        nb::ndarray<nb::numpy, float> start(array.data(), {size_t(rows), array.shape(1)}, owner);
        return start.cast(nb::rv_policy::reference);
      };
      function(start_of(x), start_of(out));
    });
  }

  void attention(Activations qkv, RowsRef batch, std::shared_ptr<KVCache> cache, int heads,
                 float scale, std::optional<int> window, int skip, std::optional<Activations> rope,
                 std::optional<Vector> q_norm, std::optional<Vector> k_norm, float norm_eps,
                 bool borrows, std::optional<Vector> sinks, bool latent, bool bidirectional,
                 std::optional<Activations> position_bias, Activations out) {
    size_t head_dim = cache->key.dim, value_dim = cache->value.dim;
    require(heads > 0 && heads <= kMaxHeads, "the number of heads is out of range");
    require(heads % cache->heads == 0, "the KV heads must divide the query heads");
    size_t queries = heads * (head_dim + (latent ? value_dim : 0));
    require_width(qkv, queries + (borrows ? 0 : cache->heads * (head_dim + value_dim)));
    require_width(out, heads * value_dim);
    require(!window || *window > 0, "the window must hold the row itself");
    require(skip >= 0, "the number of skipped positions is negative");
    if (rope) {
      int width = view(rope).width;
      require(width > 0 && width % 2 == 0 && size_t(width) <= head_dim, "rope does not fit a head");
      require(height(*rope) > 0, "rope has no positions");
      require_apart(*rope, out);
    }
    for (const auto& norm : {q_norm, k_norm}) {
      if (norm) require_weights(*norm, head_dim, out);
    }
    if (sinks) require_weights(*sinks, heads, out);
    if (position_bias) {
      require(height(*position_bias) == heads && view(position_bias).width % 2 == 1,
              "a position bias needs an odd number of entries for each head");
      require_apart(*position_bias, out);
    }
    append({qkv}, out, [=](Machine& machine, int rows) {
      require_batch(*batch, rows);
      Attention layer{heads,
                      scale,
                      window.value_or(INT32_MAX),
                      view(rope),
                      rope ? height(*rope) : 0,
                      q_norm ? q_norm->data() : nullptr,
                      k_norm ? k_norm->data() : nullptr,
                      norm_eps,
                      skip,
                      borrows,
                      sinks ? sinks->data() : nullptr,
                      latent,
                      bidirectional,
                      view(position_bias)};
      attend(machine, layer, *batch, *cache, view(qkv), view(out));
    });
  }

  void convolve(Activations x, RowsRef batch, std::shared_ptr<Convolution> cache, Activations out) {
    require_width(x, cache->channels);
    require_width(out, cache->channels);
    append({x}, out, [=](Machine& machine, int rows) {
      require_batch(*batch, rows);
      cache->run(machine, *batch, view(x), view(out));
    });
  }

  void linear_attention(Activations qkv, Activations gates, RowsRef batch,
                        std::shared_ptr<LinearAttention> cache, Activations out) {
    require_width(qkv, 2 * cache->layer.keys() + cache->layer.values());
    require_width(gates, cache->layer.gates());
    require_width(out, cache->layer.values());
    append({qkv, gates}, out, [=](Machine& machine, int rows) {
      require_batch(*batch, rows);
      cache->run(machine, *batch, view(qkv), view(gates), view(out));
    });
  }

 private:
  using Op = std::function<void(Machine&, int rows)>;

  void append(const std::vector<std::optional<Activations>>& inputs, const Activations& out,
              Op op) {
    int capacity = std::min(capacity_, height(out));
    for (const auto& input : inputs) {
      if (!input) continue;
      require_apart(*input, out);
      capacity = std::min(capacity, height(*input));
    }
    ops_.push_back(std::move(op));
    capacity_ = capacity;
  }

  template <class Compute>
  void for_each_row(Activations x, std::optional<Activations> other, Activations out,
                    Compute compute) {
    require_width(out, view(x).width);
    append({x, other}, out, [=](Machine& machine, int rows) {
      int width = view(x).width;
      machine.for_each_row(rows, width,
                           [&](int row) { compute(row, view(x)[row], width, view(out)[row]); });
    });
  }

  std::shared_ptr<AdapterRows> adapters_;
  std::vector<Op> ops_;
  int capacity_ = INT32_MAX;
};

}  // namespace

void bind_ops(nb::module_& module) {
  // A converted copy would lose the results written to it, and miss later changes to an input.
  auto x = "x"_a.noconvert(), out = "out"_a.noconvert();
  auto residual = "residual"_a.noconvert().none();
  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<AdapterRows>>(), "adapters"_a = nb::none())
      .def("run", &Program::run, nb::call_guard<nb::gil_scoped_release>())
      .def("embed", &Program::embed, "table"_a, "rows"_a, "scale"_a, "first"_a.none(), out)
      .def("add_positions", &Program::add_positions, x, "table"_a, "rows"_a, out)
      .def("concat", &Program::concat, "parts"_a.noconvert(), out)
      .def("columns", &Program::columns, x, "first"_a, out)
      .def("activate", &Program::activate, x, "bias"_a, "activation"_a, out)
      .def("add", &Program::add, x, "y"_a.noconvert(), out)
      .def("multiply", &Program::multiply, x, "y"_a.noconvert(), out)
      .def("scale", &Program::scale, x, "weight"_a, out)
      .def("convolve_blocks", &Program::convolve_blocks, x, "kernel"_a.noconvert(),
           "adjustments"_a.noconvert(), "size"_a, out)
      .def("soft_cap", &Program::soft_cap, "cap"_a, out)
      .def("rms_norm", &Program::rms_norm, x, "weight"_a, "eps"_a, "groups"_a, out)
      .def("layer_norm", &Program::layer_norm, x, "weight"_a, "bias"_a, "eps"_a, out)
      .def("linear", &Program::linear, x, "matrix"_a, residual, out)
      .def("linear_per_head", &Program::linear_per_head, x, "matrices"_a, out)
      .def("route", &Program::route, "router_logits"_a.noconvert(), "top_k"_a, "renormalize"_a,
           "sigmoid"_a, "bias"_a.none(), "groups"_a, "top_groups"_a, "scale"_a,
           "expert_scales"_a.none(), out)
      .def("experts", &Program::experts, x, "routes"_a.noconvert(), "ups"_a, "downs"_a, residual,
           out)
      .def("sum_ranks", &Program::sum_ranks, x, "exchange"_a, out)
      .def("join_ranks", &Program::join_ranks, x, "exchange"_a, "widths"_a, "runs"_a, out)
      .def("call", &Program::call, x, "function"_a, out)
      .def("attention", &Program::attention, "qkv"_a.noconvert(), "rows"_a, "cache"_a, "heads"_a,
           "scale"_a, "window"_a.none(), "skip"_a, "rope"_a.none(), "q_norm"_a.none(),
           "k_norm"_a.none(), "norm_eps"_a, "borrows"_a, "sinks"_a.none(), "latent"_a,
           "bidirectional"_a, "position_bias"_a.none(), out)
      .def("convolve", &Program::convolve, x, "rows"_a, "cache"_a, out)
      .def("linear_attention", &Program::linear_attention, "qkv"_a.noconvert(),
           "gates"_a.noconvert(), "rows"_a, "cache"_a, out);
}

}  // namespace surefoot
