// A batch, as core/batch.py describes it.
#pragma once

#include <span>
#include <vector>

#include "matmul/block.h"

namespace surefoot {

constexpr int kPageSize = kBlock;

struct Row {
  int token, position, slot;
  int first_draft = 0, drafts = 0;  // Its path's scratch slots, its own included.
};

struct Span {
  int first_row, rows;
  int first_page;
  int end;  // The positions before this are in the span's pages, and the rest in scratch slots.
};

class Rows {
 public:
  std::vector<Row> rows;
  std::vector<Span> spans;
  int last_token = 0, last_position = 0, last_page = 0;  // For each op to check against its own.

  int count() const { return static_cast<int>(rows.size()); }
  const int* pages_of(const Span& span) const { return pages_.data() + span.first_page; }
  std::span<const int> drafts_of(const Row& row) const {
    return {drafts_.data() + row.first_draft, size_t(row.drafts)};
  }

  void clear() {
    rows.clear(), spans.clear(), pages_.clear(), drafts_.clear();
    last_token = last_position = last_page = 0;
  }

  void add_span(std::span<const int> pages, int start, std::span<const int> tokens) {
    require(start >= 0 && start + tokens.size() <= pages.size() * kPageSize,
            "a span's pages do not cover its positions");
    int end = start + int(tokens.size());
    spans.push_back({count(), 0, int(pages_.size()), end});
    for (int page : pages.first(ceil_div(end, kPageSize))) pages_.push_back(page), note_page(page);
    for (int position = start; position < end; ++position) {
      int slot = pages[position / kPageSize] * kPageSize + position % kPageSize;
      add_row({tokens[position - start], position, slot});
    }
  }

  // Adds a draft to the latest span.
  void add_branch(int token, std::span<const int> slots) {
    require(!spans.empty() && !slots.empty(), "a branch needs a span and a slot");
    int depth = int(slots.size());
    add_row({token, spans.back().end + depth - 1, slots.back(), int(drafts_.size()), depth});
    for (int slot : slots) drafts_.push_back(slot), note_page(slot < 0 ? -1 : slot / kPageSize);
  }

 private:
  void add_row(Row row) {
    require(row.token >= 0, "a token id is negative");
    last_token = std::max(last_token, row.token);
    last_position = std::max(last_position, row.position);
    rows.push_back(row);
    ++spans.back().rows;
  }

  void note_page(int page) {
    require(page >= 0 && page < INT32_MAX / kPageSize, "a page is out of range");
    last_page = std::max(last_page, page);
  }

  std::vector<int> pages_, drafts_;
};

}  // namespace surefoot
