#pragma once

#include "matmul/matrix.h"

namespace surefoot {

struct Experts {
  std::vector<std::shared_ptr<Matrix>> gate_ups, downs;
  int top_k;
  bool renormalize;
};

void mix_experts(Machine& machine, const Experts& experts, In x, In router_logits, int rows,
                 Out out, In residual);

}  // namespace surefoot
