// Each expert multiplies all of its rows at once. A row adds its experts in the order of their ids.
#include "ops/experts.h"

#include <numeric>

#include "matmul/linear.h"

namespace surefoot {
namespace {

struct Routed {
  int row, place;  // The place is the expert's, in the row's route.
  float weight;
};

// The ids of the `count` largest keys, best first. A NaN comes first, and so reaches the result.
std::vector<int> best_of(const std::vector<double>& keys, int count) {
  std::vector<int> ids(keys.size());
  std::iota(ids.begin(), ids.end(), 0);
  auto rank = [&](int id) { return std::pair(std::isnan(keys[id]) ? -kInfinity : -keys[id], id); };
  std::ranges::partial_sort(ids, ids.begin() + count, {}, rank);
  ids.resize(count);
  return ids;
}

// In float32, scores near 0 or 1 would tie where their logits do not.
std::vector<double> scores_of(const Routing& routing, const float* logits, int count) {
  std::vector<double> scores(logits, logits + count);
  if (routing.sigmoid) {
    for (double& score : scores) score = 1 / (1 + std::exp(-score));
  } else {
    double peak = std::ranges::max(scores), total = 0;
    for (double& score : scores) total += score = std::exp(score - peak);
    for (double& score : scores) score /= total;
  }
  return scores;
}

void bar_worst_groups(const Routing& routing, std::vector<double>& keys) {
  int size = int(keys.size()) / routing.groups;
  std::vector<double> merits;
  for (auto first = keys.begin(); first != keys.end(); first += size) {
    std::vector<int> best = best_of({first, first + size}, 2);
    merits.push_back(first[best[0]] + first[best[1]]);
  }
  std::vector<int> groups = best_of(merits, routing.groups);
  for (int group : std::span(groups).subspan(routing.top_groups)) {
    std::fill_n(keys.begin() + group * size, size, -kInfinity);
  }
}

std::vector<std::vector<Routed>> rows_by_expert(size_t experts, In routes, int rows) {
  std::vector<std::vector<Routed>> routed(experts);
  int top_k = routes.width / 2;
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < top_k; ++i) {
      float id = routes[row][i];
      require(id >= 0 && id < experts, "a route names an expert that does not exist");
      auto& list = routed[size_t(id)];
      require(list.empty() || list.back().row != row, "a route names an expert twice");
      list.push_back({row, i, routes[row][top_k + i]});
    }
  }
  return routed;
}

// Runs the experts from `first` up to `end`. Without ups, `x` holds their results.
void run_experts(Machine& machine, const Experts& experts,
                 const std::vector<std::vector<Routed>>& by_expert, size_t first, size_t end,
                 int top_k, In x, Out out, AdapterRows* adapters) {
  bool has_ups = !experts.ups.empty(), has_downs = !experts.downs.empty();
  std::vector<Routed> routed;
  size_t hidden_floats = 0;
  for (size_t id = first; id < end; ++id) {
    routed.insert(routed.end(), by_expert[id].begin(), by_expert[id].end());
    if (has_ups && has_downs) hidden_floats += by_expert[id].size() * experts.ups[id]->width;
  }
  int count = int(routed.size());
  if (count == 0) return;
  int inputs = has_ups ? x.width : x.width / top_k;
  int outputs = has_downs ? out.width : out.width / top_k;
  size_t floats = routed.size() * (inputs + outputs) + hidden_floats;
  Out gathered{machine.expert_rows.get<float>(floats), inputs};
  Out results{gathered[count], outputs}, hidden{results[count]};

  std::vector<Product> ups, downs;
  std::vector<int> first_rows;
  for (size_t id = first, row = 0; id < end; row += by_expert[id++].size()) {
    int rows = int(by_expert[id].size());
    if (rows == 0) continue;
    first_rows.push_back(int(row));
    Out from = gathered.from(row), to = results.from(row), between = has_ups ? to : from;
    if (has_ups && has_downs) {
      between = {hidden.data, experts.ups[id]->width};
      hidden = between.from(rows);
    }
    if (has_ups) ups.push_back({*experts.ups[id], from, rows, between});
    if (has_downs) downs.push_back({*experts.downs[id], between, rows, to});
  }
  machine.for_each_row(count, inputs, [&](int i) {
    std::copy_n(x[routed[i].row] + (has_ups ? 0 : routed[i].place * inputs), inputs, gathered[i]);
  });
  auto origin = [&](size_t product, int row) { return routed[first_rows[product] + row].row; };
  for (std::span<Product> products : {std::span(ups), std::span(downs)}) {
    if (adapters) adapters->apply(machine, products, origin);
    linear(machine, products);
  }
  if (!has_downs) {
    return machine.for_each_row(count, outputs, [&](int i) {
      std::copy_n(results[i], outputs, out[routed[i].row] + routed[i].place * outputs);
    });
  }

  // Several experts may add to one row, so the threads split the columns.
  constexpr int kColumns = 256;
  machine.for_each_row(ceil_div(out.width, kColumns), count * kColumns, [&](int part) {
    int from = part * kColumns, to = std::min(from + kColumns, out.width);
    for (int i = 0; i < count; ++i) {
      for (int k = from; k < to; ++k) out[routed[i].row][k] += routed[i].weight * results[i][k];
    }
  });
}

}  // namespace

void route(Machine& machine, const Routing& routing, In router_logits, int rows, Out routes) {
  int count = router_logits.width;
  machine.for_each_row(rows, 16 * count, [&](int row) {
    std::vector<double> scores = scores_of(routing, router_logits[row], count), keys = scores;
    for (int id = 0; routing.bias && id < count; ++id) keys[id] += routing.bias[id];
    if (routing.top_groups < routing.groups) bar_worst_groups(routing, keys);
    std::vector<int> ids = best_of(keys, routing.top_k);
    double total = 1e-20;
    for (int id : ids) total += scores[id];
    double factor = routing.renormalize ? routing.scale / total : routing.scale;
    for (int i = 0; i < routing.top_k; ++i) {
      routes[row][i] = float(ids[i]);
      float own = routing.expert_scales ? routing.expert_scales[ids[i]] : 1;
      routes[row][routing.top_k + i] = float(scores[ids[i]] * factor * own);
    }
  });
}

void mix_experts(Machine& machine, const Experts& experts, In x, In routes, int rows, Out out,
                 In residual, AdapterRows* adapters) {
  machine.for_each_row(rows, out.width, [&](int row) {
    if (residual) std::copy_n(residual[row], out.width, out[row]);
    else std::fill_n(out[row], out.width, 0.0f);
  });
  auto by_expert = rows_by_expert(std::max(experts.ups.size(), experts.downs.size()), routes, rows);
  // Experts with few rows run together, so that the threads meet less often.
  constexpr size_t kRowsTogether = 64;
  for (size_t first = 0, end = 0; first < by_expert.size(); first = end) {
    size_t count = 0;
    while (end < by_expert.size() && count < kRowsTogether) count += by_expert[end++].size();
    run_experts(machine, experts, by_expert, first, end, routes.width / 2, x, out, adapters);
  }
}

}  // namespace surefoot
