// How a batch's attention is divided among threads. No division changes a row's bits.
#pragma once

#include "ops/attention.h"

namespace surefoot {

// A softmax is taken over each segment of positions apart, and the results are merged in order.
// Segments lie at fixed positions, so one thread can take them in turn, or many side by side.
constexpr int kSegmentPages = 8;

// Rows of one span, whose queries share each read of one KV head.
struct QueryTile {
  const Span* span;
  int first_row, rows;
  int first_page, end_page;  // What these rows see.
  int head = 0, first_query_head = 0, query_heads = 0;

  int queries() const { return rows * query_heads; }
  int first_segment() const { return first_page / kSegmentPages; }
  int segments() const { return ceil_div(end_page, kSegmentPages) - first_segment(); }

  // Each segment's result then waits in memory, which a prompt's many rows would fill.
  bool may_split() const { return span->rows <= 32; }
};

// All of a tile's segments, or one.
struct AttentionTask {
  int tile, first_segment, segments;
};

// `queries` is how many fill the kernel's registers or tiles a few times over.
inline std::vector<QueryTile> tile_queries(const Attention& layer, const Rows& batch, int kv_heads,
                                           int queries, int threads) {
  int group = layer.heads / kv_heads, parts = ceil_div(group, queries);
  int most_rows = queries / ceil_div(group, parts);
  std::vector<QueryTile> of_one_head;
  int64_t most_tasks = 0;
  for (const Span& span : batch.spans) {
    for (int row = 0; row < span.rows; row += most_rows) {
      int count = std::min(most_rows, span.rows - row), lowest = INT32_MAX, highest = 0;
      for (const Row& own : batch.rows_of(span).subspan(row, count)) {
        lowest = std::min(lowest, own.position);
        highest = std::max(highest, layer.newest_seen(own));
      }
      QueryTile tile{&span, span.first_row + row, count, layer.oldest_seen(lowest) / kPageSize,
                     highest / kPageSize + 1};
      of_one_head.push_back(tile);
      most_tasks += kv_heads * int64_t{tile.may_split() ? tile.segments() : 1};
    }
  }
  // Dividing a KV head's queries repeats its reads, so that comes only before idle threads.
  while (parts < group && parts * most_tasks < threads) ++parts;

  std::vector<QueryTile> tiles;
  tiles.reserve(of_one_head.size() * kv_heads * parts);
  for (int head = 0; head < kv_heads; ++head) {
    for (int part = 0; part < parts; ++part) {
      for (QueryTile tile : of_one_head) {
        int first = part * group / parts;
        tile.head = head, tile.first_query_head = head * group + first;
        tile.query_heads = (part + 1) * group / parts - first;
        tiles.push_back(tile);
      }
    }
  }
  return tiles;
}

// A tile is split into its segments if it is more than a quarter of a thread's share.
inline std::vector<AttentionTask> plan_tasks(const std::vector<QueryTile>& tiles, int threads) {
  auto cost = [](const QueryTile& tile) { return int64_t{tile.segments()} * tile.queries(); };
  int64_t total = 0;
  for (const QueryTile& tile : tiles) total += cost(tile);
  std::vector<AttentionTask> tasks;
  tasks.reserve(tiles.size());
  for (int index = 0; const QueryTile& tile : tiles) {
    bool splits = threads > 1 && tile.may_split() && cost(tile) * 4 * threads > total;
    int length = splits ? 1 : tile.segments();
    for (int done = 0; done < tile.segments(); done += length) {
      tasks.push_back({index, tile.first_segment() + done, length});
    }
    ++index;
  }
  return tasks;
}

}  // namespace surefoot
