// Every row sums its taps in order, from float32 inputs, whether those come from the batch, from a
// state or from scratch slots. Threads split the channels.
#include "ops/recurrent.h"

namespace surefoot {

Convolution::Convolution(In weight, int taps, std::vector<float> bias, Activation activation,
                         int states, int scratch)
    : Recurrent(states, size_t(taps - 1) * weight.width, scratch, weight.width),
      taps(taps),
      channels(weight.width),
      weight_(weight[0], weight[taps]),
      bias_(std::move(bias)),
      activation_(activation) {}

template <class Visit>
void Convolution::for_each_part(Machine& machine, int sequences, const Visit& visit) const {
  // Long parts are read faster, so they shrink only for threads that would be idle.
  int64_t even = int64_t{channels} * sequences / machine.pool.threads();
  int size = std::clamp<int64_t>(even / 64 * 64, 64, 1024), parts = ceil_div(channels, size);
  machine.pool.for_each(sequences * parts, [&](int task) {
    int first = task % parts * size;
    visit(task / parts, Channels{first, std::min(size, channels - first)});
  });
}

// `input(index)` gives the rows that follow a state. Negative indices reach back into that state.
template <class Input>
const float* Convolution::input_at(int index, int slot, const Input& input) const {
  return index < 0 ? state(slot) + size_t(taps - 1 + index) * channels : input(index);
}

// Inputs only move towards the start of a state, so `to` may be `from`.
template <class Input>
void Convolution::save(Channels part, int from, int count, const Input& input, int to) const {
  for (int tap = 0; tap < taps - 1; ++tap) {
    const float* source = input_at(count - (taps - 1) + tap, from, input) + part.first;
    std::memmove(state(to) + size_t(tap) * channels + part.first, source,
                 part.count * sizeof(float));
  }
}

void Convolution::apply(Channels part, const float* const* inputs, float* out) const {
  constexpr int kVectors = 4;
  In weight{weight_.data(), channels};
  auto apply_from = [&](int first, int left) __attribute__((always_inline)) {
    auto read = [=](const float* row, int v) {
      return v * kLanes < left ? load_some(row + first + v * kLanes, left - v * kLanes) : Floats{};
    };
    Floats sums[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = read(bias_.data(), v);
    for (int tap = 0; tap < taps; ++tap) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[v] = fma(read(inputs[tap], v), read(weight[tap], v), sums[v]);
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      if (v * kLanes >= left) break;
      store_some(out + first + v * kLanes, activate(activation_, sums[v]), left - v * kLanes);
    }
  };
  constexpr int kStep = kVectors * kLanes;
  int first = part.first, end = first + part.count;
  for (; first + kStep <= end; first += kStep) {
    // The next row of a prompt.
    prefetch_floats(inputs[taps - 1] + channels + first, kStep);
    prefetch_floats(out + channels + first, kStep);
    apply_from(first, kStep);
  }
  if (first < end) apply_from(first, end - first);
}

void Convolution::run(Machine& machine, const Rows& rows, In x, Out out) {
  require_slots(rows);
  for_each_part(machine, int(rows.spans.size()), [&](int index, Channels part) {
    const Span& span = rows.spans[index];
    In own = x.from(span.first_row);
    for (int i = span.chain; i < span.rows; ++i) {
      int slot = rows.drafts_of(rows.rows_of(span)[i]).back();
      std::copy_n(own[i] + part.first, part.count, draft(slot) + part.first);
    }
    std::span<const int> path;
    auto input = [&](int i) { return i < span.chain ? own[i] : draft(path[i - span.chain]); };
    for (int i = 0; i < span.rows; ++i) {
      path = rows.drafts_of(rows.rows_of(span)[i]);
      int end = std::min(i + 1, span.chain) + int(path.size());
      const float* inputs[kMaxTaps];
      for (int tap = 0; tap < taps; ++tap) {
        inputs[tap] = input_at(end - taps + tap, span.state, input);
      }
      apply(part, inputs, out[span.first_row + i]);
    }
    for (auto [count, slot] : rows.saves_of(span)) save(part, span.state, count, input, slot);
  });
}

void Convolution::replay(Machine& machine, std::span<const Replay> replays) {
  for_each_part(machine, int(replays.size()), [&](int index, Channels part) {
    const Replay& replay = replays[index];
    auto input = [&](int i) { return draft(replay.slots[i]); };
    save(part, replay.state, int(replay.slots.size()), input, replay.state);
  });
}

}  // namespace surefoot
