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

std::vector<std::vector<Routed>> route(const Experts& experts, In router_logits, int rows) {
  int count = router_logits.width;
  std::vector<std::vector<Routed>> routes(count);
  std::vector<int> ids(count);
  for (int row = 0; row < rows; ++row) {
    const float* logits = router_logits[row];
    auto rank = [&](int id) {  // A NaN comes first, and so reaches the result.
      return std::pair(std::isnan(logits[id]) ? -kInfinity : -logits[id], id);
    };
    std::iota(ids.begin(), ids.end(), 0);
    std::ranges::partial_sort(ids, ids.begin() + experts.top_k, {}, rank);
    auto mass = [&](int id) { return std::exp(logits[id] - logits[ids[0]]); };
    float total = 0;
    for (int i = 0; i < (experts.renormalize ? experts.top_k : count); ++i) total += mass(ids[i]);
    for (int i = 0; i < experts.top_k; ++i) routes[ids[i]].push_back({row, mass(ids[i]) / total});
  }
  return routes;
}

}  // namespace

void mix_experts(Machine& machine, const Experts& experts, In x, In router_logits, int rows,
                 Out out, In residual) {
  machine.for_each_row(rows, out.width, [&](int row) {
    if (residual) std::copy_n(residual[row], out.width, out[row]);
    else std::fill_n(out[row], out.width, 0.0f);
  });
  auto routes = route(experts, router_logits, rows);
  for (size_t id = 0; id < routes.size(); ++id) {
    const auto& routed = routes[id];
    if (routed.empty()) continue;
    int count = int(routed.size()), inner = experts.gate_ups[id]->width;
    Out gathered{machine.expert_rows.get<float>(routed.size() * (x.width + inner + out.width)),
                 x.width};
    Out hidden{gathered[count], inner}, results{hidden[count], out.width};
    machine.for_each_row(count, x.width,
                         [&](int i) { std::copy_n(x[routed[i].row], x.width, gathered[i]); });
    linear(machine, *experts.gate_ups[id], gathered, count, hidden);
    linear(machine, *experts.downs[id], hidden, count, results);
    machine.for_each_row(count, out.width, [&](int i) {
      for (int k = 0; k < out.width; ++k) out[routed[i].row][k] += routed[i].weight * results[i][k];
    });
  }
}

}  // namespace surefoot
