// Pulls memory that is needed soon into the cache, spread over the present work. Kernels call
// step() for each block that they multiply, and tick() for about every two lines that they read.
#pragma once

#include "base/memory.h"

namespace surefoot {

// A burst with every step.
class Prefetch {
 public:
  Prefetch() = default;

  // Asks for one line in every `gap` bytes. The hardware follows each of the streams with requests
  // of its own, so a few draw more bandwidth than one.
  Prefetch(const std::byte* start, size_t bytes, int steps, int streams, size_t gap = kCacheLine)
      : next_(start),
        streams_(streams),
        gap_(gap),
        stream_bytes_(round_up(bytes / streams, kCacheLine)),
        step_bytes_(round_up(stream_bytes_ / steps, gap)),
        end_(start + stream_bytes_) {}

  INLINE void step() {
    for (const std::byte* goal = std::min(next_ + step_bytes_, end_); next_ < goal; next_ += gap_) {
      for (int stream = 0; stream < streams_; ++stream) {
        __builtin_prefetch(next_ + stream * stream_bytes_, 0, 2);
      }
    }
  }
  void tick() {}

 private:
  const std::byte* next_ = nullptr;
  int streams_ = 0;
  size_t gap_ = 0, stream_bytes_ = 0, step_bytes_ = 0;
  const std::byte* end_ = nullptr;
};

// Two lines with every tick: one from each half, or with AVX-512 two neighbours, as measures best.
class Trickle {
 public:
  Trickle() = default;
  Trickle(const std::byte* start, size_t bytes, int ticks)
      : next_(start),
        stride_(((kInOrder ? bytes : bytes / 2) + ticks - 1) / ticks),
        second_((kInOrder ? stride_ : bytes) / 2) {}
  // One line from each of two runs, of `bytes` each.
  Trickle(const std::byte* first, const std::byte* second, size_t bytes, int ticks)
      : next_(first), stride_((bytes + ticks - 1) / ticks), second_(second - first) {}

  void step() {}
  INLINE void tick() {
    __builtin_prefetch(next_, 0, 2);
    __builtin_prefetch(next_ + second_, 0, 2);
    next_ += stride_;
  }

 private:
  static constexpr bool kInOrder = kLanes == 16;
  static constexpr std::byte kIdle{};  // An unmapped address would cost a page walk each time.
  const std::byte* next_ = &kIdle;
  ptrdiff_t stride_ = 0, second_ = 0;
};

// For the next panel of weights. Bursts hold up the kernels' own loads on AMD's cores.
#if defined(SUREFOOT_AVX2) || (defined(SUREFOOT_AVX512) && !defined(SUREFOOT_AMX))
using PanelPrefetch = Trickle;
inline Trickle prefetch_panel(const std::byte* start, size_t bytes, int, int ticks, int) {
  return {start, bytes, ticks};
}
#else
using PanelPrefetch = Prefetch;
inline Prefetch prefetch_panel(const std::byte* start, size_t bytes, int steps, int, int streams) {
  return {start, bytes, steps, streams};
}
#endif

}  // namespace surefoot
