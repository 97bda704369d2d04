// One row of logits, copied so that it can be edited. A barred token holds minus infinity.
#pragma once

#include <span>
#include <vector>

#include "base/memory.h"

namespace surefoot {

struct Candidate {
  float value;
  int token;

  bool operator<(const Candidate& other) const {  // The better one comes first.
    return value > other.value || (value == other.value && token < other.token);
  }
};

class Logits {
 public:
  Logits(std::span<const float> row, Scratch& memory)
      : size_(int(row.size())),
        vectors_(ceil_div(size_, kLanes)),
        data_(memory.get<Floats>(vectors_)) {
    Floats faults{};
    for (int v = 0; v < vectors_; ++v) {
      data_[v] = load_some(&row[v * kLanes], size_ - v * kLanes);
      faults = fma(data_[v], Floats{}, faults);
    }
    finite_ = sum_of(faults) == 0;
    bar_from(size_);
  }

  int size() const { return size_; }
  bool finite() const { return finite_; }  // As the model gave them.
  float& operator[](int token) const { return reinterpret_cast<float*>(data_)[token]; }

  void bar_from(int token) {
    for (; token < vectors_ * kLanes; ++token) (*this)[token] = -kInfinity;
  }

  // Replaces each vector by change(values, tokens).
  template <class Change>
  INLINE void update(const Change& change) {
    Floats* data = data_;
    Ints tokens = lane_numbers();
    for (int v = 0, end = vectors_; v < end; ++v, tokens += kLanes)
      data[v] = change(data[v], tokens);
  }

  // The token whose value(values, tokens, best) is largest. `best` is the largest so far, and
  // `value` need not be exact for results that do not exceed it.
  template <class Value>
  INLINE int argmax(const Value& value) const {
    Candidate best{-kInfinity, 0};
    Ints tokens = lane_numbers();
    for (int v = 0; v < vectors_; ++v, tokens += kLanes) {
      Floats values = value(data_[v], tokens, best.value);
      if (!any(values > best.value)) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (values[lane] > best.value) best = {values[lane], v * kLanes + lane};
      }
    }
    return best.token;
  }

  float largest() const {
    Floats even = data_[vectors_ - 1], odd = even;
    for (int v = 0; v + 1 < vectors_; v += 2) {
      even = larger(even, data_[v]);
      odd = larger(odd, data_[v + 1]);
    }
    return largest_of(larger(even, odd));
  }

  // The sum of exp(value - peak).
  float mass(float peak) const {
    Floats total{};
    for (int start = 0; start < vectors_; start += kRun) {  // Short runs lose less to rounding.
      Floats run{};
      for (int v = start; v < std::min(vectors_, start + kRun); ++v) run += exp(data_[v] - peak);
      total += run;
    }
    return sum_of(total);
  }

  int count_above(float value) const {
    Ints count{};
    for (int v = 0; v < vectors_; ++v) count -= data_[v] > value;
    return sum_of(count);
  }

  // The best `count` tokens above `floor`, in no particular order.
  std::vector<Candidate> select(int count, float floor = -kInfinity) const {
    std::vector<Candidate> found;
    auto trim = [&] {
      std::nth_element(found.begin(), found.begin() + count - 1, found.end());
      found.resize(count);
      floor = found.back().value;  // A later token that only equals it has a higher id.
    };
    for (int v = 0; count > 0 && v < vectors_; ++v) {
      if (!any(data_[v] > floor)) continue;
      for (int token = v * kLanes; token < (v + 1) * kLanes; ++token) {
        if ((*this)[token] > floor) found.push_back({(*this)[token], token});
      }
      if (found.size() >= 2 * size_t(count)) trim();
    }
    if (found.size() > size_t(count)) trim();
    return found;
  }

  std::vector<Candidate> best(int count) const {
    auto found = select(count);
    std::sort(found.begin(), found.end());
    return found;
  }

  void bar_worse_than(Candidate last) {
    update([=](Floats values, Ints tokens) {
      Floats tied = tokens <= last.token ? values : splat(-kInfinity);
      return values > last.value ? values : values == last.value ? tied : splat(-kInfinity);
    });
  }

 private:
  static constexpr int kRun = 64;
  int size_, vectors_;
  Floats* data_;
  bool finite_;
};

}  // namespace surefoot
