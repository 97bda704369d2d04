// `prepare` brings both rules into one form, where v already has its factor:
//
//   change = v - feedback * (k @ S)
//   result = decay * (q @ S) + (q . k) * change
//   S      = decay * S + outer(k, change)
//
// The columns of S are independent, so a task takes one tile of them through all rows of a span,
// and the tile stays in the nearest cache. Each lane sums over the keys in order. Chains, trees and
// replays all go through `Tile::step`, and so get the same bits.
#include <numeric>

#include "base/subnormals.h"
#include "ops/recurrent.h"

namespace surefoot {
namespace {

using Layer = LinearAttention::Layer;

// A state is [head][tile][key][column]. A head's last tile may have fewer vectors.
constexpr int kStateVectors = 4, kTileColumns = kStateVectors * kLanes;

size_t head_floats(const Layer& layer) { return layer.key_dim * round_up(layer.value_dim, kLanes); }

// What a row does to the state. It is all that a scratch slot keeps of a draft row.
struct Update {
  Update(const Layer& layer, float* start)
      : k(start), v(k + layer.keys()), decay(v + layer.values()), feedback(decay + layer.heads) {}
  static size_t floats(const Layer& layer) {
    return size_t(layer.keys()) + layer.values() + 2 * layer.heads;
  }

  float *k, *v, *decay, *feedback;
};

// What else its result needs, for each key head.
struct Query {
  Query(const Layer& layer, float* start) : q(start), q_dot_k(q + layer.keys()) {}
  static size_t floats(const Layer& layer) { return size_t(layer.keys()) + layer.key_heads; }

  float *q, *q_dot_k;
};

float dot(const float* a, const float* b, int count) {
  Floats sum{};
  for (int i = 0; i < count; i += kLanes) {
    sum = fma(load_some(a + i, count - i), load_some(b + i, count - i), sum);
  }
  return sum_of(sum);
}

void scale(const float* from, int count, float factor, float* to) {
  for (int i = 0; i < count; ++i) to[i] = from[i] * factor;
}

void prepare(const Layer& layer, const float* qkv, const float* gates, Update update, Query query) {
  int size = layer.key_dim;
  for (int head = 0; head < layer.key_heads; ++head) {
    const float *q = qkv + head * size, *k = q + layer.keys();
    auto unit = [&](const float* x) { return 1 / std::sqrt(dot(x, x, size) + 1e-6f); };
    float *own_q = query.q + head * size, *own_k = update.k + head * size;
    scale(q, size, layer.is_delta() ? unit(q) / std::sqrt(float(size)) : 1, own_q);
    scale(k, size, layer.is_delta() ? unit(k) : 1, own_k);
    query.q_dot_k[head] = dot(own_q, own_k, size);
  }
  for (int head = 0; head < layer.heads; ++head) {
    float gate = gates[head] + layer.dt_bias[head];
    float softplus = gate > 20 ? gate : std::log1p(std::exp(gate));
    float dt = std::clamp(softplus, layer.least_dt, layer.most_dt);
    float gain = layer.is_delta() ? 1 / (1 + std::exp(-gates[layer.heads + head])) : dt;
    update.decay[head] = std::exp(layer.a[head] * dt);
    update.feedback[head] = layer.is_delta() ? gain * update.decay[head] : 0;
    int first = head * layer.value_dim;
    scale(qkv + 2 * layer.keys() + first, layer.value_dim, gain, update.v + first);
  }
}

// One step of a depth-first walk over a span's drafts. The states along the path are held in a
// stack of tiles, whose level 0 is the state after the chain.
struct Visit {
  int slot, depth;
  int row;       // -1 for an ancestor from an earlier pass, which has no result.
  int from, to;  // Levels. `to` is -1 for a leaf, whose state nothing reads.
};

std::vector<Visit> walk_tree(const Rows& rows, const Span& span) {
  std::vector<int> order(span.rows - span.chain);
  std::iota(order.begin(), order.end(), span.first_row + span.chain);
  auto path_of = [&](int row) { return rows.drafts_of(rows.rows[row]); };
  // The child in the lowest slot, which tends to have the most descendants, goes last.
  std::ranges::sort(order, [&](int a, int b) {
    return std::ranges::lexicographical_compare(path_of(a), path_of(b), std::greater{});
  });
  std::vector<Visit> visits;
  std::span<const int> before;
  for (int row : order) {
    auto path = path_of(row);
    int last = int(path.size()) - 1;
    int shared = int(std::ranges::mismatch(path.first(last), before).in1 - path.begin());
    for (int depth = shared; depth <= last; ++depth) {
      visits.push_back({path[depth], depth, depth == last ? row : -1, 0, -1});
    }
    before = path;
  }
  // A last child overwrites its parent's tile, so a long path needs no more tiles than a short one.
  std::vector<int> levels(visits.size() + 1);
  for (auto visit = visits.begin(); visit != visits.end(); ++visit) {
    int depth = visit->depth;
    visit->from = levels[depth];
    auto after = std::find_if(visit + 1, visits.end(), [=](Visit v) { return v.depth <= depth; });
    if (after == visit + 1) continue;
    bool is_last = after == visits.end() || after->depth < depth;
    visit->to = levels[depth + 1] = is_last && visit->from > 0 ? visit->from : visit->from + 1;
  }
  return visits;
}

// Some columns of one head's state.
class Tile {
 public:
  static int per_head(const Layer& layer) { return ceil_div(layer.value_dim, kTileColumns); }
  static int per_state(const Layer& layer) { return layer.heads * per_head(layer); }

  Tile(const Layer& layer, int index)
      : head(index / per_head(layer)),
        key_head(head / (layer.heads / layer.key_heads)),
        columns(std::min(kTileColumns, layer.value_dim - index % per_head(layer) * kTileColumns)),
        first_value(head * layer.value_dim + index % per_head(layer) * kTileColumns),
        offset(head * head_floats(layer) + index % per_head(layer) * kTileColumns * layer.key_dim),
        floats(layer.key_dim * round_up(columns, kLanes)),
        layer_(layer) {}

  const int head, key_head, columns, first_value;
  const size_t offset, floats;   // Within a state.
  const float* ahead = nullptr;  // The tile that this thread expects to read next.

  // Writes the row's result if there is a query, and the next state unless `to` is null. `to` may
  // be `from`. The first step also fetches `ahead`.
  [[gnu::noinline]] void step(const float* from, float* to, Update update, const Query* query,
                              float* results) {
    with_rows<kStateVectors>(ceil_div(columns, kLanes), [&]<int kVectors>() {
      Floats change[kVectors];
      if (!layer_.is_delta()) {
        if (query) read<kVectors, false, true>(from, update, query, results, change);
        else read<kVectors, false, false>(from, update, query, results, change);
      } else {
        if (query) read<kVectors, true, true>(from, update, query, results, change);
        else read<kVectors, true, false>(from, update, query, results, change);
      }
      if (to) write<kVectors>(from, to, update, change);
    });
    ahead = nullptr;
  }

  void prefetch(Update update, Query query, const float* results) const {
    prefetch_floats(update.k + key_head * layer_.key_dim, layer_.key_dim);
    prefetch_floats(query.q + key_head * layer_.key_dim, layer_.key_dim);
    prefetch_floats(update.v + first_value, columns);
    prefetch_floats(results + first_value, columns);
    for (float* one : {update.decay + head, update.feedback + head, query.q_dot_k + key_head}) {
      __builtin_prefetch(one);
    }
  }

 private:
  template <int kVectors, bool kFeedback, bool kResult>
  INLINE void read(const float* state, Update update, const Query* query, float* results,
                   Floats* change) const {
    int size = layer_.key_dim;
    const float *k = update.k + key_head * size, *q = kResult ? query->q + key_head * size : k;
    Floats by_k[kVectors] = {}, by_q[kVectors] = {};
    for (int key = 0; key < size; ++key, state += kVectors * kLanes) {
      UNROLL for (int i = 0; i < kVectors; ++i) {
        if (ahead && i * sizeof(Floats) % kCacheLine == 0) {
          __builtin_prefetch(ahead + (key * kVectors + i) * kLanes, 0, 2);
        }
        Floats entry = load(state + i * kLanes);
        keep_in_register(entry);
        if constexpr (kFeedback) by_k[i] = fma(splat(k[key]), entry, by_k[i]);
        if constexpr (kResult) by_q[i] = fma(splat(q[key]), entry, by_q[i]);
      }
    }
    UNROLL for (int i = 0; i < kVectors; ++i) {
      int at = first_value + i * kLanes, left = columns - i * kLanes;
      change[i] = load_some(update.v + at, left);
      if constexpr (kFeedback) change[i] = fma(splat(-update.feedback[head]), by_k[i], change[i]);
      if constexpr (kResult) {
        Floats kept = by_q[i] * update.decay[head];
        store_some(results + at, fma(splat(query->q_dot_k[key_head]), change[i], kept), left);
      }
    }
  }

  template <int kVectors>
  INLINE void write(const float* from, float* to, Update update, const Floats* change) const {
    int size = layer_.key_dim;
    const float* k = update.k + key_head * size;
    Floats decay = splat(update.decay[head]);
    for (int key = 0; key < size; ++key, from += kVectors * kLanes, to += kVectors * kLanes) {
      Floats factor = splat(k[key]);
      UNROLL for (int i = 0; i < kVectors; ++i) {
        store(to + i * kLanes, fma(factor, change[i], load(from + i * kLanes) * decay));
      }
    }
  }

  const Layer& layer_;
};

// Calls visit(sequence, tile). `state_of(sequence)` gives the state that a sequence starts from.
template <class StateOf, class VisitTile>
void for_each_tile(Machine& machine, const Layer& layer, int sequences, const StateOf& state_of,
                   const VisitTile& visit) {
  int tiles = Tile::per_state(layer);
  require(int64_t{sequences} * tiles <= INT32_MAX, "the batch has too many sequences");
  machine.pool.for_each(sequences * tiles, [&](int task) {
    FlushSubnormals flush;  // Entries that only decay would otherwise slow every later row.
    Tile tile(layer, task % tiles);
    if (int next = Pool::upcoming(); next >= 0) {
      tile.ahead = state_of(next / tiles) + Tile(layer, next % tiles).offset;
    }
    visit(task / tiles, tile);
  });
}

}  // namespace

LinearAttention::LinearAttention(const Layer& layer, int states, int scratch)
    : Recurrent(states, layer.heads * head_floats(layer), scratch, Update::floats(layer)),
      layer(layer) {}

void LinearAttention::run(Machine& machine, const Rows& rows, In qkv, In gates, Out out) {
  require_slots(rows);
  size_t row_floats = round_up(Query::floats(layer) + Update::floats(layer), kCacheLine / 4);
  float* prepared = machine.inputs.get<float>(rows.count() * row_floats);
  auto query_of = [&](int row) { return Query(layer, prepared + row * row_floats); };
  auto update_of = [&](int row) {
    auto path = rows.drafts_of(rows.rows[row]);
    float* own = prepared + row * row_floats + Query::floats(layer);
    return Update(layer, path.empty() ? own : draft(path.back()));
  };
  machine.for_each_row(rows.count(), 2 * qkv.width, [&](int row) {
    prepare(layer, qkv[row], gates[row], update_of(row), query_of(row));
  });

  std::vector<std::vector<Visit>> walks;
  int levels = 1;
  for (const Span& span : rows.spans) {
    walks.push_back(walk_tree(rows, span));
    for (const Visit& visit : walks.back()) levels = std::max(levels, visit.to + 1);
  }

  auto state_of = [&](int index) { return state(rows.spans[index].state); };
  auto run_tile = [&](int index, Tile& tile) {
    const Span& span = rows.spans[index];
    thread_local Scratch memory;
    float* stack = memory.get<float>(levels * tile.floats);
    const float* current = state(span.state) + tile.offset;

    auto step = [&](const float* from, float* to, Update update, int row) {
      if (row < 0) return tile.step(from, to, update, nullptr, nullptr);
      Query query = query_of(row);
      tile.step(from, to, update, &query, out[row]);
      if (layer.is_delta()) return;
      const float* v = qkv[row] + 2 * layer.keys();
      for (int i = tile.first_value; i < tile.first_value + tile.columns; ++i) {
        out[row][i] += layer.d[tile.head] * v[i];
      }
    };

    auto saves = rows.saves_of(span);
    auto is_saved = [&](int count) { return !saves.empty() && saves[0].count == count; };
    for (int count = 0;; ++count) {
      for (; is_saved(count); saves = saves.subspan(1)) {
        float* slot = state(saves[0].slot) + tile.offset;
        if (slot != current) std::copy_n(current, tile.floats, slot);
      }
      if (count == span.chain) break;
      float* next = is_saved(count + 1) ? state(saves[0].slot) + tile.offset : stack;
      int row = span.first_row + count;
      if (count + 1 < span.chain)
        tile.prefetch(update_of(row + 1), query_of(row + 1), out[row + 1]);
      step(current, next, update_of(row), row);
      current = next;
    }
    for (const Visit& visit : walks[index]) {
      const float* from = visit.from ? stack + visit.from * tile.floats : current;
      float* to = visit.to < 0 ? nullptr : stack + visit.to * tile.floats;
      step(from, to, Update(layer, draft(visit.slot)), visit.row);
    }
  };
  for_each_tile(machine, layer, int(rows.spans.size()), state_of, run_tile);
}

void LinearAttention::replay(Machine& machine, std::span<const Replay> replays) {
  auto state_of = [&](int index) { return state(replays[index].state); };
  auto replay_tile = [&](int index, Tile& tile) {
    float* own = state_of(index) + tile.offset;
    for (int slot : replays[index].slots) {
      tile.step(own, own, Update(layer, draft(slot)), nullptr, nullptr);
    }
  };
  for_each_tile(machine, layer, int(replays.size()), state_of, replay_tile);
}

}  // namespace surefoot
