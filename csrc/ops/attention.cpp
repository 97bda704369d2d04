// A row's scores are laid out by position, whichever slots they came from. Their largest is exact,
// and their weights are summed, and multiplied by the values, in the order of the positions. So a
// row gets the same bits as part of a prompt, alone, or in a tree.
#include "ops/attention.h"

#include "matmul/float_kernel.h"
#include "ops/norms.h"

namespace surefoot {
namespace {

// Rows of one span, whose queries share each read of one KV head.
struct Task {
  const Span* span;
  int first_row, rows, head;
};

// Norms and rotates one head's vector, and pads it to whole blocks.
void prepare_head(const Attention& layer, const float* norm, int position, const float* from,
                  int head_dim, float* to) {
  std::fill(std::copy_n(from, head_dim, to), to + round_up(head_dim, kBlock), 0.0f);
  if (norm) rms_norm(to, head_dim, norm, layer.norm_eps, to);
  if (!layer.rope) return;
  int half = layer.rope.width / 2;
  const float *cos = layer.rope[position], *sin = cos + half;
  for (int i = 0; i < half; i += kLanes) {
    int left = half - i;
    Floats a = load_some(to + i, left), b = load_some(to + half + i, left);
    Floats c = load_some(cos + i, left), s = load_some(sin + i, left);
    store_some(to + i, a * c - b * s, left);
    store_some(to + half + i, b * c + a * s, left);
  }
}

template <Format F>
class Attender {
 public:
  Attender(const Attention& layer, const Rows& batch, const KVCache& cache, const Task& task)
      : layer_(layer),
        batch_(batch),
        cache_(cache),
        task_(task),
        rows_(&batch.rows[task.first_row], task.rows),
        pages_(batch.pages_of(*task.span, layer.is_windowed())),
        group_(layer.heads / cache.heads),
        queries_(task.rows * group_),
        page_size_(queries_ * kPageSize) {
    int lowest = INT32_MAX, highest = 0;
    for (const Row& row : rows_) {
      lowest = std::min(lowest, row.position);
      highest = std::max(highest, row.position);
    }
    first_page_ = layer.oldest_seen(lowest) / kPageSize;
    end_page_ = highest / kPageSize + 1;
    // From the page on which the drafts begin, the rows' paths differ.
    shared_end_ = rows_.back().drafts ? task.span->end / kPageSize : end_page_;
    shared_end_ = std::max(shared_end_, first_page_);
    stored_end_ = std::min(end_page_, ceil_div(task.span->end, kPageSize));
  }

  void run(In qkv, Out out) {
    shape_tiles<F>();
    score(read_queries(qkv));
    mix(out);
  }

 private:
  struct Buffers {
    Scratch queries, scores, draft_scores, weights, totals, sums, row_sums, values;
    std::vector<int> draft_pages, held;
  };

  static Buffers& thread_buffers() {
    thread_local Buffers buffers;
    return buffers;
  }

  int head_of(int query) const { return task_.head * group_ + query % group_; }
  float* scores_of(int page) const { return scores_ + size_t(page - first_page_) * page_size_; }

  Inputs<F> read_queries(In qkv) {
    Inputs<F> queries{buffers_.queries.template get<Input<F>>(cache_.steps * page_size_), queries_};
    int width = group_ * cache_.head_dim;
    for (int row = 0; row < task_.rows; ++row) {
      prefetch_floats(qkv[task_.first_row + row] + task_.head * width, width);
    }
    for (int query = 0; query < queries_; ++query) {
      int row = query / group_, head = head_of(query);
      alignas(64) float vector[kMaxHeadDim];
      prepare_head(layer_, layer_.q_norm, rows_[row].position,
                   qkv[task_.first_row + row] + head * cache_.head_dim, cache_.head_dim, vector);
      for (int d = 0; d < cache_.steps * kBlock; d += kLanes) {
        store_input(queries.at(d / kBlock, query) + d % kBlock, load(vector + d) * layer_.scale);
      }
    }
    return queries;
  }

  // A task reads its pages' keys, and then their values. While it multiplies `steps` blocks of one
  // of these halves, it fetches a later one.
  PanelPrefetch fetch_after(int half, int steps) const {
    constexpr int kAhead = 4;
    int stored = stored_end_ - first_page_, ahead = half + kAhead;
    if (ahead >= 2 * stored) return {};
    const std::byte* start = ahead < stored
                                 ? cache_.keys(pages_[first_page_ + ahead], task_.head)
                                 : cache_.values(pages_[first_page_ + ahead - stored], task_.head);
    return prefetch_panel(start, cache_.half_bytes, steps * float_passes<F>(queries_),
                          steps * ceil_div(queries_, kFloatRows<F>) * float_ticks(F), 2);
  }

  void score_page(Inputs<F> queries, int page, float* scores, PanelPrefetch prefetch = {}) const {
    const std::byte* keys = cache_.keys(page, task_.head);
    auto blocks = [=](int step) { return keys + step * block_bytes(F); };
    multiply_floats<F>(queries, queries_, blocks, cache_.steps, scores, false, prefetch);
  }

  void score(Inputs<F> queries) {
    scores_ = buffers_.scores.template get<float>(size_t(end_page_ - first_page_) * page_size_);
    peaks_ = buffers_.totals.template get<Floats>(2 * queries_);
    totals_ = peaks_ + queries_;
    for (int query = 0; query < queries_; ++query) {
      peaks_[query] = splat(layer_.sinks ? layer_.sinks[head_of(query)] : -kInfinity);
    }
    std::fill_n(totals_, queries_, Floats{});
    for (int page = first_page_; page < stored_end_; ++page) {
      score_page(queries, pages_[page], scores_of(page),
                 fetch_after(page - first_page_, cache_.steps));
      if (page < shared_end_) mask_and_note_peaks(page);
    }
    if (rows_.back().drafts) score_drafts(queries);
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
    for (size_t i = 0; i < pages.size(); ++i)
      score_page(queries, pages[i], scores + i * page_size_);
    for (int row = 0; row < task_.rows; ++row) {
      int position = task_.span->end;
      for (int slot : batch_.drafts_of(rows_[row])) {
        if (int page = position / kPageSize; page >= first_page_) {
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

  void mask_and_note_peaks(int page) {
    float* scores = scores_of(page);
    for (int row = 0, query = 0; row < task_.rows; ++row) {
      int newest = rows_[row].position - page * kPageSize;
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

  // Goes a few pages at a time, so that their weights and values stay in the nearest cache.
  void mix(Out out) {
    float* sums = buffers_.sums.template get<float>(cache_.steps * page_size_);
    std::fill_n(sums, cache_.steps * page_size_, 0.0f);
    for (int first = first_page_; first < shared_end_; first += cache_.steps) {
      int pages = std::min(cache_.steps, shared_end_ - first);
      Inputs<F> weights = weigh(first, pages);
      for (int step = 0; step < cache_.steps; ++step) {
        auto blocks = [&](int page) {
          return cache_.values(pages_[first + page], task_.head) + step * block_bytes(F);
        };
        PanelPrefetch prefetch = fetch_after(stored_end_ + first + step - 2 * first_page_, pages);
        multiply_floats<F>(weights, queries_, blocks, pages, sums + step * page_size_, true,
                           prefetch);
      }
    }
    if (shared_end_ < end_page_) mix_paths(sums);
    for (int query = 0; query < queries_; ++query) {
      int head = head_of(query);
      float* to = out[task_.first_row + query / group_] + head * cache_.head_dim;
      float sink = layer_.sinks ? exp(layer_.sinks[head] - peaks_[query])[0] : 0;
      float factor = 1 / (sum_of(totals_[query]) + sink);
      for (int d = 0; d < cache_.head_dim; d += kLanes) {
        Floats sum = load(sums + d / kBlock * page_size_ + query * kBlock + d % kBlock);
        store_some(to + d, sum * factor, cache_.head_dim - d);
      }
    }
  }

  // Finishes each row's sums over a copy of the last pages, into which its path is gathered.
  void mix_paths(float* sums) {
    int pages = end_page_ - shared_end_, first = shared_end_ * kPageSize, end = task_.span->end;
    size_t bytes = cache_.half_bytes;
    std::byte* values = buffers_.values.template get<std::byte>(pages * bytes);
    size_t copied = first < end ? bytes : 0;
    if (copied) std::memcpy(values, cache_.values(pages_[shared_end_], task_.head), copied);
    std::memset(values + copied, 0, pages * bytes - copied);
    auto& held = buffers_.held;
    held.assign(pages * kPageSize, -1);

    int size = group_ * kBlock;
    float* own = buffers_.row_sums.template get<float>(size);
    Inputs<F> all_weights = weigh(shared_end_, pages);
    PanelPrefetch none;
    for (int row = 0; row < task_.rows; ++row) {
      int at = end - first;
      for (int slot : batch_.drafts_of(rows_[row])) {
        if (at >= 0 && std::exchange(held[at], slot) != slot) {
          cache_.copy_value<F>(slot, task_.head, values + at / kPageSize * bytes, at % kPageSize);
        }
        ++at;
      }
      int own_pages = rows_[row].position / kPageSize + 1 - shared_end_;
      Inputs<F> weights = all_weights.from(0, row * group_);
      for (int step = 0; own_pages > 0 && step < cache_.steps; ++step) {
        auto blocks = [=](int page) { return values + page * bytes + step * block_bytes(F); };
        float* shared = sums + step * page_size_ + row * size;
        std::copy_n(shared, size, own);  // AMX would overwrite the next rows' sums.
        multiply_floats<F>(weights, group_, blocks, own_pages, own, true, none);
        std::copy_n(own, size, shared);
      }
    }
  }

  const Attention& layer_;
  const Rows& batch_;
  const KVCache& cache_;
  const Task& task_;
  const std::span<const Row> rows_;
  const int* const pages_;
  const int group_, queries_, page_size_;
  int first_page_, shared_end_, stored_end_, end_page_;
  Buffers& buffers_ = thread_buffers();
  float* scores_ = nullptr;  // [page][query][32]
  Floats *peaks_ = nullptr, *totals_ = nullptr;
};

template <Format F>
void write_head(const Attention& layer, const Rows& batch, KVCache& cache, In qkv, int head) {
  int size = cache.head_dim;
  alignas(64) float key[kMaxHeadDim], value[kMaxHeadDim];
  std::fill(value + size, value + round_up(size, kBlock), 0.0f);
  for (const Span& span : batch.spans) {
    const int* pages = batch.pages_of(span, layer.is_windowed());
    for (int i = span.first_row; i < span.first_row + span.rows; ++i) {
      const Row& row = batch.rows[i];
      const float* from = qkv[i] + (layer.heads + head) * size;
      const float* later = qkv[std::min(i + 4, batch.count() - 1)] + (layer.heads + head) * size;
      prefetch_floats(later, size), prefetch_floats(later + cache.heads * size, size);
      prepare_head(layer, layer.k_norm, row.position, from, size, key);
      std::copy_n(from + cache.heads * size, size, value);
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

// Enough queries to fill the kernel's tiles, unless a long context would make their scores large.
template <Format F>
int rows_per_task(int group, int context) {
  constexpr int kQueries = kUsesAmx<F> ? 32 : 36, kScores = 1 << 20;
  return std::max(1, std::min(kQueries, kScores / std::max(context, 1)) / group);
}

}  // namespace

void attend(Machine& machine, const Attention& layer, const Rows& rows, KVCache& cache, In qkv,
            Out out) {
  require(cache.head_dim <= kMaxHeadDim, "the heads are too large");
  require_pages(layer, rows, cache);
  require(!layer.rope || rows.last_position < layer.rope_positions, "a position is past the limit");
  with_float_format(cache.format, [&]<Format F>() {
    // Neighbouring tokens share lanes, so only the heads are written in parallel.
    machine.pool.for_each(layer.borrows ? 0 : cache.heads,
                          [&](int head) { write_head<F>(layer, rows, cache, qkv, head); });

    std::vector<Task> tasks;
    for (int head = 0; head < cache.heads; ++head) {
      for (const Span& span : rows.spans) {
        int most = rows_per_task<F>(layer.heads / cache.heads, std::min(span.end, layer.window));
        for (int row = 0; row < span.rows; row += most) {
          tasks.push_back({&span, span.first_row + row, std::min(most, span.rows - row), head});
        }
      }
    }
    machine.pool.for_each(int(tasks.size()),
                          [&](int i) { Attender<F>(layer, rows, cache, tasks[i]).run(qkv, out); });
  });
}

}  // namespace surefoot
