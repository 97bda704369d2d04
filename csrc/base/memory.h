// Memory straight from the system: zeroed, taken on first touch, in huge pages where possible.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>
#include <new>
#include <stdexcept>

#include "base/numeric.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace surefoot {

inline void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

using Memory = std::shared_ptr<std::byte>;

constexpr size_t kCacheLine = 64, kHugePage = 2 << 20;

// For activations: their rows lie pages apart, where the hardware fetches nothing ahead.
INLINE void prefetch_floats(const float* start, int count) {
  for (int i = 0; i < count; i += kCacheLine / sizeof(float)) __builtin_prefetch(start + i);
}

// AddressSanitizer knows the bounds of mapped memory only if it is told them.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kSanitized = true;
inline void forbid(const void* start, size_t bytes) { __asan_poison_memory_region(start, bytes); }
inline void permit(const void* start, size_t bytes) { __asan_unpoison_memory_region(start, bytes); }
#else
constexpr bool kSanitized = false;
inline void forbid(const void*, size_t) {}
inline void permit(const void*, size_t) {}
#endif

// The first and last `sparse_ends` bytes keep small pages, for memory of which little may be used.
inline Memory map_memory(size_t bytes, size_t sparse_ends = 0) {
  size_t length = round_up(bytes, kHugePage) + kHugePage;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* base = mmap(nullptr, length, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  auto* aligned = reinterpret_cast<std::byte*>(round_up(reinterpret_cast<size_t>(base), kHugePage));
#ifdef MADV_HUGEPAGE
  madvise(base, length, MADV_NOHUGEPAGE);  // A refusal of either only costs memory or speed.
  if (bytes >= 2 * sparse_ends + kHugePage) {
    madvise(aligned + sparse_ends, bytes - 2 * sparse_ends, MADV_HUGEPAGE);
  }
#endif
  size_t before = aligned - static_cast<std::byte*>(base);
  forbid(base, before), forbid(aligned + bytes, length - before - bytes);
  return Memory(aligned, [=](std::byte*) { permit(base, length), munmap(base, length); });
}

// Lays weights end to end, so that small matrices share huge pages.
class Arena {
 public:
  Memory take(size_t bytes) {
    bytes = round_up(bytes, kCacheLine);
    if (bytes > left_) {
      left_ = std::max(bytes, kChunk);
      next_ = map_memory(left_);
    }
    Memory taken = next_;
    next_ = Memory(taken, taken.get() + bytes);
    left_ -= bytes;
    return taken;
  }

 private:
  static constexpr size_t kChunk = kSanitized ? 0 : size_t{512} << 20;  // Apart, each has bounds.
  Memory next_;
  size_t left_ = 0;
};

// Working memory that only grows. Its contents do not outlast a call to `get`.
class Scratch {
 public:
  template <class T>
  T* get(size_t count) {
    size_t bytes = count * sizeof(T) + kSlack;
    if (bytes > bytes_) memory_ = map_memory(2 * bytes), bytes_ = 2 * bytes;
    forbid(memory_.get(), bytes_), permit(memory_.get(), bytes);
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
#ifdef SUREFOOT_AMX
  static constexpr size_t kSlack = 4096;  // AMX reads and writes whole tiles, past the last row.
#else
  static constexpr size_t kSlack = 0;
#endif
  Memory memory_;
  size_t bytes_ = 0;
};

}  // namespace surefoot
