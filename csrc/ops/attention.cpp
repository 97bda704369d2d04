// A row's scores are laid out by position, whichever slots they came from. Within a segment their
// largest is exact, and their weights are summed, and multiplied by the values, in the order of the
// positions. So a row gets the same bits as part of a prompt, alone, or in a tree.
#include "ops/attention.h"

#include "ops/attention_tasks.h"
#include "ops/norms.h"

namespace surefoot {
namespace {

void copy_padded(const float* from, int count, float* to) {
  std::fill(std::copy_n(from, count, to), to + round_up(count, kBlock), 0.0f);
}

// Norms and rotates one head's vector, and pads it to whole blocks.
void prepare_head(const Attention& layer, const float* norm, const Row& row, const float* from,
                  int head_dim, float* to) {
  copy_padded(from, head_dim, to);
  if (norm) rms_norm(to, head_dim, norm, layer.norm_eps, to);
  if (!layer.rope) return;
  int half = layer.rope.width / 2;
  const float *cos = layer.rope[row.rope_position()], *sin = cos + half;
  for (int i = 0; i < half; i += kLanes) {
    int left = half - i;
    Floats a = load_some(to + i, left), b = load_some(to + half + i, left);
    Floats c = load_some(cos + i, left), s = load_some(sin + i, left);
    store_some(to + i, a * c - b * s, left);
    store_some(to + half + i, b * c + a * s, left);
  }
}

// The kernel reads fp8 as 2^-120 times its value. Inputs make up for most of that, so that neither
// they overflow nor the sums underflow, and the sums for the rest.
template <Format F>
constexpr float kInputGain = F == Format::fp8 ? 0x1p100f : 1;
template <Format F>
constexpr float kSumGain = F == Format::fp8 ? 0x1p20f : 1;

// Multiplies each query's numbers for a page by the scales of the page's tokens.
INLINE void scale_tokens(float* numbers, int queries, const uint16_t* scales, float gain) {
  UNROLL for (int token = 0; token < kPageSize; token += kLanes) {
    Floats scale = from_bf16(load<Halves>(scales + token));
    for (int at = token; at < queries * kPageSize; at += kPageSize) {
      store(numbers + at, load(numbers + at) * gain * scale);
    }
  }
}

// A tile's softmax over some segments, not yet divided by its totals. It views memory.
template <Format F>
struct Softmax {
  // AMX adds to whole tiles of 16 rows, so these must not reach into the next block's sums.
  static size_t stride_of(int queries) { return round_up(queries, kUsesAmx<F> ? 16 : 1) * kBlock; }
  static size_t floats(int queries, int steps) {
    return steps * stride_of(queries) + 2 * queries * kLanes;
  }

  Softmax(float* memory, int queries, int steps)
      : queries(queries),
        steps(steps),
        sums(memory),
        peaks(reinterpret_cast<Floats*>(sums_of(steps))),
        totals(peaks + queries) {}

  float* sums_of(int step) const { return sums + step * stride_of(queries); }

  // The peaks are finite, so that a segment of which a row sees nothing merges as exactly nothing.
  void clear() const {
    std::fill(sums, sums_of(steps), 0.0f);
    std::fill_n(peaks, queries, splat(std::numeric_limits<float>::lowest()));
    std::fill_n(totals, queries, Floats{});
  }

  void merge(const Softmax& later) const {
    for (int query = 0; query < queries; ++query) {
      Floats peak = larger(later.peaks[query], peaks[query]);
      Floats own = exp(peaks[query] - peak), other = exp(later.peaks[query] - peak);
      peaks[query] = peak;
      totals[query] = fma(totals[query], own, later.totals[query] * other);
      for (int step = 0; step < steps; ++step) {
        float* to = sums_of(step) + query * kBlock;
        const float* from = later.sums_of(step) + query * kBlock;
        UNROLL for (int i = 0; i < kBlock; i += kLanes) {
          store(to + i, fma(load(to + i), own, load(from + i) * other));
        }
      }
    }
  }

  int queries, steps;
  float* sums;  // [step][query][32]
  Floats *peaks, *totals;
};

// The pages of a segment that hold some of a tile's keys and values. Drafts lie elsewhere.
struct StoredPages {
  StoredPages() = default;
  StoredPages(const Attention& layer, const Rows& batch, const QueryTile& tile, int segment) {
    int first = std::max(tile.first_page, segment * kSegmentPages);
    int end = std::min(tile.end_page, ceil_div(tile.span->end, kPageSize));
    count = std::max(0, std::min(end, (segment + 1) * kSegmentPages) - first);
    if (count) ids = batch.pages_of(*tile.span, layer.is_windowed()) + first, head = tile.head;
  }

  const int* ids = nullptr;
  int count = 0, head = 0;
};

template <Format F>
class Attender {
 public:
  Attender(const Attention& layer, const Rows& batch, const KVCache& cache, const QueryTile& tile)
      : layer_(layer),
        batch_(batch),
        cache_(cache),
        key_(cache.key),
        value_(cache.value),
        tile_(tile),
        rows_(&batch.rows[tile.first_row], tile.rows),
        pages_(batch.pages_of(*tile.span, layer.is_windowed())),
        group_(tile.query_heads),
        queries_(tile.queries()),
        page_size_(queries_ * kPageSize) {}

  size_t softmax_floats() const { return Softmax<F>::floats(queries_, value_.steps); }
  Softmax<F> softmax_at(float* memory) const { return {memory, queries_, value_.steps}; }

  // Leaves the task's segments merged in `result`. `upcoming` is what this thread reads next.
  void run(const AttentionTask& task, In qkv, StoredPages upcoming, const Softmax<F>& result) {
    shape_tiles<F>();
    Inputs<F> queries = read_queries(qkv);
    Softmax<F> later = softmax_at(buffers_.later.template get<float>(softmax_floats()));
    for (int i = 0; i < task.segments; ++i) {
      int segment = task.first_segment + i;
      enter(segment);
      next_ = i + 1 < task.segments ? StoredPages(layer_, batch_, tile_, segment + 1) : upcoming;
      const Softmax<F>& softmax = i ? later : result;
      softmax.clear();
      peaks_ = softmax.peaks, totals_ = softmax.totals;
      score(queries);
      mix(softmax);
      if (i) result.merge(later);
    }
  }

  void write(const Softmax<F>& softmax, Out out) const {
    for (int query = 0; query < queries_; ++query) {
      int head = head_of(query);
      float* to = out[tile_.first_row + query / group_] + head * value_.dim;
      float sink = layer_.sinks ? exp(layer_.sinks[head] - softmax.peaks[query])[0] : 0;
      float factor = kSumGain<F> / (sum_of(softmax.totals[query]) + sink);
      for (int d = 0; d < value_.dim; d += kLanes) {
        Floats sum = load(softmax.sums_of(d / kBlock) + query * kBlock + d % kBlock);
        store_some(to + d, sum * factor, value_.dim - d);
      }
    }
  }

 private:
  struct Buffers {
    Scratch queries, scores, draft_scores, weights, later, row_sums, values;
    Scratch latent_keys, latent_scores;
    std::vector<int> draft_pages, held;
  };

  static Buffers& thread_buffers() {
    thread_local Buffers buffers;
    return buffers;
  }

  int head_of(int query) const { return tile_.first_query_head + query % group_; }
  float* scores_of(int page) const { return scores_ + size_t(page - first_page_) * page_size_; }

  void enter(int segment) {
    stored_ = {layer_, batch_, tile_, segment};
    first_page_ = std::max(tile_.first_page, segment * kSegmentPages);
    end_page_ = std::min(tile_.end_page, (segment + 1) * kSegmentPages);
    // From the page on which the drafts begin, the rows' paths differ.
    int drafts_page = rows_.back().drafts ? tile_.span->end / kPageSize : end_page_;
    shared_end_ = std::clamp(drafts_page, first_page_, end_page_);
    stored_end_ = first_page_ + stored_.count;
  }

  Inputs<F> read_queries(In qkv) {
    int steps = key_.steps + (layer_.latent ? value_.steps : 0);
    Inputs<F> queries{buffers_.queries.template get<Input<F>>(steps * page_size_), queries_};
    for (int row = 0; row < tile_.rows; ++row) {
      prefetch_floats(qkv[tile_.first_row + row] + head_of(0) * key_.dim, group_ * key_.dim);
    }
    for (int query = 0; query < queries_; ++query) {
      int row = query / group_, head = head_of(query);
      const float* from = qkv[tile_.first_row + row];
      alignas(64) float vector[2 * kMaxHeadDim];
      prepare_head(layer_, layer_.q_norm, rows_[row], from + head * key_.dim, key_.dim, vector);
      if (layer_.latent) {
        const float* rest = from + qkv.width - (layer_.heads - head) * value_.dim;
        copy_padded(rest, value_.dim, vector + key_.steps * kBlock);
      }
      for (int d = 0; d < steps * kBlock; d += kLanes) {
        Floats scaled = load(vector + d) * layer_.scale * kInputGain<F>;
        store_input(queries.at(d / kBlock, query) + d % kBlock, scaled);
      }
    }
    return queries;
  }

  // A segment's keys are read, and then its values. While `steps` blocks of one of these half pages
  // are multiplied, a later one is fetched.
  PanelPrefetch fetch_after(int half, int steps) const {
    constexpr int kAhead = 4;
    int ahead = half + std::min(kAhead, 2 * stored_.count);
    bool is_next = ahead >= 2 * stored_.count;
    const StoredPages& pages = is_next ? next_ : stored_;
    if (is_next) ahead -= 2 * stored_.count;
    if (ahead >= 2 * pages.count) return {};
    bool is_key = ahead < pages.count;
    int page = is_key ? ahead : ahead - pages.count;
    auto start = [&](int i) {
      return cache_.keys(pages.ids[i], pages.head) + (is_key ? 0 : key_.bytes);
    };
    size_t bytes = (is_key ? key_ : value_).bytes;
#ifdef SUREFOOT_AVX2
    // Two streams draw more only if they lie apart, so two pages are fetched together, in two goes.
    if ((page | 1) < pages.count) {
      size_t at = page % 2 * bytes / 2;
      return {start(page & ~1) + at, start(page | 1) + at, bytes / 2, ticks(steps)};
    }
#endif
    return fetch(start(page), bytes, steps);
  }

  int ticks(int steps) const { return steps * ceil_div(queries_, kFloatRows<F>) * float_ticks(F); }

  PanelPrefetch fetch(const std::byte* start, size_t bytes, int steps) const {
    return prefetch_panel(start, bytes, steps * float_passes<F>(queries_), ticks(steps), 2);
  }

  void score_keys(Inputs<F> queries, const std::byte* keys, int steps, const uint16_t* scales,
                  float* scores, PanelPrefetch prefetch) const {
    auto blocks = [=](int step) { return keys + step * block_bytes(F); };
    multiply_floats<F>(queries, queries_, blocks, steps, scores, false, prefetch);
    if constexpr (is_scaled(F)) scale_tokens(scores, queries_, scales, kSumGain<F>);
  }

  // `next` is the page whose scores follow.
  void score_page(Inputs<F> queries, int page, int next, float* scores,
                  PanelPrefetch prefetch = {}) const {
    std::byte *keys = cache_.keys(page, tile_.head), *values = cache_.values(page, tile_.head);
    score_keys(queries, keys, key_.steps, key_.scales(keys), scores, prefetch);
    if (!layer_.latent) return;
    std::byte* rest = buffers_.latent_keys.template get<std::byte>(value_.scales_at);
    for (size_t at = 0; at < value_.scales_at; at += block_bytes(F)) {
      transpose_block<F>(values + at, rest + at);
    }
    float* more = buffers_.latent_scores.template get<float>(page_size_);
    score_keys(queries.from(key_.steps, 0), rest, value_.steps, value_.scales(values), more,
               fetch(cache_.values(next, tile_.head), value_.bytes, value_.steps));
    for (int i = 0; i < page_size_; ++i) scores[i] += more[i];
  }

  void score(Inputs<F> queries) {
    scores_ = buffers_.scores.template get<float>(size_t(end_page_ - first_page_) * page_size_);
    for (int page = first_page_; page < stored_end_; ++page) {
      score_page(queries, pages_[page], pages_[std::min(page + 1, stored_end_ - 1)],
                 scores_of(page), fetch_after(page - first_page_, key_.steps));
      if (page < shared_end_) mask_and_note_peaks(page);
    }
    if (shared_end_ < end_page_) score_drafts(queries);
    for (int page = shared_end_; page < end_page_; ++page) mask_and_note_peaks(page);
    for (int query = 0; query < queries_; ++query) peaks_[query] = splat(largest_of(peaks_[query]));
  }

  // Scores whole scratch pages, and moves each row's own scores to their positions.
  void score_drafts(Inputs<F> queries) {
    auto& pages = buffers_.draft_pages;
    auto index_of = [&](int slot) {
      return std::ranges::find(pages, slot / kPageSize) - pages.begin();
    };
    pages.clear();
    for (const Row& row : rows_) {
      for (int slot : batch_.drafts_of(row)) {
        if (index_of(slot) == std::ssize(pages)) pages.push_back(slot / kPageSize);
      }
    }
    float* scores = buffers_.draft_scores.template get<float>(pages.size() * page_size_);
    for (size_t i = 0; i < pages.size(); ++i) {
      score_page(queries, pages[i], pages[i], scores + i * page_size_);
    }
    for (int row = 0; row < tile_.rows; ++row) {
      int position = tile_.span->end;
      for (int slot : batch_.drafts_of(rows_[row])) {
        if (int page = position / kPageSize; page >= first_page_ && page < end_page_) {
          const float* from = scores + index_of(slot) * page_size_ + slot % kPageSize;
          float* to = scores_of(page) + position % kPageSize;
          for (int query = row * group_; query < (row + 1) * group_; ++query) {
            to[query * kPageSize] = from[query * kPageSize];
          }
        }
        ++position;
      }
    }
  }

  void add_position_bias(int page) {
    float* scores = scores_of(page);
    int last = layer_.position_bias.width - 1;
    for (int query = 0; query < queries_; ++query, scores += kPageSize) {
      const float* bias = layer_.position_bias[head_of(query)];
      int first = last / 2 + page * kPageSize - rows_[query / group_].position;
      if (first >= 0 && first + kPageSize - 1 <= last) {
        UNROLL for (int i = 0; i < kPageSize; i += kLanes) {
          store(scores + i, load(scores + i) + load(bias + first + i));
        }
      } else {
        for (int i = 0; i < kPageSize; ++i) scores[i] += bias[std::clamp(first + i, 0, last)];
      }
    }
  }

  void mask_and_note_peaks(int page) {
    if (layer_.position_bias) add_position_bias(page);
    float* scores = scores_of(page);
    for (int row = 0, query = 0; row < tile_.rows; ++row) {
      int newest = layer_.newest_seen(rows_[row]) - page * kPageSize;
      int oldest = layer_.oldest_seen(rows_[row].position) - page * kPageSize;
      bool whole = oldest <= 0 && newest >= kPageSize - 1;
      for (int head = 0; head < group_; ++head, ++query, scores += kPageSize) {
        Floats peak = peaks_[query];
        UNROLL for (int token = 0; token < kPageSize; token += kLanes) {
          if (!whole) {
            Ints tokens = lane_numbers() + token;
            Floats seen = tokens >= oldest ? load(scores + token) : splat(-kInfinity);
            store(scores + token, tokens <= newest ? seen : splat(-kInfinity));
          }
          peak = larger(load(scores + token), peak);
        }
        peaks_[query] = peak;
      }
    }
  }

  // The softmax's numerators for some pages. Each query's denominator grows by them.
  Inputs<F> weigh(int first, int pages) {
    Input<F>* start = buffers_.weights.template get<Input<F>>(size_t(pages) * page_size_);
    Input<F>* weights = start;
    const float* scores = scores_of(first);
    for (int page = 0; page < pages; ++page) {
      for (int query = 0; query < queries_; ++query, scores += kPageSize, weights += kPageSize) {
        Floats total = totals_[query], peak = peaks_[query];
        UNROLL for (int token = 0; token < kPageSize; token += kLanes) {
          Floats weight = exp(load(scores + token) - peak);
          store_input(weights + token, weight);
          total += weight;
        }
        totals_[query] = total;
      }
    }
    return {start, queries_};
  }

  // A value's scale goes into its weights, of which there are fewer than it has dimensions.
  template <class Values>
  void scale_weights(Inputs<F> weights, int queries, int pages, const Values& values) const {
    if constexpr (is_scaled(F)) {
      for (int page = 0; page < pages; ++page) {
        scale_tokens(weights.at(page, 0), queries, value_.scales(values(page)), kInputGain<F>);
      }
    }
  }

  // Goes a few pages at a time, so that their weights and values stay in the nearest cache.
  void mix(const Softmax<F>& softmax) {
    for (int first = first_page_; first < shared_end_; first += value_.steps) {
      int pages = std::min(value_.steps, shared_end_ - first);
      auto values = [&](int page) { return cache_.values(pages_[first + page], tile_.head); };
      Inputs<F> weights = weigh(first, pages);
      scale_weights(weights, queries_, pages, values);
      for (int step = 0; step < value_.steps; ++step) {
        auto blocks = [&](int page) { return values(page) + step * block_bytes(F); };
        PanelPrefetch prefetch = fetch_after(stored_end_ + first + step - 2 * first_page_, pages);
        multiply_floats<F>(weights, queries_, blocks, pages, softmax.sums_of(step), true, prefetch);
      }
    }
    if (shared_end_ < end_page_) mix_paths(softmax);
  }

  // Finishes each row's sums over a copy of the last pages, into which its path is gathered.
  void mix_paths(const Softmax<F>& softmax) {
    int pages = end_page_ - shared_end_, first = shared_end_ * kPageSize, end = tile_.span->end;
    size_t bytes = value_.bytes;
    std::byte* values = buffers_.values.template get<std::byte>(pages * bytes);
    size_t copied = first < end ? bytes : 0;
    if (copied) std::memcpy(values, cache_.values(pages_[shared_end_], tile_.head), copied);
    std::memset(values + copied, 0, pages * bytes - copied);
    auto& held = buffers_.held;
    held.assign(pages * kPageSize, -1);

    int size = group_ * kBlock;
    float* own = buffers_.row_sums.template get<float>(size);
    Inputs<F> all_weights = weigh(shared_end_, pages);
    PanelPrefetch none;
    for (int row = 0; row < tile_.rows; ++row) {
      int at = end - first;
      for (int slot : batch_.drafts_of(rows_[row])) {
        if (at >= 0 && at < pages * kPageSize && std::exchange(held[at], slot) != slot) {
          cache_.copy_value<F>(slot, tile_.head, values + at / kPageSize * bytes, at % kPageSize);
        }
        ++at;
      }
      int own_pages = std::min(pages, layer_.newest_seen(rows_[row]) / kPageSize + 1 - shared_end_);
      Inputs<F> weights = all_weights.from(0, row * group_);
      scale_weights(weights, group_, own_pages, [=](int page) { return values + page * bytes; });
      for (int step = 0; own_pages > 0 && step < value_.steps; ++step) {
        auto blocks = [=](int page) { return values + page * bytes + step * block_bytes(F); };
        float* shared = softmax.sums_of(step) + row * size;
        std::copy_n(shared, size, own);  // AMX would overwrite the next rows' sums.
        multiply_floats<F>(weights, group_, blocks, own_pages, own, true, none);
        std::copy_n(own, size, shared);
      }
    }
  }

  const Attention& layer_;
  const Rows& batch_;
  const KVCache& cache_;
  const HalfPage key_, value_;
  const QueryTile& tile_;
  const std::span<const Row> rows_;
  const int* const pages_;
  const int group_, queries_, page_size_;
  Buffers& buffers_ = thread_buffers();
  // The rest is of the present segment.
  int first_page_ = 0, shared_end_ = 0, stored_end_ = 0, end_page_ = 0;
  StoredPages stored_, next_;
  float* scores_ = nullptr;  // [page][query][32]
  Floats *peaks_ = nullptr, *totals_ = nullptr;
};

template <Format F>
void write_head(const Attention& layer, const Rows& batch, KVCache& cache, In qkv, int head) {
  int key_dim = cache.key.dim, value_dim = cache.value.dim;
  int key_at = (layer.heads + head) * key_dim;
  int value_at = (layer.heads + cache.heads) * key_dim + head * value_dim;
  alignas(64) float key[kMaxHeadDim], value[kMaxHeadDim];
  for (const Span& span : batch.spans) {
    const int* pages = batch.pages_of(span, layer.is_windowed());
    for (int i = span.first_row; i < span.first_row + span.rows; ++i) {
      const Row& row = batch.rows[i];
      const float* later = qkv[std::min(i + 4, batch.count() - 1)];
      prefetch_floats(later + key_at, key_dim), prefetch_floats(later + value_at, value_dim);
      prepare_head(layer, layer.k_norm, row, qkv[i] + key_at, key_dim, key);
      copy_padded(qkv[i] + value_at, value_dim, value);
      int slot = row.drafts
                     ? batch.drafts_of(row).back()
                     : pages[row.position / kPageSize] * kPageSize + row.position % kPageSize;
      cache.write<F>(slot, head, key, value);
    }
  }
}

// Entries behind the window may hold anything, since no row reads them.
void require_pages(const Attention& layer, const Rows& batch, const KVCache& cache) {
  require(batch.last_draft < cache.pages * kPageSize, "a scratch slot lies outside the KV");
  for (const Span& span : batch.spans) {
    int oldest = INT32_MAX;
    for (const Row& row : batch.rows_of(span)) {
      oldest = std::min(oldest, layer.oldest_seen(row.position));
    }
    const int* pages = batch.pages_of(span, layer.is_windowed());
    for (int i = oldest / kPageSize; i < ceil_div(span.end, kPageSize); ++i) {
      require(pages[i] >= 0 && pages[i] < cache.pages, "a page lies outside the KV");
    }
  }
}

template <Format F>
void attend_tiles(Machine& machine, const Attention& layer, const Rows& rows, const KVCache& cache,
                  In qkv, Out out) {
  int threads = machine.pool.threads(), steps = cache.value.steps;
  auto tiles = tile_queries(layer, rows, cache.heads, kUsesAmx<F> ? 32 : 36, threads);
  auto tasks = plan_tasks(tiles, threads);

  // A split tile's results lie end to end, and the thread that adds the last one merges them.
  struct Split {
    size_t first;
    std::atomic<int> finished;
  };
  std::vector<Split> splits(tiles.size());
  size_t floats = 0;
  for (auto [index, segment, segments] : tasks) {
    const QueryTile& tile = tiles[index];
    if (segment == tile.first_segment()) splits[index].first = floats;
    if (segments < tile.segments()) floats += Softmax<F>::floats(tile.queries(), steps);
  }
  float* results = machine.partial_sums.get<float>(floats);

  machine.pool.for_each(int(tasks.size()), [&](int index) {
    const AttentionTask& task = tasks[index];
    const QueryTile& tile = tiles[task.tile];
    StoredPages upcoming;
    if (int next = Pool::upcoming(); next >= 0) {
      upcoming = {layer, rows, tiles[tasks[next].tile], tasks[next].first_segment};
    }
    Attender<F> attender(layer, rows, cache, tile);
    size_t size = attender.softmax_floats();
    int parts = tile.segments() / task.segments;
    thread_local Scratch own;
    float* first = parts > 1 ? results + splits[task.tile].first : own.get<float>(size);
    auto part = [&](int i) { return attender.softmax_at(first + i * size); };
    attender.run(task, qkv, upcoming, part(task.first_segment - tile.first_segment()));
    if (parts > 1 && ++splits[task.tile].finished < parts) return;
    for (int i = 1; i < parts; ++i) part(0).merge(part(i));
    attender.write(part(0), out);
  });
}

}  // namespace

void attend(Machine& machine, const Attention& layer, const Rows& rows, KVCache& cache, In qkv,
            Out out) {
  require(std::max(cache.key.dim, cache.value.dim) <= kMaxHeadDim, "the heads are too large");
  require_pages(layer, rows, cache);
  require(!layer.rope || rows.last_rope_position < layer.rope_positions,
          "a position is past the limit");
  with_kv_format(cache.format, [&]<Format F>() {
    // Neighbouring tokens share lanes, so only the heads are written in parallel.
    machine.pool.for_each(layer.borrows ? 0 : cache.heads,
                          [&](int head) { write_head<F>(layer, rows, cache, qkv, head); });
    attend_tiles<F>(machine, layer, rows, cache, qkv, out);
  });
}

}  // namespace surefoot
