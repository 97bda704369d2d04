// Waiting that is brief enough to keep the core. Whoever waits longer must sleep.
#pragma once

#include <chrono>
#include <thread>

namespace surefoot {

// Long enough to bridge the Python between two steps, short enough that idling is free.
constexpr auto kSpinTime = std::chrono::milliseconds(1);
constexpr int kSpinsPerYield = 128;

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Yields now and then, because the front process, or another rank, may share this core.
template <class Condition>
bool spin_until(Condition condition) {
  auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < kSpinsPerYield; ++spin) {
      if (condition()) return true;
      relax();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace surefoot
