#include "sampler/sampler.h"

#include "sampler/noise.h"

namespace surefoot {
namespace {

thread_local Scratch working_row, reported_row, token_counts;

// No setting, however extreme, may make a logit infinite or bar a token.
void change(float& logit, double value) {
  if (logit != -kInfinity) logit = float(std::clamp(value, -1e30, 1e30));
}

void apply_masks(Logits& logits, const Draw& rules) {
  logits.bar_from(rules.vocab_size);
  for (int token : rules.banned) logits[token] = -kInfinity;
  if (!rules.allowed) return;
  std::string mask = *rules.allowed;
  mask.resize(logits.size() / 8 + 2 * sizeof(int32_t));
  Ints bits = splat(1) << lane_numbers();
  logits.update([&](Floats values, Ints tokens) {
    Ints word = splat(load<int32_t>(&mask[tokens[0] / 8]) >> tokens[0] % 8);
    return (word & bits) != 0 ? values : splat(-kInfinity);
  });
}

void apply_penalties(Logits& logits, const Draw& rules) {
  std::span<const int> path = rules.history;
  auto output = path.subspan(rules.prompt_length);
  auto repeated = rules.penalize_prompt ? path : output;
  // Each use leaves this all zero. An entry is one more than its token's count in the output.
  int* marks = token_counts.get<int>(logits.size());
  for (int token : repeated) marks[token] = 1;
  for (int token : output) ++marks[token];
  for (int token : repeated) {
    int count = std::exchange(marks[token], 0) - 1;
    if (count < 0) continue;
    double value = logits[token];
    if (value != 0)
      value = value > 0 ? value / rules.repetition_penalty : value * rules.repetition_penalty;
    if (count) value -= double(rules.frequency_penalty) * count + rules.presence_penalty;
    change(logits[token], value);
  }
}

// Applies all that comes before the filters, and gives the largest logit that is left. When
// sampling, the logits are then measured from it, in units of the temperature.
float apply_rules(Logits& logits, const Draw& rules) {
  apply_masks(logits, rules);
  for (auto [bias, token] : rules.logit_bias) change(logits[token], double(logits[token]) + bias);
  apply_penalties(logits, rules);
  float peak = logits.largest(), temperature = rules.temperature;
  if (temperature > 0 && peak != -kInfinity) {
    logits.update([=](Floats values, Ints) { return (values - peak) / temperature; });
  }
  return peak;
}

// The last of the fewest best tokens that hold `share` of the mass. Found by halving, since a flat
// distribution would make a sort slow.
Candidate last_in_nucleus(const Logits& logits, float share) {
  double total = logits.mass(0), needed = share * total;
  // Tokens below this floor together hold less than the share that is cut.
  auto found = logits.select(logits.size(), std::log((total - needed) / logits.size() / 2));
  auto begin = found.begin(), end = found.end();
  while (end - begin > 1) {
    auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end);
    double mass = 0;
    for (auto it = begin; it != middle; ++it) mass += std::exp(it->value);
    if (mass >= needed) end = middle;
    else begin = middle, needed -= mass;
  }
  return *begin;
}

void apply_filters(Logits& logits, const Draw& rules) {
  if (rules.min_p > 0) logits.bar_worse_than({std::log(std::min(rules.min_p, 1.0f)), INT32_MAX});
  if (rules.top_k > 0 && rules.top_k < logits.size()) {
    auto kept = logits.select(rules.top_k);
    logits.bar_worse_than(*std::max_element(kept.begin(), kept.end()));
  }
  if (rules.top_p < 1) logits.bar_worse_than(last_in_nucleus(logits, std::max(rules.top_p, 0.0f)));
}

void add_noise(Logits& logits, const Draw& rules) {
  Noise noise(rules.seed, rules.position);
  logits.update([&](Floats values, Ints tokens) __attribute__((always_inline)) {
    return any(values > -Noise::kReach) ? values + noise(tokens) : values;
  });
}

// The best token after `add_noise`. The logarithms are taken only for tokens that might win.
int best_with_noise(const Logits& logits, const Draw& rules) {
  Noise noise(rules.seed, rules.position);
  return logits.argmax([&](Floats values, Ints tokens, float best) __attribute__((always_inline)) {
    Floats lost = splat(-kInfinity);
    if (!any(values > -Noise::kReach)) return lost;
    Floats v = noise.uniform(tokens);
    return any(values + Noise::upper_bound(v) > best) ? values + Noise::gumbel(v) : lost;
  });
}

// `offset` is what was taken from every logit.
Score describe(const Logits& logits, int token, const Report& report, float offset = 0) {
  float peak = report.normalized ? logits.largest() : -offset;
  float log_mass = report.normalized ? std::log(logits.mass(peak)) : 0;
  auto reported = [&](float value) { return value - peak - log_mass; };
  Score result{token,
               reported(logits[token]),
               1 + logits.count_above(logits[token]),
               logits.best(report.top),
               {}};
  for (Candidate& candidate : result.top) candidate.value = reported(candidate.value);
  for (int asked : report.token_ids) result.asked.push_back(reported(logits[asked]));
  return result;
}

}  // namespace

Score draw(std::span<const float> row, const Draw& rules) {
  Logits logits(row, working_row);
  if (!logits.finite()) return {kNotFinite};
  float peak = apply_rules(logits, rules);
  if (peak == -kInfinity) return {kNoneAllowed};
  bool sampling = rules.temperature > 0, processed = rules.report && rules.report->processed;
  if (sampling) apply_filters(logits, rules);

  std::optional<Logits> reported;
  if (processed) row = {&logits[0], row.size()};
  if (rules.report) reported.emplace(row, reported_row);
  int token = sampling ? best_with_noise(logits, rules)
                       : logits.argmax([](Floats values, Ints, float) { return values; });
  if (!reported) return {token};
  return describe(*reported, token, *rules.report,
                  processed && sampling ? peak / rules.temperature : 0);
}

Score score(std::span<const float> row, int token, const Report& report) {
  Logits logits(row, working_row);
  return logits.finite() ? describe(logits, token, report) : Score{kNotFinite};
}

std::vector<Candidate> rank(std::span<const float> row, const Draw& rules, int count) {
  Logits logits(row, working_row);
  if (!logits.finite() || apply_rules(logits, rules) == -kInfinity) return {};
  if (rules.temperature > 0) add_noise(logits, rules);
  auto best = logits.best(count);
  if (best.empty()) return best;
  float peak = best[0].value, mass = logits.mass(peak);
  for (Candidate& candidate : best) candidate.value = std::exp(candidate.value - peak) / mass;
  return best;
}

}  // namespace surefoot
