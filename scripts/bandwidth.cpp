// Measures how fast all cores together read memory: the limit on decoding one stream.
//   g++ -O2 -march=native -pthread scripts/bandwidth.cpp -o /tmp/bandwidth && /tmp/bandwidth
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

struct alignas(64) Line {
  long first;  // Reading one word fetches the whole line.
};

void read_all(const Line* lines, size_t count, size_t streams) {
  constexpr size_t kAhead = 32;
  size_t length = count / streams - 3 * kAhead - 5;  // Uneven, or the streams share cache sets.
  long sum = 0;
  for (size_t i = 0; i < length; ++i) {
    for (size_t stream = 0; stream < streams; ++stream) {
      __builtin_prefetch(lines + stream * length + i + kAhead, 0, 2);
      sum += lines[stream * length + i].first;
    }
  }
  asm volatile("" ::"r"(sum));
}

int main() {
  size_t bytes = size_t{3} << 30, cores = std::thread::hardware_concurrency();
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return std::perror("mmap"), 1;
  madvise(memory, bytes, MADV_HUGEPAGE);
  std::memset(memory, 1, bytes);

  // CPUs differ in how many streams draw the most. The best of these lines is the limit.
  for (size_t streams : {1, 2, 4, 8}) {
    std::vector<double> rates;
    for (int round = 0; round < 9; ++round) {
      auto start = std::chrono::steady_clock::now();
      std::vector<std::thread> threads;
      size_t share = bytes / sizeof(Line) / cores;
      for (size_t core = 0; core < cores; ++core) {
        threads.emplace_back(read_all, static_cast<Line*>(memory) + core * share, share, streams);
      }
      for (auto& thread : threads) thread.join();
      std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
      rates.push_back(bytes / seconds.count() / 1e9);
    }
    std::sort(rates.begin(), rates.end());
    std::printf("%zu streams a core: %.1f GB/s (%.1f to %.1f)\n", streams, rates[rates.size() / 2],
                rates.front(), rates.back());
  }
}
