// Each expert multiplies all of its rows at once. A row adds its experts in the order of their ids.
#include "ops/experts.h"

#include <numeric>

#include "matmul/linear.h"

namespace surefoot {
namespace {

struct Routed {
  int row;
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
      list.push_back({row, routes[row][top_k + i]});
    }
  }
  return routed;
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
                 In residual) {
  machine.for_each_row(rows, out.width, [&](int row) {
    if (residual) std::copy_n(residual[row], out.width, out[row]);
    else std::fill_n(out[row], out.width, 0.0f);
  });
  auto by_expert = rows_by_expert(experts.ups.size(), routes, rows);
  for (size_t id = 0; id < by_expert.size(); ++id) {
    const auto& routed = by_expert[id];
    if (routed.empty()) continue;
    int count = int(routed.size()), inner = experts.ups[id]->width;
    Out gathered{machine.expert_rows.get<float>(routed.size() * (x.width + inner + out.width)),
                 x.width};
    Out hidden{gathered[count], inner}, results{hidden[count], out.width};
    machine.for_each_row(count, x.width,
                         [&](int i) { std::copy_n(x[routed[i].row], x.width, gathered[i]); });
    linear(machine, *experts.ups[id], gathered, count, hidden);
    linear(machine, *experts.downs[id], hidden, count, results);
    machine.for_each_row(count, out.width, [&](int i) {
      for (int k = 0; k < out.width; ++k) out[routed[i].row][k] += routed[i].weight * results[i][k];
    });
  }
}

}  // namespace surefoot
