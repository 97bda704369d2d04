// A batch, as core/batch.py describes it.
#pragma once

#include <span>
#include <vector>

#include "matmul/block.h"

namespace surefoot {

constexpr int kPageSize = kBlock;
constexpr int kZeroState = -1;

struct Row {
  int token, position;
  int first_draft = 0, drafts = 0;  // Its path's scratch slots, its own included.
  int ahead = 0;                    // How many later rows it sees, in bidirectional layers.
  int rope_shift = 0;

  int rope_position() const { return position - rope_shift; }
};

// The slot that gets the recurrent state after `count` rows of a chain.
struct Save {
  int count, slot;
};

struct Span {
  int first_row, rows;
  int chain;  // How many of the rows are not drafts. They come first.
  int end;    // The positions before this are in the span's pages, and the rest in scratch slots.
  int first_page, first_window_page;
  int state = kZeroState, first_save = 0, saves = 0;
};

class Rows {
 public:
  std::vector<Row> rows;
  std::vector<Span> spans;
  // For each op to check against its own limits. Attention checks the pages that it reads.
  int last_token = 0, last_position = 0, last_draft = -1, last_state = kZeroState;
  int last_rope_position = 0;

  int count() const { return static_cast<int>(rows.size()); }
  std::span<const Row> rows_of(const Span& span) const {
    return {rows.data() + span.first_row, size_t(span.rows)};
  }
  const int* pages_of(const Span& span, bool windowed) const {
    return pages_.data() + (windowed ? span.first_window_page : span.first_page);
  }
  std::span<const int> drafts_of(const Row& row) const {
    return {drafts_.data() + row.first_draft, size_t(row.drafts)};
  }
  std::span<const Save> saves_of(const Span& span) const {
    return {saves_.data() + span.first_save, size_t(span.saves)};
  }

  void clear() {
    rows.clear(), spans.clear(), pages_.clear(), drafts_.clear(), saves_.clear();
    last_token = last_position = last_rope_position = 0, last_draft = -1, last_state = kZeroState;
  }

  void add_span(std::span<const int> pages, int start, std::span<const int> tokens,
                int rope_shift = 0) {
    require(start >= 0 && start >= rope_shift, "a position is negative");
    require(rope_shift > -(1 << 30), "a position is past the limit");
    rope_shift_ = rope_shift;
    int chain = int(tokens.size()), first_page = add_pages(pages, start + chain);
    spans.push_back({count(), 0, chain, start + chain, first_page, first_page});
    for (int i = 0; i < chain; ++i) add_row({tokens[i], start + i});
  }

  // The methods below add to the latest span.

  void set_window_pages(std::span<const int> pages) {
    spans.back().first_window_page = add_pages(pages, spans.back().end);
  }

  void add_bidirectional(int first, int end) {
    const Span& span = spans.back();
    int start = span.end - span.chain;
    require(start <= first && first <= end && end <= span.end,
            "a bidirectional range must lie within its chain");
    for (int position = first; position < end; ++position) {
      rows[span.first_row + position - start].ahead = end - 1 - position;
    }
  }

  void set_state(int state, std::span<const Save> saves) {
    Span& span = spans.back();
    require(state >= kZeroState, "a state's slot is negative");
    span.state = state, span.first_save = int(saves_.size()), span.saves = int(saves.size());
    last_state = std::max(last_state, state);
    for (int earlier = 0; const Save& save : saves) {
      require(save.count >= earlier && save.count <= span.chain,
              "saves must be in order, and within the chain");
      require(save.slot >= 0, "a state's slot is negative");
      require(save.slot != state || &save == &saves.back(),
              "only the last save may replace the span's state");
      saves_.push_back(save);
      earlier = save.count, last_state = std::max(last_state, save.slot);
    }
  }

  void add_branch(int token, std::span<const int> slots) {
    require(!spans.empty() && !slots.empty(), "a branch needs a span and a slot");
    int depth = int(slots.size());
    add_row({token, spans.back().end + depth - 1, int(drafts_.size()), depth});
    for (int slot : slots) {
      require(slot >= 0, "a scratch slot is negative");
      drafts_.push_back(slot), last_draft = std::max(last_draft, slot);
    }
  }

 private:
  int add_pages(std::span<const int> pages, int end) {
    size_t first = pages_.size(), used = ceil_div(end, kPageSize);
    require(used <= pages.size(), "a span's pages do not cover its positions");
    pages_.insert(pages_.end(), pages.begin(), pages.begin() + used);
    return int(first);
  }

  void add_row(Row row) {
    require(row.token >= 0, "a token id is negative");
    last_token = std::max(last_token, row.token);
    last_position = std::max(last_position, row.position);
    row.rope_shift = rope_shift_;
    last_rope_position = std::max(last_rope_position, row.rope_position());
    rows.push_back(row);
    ++spans.back().rows;
  }

  std::vector<int> pages_, drafts_;
  std::vector<Save> saves_;
  int rope_shift_ = 0;  // Of the latest span.
};

}  // namespace surefoot
