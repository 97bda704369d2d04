#pragma once

#include "ops/adapters.h"

namespace surefoot {

// As in backends/ops.py.
struct Routing {
  int top_k;
  bool renormalize, sigmoid;
  const float* bias = nullptr;
  int groups = 1, top_groups = 1;
  float scale = 1;
  const float* expert_scales = nullptr;
};

// Ranks run the two halves apart, and leave the other list empty. What passes between the halves
// holds the results of a row's experts side by side, in the order of its route.
struct Experts {
  std::vector<std::shared_ptr<Matrix>> ups, downs;
};

// Each row of `routes` holds the ids of its experts, and then their weights.
void route(Machine& machine, const Routing& routing, In router_logits, int rows, Out routes);

void mix_experts(Machine& machine, const Experts& experts, In x, In routes, int rows, Out out,
                 In residual, AdapterRows* adapters = nullptr);

}  // namespace surefoot
