// Reads the structs of core/draws.py, and returns the fields of their results.
#include "sampler/sampler.h"

#include <nanobind/stl/string.h>

#include "python/bindings.h"

namespace surefoot {
namespace {

using RowOfLogits = std::span<const float>;

int count_field(nb::handle object, const char* name) {
  int count = field<int>(object, name);
  if (count < 0) throw std::invalid_argument(std::string(name) + " is negative");
  return count;
}

void require_tokens(const std::vector<int>& ids, RowOfLogits row) {
  require_below(ids, row.size(), "a token id lies outside the logits");
}

RowOfLogits row_of(const Activations& logits, int row) {
  require(row >= 0 && row < height(logits) && logits.shape(1), "a row lies outside the logits");
  return {view(logits)[row], logits.shape(1)};
}

Report read_report(nb::handle report, RowOfLogits row) {
  auto mode = field<std::string>(report, "mode");
  bool processed = mode == "processed_logprobs" || mode == "processed_logits";
  require(processed || mode == "raw_logprobs" || mode == "raw_logits", "the mode is unknown");
  std::vector<int> ids = int_field(report, "token_ids");
  require_tokens(ids, row);
  return {count_field(report, "top"), ids, processed, mode.ends_with("logprobs")};
}

Draw read_draw(nb::handle from, RowOfLogits row) {
  Draw draw;
  draw.position = count_field(from, "position");
  draw.vocab_size = count_field(from, "vocab_size");
  // The rules are the target's, and a draft model may have fewer padding ids.
  auto foreign = [&](int token) { return token < 0 || size_t(token) >= row.size(); };
  draw.history = int_field(from, "history");
  int prompt = std::min<size_t>(count_field(from, "prompt_length"), draw.history.size());
  draw.prompt_length =
      prompt - std::count_if(draw.history.begin(), draw.history.begin() + prompt, foreign);
  std::erase_if(draw.history, foreign);
  draw.banned = int_field(from, "banned");
  std::erase_if(draw.banned, foreign);
  if (nb::object allowed = attribute(from, "allowed"); !allowed.is_none()) {
    nb::bytes mask(allowed);
    draw.allowed.emplace(mask.c_str(), mask.size());
  }
  if (nb::object report = attribute(from, "report"); !report.is_none()) {
    draw.report = read_report(report, row);
  }

  nb::object sampling = attribute(from, "sampling");
  auto number = [&](nb::handle value) {
    double exact = read<double>(value, "a sampling setting");
    require(!std::isnan(exact), "a sampling setting is not a number");
    return float(std::clamp(exact, -1e30, 1e30));
  };
  for (auto [token, bias] : field<nb::dict>(sampling, "logit_bias")) {
    int id = read<int>(token, "a biased token");
    if (!foreign(id)) draw.logit_bias.push_back({number(bias), id});
  }
  draw.repetition_penalty = number(attribute(sampling, "repetition_penalty"));
  draw.frequency_penalty = number(attribute(sampling, "frequency_penalty"));
  draw.presence_penalty = number(attribute(sampling, "presence_penalty"));
  draw.temperature = number(attribute(sampling, "temperature"));
  draw.min_p = number(attribute(sampling, "min_p"));
  draw.top_p = number(attribute(sampling, "top_p"));
  draw.top_k = field<int>(sampling, "top_k");
  draw.seed = field<uint64_t>(sampling, "seed");
  draw.penalize_prompt = field<bool>(sampling, "penalize_prompt");
  return draw;
}

std::pair<nb::list, nb::list> split(const std::vector<Candidate>& candidates) {
  nb::list ids, values;
  for (auto [value, token] : candidates) ids.append(token), values.append(value);
  return {ids, values};
}

nb::object to_python(const std::vector<Candidate>& ranking) {
  auto [ids, chances] = split(ranking);
  return nb::make_tuple(ids, chances);
}

// The token alone, unless it has a score.
nb::object to_python(const Score& score) {
  if (!score.rank) return nb::int_(score.token);
  auto [ids, logprobs] = split(score.top);
  return nb::make_tuple(score.token, score.logprob, score.rank, ids, logprobs, score.asked);
}

template <class Answer>
nb::list answer_all(Machine& machine, size_t count, const Answer& answer) {
  std::vector<decltype(answer(0))> answers(count);
  {
    nb::gil_scoped_release unlocked;
    machine.pool.for_each(int(count), [&](int i) { answers[i] = answer(i); });
  }
  nb::list results;
  for (const auto& one : answers) results.append(to_python(one));
  return results;
}

template <class Answer>
nb::list answer_draws(Machine& machine, const Activations& logits, nb::handle draws,
                      const Answer& answer) {
  std::vector<std::pair<RowOfLogits, Draw>> asked;
  for (nb::handle from : draws) {
    RowOfLogits row = row_of(logits, field<int>(from, "row"));
    asked.emplace_back(row, read_draw(from, row));
  }
  return answer_all(machine, asked.size(), [&](int i) { return std::apply(answer, asked[i]); });
}

nb::list score_rows(Machine& machine, Activations logits, nb::handle row_numbers, nb::handle known,
                    nb::handle asked) {
  std::vector<RowOfLogits> rows;
  for (int row : ints(row_numbers, "rows")) rows.push_back(row_of(logits, row));
  std::vector<int> ids = ints(known, "tokens");
  require(ids.size() == rows.size(), "each row needs one token");
  if (rows.empty()) return {};
  require_tokens(ids, rows[0]);
  Report report = read_report(asked, rows[0]);
  return answer_all(machine, rows.size(), [&](int i) { return score(rows[i], ids[i], report); });
}

}  // namespace

void bind_sampler(nb::module_& module) {
  module.def("draw", [](Machine& machine, Activations logits, nb::handle draws) {
    return answer_draws(machine, logits, draws, draw);
  });
  module.def("rank", [](Machine& machine, Activations logits, nb::handle draws, int count) {
    require(count >= 0, "the number of candidates is negative");
    return answer_draws(machine, logits, draws, [=](RowOfLogits row, const Draw& rules) {
      return rank(row, rules, count);
    });
  });
  module.def("score", score_rows);
}

}  // namespace surefoot
