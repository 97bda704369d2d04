// Fails unless each task of each loop runs once. There are more threads than most machines have
// cores, so some are set aside in the middle of a loop, and wake in a later one.
#include <algorithm>
#include <stdexcept>

#include "base/pool.h"

using surefoot::Pool;

bool runs_each_once(Pool& pool, int count, int failing = -1) {
  std::vector<int> runs(count);
  bool threw = false;
  try {
    pool.for_each(count, [&](int task) {
      ++runs[task];
      if (task % 5 == 0 && count < 100) std::this_thread::yield();
      if (task == failing) throw std::runtime_error("a task failed");
    });
  } catch (const std::runtime_error&) {
    threw = true;
  }
  return threw == (failing >= 0) && std::ranges::count(runs, 1) == count;
}

int main() {
  for (int threads : {2, 3, 13}) {
    Pool pool(threads);
    for (int loop = 0; loop < 3000; ++loop) {
      int count = loop * 7 % 41;
      if (!runs_each_once(pool, count, loop % 100 == 1 && count ? count - 1 : -1)) return 1;
    }
    if (!runs_each_once(pool, 200'000)) return 2;  // More than two or three runs can count.
  }
}
