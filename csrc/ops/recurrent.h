// The recurrent ops of backends/ops.py. Each object holds a layer's weights, its states, and the
// inputs of its draft rows.
#pragma once

#include "base/machine.h"
#include "ops/rows.h"

namespace surefoot {

constexpr int kMaxTaps = 32;

struct Replay {
  int state;
  std::vector<int> slots;
};

class Recurrent {
 public:
  virtual ~Recurrent() = default;

  const int states, scratch;

  // Moves each state on by the draft rows in its scratch slots. The slots must be in range.
  virtual void replay(Machine& machine, std::span<const Replay> replays) = 0;

 protected:
  Recurrent(int states, size_t state_floats, int scratch, size_t row_floats)
      : states(states), scratch(scratch), state_floats_(state_floats), row_floats_(row_floats) {
    require(states >= 0 && scratch >= 0, "a number of slots is negative");
    require(state_floats < 1 << 30, "a state is too large");
    states_ = map_memory((states + size_t{1}) * state_floats * sizeof(float), kHugePage);
    drafts_ = map_memory(scratch * row_floats * sizeof(float), kHugePage);
  }

  void require_slots(const Rows& rows) const {
    require(rows.last_state < states, "a state's slot lies outside the cache");
    require(rows.last_draft < scratch, "a scratch slot lies outside the cache");
  }

  // The zero state comes before slot 0. Nothing writes it, so it takes no memory.
  float* state(int slot) const {
    return reinterpret_cast<float*>(states_.get()) + size_t(slot - kZeroState) * state_floats_;
  }
  float* draft(int slot) const {
    return reinterpret_cast<float*>(drafts_.get()) + size_t(slot) * row_floats_;
  }

 private:
  const size_t state_floats_, row_floats_;
  Memory states_, drafts_;
};

// A state is the inputs of the last `taps - 1` rows, oldest first.
class Convolution : public Recurrent {
 public:
  // `weight` has a row for each tap.
  Convolution(In weight, int taps, std::vector<float> bias, Activation activation, int states,
              int scratch);

  const int taps, channels;

  void run(Machine& machine, const Rows& rows, In x, Out out);
  void replay(Machine& machine, std::span<const Replay> replays) override;

 private:
  struct Channels {
    int first, count;
  };

  template <class Visit>
  void for_each_part(Machine& machine, int sequences, const Visit& visit) const;
  template <class Input>
  const float* input_at(int index, int slot, const Input& input) const;
  template <class Input>
  void save(Channels part, int from, int count, const Input& input, int to) const;
  void apply(Channels part, const float* const* inputs, float* out) const;

  std::vector<float> weight_, bias_;
  Activation activation_;
};

// The gated delta rule, or with `d` Mamba2's scan.
class LinearAttention : public Recurrent {
 public:
  struct Layer {
    int heads, key_heads, key_dim, value_dim;
    std::vector<float> a, dt_bias, d;
    float least_dt = 0, most_dt = kInfinity;

    bool is_delta() const { return d.empty(); }
    int keys() const { return key_heads * key_dim; }
    int values() const { return heads * value_dim; }
    int gates() const { return is_delta() ? 2 * heads : heads; }
  };

  LinearAttention(const Layer& layer, int states, int scratch);

  const Layer layer;

  void run(Machine& machine, const Rows& rows, In qkv, In gates, Out out);
  void replay(Machine& machine, std::span<const Replay> replays) override;
};

}  // namespace surefoot
