// The collectives of ranks on one machine, through a file that all of them map.
#pragma once

#include <span>
#include <string>

#include "base/machine.h"

namespace surefoot {

// Data moves in rounds: each rank fills a slot, all meet, and each reads the others' slots. A rank
// has two slots, used in turn, so one meeting a round is enough: whoever fills a slot again has
// seen all the others arrive at the round between, and so they have finished reading it.
//
// A rank holds a lock on its own byte of the file, which the system drops however the rank ends.
// All ranks must have been constructed before any of them calls a collective.
class Exchange {
 public:
  Exchange(const char* path, int rank, int size);
  ~Exchange();
  Exchange(const Exchange&) = delete;

  const int rank, size;

  // Every rank gets the sum of all ranks' parts, added in pairs as a matrix's leaves are.
  void sum(Pool& pool, const float* part, size_t count, float* out);

  // Each rank that has an `out` gets all ranks' columns side by side. Unless `to_all`, only rank 0
  // has one.
  void gather(Pool& pool, const float* part, size_t rows, std::span<const int> widths, Out out,
              bool to_all = true);

  // Makes every rank's present or next wait fail. Any thread may call it.
  void leave();

 private:
  struct Header;
  struct Slot;

  Slot& slot(int owner) const;
  void add_slots(int first, int owners, size_t begin, size_t count, float* to) const;
  void meet(size_t count);
  int first_absent() const;  // Or `size`.
  [[noreturn]] void fail(const std::string& reason);

  int file_;
  Memory memory_;
  Header* header_;
  uint32_t round_ = 0;
  std::atomic<bool> left_{false};
};

}  // namespace surefoot
