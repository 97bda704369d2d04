// Samples from, scores or ranks one row of logits. core/draws.py describes the fields.
#pragma once

#include <optional>
#include <string>

#include "sampler/logits.h"

namespace surefoot {

constexpr int kNotFinite = -1, kNoneAllowed = -2;

struct Report {
  int top = 0;
  std::vector<int> token_ids;
  bool processed = false, normalized = true;
};

struct Draw {
  int position = 0, vocab_size = 0, prompt_length = 0;
  std::vector<int> history, banned;
  std::optional<std::string> allowed;
  std::vector<Candidate> logit_bias;
  float repetition_penalty = 1, frequency_penalty = 0, presence_penalty = 0;
  bool penalize_prompt = true;
  float temperature = 0, min_p = 0, top_p = 1;
  int top_k = 0;
  uint64_t seed = 0;
  std::optional<Report> report;
};

struct Score {
  int token;
  float logprob = 0;
  int rank = 0;
  std::vector<Candidate> top;
  std::vector<float> asked;
};

// Token ids must lie within the row.
Score draw(std::span<const float> row, const Draw& rules);
Score score(std::span<const float> row, int token, const Report& report);
std::vector<Candidate> rank(std::span<const float> row, const Draw& rules, int count);

}  // namespace surefoot
