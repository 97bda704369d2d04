// Measures what no engine can exceed on this machine, with all of its cores: how fast they read
// memory, and on x86, how fast they multiply.
//   g++ -std=c++20 -O2 -march=native -pthread scripts/limits.cpp -o /tmp/limits && /tmp/limits
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

const size_t kCores = std::thread::hardware_concurrency();

// Billions of units a second, if each core does `units` of them in work(core).
template <class Work>
double median_rate(double units, const Work& work) {
  std::vector<double> rates;
  for (int round = 0; round < 7; ++round) {
    auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (size_t core = 0; core < kCores; ++core) threads.emplace_back(work, core);
    for (auto& thread : threads) thread.join();
    std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    rates.push_back(kCores * units / seconds.count() / 1e9);
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

struct alignas(64) Line {
  long first;  // Reading one word fetches the whole line.
};

void read_all(const Line* lines, size_t count, size_t streams, bool hints) {
  constexpr size_t kAhead = 32;
  size_t length = count / streams - 3 * kAhead - 5;  // Uneven, or the streams share cache sets.
  long sum = 0;
  for (size_t i = 0; i < length; ++i) {
    for (size_t stream = 0; stream < streams; ++stream) {
      if (hints) __builtin_prefetch(lines + stream * length + i + kAhead, 0, 2);
      sum += lines[stream * length + i].first;
    }
  }
  asm volatile("" ::"r"(sum));
}

// Sums in registers, each advanced by `instructions`, which multiply this many pairs.
#define PRINT_PEAK(name, pairs, sums, instructions)                                        \
  std::printf(name ": %.0f Gop/s\n", median_rate(2.0 * pairs * sums * kTurns, [](size_t) { \
                asm volatile("vzeroall");                                                  \
                for (int turn = 0; turn < kTurns; ++turn) {                                \
                  asm volatile(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n.if \\n < " #sums  \
                               "\n" instructions "\n.endif\n.endr");                       \
                }                                                                          \
              }))

int main() {
  size_t bytes = size_t{2} << 30, share = bytes / sizeof(Line) / kCores;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return std::perror("mmap"), 1;
  madvise(memory, bytes, MADV_HUGEPAGE);
  std::memset(memory, 1, bytes);

  double best = 0;
  for (size_t streams : {1, 2, 4}) {  // CPUs differ in what draws the most.
    for (bool hints : {false, true}) {
      auto read = [&](size_t core) {
        read_all(static_cast<Line*>(memory) + core * share, share, streams, hints);
      };
      best = std::max(best, median_rate(share * sizeof(Line), read));
    }
  }
  std::printf("memory: %.1f GB/s\n", best);

  // The least that a product takes, with no loads and no scales.
  [[maybe_unused]] constexpr int kTurns = 10'000'000;
#ifdef __AVX2__
  PRINT_PEAK("avx2 floats", 8, 12, "vfmadd231ps %ymm14, %ymm15, %ymm\\n");
  PRINT_PEAK("avx2 int8", 16, 12,
             "vpmaddwd %ymm14, %ymm15, %ymm13; vpaddd %ymm13, %ymm\\n, %ymm\\n");
  PRINT_PEAK("avx2 int4", 32, 12,
             "vpmaddubsw %ymm14, %ymm15, %ymm13; vpaddw %ymm13, %ymm\\n, %ymm\\n");
#endif
#ifdef __AVX512BF16__
  PRINT_PEAK("avx512 bf16", 32, 14, "vdpbf16ps %zmm14, %zmm15, %zmm\\n");
  PRINT_PEAK("avx512 int8 and int4", 64, 14, "vpdpbusd %zmm14, %zmm15, %zmm\\n");
#endif
}
